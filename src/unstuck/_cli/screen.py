"""Writes lines to a terminal, a pipe or a console that is not UTF-8."""

from __future__ import annotations

import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable
from typing import TextIO

_COLOURS = {
    "working": 32,
    "ok": 32,
    "busy": 33,
    "waiting": 33,
    "unknown": 33,
    "starved": 31,
    "deadlocked": 31,
    "problem": 31,
}
_LEADING_WORD = re.compile(rf"^({'|'.join(_COLOURS)})\b")
_LAST_COLUMN = re.compile(r" +help: |\S.{0,20}  (?=\S)")
_HOME_AND_CLEAR = "\x1b[H\x1b[J"


def show(lines: Iterable[str], replace: bool = False) -> None:
    """With `replace`, a terminal shows these lines in place of the last ones."""
    if not understands_escapes(sys.stdout):
        write("\n".join(lines) + ("\n" if replace else ""), sys.stdout)
        return
    width, height = shutil.get_terminal_size()
    rows = [row for line in lines for row in _wrapped(line, width)]
    if not os.environ.get("NO_COLOR"):
        rows = [
            _LEADING_WORD.sub(lambda m: f"\x1b[1;{_COLOURS[m[1]]}m{m[1]}\x1b[m", r) for r in rows
        ]
    # In a live view the verdict must not scroll away.
    text = _HOME_AND_CLEAR + "\n".join(rows[: height - 1]) if replace else "\n".join(rows)
    write(text, sys.stdout)


def write(text: str, stream: TextIO | None) -> None:
    if stream is not None:  # Under pythonw there are no streams.
        encoding = stream.encoding or "ascii"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _wrapped(line: str, width: int) -> list[str]:
    if "sudo " in line:  # A command must stay on one line, so that it can be pasted.
        return [line]
    column = _LAST_COLUMN.match(line)
    indent = " " * (column.end() if column else len(line) - len(line.lstrip()) + 4)
    rows = textwrap.wrap(line, max(width, 40), subsequent_indent=indent, break_on_hyphens=False)
    return rows or [""]


_VIRTUAL_TERMINAL_PROCESSING = 4


def understands_escapes(stream: TextIO | None) -> bool:
    """Whether the stream takes ANSI escapes. On Windows this also turns them on, if it can."""
    if stream is None or not stream.isatty() or os.environ.get("TERM") == "dumb":
        return False
    if sys.platform == "win32":
        import ctypes
        import msvcrt

        kernel = ctypes.WinDLL("kernel32")
        console, mode = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno())), ctypes.c_uint32()
        return bool(
            kernel.GetConsoleMode(console, ctypes.byref(mode))
            and kernel.SetConsoleMode(console, mode.value | _VIRTUAL_TERMINAL_PROCESSING)
        )
    return True
