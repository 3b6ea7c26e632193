"""Ends what is still running when the program exits, at the moment that stock would."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing import util

from unstuck._supervisor import idle

# The stages follow stock's order: executors finish before atexit's handlers run, and Pools end
# during them.
EXECUTORS, POOLS, GROUPS = range(3)

_pending: dict[Callable[[], None], int] = {}
_hooked_in = 0


def uncaught_error() -> BaseException | None:
    """The error that the program is ending by."""
    at_a_prompt = hasattr(sys, "ps1")  # At a prompt, last_value may be from long ago.
    return None if at_a_prompt else getattr(sys, "last_value", None)


def ending_by_interrupt() -> bool:
    return isinstance(uncaught_error(), KeyboardInterrupt)


def register(end: Callable[[], None], stage: int) -> None:
    """Call `end` in this stage of the exit, unless it is cancelled before."""
    global _hooked_in
    if _hooked_in != os.getpid():
        _hooked_in = os.getpid()
        _pending.clear()  # In a forked child, these are the parent's.
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting already.
            threading._register_atexit(_end, EXECUTORS)  # type: ignore[attr-defined]
        # Finalizers also run in multiprocessing's children, where atexit's handlers do not.
        util.Finalize(None, _end, (POOLS,), exitpriority=15)
        # This comes just before multiprocessing ends and joins its active children.
        util.Finalize(None, _end, (GROUPS,), exitpriority=0)
    _pending[end] = stage


def cancel(end: Callable[[], None]) -> None:
    _pending.pop(end, None)


def _end(last_stage: int) -> None:
    global _hooked_in
    if _hooked_in == os.getpid():
        # The newest goes first, as in stock, since it may draw on an older one.
        newest_first = reversed(_pending.copy().items())
        for end, stage in sorted(newest_first, key=lambda pair: pair[1]):
            if stage <= last_stage:
                end()
        if last_stage == GROUPS:
            idle.end_all()
            # A reused worker goes on after its finalizers, so it must register them again.
            _hooked_in = 0
        if ending_by_interrupt():
            _exit_by_interrupt()


def _exit_by_interrupt() -> None:
    """Make Python exit by SIGINT, so that a shell loop around the program stops too.

    It does so only if the last source text that it ran raised KeyboardInterrupt, and an import
    during our clean-up may have run another since.
    """
    with contextlib.suppress(KeyboardInterrupt):
        exec("raise KeyboardInterrupt")


def _forget_executor_threads() -> None:
    """Keep a child forked on a ThreadPoolExecutor's thread from joining itself as it exits.

    Newer Pythons do this themselves.
    """
    getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", {}).clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_executor_threads)
