"""Keeps the program's alarm out of short steps that it would leave half done."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_STEP = 0.001  # seconds by which an alarm is put off at first
_MOST = 0.25  # seconds in all, since the step may be the very hang that the alarm is set for
# The public functions convert to enums, which costs a tenth of a small batch.
_native: Any = sys.modules["_signal"]
_SIGALRM = getattr(_native, "SIGALRM", None)


def is_handled_here() -> bool:
    """Whether the program has a handler for the alarm, which would run on this thread."""
    has_handler = _SIGALRM is not None and callable(_native.getsignal(_SIGALRM))
    return has_handler and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def put_off(is_safe: Callable[[], bool]) -> Iterator[None]:
    """Set the timer again, a moment ahead, if it rings in this block while it is not safe."""
    handler, first = _native.getsignal(_SIGALRM), 0.0

    def ring(number: int, frame: FrameType | None) -> None:
        nonlocal first
        left, interval = _native.getitimer(_native.ITIMER_REAL)
        first = first or time.monotonic()
        late = time.monotonic() - first
        is_from_timer = interval or not left
        if is_from_timer and not is_safe() and late < _MOST:
            # Python misses a ring that comes just as a wait begins, so the delay doubles.
            _native.setitimer(_native.ITIMER_REAL, max(_STEP, min(late, _MOST - late)), interval)
        else:
            first = 0.0
            handler(number, frame)

    try:
        _native.signal(_SIGALRM, ring)
        yield
    finally:
        if _native.getsignal(_SIGALRM) is ring:
            _native.signal(_SIGALRM, handler)


def came_from_a_handler(error: BaseException) -> bool:
    """A signal's handler is known by its last argument, which is the frame that it interrupted."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in frame.f_locals.values():
            last = value[-1] if type(value) is tuple and value else value
            if last is frame.f_back is not None:
                return True
    return isinstance(error, KeyboardInterrupt)
