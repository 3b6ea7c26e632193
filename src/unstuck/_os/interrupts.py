"""Keeps Ctrl-C out of the few steps that would leave a process or a descriptor without an owner."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

_pending = False


def _note(*_: object) -> None:
    global _pending
    if _pending:  # whoever presses it twice does not want to wait
        _pending = False
        raise KeyboardInterrupt
    _pending = True


def is_pending() -> bool:
    """For a wait inside `held`, which should then end early."""
    return _pending and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Ctrl-C is raised at the end of the block. A handler of the user's own is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    try:
        signal.signal(signal.SIGINT, _note)
        yield
    finally:
        if _let_go():
            raise KeyboardInterrupt


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """For a long step inside `held` that has nothing to lose yet."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not _note:
        yield
        return
    if _let_go():
        raise KeyboardInterrupt
    yield
    signal.signal(signal.SIGINT, _note)


def _let_go() -> bool:
    global _pending
    try:
        if signal.getsignal(signal.SIGINT) is _note:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        return _pending
    finally:
        _pending = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
