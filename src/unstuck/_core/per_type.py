"""A cache for what is worked out once for each type."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

_Answer = TypeVar("_Answer")


def per_type(function: Callable[[type], _Answer]) -> Callable[[type], _Answer]:
    """Cache `function` for as long as the type lives. An answer must not refer to the type.

    The key is its id, since a metaclass can make its classes unhashable.
    """
    known: dict[int, tuple[object, _Answer]] = {}

    @functools.wraps(function)
    def cached(kind: type) -> _Answer:
        entry = known.get(id(kind))
        if entry is None:
            forget = functools.partial(known.pop, id(kind))
            entry = known[id(kind)] = weakref.ref(kind, forget), function(kind)
        return entry[1]

    return cached
