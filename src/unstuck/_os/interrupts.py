"""Defers Ctrl-C during steps where it would leak a process or a descriptor."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

# The public functions try each handler as an enum, and fail, which is slow just after a fork.
_native: Any = sys.modules["_signal"]
_SIGINT = int(signal.SIGINT)
_pending = False


def _defer(*_: object) -> None:
    global _pending
    if _pending:  # A second Ctrl-C is raised at once.
        _pending = False
        raise KeyboardInterrupt
    _pending = True


def is_pending() -> bool:
    """Whether a Ctrl-C has been deferred. A wait inside `deferred` should then end early."""
    return _pending and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Defer Ctrl-C to the end of the block, unless the user has set a handler for it."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or _native.getsignal(_SIGINT) is not signal.default_int_handler:
        yield
        return
    try:
        _native.signal(_SIGINT, _defer)
        yield
    finally:
        if _restore_handler():
            raise KeyboardInterrupt


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Allow Ctrl-C again inside `deferred`, for a long step that cannot leak anything."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or _native.getsignal(_SIGINT) is not _defer:
        yield
        return
    if _restore_handler():
        raise KeyboardInterrupt
    yield
    _native.signal(_SIGINT, _defer)


def _restore_handler() -> bool:
    global _pending
    try:
        if _native.getsignal(_SIGINT) is _defer:
            _native.signal(_SIGINT, signal.default_int_handler)
        return _pending
    finally:
        _pending = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_handler)
