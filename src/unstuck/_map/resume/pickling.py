"""Pickles results for a resume file, with none of our private names."""

from __future__ import annotations

import io
import pickle
import pkgutil
import sys
from typing import Any

import cloudpickle

from unstuck._shared_list import SharedList


def _by_public_name(thing: Any) -> Any:
    if type(thing) is SharedList:
        return SharedList, (list(thing),)
    name = thing.__name__ if isinstance(thing, type) else ""
    is_ours = name and str(thing.__module__).startswith("unstuck._")
    if is_ours and getattr(sys.modules["unstuck"], name, None) is thing:
        return pkgutil.resolve_name, (f"unstuck:{name}",)
    return NotImplemented


class _ByName(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        return _by_public_name(thing)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        recipe = _by_public_name(thing)
        return super().reducer_override(thing) if recipe is NotImplemented else recipe


def dumps(results: object) -> bytes:
    try:
        _ByName(file := io.BytesIO(), 4).dump(results)
    except Exception:
        _ByValue(file := io.BytesIO(), 4).dump(results)
    return file.getvalue()
