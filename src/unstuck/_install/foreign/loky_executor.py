"""Watches loky's executors, one of which is joblib's default backend."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
import types
from typing import TYPE_CHECKING, Any

from unstuck._install.foreign.wrapping import (
    UNKNOWN_VERSION,
    around,
    capped,
    has,
    list_when_made,
    tell,
)
from unstuck._install.patches import Patches

if TYPE_CHECKING:
    from unstuck._pools.foreign.watch import PoolWatch
    from unstuck._worker.foreign import TaskNote

_WATCH, _FIRST_ITEM = "_unstuck_watch", "_unstuck_first_item"
_REAPING_SECONDS = 2.0


class _Context:
    """An executor's context, whose processes are watched."""

    def __init__(self, context: Any, watch: PoolWatch) -> None:
        self._context = context
        self.Process = functools.partial(watch.make_process, context.Process)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_context"), name)


def _first_item_in_joblib(pending: dict[int, Any], note: TaskNote) -> int | None:
    work = pending.get(note.number)
    return getattr(work.fn, _FIRST_ITEM, None) if work and note.size else None


def patch_joblib(module: Any, patches: Patches) -> None:
    if not has(getattr(module, "Parallel", None), "_dispatch"):
        return

    @around(patches, module.Parallel, "_dispatch")
    def dispatch(stock: Any, parallel: Any, batch: Any) -> Any:
        with contextlib.suppress(AttributeError):  # A batch is pickled without its attributes.
            setattr(batch, _FIRST_ITEM, parallel.n_dispatched_tasks)
        return stock(parallel, batch)


def patch_loky(module: Any, patches: Patches) -> None:
    executor_class: Any = getattr(module, "ProcessPoolExecutor", None)
    manager_class: Any = getattr(module, "_ExecutorManagerThread", None)
    if not (
        has(executor_class, "_adjust_process_count") and has(manager_class, "terminate_broken")
    ):
        list_when_made(executor_class, patches, UNKNOWN_VERSION)
        return

    @around(patches, executor_class, "__init__")
    def init(stock: Any, executor: Any, /, *args: Any, **kwargs: Any) -> None:
        stock(executor, *args, **kwargs)
        if not patches.active:
            return
        from unstuck._pools.foreign.watch import PoolWatch

        tell(type(executor))
        first_item = functools.partial(_first_item_in_joblib, executor._pending_work_items)
        watch = PoolWatch("ProcessPoolExecutor", "multiprocessing.context", first_item)
        watch.has_initializer = executor._initializer is not None
        executor._context = _Context(executor._context, watch)
        executor._max_workers = capped(executor._max_workers)
        # The manager thread shares the flags, and may outlive the executor.
        setattr(executor._flags, _WATCH, watch)
        _note_sent_code(patches)
        kind = type(executor)
        if hasattr(kind, "_resize") and not hasattr(kind._resize, "__wrapped__"):
            around(patches, kind, "_resize")(_resize)

    @around(patches, manager_class, "run")
    def run(stock: Any, manager: Any) -> None:
        if not (watch := getattr(manager.executor_flags, _WATCH, None)):
            stock(manager)
            return

        def terminate_broken(error: BaseException) -> None:
            if isinstance(error, module.TerminatedWorkerError):
                with contextlib.suppress(Exception):  # The futures must fail, whatever happens.
                    _explain(watch, manager, error)
            type(manager).terminate_broken(manager, error)

        manager.terminate_broken = terminate_broken
        try:
            with watch.running():
                stock(manager)
        finally:
            del manager.terminate_broken


def _note_sent_code(patches: Patches) -> None:
    """Have cloudpickle tell us which code it sends, since it may leave out the file's name."""
    from unstuck._os.stacks import note_sent

    pickler = getattr(sys.modules.get("cloudpickle"), "Pickler", None)
    reducers = getattr(pickler, "_dispatch_table", {})
    if (stock := reducers.get(types.CodeType)) is None or stock.__module__ == __name__:
        return

    def reduce(code: types.CodeType) -> Any:
        note_sent(code)
        return stock(code)

    reducers[types.CodeType] = reduce
    patches.on_undo(lambda: reducers.update({types.CodeType: stock}))


def _resize(stock: Any, executor: Any, max_workers: int | None) -> None:
    stock(executor, max_workers and capped(max_workers))


def _explain(watch: PoolWatch, manager: Any, error: BaseException) -> None:
    # A process closes its files a moment before it can be reaped.
    deadline = time.monotonic() + _REAPING_SECONDS
    while time.monotonic() < deadline:
        if {process.exitcode for process in manager.processes.copy().values()} - {None}:
            break
        time.sleep(0.01)
    losses = watch.losses()
    for loss in losses:
        is_unseen = not (manager.pending_work_items or loss.note.is_interrupted)
        watch.reporter.say("death", loss.lines, shown=is_unseen, **loss.facts)
    error.args = ("\n".join([str(error), *(f"unstuck: {loss.error}" for loss in losses)]),)
