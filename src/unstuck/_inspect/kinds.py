"""What can be told of an object from its type alone, without running any of its code."""

from __future__ import annotations

import _thread
import collections
import ctypes
import functools
import struct
import types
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


@per_type
def slots(kind: type) -> list[tuple[str, Any]]:
    bases = [b for b in ancestors(kind) if "__slots__" in members(b) or b is functools.partial]
    found = (pair for base in bases for pair in members(base).items())
    # The slots of pathlib's classes are caches, which fill as a path is used.
    is_path = "pathlib.PurePath" in lineage(kind)
    return [] if is_path else [(n, m) for n, m in found if type(m) is types.MemberDescriptorType]


@per_type
def _dictionary_of(kind: type) -> Any:
    found = (members(base).get("__dict__") for base in ancestors(kind))
    native = (types.GetSetDescriptorType, types.MemberDescriptorType)
    return next((getter for getter in found if issubclass(type(getter), native)), None)


def attributes(thing: object) -> dict[str, Any]:
    """Read its `__dict__` without `__getattr__` or a property, which may forward or load."""
    getter = _dictionary_of(type(thing))
    found = getter.__get__(thing) if getter else None
    return found if type(found) is dict else {}


def hides_its_attributes(kind: type) -> bool:
    """A class that defines `__dict__` itself, as proxies do, leaves no way to the real one."""
    return bool(_layout(kind, "__dictoffset__")) and not _dictionary_of(kind)
