"""Formats durations, sizes, counts and source locations for all reports."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from unstuck._core.frames import Frame
from unstuck._os.stacks import origin, source_line

_LONGEST_SOURCE = 80
_MOST_LISTED = 3
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Spell out control characters, so that a user's text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 10:
        return f"{seconds:.2g} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def plural(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{ending}"


def some(items: Sequence[str]) -> str:
    return ", ".join([*items[:_MOST_LISTED], *(["..."] if len(items) > _MOST_LISTED else [])])


def place(frame: Frame) -> str:
    source = source_line(frame)
    if len(source) > _LONGEST_SOURCE:
        source = source[: _LONGEST_SOURCE - 3] + "..."
    return escape_controls(f"at {location(frame)}" + (f":  {source}" if source else ""))


def location(frame: Frame) -> str:
    return escape_controls(f"{short_name(frame.file)}:{frame.line} in {frame.function}")


def short_name(file: str) -> str:
    """Shorten a path. A library's file keeps its package, to tell whose `utils.py` it is."""
    path = file.replace("\\", "/")
    if origin(file) == "library":
        return path.rpartition("-packages/")[2]
    if origin(file) == "stdlib" and (
        inside := re.search(r"(?i).*/(lib|python[\d.]+t?)/(.+)", path)
    ):
        return inside[2]
    return os.path.basename(path)
