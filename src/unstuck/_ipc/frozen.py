"""Fixes an item as it is now, since its input may refill the same object for the next one."""

from __future__ import annotations

import functools
import io
import pickle
import sys
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from unstuck._ipc.payload import is_handle_type

FLAT = frozenset({str, bytes, int, float, bool, complex, type(None)})
_BY_REFERENCE = {
    types.FunctionType,
    types.CodeType,
    types.ModuleType,
    type(functools.cache(len)),
    io.TextIOWrapper,
}
_HOLD_DATA = {functools.partial, types.MethodType}
_FORKING_REDUCERS: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]


class Frozen:
    """Unpickles as the item. `kept` are the parts that are left to the pickler that sends it."""

    __slots__ = ("kept", "stream")

    def __init__(self, stream: bytes, kept: list[Any]) -> None:
        self.stream, self.kept = stream, kept

    def __reduce__(self) -> Any:
        return (_load, (self.stream, self.kept)) if self.kept else (pickle.loads, (self.stream,))


def _load(stream: bytes, kept: list[Any]) -> Any:
    return pickle.loads(stream, buffers=kept)


def _same(thing: object) -> object:
    return thing


def thaw(item: Any) -> Any:
    return _load(item.stream, item.kept) if type(item) is Frozen else item


def _is_plain_array(thing: Any) -> bool:
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    return type(thing) is array and not thing.dtype.hasobject


class Freezer(pickle.Pickler):
    """With `shares_tensors`, a tensor is not copied: torch shares it with the worker."""

    def __init__(self, shares_tensors: bool) -> None:
        self._written: list[Any] = []
        self._kept: list[Any] = []
        self._next: list[Any] = []
        self._shares_tensors = shares_tensors
        self.dispatch_table = cloudpickle.Pickler.dispatch_table
        add = self._written.append
        file = types.SimpleNamespace(write=lambda data: add(bytes(pickle.PickleBuffer(data).raw())))
        super().__init__(file, 5, buffer_callback=self._place)

    def freeze(self, item: Any) -> Any:
        """What can be sent in the item's place."""
        kind = type(item)
        if kind is tuple or kind is list:
            if FLAT.issuperset(map(type, item)):
                return item[:]
        elif kind is dict:
            if FLAT.issuperset(map(type, item.values())):
                return item.copy()
        elif _is_plain_array(item):
            return item.copy("A")
        try:
            self.dump(item)
            return Frozen(b"".join(self._written), self._kept)
        except Exception:
            # Sending it will fail too, and name the part at fault.
            return item
        finally:
            self._written.clear()
            self._kept, self._next, self.memo = [], [], {}

    def reducer_override(self, thing: Any) -> Any:
        if _is_plain_array(thing):
            thing = thing.copy("A")
        elif thing is _same or not self._is_kept(type(thing)):
            return NotImplemented
        # Unpickling puts whatever it is given, buffer or not, where an outside buffer stood.
        self._next.append(thing)
        return _same, (pickle.PickleBuffer(bytearray()),)

    def _is_kept(self, kind: type) -> bool:
        if kind in _BY_REFERENCE or issubclass(kind, type) or is_handle_type(kind):
            return True
        return self._shares_tensors and kind in _FORKING_REDUCERS and kind not in _HOLD_DATA

    def _place(self, buffer: pickle.PickleBuffer) -> bool:
        """True copies a real buffer into the stream."""
        if not self._next:
            return True
        self._kept.append(self._next.pop())
        return False
