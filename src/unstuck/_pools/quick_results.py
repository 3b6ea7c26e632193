"""An executor's Future, and a Pool's results.

Those of one task make no lock or condition unless someone has to wait: for a tiny task, the stock
one's lock, lists and their garbage collection cost more than all the rest of the round trip.
"""

from __future__ import annotations

import multiprocessing
import os
import threading
from concurrent.futures import Future
from concurrent.futures._base import FINISHED, PENDING
from multiprocessing import pool
from typing import Any

_LAZY = {"_condition": threading.Condition, "_waiters": list, "_done_callbacks": list}


_first_touch = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_first_touch._at_fork_reinit)  # type: ignore[attr-defined]


class QuickFuture(Future[Any]):
    _state = PENDING
    _result = _exception = None
    _is_watched = False
    __init__ = object.__init__

    def __getattr__(self, name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"'Future' object has no attribute {name!r}")
        with _first_touch:
            self._is_watched = True
            return vars(self).setdefault(name, _LAZY[name]())

    def set_result(self, result: Any) -> None:
        # Whatever waits, cancels or adds a callback takes the condition first, which is noticed.
        with _first_touch:
            if not self._is_watched and self._state is PENDING:
                self._result, self._state = result, FINISHED
                return
        super().set_result(result)

    def result(self, timeout: float | None = None) -> Any:
        if self._state is FINISHED and self._exception is None:
            return self._result
        try:
            result = super().result(timeout)
            if self._exception is not None:  # Before Python 3.13, stock overlooks a falsy one.
                raise self._exception
            return result
        finally:
            del self  # Otherwise the exception's traceback would form a cycle with it.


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
        self._open()

    def _open(self) -> None:
        try:  # noqa: SIM105 (suppress() is slow)
            self._shut.release()
        except RuntimeError:  # Another thread has opened it.
            pass

    def wait(self, timeout: float | None = None) -> bool:
        if self._is_set:
            return True
        try:
            self._shut.acquire(timeout=-1 if timeout is None else max(0, timeout))
        finally:
            # Each waiter lets the next one through, even if a signal's handler raises here.
            if self._is_set:
                self._open()
        return self._is_set


class _Result(pool.ApplyResult[Any]):
    """One that terminate() has cut off is not ready, as in stock, but get() does not hang."""

    is_cut_off = False
    _event: Any
    _value: Any

    def ready(self) -> bool:
        return self._event.is_set() and not self.is_cut_off

    def get(self, timeout: float | None = None) -> Any:
        try:
            return super().get(timeout)
        except multiprocessing.TimeoutError:
            if not (self.is_cut_off and self._event.is_set()):
                raise
        raise self._value


class MapResult(_Result, pool.MapResult[Any]):
    pass


class QuickResult(_Result):
    def __init__(self, owner: Any, callback: Any, error_callback: Any) -> None:
        self._pool, self._cache, self._event = owner, owner._cache, _Latch()
        self._callback, self._error_callback = callback, error_callback
        self._job = next(_job_numbers)
        self._cache[self._job] = self
