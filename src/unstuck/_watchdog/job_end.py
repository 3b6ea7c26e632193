"""Learns that a job's first process has ended, and how, without being its parent."""

from __future__ import annotations

import contextlib
import os
import struct
import sys

from unstuck._diagnose.collect import process_tree

_PIDFD_GET_INFO = 0xC040FF0B  # with the 64 bytes of its first version
_PIDFD_INFO_EXIT = 8


class JobEnd:
    """`descriptor` is a pidfd, which is readable once the process has ended."""

    def __init__(self, pid: int, descriptor: int | None) -> None:
        self._pid = pid
        self.descriptor = descriptor
        self._reader = process_tree.ExitCodeReader(pid)

    def has_come(self) -> bool:
        if self.descriptor is not None:
            import select

            return bool(select.select([self.descriptor], [], [], 0)[0])
        return not process_tree.is_alive(self._pid)

    def exit_code(self) -> int | None:
        """Negative for a signal. None if the parent was quicker, and the system keeps no record."""
        if sys.platform == "win32":
            return self._reader.exit_code()
        if sys.platform == "linux":
            import fcntl

            if (code := process_tree.exit_code(self._pid)) is not None:
                return code
            if self.descriptor is not None:
                with contextlib.suppress(OSError, ValueError):  # It needs Linux 6.15.
                    request = struct.pack("Q56x", _PIDFD_INFO_EXIT)
                    info = fcntl.ioctl(self.descriptor, _PIDFD_GET_INFO, request)
                    given, status = struct.unpack("Q52xi", info)
                    return os.waitstatus_to_exitcode(status) if given & _PIDFD_INFO_EXIT else None
        return None
