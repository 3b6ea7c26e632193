"""Reads a table or an image through its pickle, which leaves out its library's caches."""

from __future__ import annotations

import pickle
import sys
import types
import zlib
from collections.abc import Callable
from typing import Any

from unstuck._inspect import kinds

# Their code keeps no state of its own, and their objects pickle all that they hold.
PACKAGES = {"pandas", "pyarrow", "datasets", "tokenizers"}
_PICKLED_PACKAGES = {*PACKAGES, *sys.stdlib_module_names, "numpy"}
_MOST_BYTES = 1 << 29


def is_table(kind: type) -> bool:
    package, name = kinds.package_of(kind), kinds.name_of(kind)
    if package == "datasets":  # Its streams keep a position.
        return bool(name == "Dataset")
    # An image that is still a file would be loaded by being pickled.
    return package in PACKAGES or (package, name) == ("PIL", "Image")


class Contents(pickle.Pickler):
    """The checksum of a table, and the `parts` in it that are left for a walk, such as a transform.

    Those are whatever `is_apart`, and all that comes from another package. Raises if it is too
    large, or cannot be pickled.
    """

    def __init__(self, table: object, is_apart: Callable[[Any], bool]) -> None:
        self.parts: dict[int, tuple[int, Any]] = {}  # a number and the part, by its id
        self._is_apart, self._sink = is_apart, _Checksum()
        super().__init__(self._sink, 5)
        self.fast = True  # With a memo, the bytes would depend on which equal objects are one.
        self.dump(table)
        self.checksum = self._sink.value

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is types.FunctionType or kinds.name_of(kind) == "cython_function_or_method":
            package = str(thing.__globals__.get("__name__")).partition(".")[0]
        else:
            package = kinds.package_of(thing if issubclass(kind, type) else kind)
        is_known = package in _PICKLED_PACKAGES or is_table(thing if kind is type else kind)
        if is_known and not self._is_apart(thing):
            return _without_cache(thing) if kinds.package_of(kind) == "pandas" else NotImplemented
        self.parts.setdefault(id(thing), (len(self.parts), thing))
        return int, (self.parts[id(thing)][0],)


def _without_cache(thing: Any) -> Any:
    """Some of pandas's objects do pickle the answers that they have remembered."""
    recipe = thing.__reduce_ex__(5)
    if type(recipe) is str:
        return recipe
    maker, arguments, state = (*recipe, None)[:3]
    parts = [
        {name: value for name, value in part.items() if name != "_cache"}
        if type(part) is dict
        else part
        for part in (state if type(state) is tuple else [state])
    ]
    # An object that has remembered nothing yet may have no dictionary.
    parts = [part for part in parts if part is not None and (type(part) is not dict or part)]
    return maker, arguments, parts, *recipe[3:]


class _Checksum:
    def __init__(self) -> None:
        self.value = self._size = 0

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self._size += len(view)
        if self._size > _MOST_BYTES:
            raise OverflowError
        self.value = zlib.crc32(view, self.value)
