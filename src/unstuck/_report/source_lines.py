"""Names a line of the user's code."""

from __future__ import annotations

import os
import re

from unstuck._core.frames import Frame
from unstuck._os.stacks import origin, source_line
from unstuck._report.text import harmless

_LONGEST_SOURCE = 80


def place(frame: Frame) -> str:
    source = source_line(frame)
    if len(source) > _LONGEST_SOURCE:
        source = source[: _LONGEST_SOURCE - 3] + "..."
    return harmless(f"at {location(frame)}" + (f":  {source}" if source else ""))


def location(frame: Frame) -> str:
    return harmless(f"{short_name(frame.file)}:{frame.line} in {frame.function}")


def short_name(file: str) -> str:
    """A library's file keeps its package, which says whose `utils.py` it is."""
    path = file.replace("\\", "/")
    if origin(file) == "library":
        return path.rpartition("-packages/")[2]
    if origin(file) == "stdlib" and (
        inside := re.search(r"(?i).*/(lib|python[\d.]+t?)/(.+)", path)
    ):
        return inside[2]
    return os.path.basename(path)
