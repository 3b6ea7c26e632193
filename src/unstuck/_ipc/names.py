"""Finds functions and classes again in the process that unpickles them."""

from __future__ import annotations

import functools
import importlib
import multiprocessing
import pickle
import sys
import types
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from unstuck import _compat

# Classes that were sent by value have a token, which both sides then use in their place.
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
unloaded: dict[str, Callable[[], type]] = {}
_minted: Counter[str] = Counter()
_held: list[type] = []


def module_name(name: str) -> str:
    return "__main__" if name == "__mp_main__" else name


def is_builtin(function: object) -> bool:
    """Whether it is a native function of a module, and no method of some object."""
    return type(function) is types.BuiltinFunctionType and issubclass(
        type(function.__self__), types.ModuleType
    )


def being_imported(module: object) -> bool:
    """Importing it again, as pickle does, would wait for a lock that its importer holds."""
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))


def is_at(module: str, qualname: str, thing: object) -> bool:
    try:
        return functools.reduce(getattr, qualname.split("."), sys.modules[module]) is thing
    except (KeyError, AttributeError):
        return False


def find(module: str, qualname: str) -> Any:
    return functools.reduce(getattr, qualname.split("."), find_module(module, importable=True))


def find_module(name: str, importable: bool) -> types.ModuleType:
    """A module that must not be imported here starts blank, and is filled by value."""
    if name not in sys.modules:
        if importable:
            return importlib.import_module(name)
        sys.modules[name] = types.ModuleType(name)
    return sys.modules[name]


def mint_token(kind: type) -> str:
    if kind not in tokens:
        # The depth keeps a worker's own tokens apart from its parent's.
        depth = len(getattr(multiprocessing.current_process(), "_identity", ()))
        name = f"{depth}:{kind.__module__}.{kind.__qualname__}"
        _minted[name] += 1
        _register(f"{name}#{_minted[name]}", kind)
    return tokens[kind]


def _register(token: str, kind: type) -> None:
    _classes[token], tokens[kind] = kind, token


def class_for(token: str) -> type:
    load = unloaded.pop(token, None)
    if load and token not in _classes:
        _held.append(load())
        _register(token, _held[-1])
    return _classes[token]


def was_received(kind: type) -> bool:
    return any(kind is held for held in _held)


def forget_received_classes() -> None:
    unloaded.clear()
    while _held:
        _classes.pop(tokens.pop(_held.pop(), ""), None)


def inherited_class(qualname: str, identity: memoryview) -> type:
    """A worker's local class: ours if it was made before the fork, or else a copy."""
    address, copy = pickle.loads(identity)
    kind = _found.get((qualname, address))
    if kind is None:
        kind = _search(qualname, address)
        if kind is None and not copy:
            raise pickle.UnpicklingError(f"the class {qualname} exists only in the worker")
        _found[qualname, address] = kind = kind or pickle.loads(copy)
    return kind


_found: weakref.WeakValueDictionary[tuple[str, int], type] = weakref.WeakValueDictionary()


def _search(qualname: str, address: int) -> type | None:
    seen, waiting = set(), [object]
    while waiting:
        kind = waiting.pop()
        if id(kind) == address:
            return kind if kind.__qualname__ == qualname else None
        if id(kind) not in seen:
            seen.add(id(kind))
            waiting += type.__subclasses__(kind)
    return None


_compat.keep_old_names(__name__)
