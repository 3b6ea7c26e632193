"""A Pool's result that waits on one bare lock.

For a tiny task, the stock one's Event and its garbage collection cost more than all the rest of
the round trip.
"""

from __future__ import annotations

import threading
from multiprocessing import pool
from typing import Any

_job_numbers = pool.job_counter  # type: ignore[attr-defined]


class _Latch:
    """An Event that is set once, and never cleared."""

    __slots__ = ("_is_set", "_shut")

    def __init__(self) -> None:
        self._is_set, self._shut = False, threading.Lock()
        self._shut.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._shut.release()

    def wait(self, timeout: float | None = None) -> bool:
        if self._is_set:
            return True
        if timeout is None:
            with self._shut:  # each waiter lets the next one through
                return True
        if self._shut.acquire(timeout=max(0, timeout)):
            self._shut.release()
        return self._is_set


class QuickResult(pool.ApplyResult[Any]):
    def __init__(self, owner: Any, callback: Any, error_callback: Any) -> None:
        self._pool, self._cache, self._event = owner, owner._cache, _Latch()
        self._callback, self._error_callback = callback, error_callback
        self._job = next(_job_numbers)
        self._cache[self._job] = self
