"""A table of what we know about users' objects, such as their loaders."""

from __future__ import annotations

import weakref
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class PerObject(Generic[_Value]):
    """An entry goes with its object. Keys count by identity, since hashing runs the user's code."""

    def __init__(self) -> None:
        self._values: dict[int, _Value] = {}

    def get(self, thing: object) -> _Value | None:
        return self._values.get(id(thing))

    def __setitem__(self, thing: object, value: _Value) -> None:
        """Raises TypeError if the object takes no weak reference, as a list does not."""
        if id(thing) not in self._values:
            weakref.finalize(thing, self._values.pop, id(thing), None).atexit = False
        self._values[id(thing)] = value

    def setdefault(self, thing: object, value: _Value) -> _Value:
        if id(thing) not in self._values:
            self[thing] = value
        return self._values[id(thing)]
