"""A lock on a file that never blocks, and that ends with its holder."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

if sys.platform == "win32":
    import msvcrt

    def _set(file: int, is_locked: bool) -> None:
        # Windows keeps readers from locked bytes, so this one lies beyond any content.
        os.lseek(file, (1 << 31) - 2, os.SEEK_SET)
        msvcrt.locking(file, msvcrt.LK_NBLCK if is_locked else msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _set(file: int, is_locked: bool) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if is_locked else fcntl.LOCK_UN)


@contextlib.contextmanager
def trying(file: int) -> Iterator[bool]:
    """Gives whether the lock was free, and then holds it."""
    try:
        _set(file, True)
    except (BlockingIOError, PermissionError):
        yield False
        return
    try:
        yield True
    finally:  # Closing would not release it if a child that was forked meanwhile has the file.
        _set(file, False)
