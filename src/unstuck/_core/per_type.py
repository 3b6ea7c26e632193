"""A cache for what is worked out once for each type."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

_Answer = TypeVar("_Answer")
_MOST = 4096


def per_type(function: Callable[[type], _Answer]) -> Callable[[type], _Answer]:
    """Cache `function` by the type's id, since a metaclass can make its classes unhashable."""
    known: dict[int, tuple[type, _Answer]] = {}

    @functools.wraps(function)
    def cached(kind: type) -> _Answer:
        entry = known.get(id(kind))
        if entry is None:
            if len(known) >= _MOST:
                known.clear()
            entry = known[id(kind)] = kind, function(kind)
        return entry[1]

    return cached
