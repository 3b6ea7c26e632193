"""A Future that makes its condition variable only if someone has to wait for it.

For a tiny task, the stock one's lock, lists and their garbage collection cost more than all the
rest of the round trip.
"""

from __future__ import annotations

import threading
from _thread import RLock
from concurrent.futures import Future
from concurrent.futures._base import FINISHED, PENDING
from typing import Any

_LAZY = {"_condition": threading.Condition, "_waiters": list, "_done_callbacks": list}


class QuickFuture(Future[Any]):
    _state = PENDING
    _result = _exception = None
    __init__ = object.__init__

    def __getattr__(self, name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"'Future' object has no attribute {name!r}")
        return vars(self).setdefault(name, _LAZY[name]())  # atomic, so all threads get the same

    def set_result(self, result: Any) -> None:
        # Everything that waits, cancels or adds a callback takes the condition first. If nobody
        # has, a plain lock will do for ever, since nobody waits for a future that is finished.
        lock = RLock()
        with lock:
            if self.__dict__.setdefault("_condition", lock) is lock:
                self._result, self._state = result, FINISHED
                return
        super().set_result(result)

    def result(self, timeout: float | None = None) -> Any:
        if self._state is FINISHED and self._exception is None:
            return self._result
        try:
            return super().result(timeout)
        finally:
            del self  # or the exception's traceback would form a cycle with it
