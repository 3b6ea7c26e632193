"""Tells whether Lightning's Trainer drives a loader, which changes what an epoch's end means."""

from __future__ import annotations

import gc
import sys

from unstuck._inspect.walk import ObjectWalk

_MODULES = ("lightning.pytorch.utilities", "pytorch_lightning.utilities")


def is_driven_by_trainer(loader: object) -> bool:
    """A Trainer keeps its loaders in a CombinedLoader. Fabric leaves the loop to the user."""
    kinds = tuple(
        filter(None, (getattr(sys.modules.get(m), "CombinedLoader", None) for m in _MODULES))
    )
    holders = (
        [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)] if kinds else []
    )
    held = ObjectWalk({"loaders": [getattr(holder, "flattened", None) for holder in holders]})
    return any(ref.value is loader for ref in held.references)
