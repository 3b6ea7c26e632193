"""What counts in the digest of a function or an item. Runs none of the user's code."""

from __future__ import annotations

import collections
import copyreg
import enum
import functools
import hashlib
import io
import logging
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Iterable
from typing import Any

from unstuck._core.per_type import per_type
from unstuck._inspect import generators, kinds
from unstuck._inspect.bytecode import ASKING, mentions
from unstuck._inspect.fingerprint import is_freed
from unstuck._inspect.walk import FILE, family, is_filled, is_users
from unstuck._map.resume.graph_digest import Contents, GraphDigest
from unstuck._map.resume.sources import unloaded_code
from unstuck._os.stacks import origin
from unstuck._shared_list import SharedList

_BUFFERS = io.BytesIO, io.StringIO
_LOCKS = type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Semaphore
_NOT_DATA = (*_LOCKS, logging.Logger, logging.Handler, type(os.environ))
_FOREIGN_NOT_DATA = {"loguru.Logger", "filelock.BaseFileLock"}
_WEAK = weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet
_CONTAINERS = collections.OrderedDict, *kinds.CONTAINERS
_METHODS = types.FunctionType, staticmethod, classmethod, property, functools.singledispatchmethod
_CLASS_CACHES = "_abc_", "_value2member_map_"
_PICKLING = {"__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__"}
_HOOKS = {*_PICKLING, "__getattr__", "__getattribute__", "__class__"}
_STATELESS = {"abc", "collections.abc", "typing"}
_IMPORT_DETAILS = {
    *vars(types.ModuleType("")),
    "__file__",
    "__cached__",
    "__path__",
    "__builtins__",
}
_CACHED = type(functools.cache(len))
_NUMBA = "py_func", "__wrapped__", "_dispatcher", "targetoptions", "locals"

CodeDigests = dict[object, tuple[object, bytes]]  # by ids, whose owner each entry keeps alive


class Inspection:
    """The digest of one thing. `known` keeps the digests of code from one item to the next.

    A thing that `is_pickled` anyway is asked for its state as pickle asks, which runs its methods.
    """

    def __init__(
        self,
        thing: object,
        known: CodeDigests | None = None,
        is_pickled: bool = False,
    ) -> None:
        self.unknown: set[str] = set()  # the types of what could not be looked into
        self.unfollowed: set[str] = set()  # ways to values that the digest may lack, such as eval
        self.files: set[str] = set()  # of the user's functions
        # These are the user's modules that it holds or imports, with the names that it may read.
        self.modules: dict[str, set[str]] = {}
        self.caches: dict[str, Any] = {}  # the user's cached functions, whose entries it leaves out
        self._known, self._is_pickled = known, is_pickled
        self.graph = GraphDigest(thing, self._contents)
        self.digest = self.graph.value
        if not self.graph.is_exact:
            self.unknown.add("set of like objects")

    def _contents(self, thing: Any) -> Contents:
        kind = type(thing)
        try:
            if kind is list or kind is tuple:
                return Contents(kind.__name__, tuple(thing))
            if kind is dict:
                return Contents("dict", (*thing, *thing.values()))
            return self._look(thing, kind)
        except (Exception, SystemExit):
            return self._unknown(kind)

    def _unknown(self, kind: type, parts: Iterable[Any] = ()) -> Contents:
        self.unknown.add(kind.__name__)
        return Contents("unknown", (kind, *parts))

    def _look(self, thing: Any, kind: type) -> Contents:
        if kind is set or kind is frozenset:
            return Contents(kind.__name__, tuple(thing), True)
        if kind is bytearray or kind is memoryview or kind is pickle.PickleBuffer:
            view = memoryview(thing)
            data = hashlib.sha256(view if view.c_contiguous else view.tobytes()).digest()
            return Contents((kind.__name__, view.format, view.shape, data))
        if kind is types.CodeType:
            counts = thing.co_argcount, thing.co_kwonlyargcount, thing.co_flags
            arguments = thing.co_varnames[: counts[0] + counts[1]]
            code = thing.co_code, getattr(thing, "co_exceptiontable", b"")
            return Contents((code, thing.co_names, arguments, counts), thing.co_consts)
        if kind is types.FunctionType:
            return self._function(thing)
        if issubclass(kind, type):
            return self._class(thing)
        if issubclass(kind, types.ModuleType):
            name = kinds.attributes(thing).get("__name__")
            if is_users(thing):
                self.modules.setdefault(str(name), set())
            return Contents(("module", _public(name)))
        if kind is types.MethodType:
            return Contents("method", (thing.__func__, thing.__self__))
        if kind is staticmethod or kind is classmethod:
            return Contents(kind.__name__, (thing.__func__,))
        if kind is property:
            return Contents("property", (thing.fget, thing.fset, thing.fdel))
        if kind is types.MappingProxyType:
            return Contents("mapping", (dict(thing),))
        if kind in _BUFFERS:
            return Contents((kind.__name__, thing.getvalue()))
        if kind is weakref.ref:
            return Contents("reference", (thing(),))
        if kind is functools.singledispatchmethod:
            return Contents("dispatch", (thing.dispatcher,))
        return self._object(thing, kind)

    def _function(self, function: types.FunctionType) -> Contents:
        code, attributes = function.__code__, vars(function)
        whose = origin(code.co_filename)
        # A singledispatch function counts by its registry, since its closure holds a cache.
        if whose == "stdlib" and "registry" in attributes:
            return Contents("dispatch", (attributes["registry"],))
        home = kinds.attributes(sys.modules.get(function.__module__))
        is_installed = whose != "user" and home.get(function.__name__) is function
        if is_installed and not is_users(sys.modules[function.__module__]):
            return Contents(("function", _public(function.__module__), function.__qualname__))
        cells = [c.cell_contents if is_filled(c) else None for c in function.__closure__ or ()]
        parts = [function.__defaults__, function.__kwdefaults__, *cells, *_pairs(attributes)]
        if whose == "user":
            self.files.add(code.co_filename)
            held = [*cells, *(function.__defaults__ or ())]
            if self._known is None or types.ModuleType in map(type, held):
                parts += self._globals(function, held)
            else:
                key = id(code), id(function.__globals__)
                if key not in self._known:
                    self._known[key] = function, Inspection(self._globals(function, [])).digest
                parts.append(self._known[key][1])
        return Contents(function.__qualname__, [None if whose == "unstuck" else code, *parts])

    def _globals(self, function: types.FunctionType, held: list[Any]) -> list[Any]:
        """Returns the globals that it reads, and what it mentions in the user's modules."""
        read, mentioned, _, _ = mentions(function.__code__)
        namespace = function.__globals__
        self._follow_imports(function.__code__, str(namespace.get("__package__")))
        parts = _flattened(module_values(namespace, read))
        if "argv" in mentioned and ("sys" in mentioned or any(part is sys for part in parts)):
            self.modules.setdefault("sys", set()).add("argv")
        waiting, seen = [*held, *parts], set()
        for value in waiting:
            if type(value) is types.ModuleType and id(value) not in seen and is_users(value):
                seen.add(id(value))
                asked = self.modules.setdefault(value.__name__, set())
                asked.update(["__name__"], ASKING.intersection(mentioned))
                more = _flattened(module_values(vars(value), mentioned))
                waiting += more
                parts += more
        return parts

    def _follow_imports(self, code: types.CodeType, package: str) -> None:
        """A module that only workers will import may read what the program has set in another."""
        waiting, seen = [(code, package)], set()
        for code, package in waiting:
            _, mentioned, imports, unfollowed = mentions(code)
            self.unfollowed.update(unfollowed)
            for name in imports:
                dots = len(name) - len(name.lstrip("."))
                parent = package.rsplit(".", dots - 1)[:1] if dots else []
                name = ".".join(filter(None, [*parent, name[dots:]]))
                for module in (name, *(f"{name}.{word}" for word in mentioned)):
                    if module in sys.modules and is_users(sys.modules[module]):
                        self.modules.setdefault(module, set()).update(mentioned)
                # An item is digested too often for a search of the disk.
                if name not in sys.modules and name not in seen and self._known is None:
                    seen.add(name)
                    waiting += unloaded_code(name)

    def _class(self, kind: type) -> Contents:
        if not _is_users_class(kind):
            return Contents(("class", _public(kind.__module__), kind.__qualname__))
        if self._known is not None:
            if id(kind) not in self._known:
                self._known[id(kind)] = kind, Inspection(kind).digest
            return Contents(self._known[id(kind)][1])
        parts = [type(kind), kind.__bases__]
        for name, member in list(vars(kind).items()):
            is_data = not name.startswith(("__", *_CLASS_CACHES))
            is_method = issubclass(type(member), _METHODS) or "__wrapped__" in kinds.attributes(
                member
            )
            # attrs writes a string's hash, which differs in every run, into __hash__.
            # Annotations, which are a function from Python 3.14 on, change no result.
            if (is_data or is_method) and name not in ("__hash__", "__annotate_func__"):
                parts += name, member
        return Contents(kind.__qualname__, parts)

    def _object(self, thing: Any, kind: type) -> Contents:
        how = _approach(kind)
        if self._is_pickled and how in ("attributes", "partly") and _steers_pickle(kind):
            how = "reduce"
        if how == "attributes":
            return Contents("object", (kind, *self._state(thing)))
        if how == "array":
            return _array(thing, kind)
        if how == "scalar":
            return Contents((repr(thing.dtype.descr), thing.tobytes()))
        if how == "tensor":
            return self._tensor(thing, kind)
        if how == "numba" and (found := _among(kinds.attributes(thing), _NUMBA)):
            return Contents("numba", (kind, *found.values()))
        if issubclass(kind, SharedList):
            return Contents("SharedList", (kind, thing._store.data))
        owner = thing.__self__ if kind is types.BuiltinMethodType else thing
        is_global = family(type(owner)) == "generator" and generators.is_global(owner)
        if how == "no data" or is_global or thing is sys.stdout or thing is sys.stderr:
            return Contents("no data")
        if how == "live":
            return self._unknown(kind)
        attributes = kinds.attributes(thing)
        # Reducing what holds a stream, as an HTTP response does, may read that stream.
        holds_stream = any(_is_stream(type(value)) for value in attributes.values())
        if how == "partly" or (holds_stream and not self._is_pickled):
            return self._unknown(kind, self._state(thing))
        try:
            reducer = copyreg.dispatch_table.get(kind)
            recipe = reducer(thing) if reducer else kind.__reduce_ex__(thing, 4)
        except Exception:
            return self._unknown(kind, self._state(thing) if _is_users_class(kind) else ())
        # A builtin or a cached function is reduced to its name.
        if isinstance(recipe, str):
            module = _public(getattr(thing, "__module__", None))
            if kind is _CACHED and is_users(attributes.get("__wrapped__")):
                self.caches[f"{module}.{recipe}"] = thing
            return Contents((module, recipe), (kind, attributes.get("__wrapped__")))
        members = [list(part or ()) for part in recipe[3:5]]
        return Contents("reduced", (kind, *recipe[:3], *members, attributes.get("__wrapped__")))

    def _state(self, thing: Any) -> list[Any]:
        kind = type(thing)
        if kinds.hides_its_attributes(kind):
            self.unknown.add(kind.__name__)
        values = kinds.attributes(thing).copy()
        # A Flag caches its inverse here.
        values.pop("_inverted_", None)
        # A value in a cached property may have been computed, which is no change, or assigned.
        for name in _cached_properties(kind) & values.keys() if self._known is None else ():
            self.unfollowed.add(f"cached_property {name}")
            del values[name]
        parts = _flattened(values) + [part for pair in kinds.slot_values(thing) for part in pair]
        container = kinds.container_base(kind)
        if container is dict:
            parts.append(list(kinds.dict_base(kind).items(thing)))
        elif container:
            parts.append(container(container.__iter__(thing)))
        return parts

    def _tensor(self, tensor: Any, kind: Any) -> Contents:
        torch = sys.modules["torch"]
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return self._unknown(kind)
        parts = kind, *_pairs(kinds.attributes(tensor))
        if kind is not torch.Tensor:
            tensor = torch.Tensor.as_subclass(tensor, torch.Tensor)
        tensor = tensor.detach()
        label = str(tensor.dtype), str(tensor.layout), tuple(tensor.shape)
        if tensor.is_sparse:
            return Contents(label, (*parts, tensor._indices(), tensor._values()))
        is_plain = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta)
        if not is_plain or is_freed(tensor):
            return self._unknown(kind, label)
        tensor = tensor.cpu().resolve_conj().resolve_neg()
        # NumPy lacks some of the short float types.
        if tensor.is_floating_point() and tensor.element_size() <= 2:
            tensor = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.int8)
        # NumPy makes it contiguous, since torch would start OpenMP's threads just before a fork.
        return Contents(label, (*parts, tensor.numpy()))


def _array(thing: Any, kind: type) -> Contents:
    numpy = sys.modules["numpy"]
    array = numpy.ndarray.view(thing, numpy.ndarray)
    label = str(array.dtype.descr if array.dtype.names else array.dtype.str), array.shape
    parts = [kind] if kind is numpy.memmap else [kind, *_pairs(kinds.attributes(thing))]
    if array.dtype.hasobject:
        return Contents(label, (*parts, array.tolist()))
    data = numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8)
    return Contents((label, hashlib.sha256(data).digest()), parts)


@per_type
def _approach(kind: type) -> str:
    """How to look into the instances of a class."""
    module, sort = str(kind.__module__), family(kind)
    if sort in ("array", "tensor"):
        return sort
    if module == "numpy" and kinds.is_numpy_scalar(kind) and kind.__name__ != "void":
        return "scalar"
    if module.startswith("numba."):
        return "numba"
    if issubclass(kind, _NOT_DATA) or module == "multiprocessing.synchronize":
        return "no data"
    if kinds.lineage(kind) & _FOREIGN_NOT_DATA:
        return "no data"
    # Other libraries' locks and loggers hold pids and times, which would pass for an edit.
    if kind.__name__.endswith(("Lock", "Logger")) and not _is_users_class(kind):
        return "live"
    if sort == "handle" or issubclass(kind, (FILE, threading.Thread, *_WEAK)):
        return "live"
    if _public(module) == "unstuck":
        return "attributes" if issubclass(kind, BaseException) else "live"
    if kind is functools.cached_property:
        return "attributes"
    own = [base for base in kind.__mro__ if _is_users_class(base)]
    others = [b for b in kind.__mro__[:-1] if not _is_users_class(b)]
    if own and issubclass(kind, enum.Enum):
        return "attributes"
    if own and all(base in _CONTAINERS or base.__module__ in _STATELESS for base in others):
        return "attributes"
    return "partly" if any(_HOOKS & vars(base).keys() for base in own) else "reduce"


@per_type
def _steers_pickle(kind: type) -> bool:
    return any(_PICKLING & vars(base).keys() for base in kind.__mro__ if _is_users_class(base))


def _is_stream(kind: type) -> bool:
    return issubclass(kind, FILE) and kind not in _BUFFERS


@per_type
def _is_users_class(kind: type) -> bool:
    if is_users(kind):
        return True
    # A class of no module comes from exec(), make_dataclass() or a file that was run by its path.
    home = sys.modules.get(kind.__module__)
    is_homeless = home is None or kind.__module__ in ("builtins", "types", "abc")
    is_python = any({"__weakref__", "__slots__"} & vars(base).keys() for base in kind.__mro__)
    return is_homeless and is_python and kinds.attributes(home).get(kind.__name__) is not kind


@per_type
def _cached_properties(kind: type) -> set[str]:
    members = [pair for base in kinds.ancestors(kind) for pair in kinds.members(base).items()]
    return {name for name, member in members if type(member) is functools.cached_property}


def module_values(namespace: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Leaves out what importing has set, which changes when the program is moved."""
    return _among(namespace, [name for name in names if name not in _IMPORT_DETAILS])


def _among(namespace: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: namespace[name] for name in names if name in namespace}


def _pairs(values: dict[str, Any]) -> list[Any]:
    return _flattened({n: v for n, v in values.items() if n[:2] != "__" or n == "__wrapped__"})


def _flattened(values: dict[str, Any]) -> list[Any]:
    return [part for pair in values.items() for part in pair]


def _public(module: object) -> str:
    """Our private modules may be renamed, and the main module has two names."""
    name = module if isinstance(module, str) else ""
    return "unstuck" if name.startswith("unstuck.") else name.replace("__mp_main__", "__main__")
