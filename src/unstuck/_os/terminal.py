"""Whether a stream is a terminal that takes colours and cursor movements."""

from __future__ import annotations

import os
import sys
from typing import TextIO

_VIRTUAL_TERMINAL_PROCESSING = 4


def understands_escapes(stream: TextIO | None) -> bool:
    """A Windows console is switched to understanding them, where it can be."""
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
