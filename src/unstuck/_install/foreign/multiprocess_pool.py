"""Watches multiprocess's Pool, which datasets and pathos use."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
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
    from unstuck._pools.foreign.reports import Loss
    from unstuck._worker.foreign import TaskNote


class _Workers:
    """Stands in for a Pool's `Process`, which is all that its worker handler is given of it."""

    def __init__(self, pool: Any) -> None:
        from unstuck._pools.foreign.watch import PoolWatch

        self._make, self._cache, self._tasks = pool.Process, pool._cache, pool._inqueue
        first_item = functools.partial(_first_item_in_pool, pool._cache)
        self.watch = PoolWatch("Pool", "multiprocess.context", first_item)
        self.watch.has_initializer = pool._initializer is not None
        if pool._ctx.get_start_method() == "fork":
            import unstuck._wrong_data.pools  # noqa: F401  (once, rather than in each worker)

            me = threading.current_thread()
            others = [thread.name for thread in threading.enumerate() if thread is not me]
            self.watch.threads_at_fork += [name for name in others if name != "unstuck-watch"]
        self.deaths: list[str] = []
        self._has_failed_to_start = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.watch.make_process(self._make, *args, **kwargs)

    def settle_losses(self) -> None:
        with contextlib.suppress(Exception):  # The pool's thread must live on, whatever happens.
            for loss in self.watch.losses():
                with contextlib.suppress(Exception):  # This runs the user's error_callback.
                    self._settle(loss)

    def _settle(self, loss: Loss) -> None:
        from unstuck._ipc.slot import STARTING
        from unstuck._pools import messages
        from unstuck._worker.foreign import WAITING

        note, lines = loss.note, loss.lines
        if note.pipe == WAITING and not (sys.platform == "win32" and self._tasks._reader.poll()):
            # It died waiting for a task, with the lock that every worker and terminate() need.
            self._tasks._rlock.release()
        elif note.pipe:
            lines = [*lines, messages.QUEUE_LEFT_LOCKED]
        # A Pool whose initializer fails starts workers for ever.
        is_repeated = loss.phase == STARTING and self._has_failed_to_start
        self._has_failed_to_start |= loss.phase == STARTING
        if not (note.is_interrupted or is_repeated):
            self.watch.reporter.say("death", lines, **loss.facts)
            self.deaths[:] = [*self.deaths[-7:], str(loss.error)]
        if loss.had_a_task() and not note.is_datasets:
            job, index = _task_of(note)
            if result := self._cache.get(job):
                result._set(index, (False, loss.error))


class _PoolClass:
    """The Pool's class as its worker handler sees it, which uninstall() must not change."""

    def __init__(self, kind: Any, workers: _Workers) -> None:
        self._kind, self._workers = kind, workers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kind, name)

    def _maintain_pool(self, *args: Any) -> None:
        # Tasks fail only once the replacement is there, since map() divides by the worker count.
        try:
            self._kind._maintain_pool(*args)
        finally:
            self._workers.settle_losses()


def _task_of(note: TaskNote) -> tuple[int, int]:
    """A task's pickle starts with its job and its index, so one that never loads is known too."""
    import pickletools

    numbers = []
    with contextlib.suppress(ValueError):  # The pickle is cut off.
        for code, value, _ in pickletools.genops(bytes(note.head)):
            if isinstance(value, int) and code.name not in ("PROTO", "FRAME"):
                numbers.append(value)
    job, index, *_ = *numbers, -1, -1
    return job, index


def _first_item_in_pool(cache: dict[int, Any], note: TaskNote) -> int | None:
    job, index = _task_of(note)
    result = cache.get(job)
    if note.size:
        return index * result._chunksize if result and hasattr(result, "_chunksize") else None
    return index if hasattr(result, "_set_length") else None


def patch_pool(module: Any, patches: Patches) -> None:
    pool_class: Any = getattr(module, "Pool", None)
    if not has(pool_class, "_repopulate_pool", "_handle_workers", "_maintain_pool"):
        list_when_made(pool_class, patches, UNKNOWN_VERSION)
        return

    @around(patches, pool_class, "_repopulate_pool")
    def start(stock: Any, pool: Any) -> Any:
        if patches.active and "Process" not in vars(pool):
            obstacle = "it runs threads" if isinstance(pool, module.ThreadPool) else None
            if not (obstacle or has(pool._inqueue, "_reader", "_rlock", "get")):
                obstacle = "it has queues of its own"
            tell(type(pool), obstacle)
            if not obstacle:
                pool.Process, pool._processes = _Workers(pool), capped(pool._processes)
        return stock(pool)

    @around(patches, pool_class, "_handle_workers")
    def handle(stock: Any, kind: Any, *args: Any) -> None:
        if workers := next((arg for arg in args if isinstance(arg, _Workers)), None):
            with workers.watch.running():
                stock(_PoolClass(kind, workers), *args)
        else:
            stock(kind, *args)

    @around(patches, pool_class, "__exit__")
    def leave(stock: Any, pool: Any, kind: Any, error: Any, trace: Any) -> Any:
        try:
            return stock(pool, kind, error, trace)
        finally:
            is_from_datasets = kind is RuntimeError and "abruptly died" in str(error)
            if is_from_datasets and isinstance(pool.Process, _Workers):
                # Its text stays as it is, since callers compare it. Python 3.11 shows the notes.
                causes = [f"unstuck: {death}" for death in pool.Process.deaths]
                error.__notes__ = [*getattr(error, "__notes__", ()), *causes]
