"""Recognises an object again without keeping it, or anything that it holds, alive."""

from __future__ import annotations

import ctypes
import gc
import itertools
import weakref
from typing import Any

_MOST_PARTS = 64
_LONGEST_TEXT = 1024
_PLAIN = {type(None), bool, int, float, complex}


class Mark:
    """Tells whether an object is the one that was marked.

    Lists, dicts and the like take no weak reference, and a new one often gets the address of one
    that has died. They are known by their address and by a sample of what they hold.
    """

    __slots__ = ("_address", "_reference", "_sample", "may_mistake")

    def __init__(self, thing: object) -> None:
        self._address = id(thing)
        self._reference = weakref.ref(thing) if type(thing).__weakrefoffset__ else None
        self._sample = None if self._reference is not None else _sample(thing, _MOST_PARTS)
        # Whether it could take another object for this one, once that has died.
        self.may_mistake = self._reference is None and type(thing) not in _PLAIN

    def is_at(self, thing: object) -> bool:
        return id(thing) == self._address

    def is_of(self, thing: object) -> bool:
        if self._reference is not None:
            return self._reference() is thing and id(thing) == self._address
        return id(thing) == self._address and _sample(thing, _MOST_PARTS) == self._sample

    def __eq__(self, other: object) -> bool:
        """Marks of parts are equal if their object is the same, and still alive."""
        if not isinstance(other, Mark) or self._reference is None or other._reference is None:
            return NotImplemented
        return self._address == other._address and self._reference() is other._reference()


def _sample(thing: Any, most: int) -> object:
    """Plain data that stands for the object's contents. It calls no method of the user's."""
    kind = type(thing)
    if kind.__weakrefoffset__:
        return Mark(thing)
    if kind in _PLAIN:
        return kind, thing
    if kind is str or kind is bytes or kind is bytearray:
        return len(thing), thing[:: len(thing) // _LONGEST_TEXT + 1]
    if most < 1:
        return id(thing)
    size: object
    if issubclass(kind, dict):
        size = count = dict.__len__(thing)
        try:
            pairs = list(itertools.islice(dict.items(thing), most))
            pairs += itertools.islice(reversed(dict.items(thing)), most * (count > most))
        except RuntimeError:  # Another thread is changing it.
            pairs = []
        parts = [part for pair in pairs for part in pair]
        share = most // max(2, len(pairs))
    elif issubclass(kind, (list, tuple)):
        base: Any = list if issubclass(kind, list) else tuple
        size = count = base.__len__(thing)
        parts = base.__getitem__(thing, slice(None, None, count // most + 1))
        share = most // max(2, len(parts))
    else:  # A date or a number of numpy's holds its value in its own bytes.
        header = object.__basicsize__
        size = ctypes.string_at(id(thing) + header, max(0, kind.__basicsize__ - header))
        parts = gc.get_referents(thing)[:most]
        share = most // max(2, len(parts))
    return id(kind), size, [_sample(part, share) for part in parts]
