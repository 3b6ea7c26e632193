"""Starts a thread without the chance of waiting for it for ever."""

from __future__ import annotations

import threading

_PATIENCE = 2.0  # seconds, five times over, so that being suspended does not use it up


class _Started(threading.Event):
    def wait(self, timeout: float | None = None) -> bool:
        for _ in range(5):
            if super().wait(_PATIENCE):
                return True
        raise RuntimeError("can't start new thread: it died at once, perhaps for lack of memory")


def start(thread: threading.Thread) -> None:
    """Thread.start() waits for word from the new thread, which MemoryError can end before that."""
    thread._started = _Started()  # type: ignore[attr-defined]
    try:
        thread.start()
    except RuntimeError:  # or threading.enumerate() would list it for good
        threading._limbo.pop(thread, None)  # type: ignore[attr-defined]
        raise
