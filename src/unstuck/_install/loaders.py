"""Runs torch's DataLoader, its subclasses and fastai's loader on our engine."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from unstuck._core.per_object import PerObject
from unstuck._watch.adapters.common import tell
from unstuck._watch.patches import Patches

if TYPE_CHECKING:
    from unstuck._loader.history import LoaderHistory

_PRIVATE = "unstuck._loader.private"
# Histories are not stored on the loaders, so that a pickled loader can be loaded without unstuck.
_histories: PerObject[LoaderHistory] = PerObject()


def load_private(torch: Any, patches: Patches) -> None:
    if hasattr(torch, "Tensor"):  # A module of the user's may be named torch too.
        importlib.import_module(_PRIVATE)


def patch_loader(private: Any, patches: Patches) -> None:
    loader_class = private.DataLoader
    if private.MISSING:
        patches.set(loader_class, "__iter__", _warning_first(loader_class.__iter__, private))
        return
    private.route_iterators(patches.set, functools.partial(_iterator, patches))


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
    from unstuck._loader import private
    from unstuck._loader.history import LoaderHistory
    from unstuck._loader.loader import iterator_for, why_left_to_stock
    from unstuck._loader.options import options_of

    options = options_of(loader, own=False)
    obstacle = why_left_to_stock(loader, options)
    if not obstacle and (name := private.unknown_argument(loader)):
        obstacle = f"this release of unstuck does not know its argument {name}"
    if not obstacle and (name := private.patched_part()):
        obstacle = f"the program has changed torch's {name}"
    if loader.num_workers:
        obstacle = obstacle or obstacles.in_context(loader.multiprocessing_context)
    tell("DataLoader", type(loader), obstacle, "taken over")
    if obstacle:
        return stock(loader)
    return iterator_for(loader, options, _histories.setdefault(loader, LoaderHistory()))


def _warning_first(iterate: Callable[[Any], Any], private: Any) -> Callable[[Any], Any]:
    @functools.wraps(iterate)
    def warning(loader: Any) -> Any:
        if loader.num_workers:
            private.warn_of_unknown_torch()
        return iterate(loader)

    return warning
