"""A lock between processes that has no name, and that the system releases if its holder dies."""

from __future__ import annotations

import os
import sys

if sys.platform == "win32":
    import _winapi

    from unstuck._os.windows import api

    def create() -> int:
        """A handle on a new lock. It is sent and closed like a handle on shared memory."""
        return int(api.CreateMutex(None, False, None))

    def acquire(handle: int) -> None:
        _winapi.WaitForSingleObject(handle, _winapi.INFINITE)

    def try_acquire(handle: int) -> bool:
        return _winapi.WaitForSingleObject(handle, 0) != _winapi.WAIT_TIMEOUT

    def release(handle: int) -> None:
        api.ReleaseMutex(handle)

else:
    import fcntl

    from unstuck._os.posix import memory

    # Unlike flock(), lockf() tells apart the processes that share one open file.

    def create() -> int:
        """A handle on a new lock. It is sent and closed like a handle on shared memory."""
        if sys.platform == "linux":
            return memory.memfd("unstuck-lock")
        else:  # noqa: RET505 (mypy follows platforms only through else)
            import tempfile

            with tempfile.TemporaryFile(prefix="unstuck-lock") as file:
                return os.dup(file.fileno())

    def acquire(handle: int) -> None:
        fcntl.lockf(handle, fcntl.LOCK_EX)

    def try_acquire(handle: int) -> bool:
        try:
            fcntl.lockf(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def release(handle: int) -> None:
        fcntl.lockf(handle, fcntl.LOCK_UN)
