"""Watches torch's DataLoader, and whatever else is built on its iterators."""

from __future__ import annotations

import _thread
import os
import weakref
from time import perf_counter

from unstuck._watch import hooks
from unstuck._watch.adapters.common import UNKNOWN_VERSION, around, has, takes, tell
from unstuck._watch.adapters.process import watch_loop
from unstuck._watch.patches import Patches
from unstuck._watch.shield import shielded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from unstuck._watch.loader_group import LoaderGroup

_GROUP = "_unstuck_group"  # A weak reference would die before the iterator's __del__ has run.
_ARGUMENTS = (
    *("dataset_kind", "dataset", "index_queue", "data_queue", "auto_collation", "collate_fn"),
    *("drop_last", "base_seed", "init_fn", "num_workers"),
)
_making = _thread._local()
_groups: weakref.WeakSet[LoaderGroup] = weakref.WeakSet()


def patch_loader(module: Any, patches: Patches) -> None:
    kind: Any = getattr(module, "_MultiProcessingDataLoaderIter", None)
    inline: Any = getattr(module, "_SingleProcessDataLoaderIter", None)
    utils: Any = getattr(module, "_utils", None)
    is_known = (
        has(kind, "_next_data", "_next_index", "_reset", "_shutdown_workers")
        and has(inline, "_next_data")
        and has(utils, "worker", "fetch", "signal_handling")
        and has(utils.signal_handling, "_error_if_any_worker_fails")
        and takes(getattr(utils.worker, "_worker_loop", None), *_ARGUMENTS)
    )
    if os.environ.get("UNSTUCK_VERBOSE"):
        _list_loaders(module, patches, is_known)
    if is_known:
        watch_loop(patches, utils.worker._worker_loop, _group_for)
        _patch_iterator(kind, patches)
        _patch_inline(inline, patches)
        _patch_handler(utils.signal_handling, patches)
        _note_origins(module.DataLoader, patches)


def _group_for(arguments: dict[str, Any]) -> LoaderGroup | None:
    if (making := getattr(_making, "now", None)) is None:
        return None
    iterator, loader, began = making
    if _GROUP not in vars(iterator):
        from unstuck._watch.loader_group import LoaderGroup

        vars(iterator)[_GROUP] = group = LoaderGroup(loader, arguments, began, not hooks.has_engine)
        _groups.add(group)
    return vars(iterator)[_GROUP]  # type: ignore[no-any-return]


def _explained(stock: Any, iterator: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return stock(iterator, *args, **kwargs)
    except BaseException as error:
        with shielded:
            if group := vars(iterator).get(_GROUP):
                group.explain(error)
        raise


def _patch_iterator(kind: Any, patches: Patches) -> None:
    @around(patches, kind, "__init__")
    def init(stock: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        _making.now = iterator, loader, perf_counter()
        try:
            _explained(stock, iterator, loader, *args, **kwargs)
        finally:
            _making.now = None
        with shielded:
            if group := vars(iterator).get(_GROUP):
                group.begin_epoch(loader)

    @around(patches, kind, "_reset")
    def reset(stock: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        group = vars(iterator).get(_GROUP)
        if not (group and group.has_begun):  # The constructor calls this too.
            stock(iterator, loader, *args, **kwargs)
            return
        with shielded:
            group.prepare_next_epoch(loader)
        _explained(stock, iterator, loader, *args, **kwargs)
        with shielded:
            group.begin_epoch(loader)

    # Its globals may be gone, since __del__ calls it.
    @around(patches, kind, "_shutdown_workers")
    def shut_down(stock: Any, iterator: Any, key: str = _GROUP, shield: Any = shielded) -> None:
        if group := iterator.__dict__.get(key):
            with shield:
                group.before_shutdown()
        stock(iterator)
        if group:
            with shield:
                group.end()

    _follow_batches(kind, patches)


def _follow_batches(kind: Any, patches: Patches) -> None:
    """The iterator's group is a `LoaderGroup`, or with no workers an `InlineStats`."""

    @around(patches, kind, "_next_data")
    def next_data(stock: Any, iterator: Any) -> Any:
        if (group := vars(iterator).get(_GROUP)) is None:
            return stock(iterator)
        if group.stats:
            group.stats.begin_wait()
        batch = _explained(stock, iterator)
        with shielded:
            group.delivered()
        return batch

    if _is_measured():

        @around(patches, kind, "_next_index")
        def next_index(stock: Any, iterator: Any) -> Any:
            began, indices = perf_counter(), stock(iterator)
            with shielded:
                if (group := vars(iterator).get(_GROUP)) and group.stats:
                    return group.stats.drawn(indices, perf_counter() - began)
            return indices


def _is_measured() -> bool:
    return any(os.environ.get(f"UNSTUCK_{name}") for name in ("STATS", "PROFILE", "TRACE"))


def _patch_inline(kind: Any, patches: Patches) -> None:
    """With no workers there is only the sampler to check, and on request the time to measure."""

    @around(patches, kind, "__init__")
    def init(stock: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        stock(iterator, loader, *args, **kwargs)
        with shielded:
            from unstuck import _settings as settings
            from unstuck._loader import epochs

            epochs.check_sampler(loader, settings.reporter("DataLoader", None, None))
            if settings.profiles() or settings.setting("trace"):
                from unstuck._watch.loader_stats import InlineStats

                vars(iterator)[_GROUP] = InlineStats(loader, iterator)

    if _is_measured():
        _follow_batches(kind, patches)


def _patch_handler(signal_handling: Any, patches: Patches) -> None:
    """Torch's handler of SIGCHLD raises a death wherever the main thread happens to be."""

    @around(patches, signal_handling, "_error_if_any_worker_fails")
    def check(stock: Any) -> None:
        try:
            stock()
        except RuntimeError as error:
            with shielded:
                for group in list(_groups):
                    group.explain(error)
            raise


def _note_origins(loader_class: Any, patches: Patches) -> None:
    """The constructor sets this property. Wrapping the constructor would misplace its warnings."""
    stock = vars(loader_class).get("multiprocessing_context")

    def set_context(self: Any, context: Any) -> None:
        stock.fset(self, context)
        if vars(self).get("num_workers"):
            with shielded:
                from unstuck._loader.persistent import note_origin

                note_origin(self)

    if isinstance(stock, property):
        patches.set(loader_class, "multiprocessing_context", stock.setter(set_context))


def _list_loaders(module: Any, patches: Patches, is_known: bool) -> None:
    @around(patches, module._BaseDataLoaderIter, "__init__")
    def init(stock: Any, iterator: Any, loader: Any) -> None:
        home, obstacle = type(iterator).__module__, None
        if not is_known:
            obstacle = UNKNOWN_VERSION
        elif home != module.__name__:
            obstacle = "it has an iterator of its own"
        elif not loader.num_workers:
            obstacle = "it has no workers"
        elif module._utils.worker._worker_loop.__module__ != module._utils.worker.__name__:
            obstacle = "the program has changed torch's _worker_loop"
        # The engine lists what it runs, and what it leaves to torch's own iterators.
        if not (hooks.has_engine and (home == module.__name__ or home.startswith("unstuck."))):
            tell("DataLoader", type(loader), obstacle)
        stock(iterator, loader)
