"""Runs stock's work loop in a worker, and notes in the slot how it starts and ends."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from unstuck._ipc import slot
from unstuck._watch.shield import hide_our_frames, shielded
from unstuck._watch.worker.own_slot import OwnSlot
from unstuck._worker import faults

_PARENTS_PATIENCE = 3.0  # seconds
# A spawned child evaluates this, and so runs the bare loop if it has no unstuck.
_WRAP = f"getattr(__import__('sys').modules.get({__name__!r}), 'wrap', lambda loop: loop)(loop)"


_arrived: OwnSlot | None = None


def arrive(handle: Any, spawn_module: str) -> None:
    """In a spawned child, before it imports the program: take the slot, and watch that import."""
    global _arrived
    _arrived = own = OwnSlot(handle if isinstance(handle, int) else handle.detach())
    faults.record_faults(own.log)
    spawn: Any = sys.modules[spawn_module]
    stock = spawn.prepare

    @functools.wraps(stock)
    def prepare(*args: Any) -> None:
        spawn.prepare = stock
        try:
            stock(*args)
        except BaseException as error:
            _fail_to_start(own, error)
            hide_our_frames(error)
            raise
        sys.excepthook = _UnpicklingHook(sys.excepthook)

    spawn.prepare = prepare


class _UnpicklingHook:
    """The excepthook while a child unpickles its arguments. A fork server's calls it too."""

    def __init__(self, stock: Callable[..., object]) -> None:
        self.stock = stock

    def __call__(self, kind: type, error: BaseException, trace: object) -> None:
        _remove_hook()
        self.stock(kind, error, trace)
        if _arrived:
            _fail_to_start(_arrived, error)


def _remove_hook() -> None:
    if isinstance(sys.excepthook, _UnpicklingHook):
        sys.excepthook = sys.excepthook.stock


def _fail_to_start(own: OwnSlot, error: BaseException) -> None:
    """A parent that is still writing our arguments to a pipe will never notice, so say it here."""
    own.note_error(error)
    with shielded:
        deadline = time.monotonic() + _PARENTS_PATIENCE
        while not own.note.is_started and time.monotonic() < deadline:
            time.sleep(0.01)
        if not own.note.is_started and own.fields.pid == os.getpid():
            from unstuck import _settings as settings
            from unstuck._watch import deaths, messages

            code = error.code if isinstance(error, SystemExit) else 1
            loss = deaths.loss_of(own.slot, os.getpid(), code if type(code) is int else 1, False)
            reporter = settings.reporter(slot.JOBS[own.fields.job], None, None)
            loss.tell(reporter, messages.PARENT_IS_BLOCKED)


def wrap(loop: Callable[..., None]) -> Callable[..., None]:
    return WatchedLoop(loop) if _arrived else loop


class WatchedLoop:
    """Stands in for the target of a worker's process. A forked worker inherits `handle`."""

    def __init__(self, loop: Callable[..., None], handle: int | None = None) -> None:
        functools.update_wrapper(self, loop)  # A subclass of Process may look at its target.
        self._loop, self._handle, self._maker = loop, handle, os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (_WRAP, {"loop": self._loop})

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        own = None
        with contextlib.ExitStack() as stack:
            with shielded:
                own, args = self._prepare(args, stack)
            try:
                self._loop(*args, **kwargs)
            except BaseException as error:
                if own:
                    own.note_error(error)
                hide_our_frames(error)
                raise
            finally:  # A forked worker ends by os._exit, which says nothing about its work.
                faults.stop_recording_exits()
        # An executor's worker returns too if its initializer has raised.
        if own and not own.note.error and own.fields.pid == os.getpid():
            own.note.has_finished = True

    def _prepare(
        self, args: tuple[Any, ...], stack: contextlib.ExitStack
    ) -> tuple[OwnSlot | None, tuple[Any, ...]]:
        global _arrived
        _remove_hook()
        own, _arrived = _arrived, None
        if self._handle is not None:
            if self._maker == os.getpid():  # The context's processes are threads.
                return None, args
            own = OwnSlot(self._handle)
        assert own
        own.note.in_set_up = True
        if os.environ.get("UNSTUCK_TRACE"):
            from unstuck import _settings as settings

            trace = settings.trace_file()
            own.track = trace.track(f"worker {own.note.number}", is_process=True) if trace else None
        if own.note.is_sampled:
            from unstuck._worker.sampler import sampling

            stack.enter_context(sampling(own.fields, own.slot.samples(), True))
        arguments = dict(zip(self._loop.__code__.co_varnames, args, strict=False))
        is_forked = self._handle is not None
        if slot.JOBS[own.fields.job] == "DataLoader":
            from unstuck._watch.worker.batches import BatchRecorder

            BatchRecorder(own, is_forked).follow(arguments)
        else:
            from unstuck._watch.worker.tasks import TaskRecorder

            TaskRecorder(own, is_forked, self._loop.__globals__).follow(arguments)
        return own, tuple(arguments.values())
