"""What the processes of a job, and `why`, can tell its watchdog."""

from __future__ import annotations

import os


class Inbox:
    """The watchdog's end of the pipe."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._rest = b""
        # A pipe without a writer would always be readable.
        self._writer = os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY)
        os.set_blocking(descriptor, False)

    def read(self) -> list[tuple[str, int, str]]:
        """The kind, the sender's pid and the text of each message that has come."""
        try:
            *lines, self._rest = (self._rest + os.read(self.descriptor, 1 << 16)).split(b"\n")
        except BlockingIOError:
            return []
        parts = (line.decode(errors="replace").split(" ", 2) for line in lines)
        return [(p[0], int(p[1]), p[2]) for p in parts if len(p) == 3 and p[1].isdecimal()]
