"""Walks the state that some objects can reach: attributes, containers, closures and globals.

The walk is bounded, and looks at a fixed sample of a large container: touching every row of a big
dataset would take seconds, and after a fork it would copy them all.
"""

from __future__ import annotations

import functools
import io
import itertools
import logging
import sys
import threading
import types
from collections import deque
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from unstuck._core.per_type import per_type
from unstuck._os.stacks import origin
from unstuck._wire.payload import is_handle_type

SCALARS = (str, int, float, bool, type(None), bytes, complex)
# Not io.IOBase: asking an abstract class writes to all its subclasses, which a fork then copies.
FILE: type = io.IOBase.__mro__[1]
_WHOLE_CONTAINER = 48
_SAMPLED = 16
_OPAQUE = (logging.Logger, logging.Handler, threading.Thread, BaseProcess, FILE)
_GENERATORS = {"random.Random", "numpy.RandomState", "numpy.Generator", "torch.Generator"}


class Place(NamedTuple):
    """Where a value stands. `holder` is a dict, list, cell or object; None if it cannot be set."""

    path: str
    value: Any
    holder: Any
    key: Any
    role: str  # "root", "attribute", "element", or "shared": a global, cell or class attribute

    def set(self, value: object) -> None:
        if isinstance(self.holder, (dict, list)):
            self.holder[self.key] = value
        else:
            setattr(self.holder, self.key, value)


def is_users(thing: object) -> bool:
    """Whether a module, class or function was written by the user rather than installed."""
    if isinstance(thing, types.FunctionType):
        return origin(thing.__code__.co_filename) == "user"
    name = getattr(thing, "__module__", None) if isinstance(thing, type) else None
    attributes = _attributes(sys.modules.get(name) if name else thing)
    file = attributes.get("__file__")
    if isinstance(file, str):
        return origin(file) == "user"
    return attributes.get("__name__") in ("__main__", "__mp_main__")


def users_modules() -> dict[str, types.ModuleType]:
    modules = list(sys.modules.items())
    return {
        name: module
        for name, module in modules
        # torch has modules whose __file__ is a bare name, and which are not of this exact type.
        if type(module) is types.ModuleType and name != "__mp_main__" and is_users(module)
    }


def _lineage(kind: type) -> set[str]:
    return {f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__}


def is_generator(kind: type) -> bool:
    names = _lineage(kind)
    return bool(names & _GENERATORS) and "random.SystemRandom" not in names


@per_type
def family(kind: type) -> str:
    """What sort of leaf a type is: "generator", "array", "tensor", "handle", "opaque" or ""."""
    names = _lineage(kind)
    if is_generator(kind):
        return "generator"
    if "numpy.ndarray" in names:
        return "array"
    if "torch.Tensor" in names:
        return "tensor"
    if is_handle_type(kind) or any(name.startswith("multiprocessing.") for name in names):
        return "handle"
    ours = str(kind.__module__).startswith("unstuck.")
    return "opaque" if ours or issubclass(kind, _OPAQUE) else ""


class Survey:
    def __init__(
        self, roots: dict[str, object], budget: int = 2000, with_globals: bool = True
    ) -> None:
        self._with_globals = with_globals
        self.places = [Place(name, root, None, None, "root") for name, root in roots.items()]
        self.names: set[str] = set()  # every name that the user's code mentions
        self.complete = True
        seen: set[int] = set()
        self._shared: set[tuple[int, str]] = set()
        for place in self.places:  # breadth first, so the budget goes to what is near
            value = place.value
            if type(value) in SCALARS or id(value) in seen or family(type(value)):
                continue
            if len(self.places) > budget:
                self.complete = False
                break
            seen.add(id(value))
            try:
                self.places += self._members(place.path, value)
            except Exception:  # looking at an odd object must not cost the job
                self.complete = False

    def of_family(self, name: str) -> list[Place]:
        found = {id(p.value): p for p in reversed(self.places) if family(type(p.value)) == name}
        return list(reversed(found.values()))

    def _members(self, path: str, value: Any) -> Iterator[Place]:
        kind = type(value)
        if kind is types.FunctionType:
            yield from self._function_members(value)
        elif kind in (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod):
            for name in ("__self__", "__func__"):
                yield Place(f"{path}.{name}", getattr(value, name, None), None, None, "attribute")
        elif kind is property:
            yield Place(path + ".fget", value.fget, None, None, "attribute")
        elif issubclass(kind, types.ModuleType):
            if kind is types.ModuleType and is_users(value):
                yield from self._globals(vars(value), list(vars(value)))
        elif issubclass(kind, type):
            yield from self._class_members(value)
        else:
            yield from _elements(path, value)
            yield from _object_members(path, value)

    def _function_members(self, function: types.FunctionType) -> Iterator[Place]:
        name, code = function.__qualname__, function.__code__
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if variable != "__class__" and is_filled(cell):
                role = "shared" if is_users(function) else "attribute"
                yield Place(f"{name}.{variable}", cell.cell_contents, cell, "cell_contents", role)
        if is_users(function):
            mentioned = names_in(code)
            if function.__name__ != "__init__":
                self.names.update(mentioned)
                yield from self._globals(function.__globals__, mentioned)
            yield Place(f"{name}.__defaults__", function.__defaults__, None, None, "attribute")
            yield from _object_members(name, function)

    def _globals(self, namespace: dict[str, Any], names: Any) -> Iterator[Place]:
        module = namespace.get("__name__")
        prefix = "" if module in ("__main__", "__mp_main__") else f"{module}."
        for name in names if self._with_globals else ():
            key = id(namespace), name
            if name in namespace and not name.startswith("__") and key not in self._shared:
                self._shared.add(key)
                yield Place(prefix + name, namespace[name], namespace, name, "shared")

    def _class_members(self, kind: type) -> Iterator[Place]:
        if is_users(kind):
            for name, value in list(vars(kind).items()):
                if not name.startswith(("__", "_abc_")) or callable(value):
                    yield Place(f"{kind.__qualname__}.{name}", value, kind, name, "shared")
            for base in kind.__bases__:
                yield Place(base.__qualname__, base, None, None, "attribute")


def _attributes(thing: object) -> dict[str, Any]:
    try:  # never through __getattr__, which may forward or load
        found = object.__getattribute__(thing, "__dict__")
    except Exception:
        return {}
    return found if isinstance(found, dict) else {}


def _object_members(path: str, thing: Any) -> Iterator[Place]:
    kind, attributes = type(thing), _attributes(thing)
    for name, value in list(itertools.islice(attributes.items(), 500)):
        yield Place(f"{path}.{name}", value, attributes, name, "attribute")
    for name, member in _slots(kind):
        try:
            yield Place(f"{path}.{name}", member.__get__(thing), thing, name, "attribute")
        except AttributeError:
            continue
    if kind.__module__ != "builtins":
        yield Place(f"{path}.__class__", kind, None, None, "attribute")


@per_type
def _slots(kind: type) -> list[tuple[str, Any]]:
    bases = [b for b in kind.__mro__ if "__slots__" in vars(b) or b is functools.partial]
    members = (pair for base in bases for pair in vars(base).items())
    # The slots of pathlib's classes are caches, which fill as a path is used.
    lazy = any(base.__name__ == "PurePath" for base in kind.__mro__)
    return [] if lazy else [(n, m) for n, m in members if isinstance(m, types.MemberDescriptorType)]


def _elements(path: str, container: Any) -> Iterator[Place]:
    kind = type(container)
    if issubclass(kind, dict):
        most = _WHOLE_CONTAINER if dict.__len__(container) <= _WHOLE_CONTAINER else _SAMPLED
        for place, (key, value) in enumerate(list(itertools.islice(dict.items(container), most))):
            label = f"{key!r:.40}" if type(key) in SCALARS else f"#{place}"
            yield Place(f"{path}[{label}]", value, container, key, "element")
        return
    base: Any = next((b for b in (list, tuple, deque) if issubclass(kind, b)), None)
    if base:
        length = base.__len__(container)
        holder = container if base is list else None
        for index in range(0, length, 1 if length <= _WHOLE_CONTAINER else length // _SAMPLED):
            value = base.__getitem__(container, index)
            yield Place(f"{path}[{index}]", value, holder, index, "element")


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (names_in(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return tuple(dict.fromkeys(itertools.chain(code.co_names, *inner)))


def is_filled(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False
