"""Formats durations, sizes, counts and source locations for all reports."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from unstuck._core.frames import Frame
from unstuck._os.stacks import origin, source_line

_LONGEST_SOURCE = 80
_MOST_LISTED = 3
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_OUR_FAULTS = "WorkerDied", "Timeout", "Deadlock"


def escape_controls(text: str) -> str:
    """Spell out control characters, so that a user's text can neither drive a terminal nor start a
    line."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def without_text(cause: str) -> str:
    """Cut "KeyError: 'ada'" down to its type, since an exception's text often quotes the data."""
    kind = cause.partition(": ")[0]
    return kind if kind.isidentifier() and kind not in _OUR_FAULTS else cause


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


def place(frame: Frame, source: str | None = None) -> str:
    """Without `source`, the line is read from its file."""
    source = source_line(frame) if source is None else source
    if len(source) > _LONGEST_SOURCE:
        source = source[: _LONGEST_SOURCE - 3] + "..."
    return escape_controls(f"at {location(frame)}" + (f":  {source}" if source else ""))


def location(frame: Frame) -> str:
    is_top_of_cell = frame.function == "<module>" and cell_number(frame.file)
    return escape_controls(file_and_line(frame) + f" in {frame.function}" * (not is_top_of_cell))


def file_and_line(frame: Frame) -> str:
    return f"{short_name(frame.file)}{', line ' if cell_number(frame.file) else ':'}{frame.line}"


def cell_number(file: str) -> str:
    """Empty, unless this is the name that the diagnosis gives to a notebook's cell."""
    return match[1] if (match := re.fullmatch(r"<Cell In\[(\d+|\?)\] \w+>", file)) else ""


def short_name(file: str) -> str:
    """Shorten a path. A library's file keeps its package, to tell whose `utils.py` it is."""
    if number := cell_number(file):
        return f"Cell In[{number}]"
    path = file.replace("\\", "/")
    if origin(file) == "unstuck":
        return path[path.rindex("/unstuck/") + 1 :]
    if origin(file) == "library":
        return path.rpartition("-packages/")[2]
    if origin(file) == "stdlib" and (
        inside := re.search(r"(?i).*/(lib|python[\d.]+t?)/(.+)", path)
    ):
        return inside[2]
    return os.path.basename(path)
