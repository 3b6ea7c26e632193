"""Watches ProcessPoolExecutor, and loky's executors, one of which is joblib's default backend."""

from __future__ import annotations

import functools
import sys
import types
import weakref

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
from unstuck._watch.hooks import FIRST_ITEM
from unstuck._watch.patches import Patches
from unstuck._watch.shield import shielded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # of each map's items


def patch_executor(module: Any, patches: Patches) -> None:
    if not _watch_workers(module, patches, is_stdlib=True):
        return

    # The error goes to every future as soon as it is made, so it must get its notes then. Loky's
    # errors derive from this one.
    @around(patches, module.BrokenProcessPool, "__init__")
    def init(stock: Any, error: BaseException, /, *args: Any, **kwargs: Any) -> None:
        stock(error, *args, **kwargs)
        with shielded:
            maker = sys._getframe(2)
            if "_process_worker" in maker.f_globals:
                _explain(error, vars(maker.f_locals["self"]))


def _explain(error: BaseException, owner: dict[str, Any]) -> None:
    """`owner` has the attributes of the executor, or of its manager thread."""
    queue = owner.get("result_queue") or owner.get("_result_queue")
    if queue is None or (group := pools.get(queue)) is None:
        return
    from unstuck._watch import deaths

    # Once the executor is broken it ends the other workers, and that is no news.
    if not group.losses:
        is_unseen = not (owner.get("pending_work_items") or owner.get("_pending_work_items"))
        group.await_death()
        for loss in group.new_losses():
            loss.tell(group.reporter, shown=is_unseen or not deaths.SHOWS_NOTES)
        group.end()
    deaths.add_notes(error, group.losses)


def _watch_workers(module: Any, patches: Patches, is_stdlib: bool) -> bool:
    """Returns False for a version that we do not know."""
    manager_class: Any = getattr(module, "_ExecutorManagerThread", None)
    is_known = (
        has(module, "_process_worker", "_process_chunk", "_CallItem", "BrokenProcessPool")
        and has(manager_class, "add_call_item_to_queue")
        and takes(module._process_worker, "call_queue", "result_queue", "initializer")
        and takes(module._CallItem.__init__, "work_id", "fn", "args")
    )
    kind = getattr(module, "ProcessPoolExecutor", None)
    if not is_known:
        list_when_made(kind, patches, lambda _: UNKNOWN_VERSION, is_stdlib)
        return False
    loop = module._process_worker
    list_when_made(
        kind, patches, lambda _: None if module._process_worker is loop else OWN_LOOP, is_stdlib
    )
    watch_pool_loop(patches, loop, "ProcessPoolExecutor", "result_queue", is_stdlib)
    run_chunk, make_call = module._process_chunk, module._CallItem.__init__
    add_calls = manager_class.add_call_item_to_queue

    # These two run with each task, and so do without around().

    @functools.wraps(make_call)
    def number_call(call: Any, *args: Any, **kwargs: Any) -> None:
        make_call(call, *args, **kwargs)
        function = call.fn
        if type(function) is functools.partial and function.func is run_chunk:
            first = vars(call)[FIRST_ITEM] = _counts.get(function, 0)
            _counts[function] = first + len(call.args[0])
        elif type(function).__name__ == "BatchedCalls":
            vars(call)[FIRST_ITEM] = vars(function).get(FIRST_ITEM, -1)

    @functools.wraps(add_calls)
    def read_news_and_add_calls(manager: Any) -> Any:
        if (group := pools.get(manager.result_queue)) and group.has_news():
            with shielded:
                group.read_news()
        return add_calls(manager)

    patches.set(module._CallItem, "__init__", number_call)
    patches.set(manager_class, "add_call_item_to_queue", read_news_and_add_calls)

    @around(patches, manager_class, "run")
    def run(stock: Any, manager: Any) -> None:
        try:
            stock(manager)
        finally:
            with shielded:
                if group := pools.get(manager.result_queue):
                    group.end()

    return True


def patch_loky(module: Any, patches: Patches) -> None:
    if not _watch_workers(module, patches, is_stdlib=False):
        return

    @around(patches, module.ProcessPoolExecutor, "__init__")
    def init(stock: Any, executor: Any, /, *args: Any, **kwargs: Any) -> None:
        stock(executor, *args, **kwargs)
        if not patches.active:
            return
        with shielded:
            executor._max_workers = capped(executor._max_workers)
            _note_sent_code(patches)
            kind = type(executor)
            if hasattr(kind, "_resize") and not hasattr(kind._resize, "__wrapped__"):
                around(patches, kind, "_resize")(_resize)


def _resize(stock: Any, executor: Any, max_workers: int | None) -> None:
    stock(executor, max_workers and capped(max_workers))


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


def patch_joblib(module: Any, patches: Patches) -> None:
    if not has(getattr(module, "Parallel", None), "_dispatch"):
        return

    @around(patches, module.Parallel, "_dispatch")
    def dispatch(stock: Any, parallel: Any, batch: Any) -> Any:
        with shielded:  # A batch is pickled without its attributes.
            vars(batch)[FIRST_ITEM] = parallel.n_dispatched_tasks
        return stock(parallel, batch)


def offer_joblib_backend(joblib: Any, patches: Patches) -> None:
    """Let a program choose `backend="unstuck"`. Nothing changes for one that does not."""
    # A module of the user's may be named joblib too.
    backends = getattr(getattr(joblib, "parallel", None), "BACKENDS", None)
    if backends is None or "unstuck" in backends:
        return
    # A distinct object lets uninstall() leave a backend that the program has registered.
    offered = functools.partial(make_joblib_backend)
    joblib.register_parallel_backend("unstuck", offered)
    patches.on_undo(lambda: backends.get("unstuck") is offered and backends.pop("unstuck"))


def make_joblib_backend(**options: Any) -> Any:
    from unstuck._pools.joblib_backend import Backend

    return Backend(**options)
