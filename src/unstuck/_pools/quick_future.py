"""A Future that makes its condition variable only if someone has to wait for it.

For a tiny task, the stock one's lock, lists and their garbage collection cost more than all the
rest of the round trip.
"""

from __future__ import annotations

import os
import threading
from concurrent.futures import Future
from concurrent.futures._base import FINISHED, PENDING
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
        # All that waits, cancels or adds a callback takes the condition first.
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
            if self._exception is not None:  # before Python 3.13, a falsy one passes for none
                raise self._exception
            return result
        finally:
            del self  # or the exception's traceback would form a cycle with it
