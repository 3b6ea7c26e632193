"""Runs torch's DataLoader, its subclasses and fastai's loader on our engine."""

from __future__ import annotations

import functools
import importlib
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from unstuck._install.patches import Patches

if TYPE_CHECKING:
    from unstuck._loader.history import LoaderHistory

_PRIVATE = "unstuck._loader.private"
# Histories are not stored on the loaders, so that a pickled loader can be loaded without unstuck.
_histories: weakref.WeakKeyDictionary[Any, LoaderHistory] = weakref.WeakKeyDictionary()


def load_private(torch: Any, patches: Patches) -> None:
    if hasattr(torch, "Tensor"):  # A module of the user's may be named torch too.
        importlib.import_module(_PRIVATE)


def patch_loader(private: Any, patches: Patches) -> None:
    loader_class = private.DataLoader
    if private.MISSING:
        patches.set(loader_class, "__iter__", _warning_first(loader_class.__iter__, private))
        return
    private.route_iterators(patches.set, functools.partial(_iterator, patches))
    _note_origins(loader_class, patches)
    if os.environ.get("UNSTUCK_VERBOSE"):
        private.watch_foreign_iterators(patches.set, _note_foreign)


def _note_origins(loader_class: Any, patches: Patches) -> None:
    """The constructor sets this property. Wrapping the constructor would misplace its warnings."""
    stock = vars(loader_class).get("multiprocessing_context")

    def set_context(self: Any, context: Any) -> None:
        stock.fset(self, context)
        if vars(self).get("num_workers"):
            from unstuck._loader.persistent import note_origin

            note_origin(self)

    if isinstance(stock, property):
        patches.set(loader_class, "multiprocessing_context", stock.setter(set_context))


def patch_fastai(module: Any, patches: Patches) -> None:
    """Fastai's loader is no subclass of torch's: it picks torch's iterators from a tuple."""
    private = importlib.import_module(_PRIVATE)
    if not private.MISSING and len(getattr(module, "_loaders", ())) == 2:
        routed = [functools.partial(_iterator, patches, stock) for stock in module._loaders]
        patches.set(module, "_loaders", tuple(routed))


def _iterator(patches: Patches, stock: Callable[[Any], Any], loader: Any) -> Any:
    if not patches.active:
        return stock(loader)
    from unstuck._install import obstacles
    from unstuck._loader import epochs
    from unstuck._loader.loader import iterator_for, why_left_to_stock
    from unstuck._loader.options import options_of

    options = options_of(loader, own=False)
    obstacle = why_left_to_stock(loader, options)
    if loader.num_workers:
        obstacle = obstacle or obstacles.in_context(loader.multiprocessing_context)
    obstacles.tell("DataLoader", type(loader), obstacle)
    if obstacle:
        epochs.check_sampler(loader, options.reporter)
    return stock(loader) if obstacle else iterator_for(loader, options, _history(loader))


def _history(loader: Any) -> LoaderHistory:
    from unstuck._loader.history import LoaderHistory

    try:
        return _histories.setdefault(loader, LoaderHistory())
    except TypeError:  # This subclass cannot be hashed.
        return LoaderHistory()


def _warning_first(iterate: Callable[[Any], Any], private: Any) -> Callable[[Any], Any]:
    @functools.wraps(iterate)
    def warning(loader: Any) -> Any:
        if loader.num_workers:
            private.warn_of_unknown_torch()
        return iterate(loader)

    return warning


def _note_foreign(loader: Any) -> None:
    from unstuck._install import obstacles

    obstacles.tell("DataLoader", type(loader), "it has an iterator of its own")
