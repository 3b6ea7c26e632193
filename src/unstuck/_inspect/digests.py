"""The digests that 0.1.0 stored: of a loader's indices, and in resume files of format 1.

Their values must never change. A pickle would not do: it depends on the order of sets and on which
equal objects are identical.
"""

from __future__ import annotations

import copyreg
import hashlib
import marshal
import pickle
import types
from typing import Any

from unstuck import _compat
from unstuck._inspect.bytecode import names_in
from unstuck._inspect.fingerprint import is_freed
from unstuck._inspect.generators import is_global
from unstuck._inspect.walk import SCALARS, family, is_filled, is_users

_FLAT = {str, bytes, int, float, bool, type(None)}


def digest_of(thing: object) -> bytes:
    """Raises where it would take exponential time, or crash."""
    digester = _Digester(_CountingVisits())
    digester.add(thing)
    return digester.hash.digest()[:16]


class _CountingVisits(dict[int, int]):
    def __init__(self) -> None:
        self._visits, self._seen = 0, set[int]()

    def __setitem__(self, key: int, depth: int) -> None:
        self._visits += 1
        self._seen.add(key)
        if self._visits > 300_000 + 100 * len(self._seen):
            raise OverflowError
        super().__setitem__(key, depth)


class _Digester:
    def __init__(self, open_: _CountingVisits) -> None:
        self.hash = hashlib.sha256()
        # These are being digested, by depth, so meeting one again is a cycle.
        self._open = open_
        self._code_seen: dict[int, object] = {}

    def _word(self, *parts: Any) -> None:
        self.hash.update(marshal.dumps(parts, 2))  # version 2 does not look at identity

    def add(self, thing: Any) -> None:
        kind = type(thing)
        if kind in SCALARS or (kind in (list, tuple) and set(map(type, thing)) <= _FLAT):
            self._word(thing)
        elif id(thing) in self._open:
            self._word("cycle", self._open[id(thing)])
        else:
            self._open[id(thing)] = len(self._open)
            try:
                self._add_compound(thing, kind)
            finally:
                del self._open[id(thing)]

    def _add_all(self, label: str, things: Any) -> None:
        self._word(label)
        for thing in things:
            self.add(thing)
        self._word("end")

    def _add_compound(self, thing: Any, kind: type) -> None:
        if kind in (list, tuple):
            self._add_all(kind.__name__, thing)
        elif kind is dict:
            self._add_all("dict", (list(thing), list(thing.values())))
        elif isinstance(thing, (set, frozenset)):
            members = []
            for member in thing:
                inner = _Digester(self._open)
                inner.add(member)
                members.append(inner.hash.digest())
            self._word(kind.__name__, sorted(members))
        elif kind in (bytearray, memoryview, pickle.PickleBuffer):
            self._word(kind.__name__, memoryview(thing).nbytes)
            self.hash.update(pickle.PickleBuffer(thing).raw())
        elif kind is types.CodeType:
            self._word(thing.co_code, thing.co_names, getattr(thing, "co_exceptiontable", b""))
            self._word(thing.co_varnames[: thing.co_argcount + thing.co_kwonlyargcount])
            self._add_all("constants", thing.co_consts)
        elif isinstance(thing, (types.FunctionType, type, types.ModuleType)):
            self._add_code(thing)
        elif isinstance(thing, (types.MethodType, staticmethod, classmethod)):
            self._add_all("method", (thing.__func__, getattr(thing, "__self__", None)))
        elif kind is property:
            self.add(thing.fget)
        else:
            self._add_object(thing, kind)

    def _add_code(self, thing: Any) -> None:
        self._word(getattr(thing, "__qualname__", thing.__name__))
        if id(thing) in self._code_seen:
            return
        self._code_seen[id(thing)] = thing
        if isinstance(thing, types.FunctionType):
            cells = [cell for cell in thing.__closure__ or () if is_filled(cell)]
            parts = thing.__code__, thing.__defaults__, thing.__kwdefaults__
            self._add_all("function", (*parts, *(cell.cell_contents for cell in cells)))
            if is_users(thing):
                self._add_globals(thing.__globals__, names_in(thing.__code__))
        elif isinstance(thing, type) and is_users(thing):
            members = {
                name: member
                for name, member in vars(thing).items()
                if not name.startswith(("__", "_abc_")) or isinstance(member, types.FunctionType)
            }
            self._add_all("class", (members, thing.__bases__))
        elif isinstance(thing, type):
            self._word(_compat.old_module_of(thing))

    def _add_globals(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        for name in names:
            if name in namespace and not name.startswith("__"):
                value = namespace[name]
                self.add(value)
                is_own_module = isinstance(value, types.ModuleType) and is_users(value)
                if is_own_module and id(vars(value)) not in self._open:
                    self._open[id(vars(value))] = len(self._open)
                    self._add_globals(vars(value), names)
                    del self._open[id(vars(value))]

    def _add_object(self, thing: Any, kind: type) -> None:
        self.add(kind)
        if family(kind) == "tensor" and not thing.is_sparse:
            import torch

            if is_freed(thing):
                raise ValueError("the tensor has been freed")
            plain = thing.detach().cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8)
            self._add_all("tensor", (str(thing.dtype), tuple(thing.shape), plain.numpy()))
            return
        if hasattr(thing, "__wrapped__") and callable(thing):
            self.add(thing.__wrapped__)
        owner = getattr(thing, "__self__", thing) if kind is types.BuiltinMethodType else thing
        is_live = family(kind) == "handle" and not kind.__module__.startswith("unstuck.")
        is_shared = family(type(owner)) == "generator" and is_global(owner)
        if is_live or is_shared or kind.__name__ == "_Environ":
            # These differ in every run.
            return
        try:
            reducer = copyreg.dispatch_table.get(kind)
            recipe = reducer(thing) if reducer else thing.__reduce_ex__(5)
        except Exception:
            # Of a lock or a file, only the type and the attributes can be seen.
            recipe = (getattr(thing, "__dict__", None),) if is_users(kind) else ()
        if isinstance(recipe, str):
            self._word(recipe)
        else:
            self._add_all("object", (*recipe[:3], *(list(part or ()) for part in recipe[3:5])))
