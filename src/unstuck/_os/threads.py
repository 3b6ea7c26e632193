"""Starts a thread without the chance of waiting for it for ever."""

from __future__ import annotations

import threading

# This many seconds are waited five times, so that a suspension of the process cannot use up the
# whole wait.
_START_WAIT = 2.0


class _Started(threading.Event):
    def wait(self, timeout: float | None = None) -> bool:
        for _ in range(5):
            if super().wait(_START_WAIT):
                return True
        raise RuntimeError("can't start new thread: it died at once, perhaps for lack of memory")


def start(thread: threading.Thread) -> None:
    """Like Thread.start(), which hangs if the new thread dies of MemoryError as it starts."""
    thread._started = _Started()  # type: ignore[attr-defined]
    try:
        thread.start()
    except RuntimeError:  # Remove the thread, or threading.enumerate() would list it for ever.
        threading._limbo.pop(thread, None)  # type: ignore[attr-defined]
        raise
