"""Watches the Pool of multiprocessing, and that of multiprocess, which datasets and pathos use."""

from __future__ import annotations

import collections

from unstuck._watch.adapters.common import (
    OWN_LOOP,
    UNKNOWN_VERSION,
    around,
    capped,
    has,
    list_when_made,
    takes,
)
from unstuck._watch.adapters.process import pools, watch_pool_loop
from unstuck._watch.patches import Patches
from unstuck._watch.shield import shielded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from unstuck._watch.group import Group

_NEEDED = "_handle_workers", "_maintain_pool", "_repopulate_pool", "_guarded_task_generation"


def patch_pool(module: Any, patches: Patches) -> None:
    kind: Any = getattr(module, "Pool", None)
    is_stdlib = module.__name__ == "multiprocessing.pool"
    if not (
        has(module, "worker", "mapstar", "starmapstar", "ThreadPool")
        and has(kind, *_NEEDED)
        and takes(module.worker, "inqueue", "outqueue", "initializer")
        and takes(kind._handle_workers, "outqueue")
        and takes(kind._maintain_pool, "outqueue")
    ):
        list_when_made(kind, patches, lambda _: UNKNOWN_VERSION, is_stdlib)
        return
    in_handler, in_maintenance = (
        method.__code__.co_varnames.index("outqueue")
        for method in (kind._handle_workers, kind._maintain_pool)
    )
    loop, runners = module.worker, (module.mapstar, module.starmapstar)

    def obstacle(pool: Any) -> str | None:
        if isinstance(pool, module.ThreadPool):
            return "it runs threads"
        return None if module.worker is loop else OWN_LOOP

    watch_pool_loop(patches, loop, "Pool", "outqueue", is_stdlib)
    list_when_made(kind, patches, obstacle, is_stdlib)

    @around(patches, kind, "_handle_workers")
    def handle_workers(stock: Any, *args: Any) -> None:
        try:
            stock(*args)
        finally:
            with shielded:
                if group := pools.get(args[in_handler]):
                    group.end()

    @around(patches, kind, "_maintain_pool")
    def maintain_pool(stock: Any, *args: Any) -> None:
        try:
            stock(*args)
        finally:
            with shielded:
                if group := pools.get(args[in_maintenance]):
                    _look(group)

    @around(patches, kind, "_guarded_task_generation")
    def generate_tasks(stock: Any, pool: Any, *args: Any) -> Any:
        tasks = stock(pool, *args)
        return _with_chunk_size(tasks, runners) if _group_of(pool) else tasks

    if is_stdlib:
        return

    @around(patches, kind, "_repopulate_pool")
    def start(stock: Any, pool: Any) -> Any:
        if patches.active and not isinstance(pool, module.ThreadPool):
            pool._processes = capped(pool._processes)
        return stock(pool)

    @around(patches, kind, "__exit__")
    def leave(stock: Any, pool: Any, error_type: Any, error: Any, trace: Any) -> Any:
        try:
            return stock(pool, error_type, error, trace)
        finally:
            # Datasets raises this by itself, when it sees a worker's pid change.
            if error_type is RuntimeError and (group := _group_of(pool)) and group.losses:
                with shielded:
                    from unstuck._watch import deaths

                    deaths.add_notes(error, group.losses)


def _group_of(pool: Any) -> Group | None:
    with shielded:
        return pools.get(vars(pool)["_outqueue"])
    return None


def _with_chunk_size(tasks: Iterator[Any], runners: tuple[object, ...]) -> Iterator[Any]:
    """Let a worker number its items, which it cannot in a job's first task and in a short last.

    The arguments of those go in a deque, whose `maxlen` is the size of a whole chunk. It unpacks
    like a tuple, and needs nothing of ours in the worker.
    """
    whole = 0
    for task in tasks:
        size = len(task[3][0][1]) if task[2] is runners[0] or task[2] is runners[1] else 1
        if size != whole:
            whole = whole or size
            task = *task[:3], collections.deque(task[3], max(whole, len(task[3]))), task[4]
        yield task
        del task


def _look(group: Group) -> None:
    """Stock has just reaped and replaced any worker that had ended, and says nothing of it."""
    if group.has_news():
        group.read_news()
    for member in group.members:
        if member.popen and member.popen.returncode is not None:
            break
    else:
        return
    from unstuck._ipc import slot
    from unstuck._watch import messages

    has_failed_to_start = any(loss.phase == slot.STARTING for loss in group.losses)
    for loss in group.new_losses():
        if loss.phase == slot.STARTING:
            if not has_failed_to_start:
                loss.tell(group.reporter, messages.STARTS_AGAIN)
            has_failed_to_start = True
        elif loss.note.is_reading:
            loss.tell(group.reporter, messages.QUEUE_LEFT_LOCKED)
        elif loss.phase == slot.IDLE or loss.note.is_datasets:
            loss.tell(group.reporter)
        else:
            may_be_locked = messages.QUEUE_MAY_BE_LOCKED * (loss.phase == slot.SENDING)
            loss.tell(group.reporter, messages.TASK_IS_LOST, may_be_locked)
