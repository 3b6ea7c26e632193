"""What can be told of an object from its type alone, without running any of its code."""

from __future__ import annotations

import _thread
import collections
import contextlib
import ctypes
import functools
import struct
import types
from collections.abc import Iterable, Iterator
from typing import Any

from unstuck._core.per_type import per_type

CONTAINERS: tuple[Any, ...] = (dict, list, tuple, collections.deque, set, frozenset)
_POINTER = struct.calcsize("P")
# A walk reads all that these hold, so a subclass hides only what it adds in native code.
_READABLE_BASES = (
    *(collections.OrderedDict, collections.defaultdict, *CONTAINERS),
    *(functools.partial, types.SimpleNamespace, BaseException, bytearray, str, bytes, int, float),
    *(types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, property, object),
)
# Native types whose instances never change, or hold nothing while they are not in use.
_STATELESS = {
    *("builtins.range", "builtins.slice", "builtins.ellipsis", "builtins.code", "re.Pattern"),
    *("builtins.getset_descriptor", "builtins.member_descriptor", "builtins.method_descriptor"),
    *("builtins.wrapper_descriptor", "builtins.classmethod_descriptor", "_abc._abc_data"),
    *("collections._tuplegetter", "_collections._tuplegetter", "_struct.Struct"),
    *("operator.itemgetter", "operator.attrgetter", "types.GenericAlias", "types.UnionType"),
    *("datetime.date", "datetime.time", "datetime.timedelta", "datetime.tzinfo", "decimal.Decimal"),
    *("numpy.generic", "numpy.dtype", "numpy.ufunc", "numpy._ArrayFunctionDispatcher"),
    *("torch.dtype", "torch.device", "torch.layout", "torch.memory_format", "pathlib.PurePath"),
}
_LOCKS = (_thread.LockType, _thread.RLock)

# Through type's own descriptors, since a metaclass may answer for its classes.
ancestors = vars(type)["__mro__"].__get__
members = vars(type)["__dict__"].__get__
name_of = vars(type)["__qualname__"].__get__


def package_of(kind: type) -> str:
    # ctypes caches its array types, and names each after the first module that asked for it.
    if vars(type)["__base__"].__get__(kind) is ctypes.Array:
        return "ctypes"
    try:
        module = vars(type)["__module__"].__get__(kind)
    except AttributeError:
        return ""
    return module.partition(".")[0] if type(module) is str else ""


def lineage(kind: type) -> set[str]:
    return {f"{package_of(base)}.{name_of(base)}" for base in ancestors(kind)}


@per_type
def container_base(kind: type) -> Any:
    """The built-in container that a type derives from, or None."""
    return next((base for base in CONTAINERS if issubclass(kind, base)), None)


@per_type
def is_native(kind: type) -> bool:
    """Whether its instances can hold state outside their attributes and items."""
    if issubclass(kind, _LOCKS) or lineage(kind) & _STATELESS:
        return False
    base = next(base for base in _READABLE_BASES if issubclass(kind, base))
    own = [members(ancestor) for ancestor in ancestors(kind) if not issubclass(base, ancestor)]
    pointers = len(slots(kind)) - len(slots(base))
    for name, offset in (("__dict__", "__dictoffset__"), ("__weakref__", "__weakrefoffset__")):
        was_added = any(name in namespace for namespace in own)
        size = _layout(kind, offset)
        pointers += size > 0 and not _layout(base, offset)
        pointers += size < 0 and was_added and bool(_layout(kind, "__itemsize__"))
    return _layout(kind, "__basicsize__") > _layout(base, "__basicsize__") + pointers * _POINTER


def _layout(kind: type, name: str) -> int:
    return int(vars(type)[name].__get__(kind))


def slots(kind: type) -> list[tuple[str, Any]]:
    found = (pair for at in _slotted(kind) for pair in members(ancestors(kind)[at]).items())
    return [(name, slot) for name, slot in found if type(slot) is types.MemberDescriptorType]


# These two give places among its ancestors, since a cached descriptor would keep its class alive.
@per_type
def _slotted(kind: type) -> list[int]:
    if "pathlib.PurePath" in lineage(kind):  # Its slots are caches, which fill as a path is used.
        return []
    bases = enumerate(ancestors(kind))
    return [at for at, base in bases if "__slots__" in members(base) or base is functools.partial]


@per_type
def _with_dictionary(kind: type) -> int | None:
    found = enumerate(members(base).get("__dict__") for base in ancestors(kind))
    native = (types.GetSetDescriptorType, types.MemberDescriptorType)
    return next((at for at, getter in found if issubclass(type(getter), native)), None)


def attributes(thing: object) -> dict[str, Any]:
    """Read its `__dict__` without `__getattr__` or a property, which may forward or load."""
    at = _with_dictionary(kind := type(thing))
    found = None if at is None else members(ancestors(kind)[at])["__dict__"].__get__(thing)
    return found if type(found) is dict else {}


def hides_its_attributes(kind: type) -> bool:
    """A class that defines `__dict__` itself, as proxies do, leaves no way to the real one."""
    return bool(_layout(kind, "__dictoffset__")) and _with_dictionary(kind) is None


def slot_values(thing: object, more: Iterable[tuple[str, Any]] = ()) -> Iterator[tuple[str, Any]]:
    """The name and value of each slot that is filled, and of `more` native members."""
    for name, getter in [*slots(type(thing)), *more]:
        with contextlib.suppress(AttributeError):
            yield name, getter.__get__(thing)


def held_by(thing: Any) -> list[Any]:
    """A container's values, or else an object's attributes."""
    if base := container_base(type(thing)):
        return list(dict.values(thing) if base is dict else base.__iter__(thing))
    return [*attributes(thing).values(), *(value for _, value in slot_values(thing))]


def dict_base(kind: type) -> Any:
    """Whose methods keep a dict's order: an OrderedDict has one of its own."""
    return collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict


def is_numpy_scalar(kind: type) -> bool:
    return package_of(kind) == "numpy" and "numpy.generic" in lineage(kind)
