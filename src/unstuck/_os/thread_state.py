"""Whether a thread of this process is blocked at this moment. Only Linux tells."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time

IS_KNOWN = sys.platform == "linux"
# A sampler wakes for ever and releases nothing, so a diagnosis leaves the thread of this name out.
SAMPLER_NAME = "unstuck-sampler"


class ThreadState:
    """Make it in the thread itself."""

    def __init__(self) -> None:
        self._stat = f"/proc/self/task/{threading.get_native_id()}/stat"
        if sys.platform == "linux":
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._blocked_at = -1  # the thread's CPU time when it was last found blocked

    def is_blocked(self) -> bool:
        """A thread that waits for a core is not blocked. Nor is one that waits only for the
        caller to release the GIL, since opening the file does that."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                # The watchers of a stalled process would take our reads for its progress.
                if (cpu := time.clock_gettime_ns(self._clock)) == self._blocked_at:
                    return True
                file = os.open(self._stat, os.O_RDONLY)
                try:
                    stat = os.read(file, 64)
                finally:
                    os.close(file)
                is_blocked = stat.rpartition(b") ")[2][:1] in (b"S", b"D")
                self._blocked_at = cpu if is_blocked else -1
                return is_blocked
        return False


def name_this_thread(name: str) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/thread-self/comm", "w") as file:
            file.write(name)
