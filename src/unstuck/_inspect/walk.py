"""Walks the state that some objects can reach: attributes, containers, closures and globals.

The walk is bounded: touching every row of a big dataset would take seconds, and after a fork it
would copy them all. It lists what it has not seen, runs none of the user's code, and never raises.
"""

from __future__ import annotations

import gc
import io
import itertools
import logging
import os
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from unstuck._core.per_type import per_type
from unstuck._inspect import kinds, tables
from unstuck._inspect.bytecode import ASKING, asked_for, globals_in, has_import, names_in
from unstuck._inspect.kinds import attributes, name_of
from unstuck._ipc.payload import is_handle_type
from unstuck._os.stacks import origin

SCALARS = (str, int, float, bool, type(None), bytes, complex)
# Not io.IOBase: asking an abstract class writes to all its subclasses, which a fork then copies.
FILE: type = io.IOBase.__mro__[1]
TOO_LARGE = "is too large to check"
SMALL_CONTAINER = 48
_SAMPLED = 16
_REFERENCES_PER_ROW = 4
_OPAQUE = (logging.Logger, logging.Handler, threading.Thread, BaseProcess, FILE)
_GENERATORS = {"random.Random", "numpy.RandomState", "numpy.Generator", "torch.Generator"}
# Types are compared by id, since a metaclass may define equality.
_SCALAR_IDS = frozenset(map(id, SCALARS))
_PLAIN_IDS = _SCALAR_IDS | frozenset(map(id, (dict, list, tuple)))
_DYNAMIC_LOOKUPS = {"globals", "eval", "exec", "__import__", "modules"}


class Reference(NamedTuple):
    """Where a value stands. `holder` is a dict, list, cell or object; None if it cannot be set."""

    path: str
    value: Any
    holder: Any = None
    key: Any = None
    role: str = "attribute"  # or "root", "element", "class", or "shared" among all instances
    in_library: bool = False  # whether the nearest object that holds it is a library's
    owner: Reference | None = None  # the object, class or container that it is part of

    def set(self, value: object) -> None:
        if base := kinds.container_base(type(self.holder)):
            base.__setitem__(self.holder, self.key, value)
        elif issubclass(type(self.holder), type):
            type.__setattr__(self.holder, self.key, value)
        else:
            object.__setattr__(self.holder, self.key, value)


def is_scalar(thing: object) -> bool:
    return id(type(thing)) in _SCALAR_IDS


def is_users(thing: Any) -> bool:
    """Whether a module, class or function was written by the user rather than installed."""
    if type(thing) is types.FunctionType:
        return origin(thing.__code__.co_filename) == "user"
    name = kinds.members(thing).get("__module__") if issubclass(type(thing), type) else None
    namespace = attributes(sys.modules.get(name) if type(name) is str else thing)
    file = namespace.get("__file__")
    if type(file) is str:
        return origin(file) == "user"
    return namespace.get("__name__") in ("__main__", "__mp_main__")


def users_modules() -> dict[str, types.ModuleType]:
    modules = list(sys.modules.items())
    return {
        name: module
        for name, module in modules
        # torch has modules whose __file__ is a bare name, and which are not of this exact type.
        if type(module) is types.ModuleType and name != "__mp_main__" and is_users(module)
    }


def is_readable_generator(thing: Any) -> bool:
    """Reading a subclass's state would run the user's code, and a device's would start it."""
    kind = type(thing)
    name = family(kind) == "generator" and f"{kinds.package_of(kind)}.{name_of(kind)}"
    return name in _GENERATORS and (name != "torch.Generator" or thing.device.type == "cpu")


@per_type
def family(kind: type) -> str:
    """What sort of leaf a type is: "generator", "array", "tensor", "handle", "opaque" or ""."""
    names = kinds.lineage(kind)
    if names & _GENERATORS and "random.SystemRandom" not in names:
        return "generator"
    if "numpy.ndarray" in names:
        return "array"
    if "torch.Tensor" in names:
        return "tensor"
    packages = {name.partition(".")[0] for name in names}
    may_be_handle = not packages.isdisjoint(("socket", "torch", "unstuck"))
    if "multiprocessing" in packages or (may_be_handle and is_handle_type(kind)):
        return "handle"
    return "opaque" if kinds.package_of(kind) == "unstuck" or issubclass(kind, _OPAQUE) else ""


class ObjectWalk:
    """`budget` bounds the places, and `rows` the rows of large containers of plain data.

    With `globals_last`, the first `own` places are those reached without a module's global.
    The objects in `skip` are not entered. With `reads_tables`, a DataFrame or its like is read
    whole. `format_1` gives the paths of those states, in which code reaches each global that has
    the name of an attribute which it uses.
    """

    def __init__(
        self,
        roots: dict[str, object],
        budget: int = 2000,
        rows: int | None = None,
        globals_last: bool = False,
        skip: Iterable[object] = (),
        format_1: bool = False,
        reads_tables: bool = False,
    ) -> None:
        self.references = [Reference(name, root, role="root") for name, root in roots.items()]
        self.names: set[str] = set()  # every name that the user's code mentions
        self.codes: list[types.CodeType] = []  # that code
        self.sampled: list[Reference] = []  # containers that were too large to enter
        self.unseen: list[tuple[Reference, str]] = []  # all that was left out, and why
        self.plain: set[int] = set()  # large containers that hold only scalars and containers
        self.reads_tables = reads_tables
        self.tables: dict[int, int] = {}  # the checksum of each table, by its id
        self.complete = True
        self._budget, self._rows = budget, 2 * budget if rows is None else rows
        self._seen: set[object] = set(map(id, skip))
        self._format_1 = format_1
        self._asked: set[str | None] = set()  # of getattr() and its like; None for any name
        self._modules: list[dict[str, Any]] = []
        self._large: deque[Reference] = deque()
        self._held_back: list[Reference] | None = [] if globals_last else None
        self._next = 0
        self._walk()
        self.own = len(self.references)
        self.references += self._held_back or ()
        self._held_back = None
        self._walk()

    def of_family(self, name: str) -> list[Reference]:
        found = {id(p.value): p for p in reversed(self.references) if family(type(p.value)) == name}
        return list(reversed(found.values()))

    def generators(self) -> list[Reference]:
        return [p for p in self.of_family("generator") if is_readable_generator(p.value)]

    def _walk(self) -> None:
        """Breadth first and large containers last, so that the budget goes to what is near."""
        while self._next < len(self.references) or self._large or self._enter_modules():
            if is_large := self._next == len(self.references):
                ref = self._large.popleft()
            else:
                ref, self._next = self.references[self._next], self._next + 1
            if is_scalar(ref.value):
                continue
            try:
                if is_large:
                    self._enter_large(ref)
                else:
                    self._enter(ref)
            except Exception:  # Another thread may be changing a container.
                self._leave_out(ref, "could not be read")

    def _leave_out(self, ref: Reference, reason: str = TOO_LARGE) -> None:
        self.unseen.append((ref, reason))
        self.complete = False

    def _enter(self, ref: Reference) -> None:
        value, kind = ref.value, type(ref.value)
        # Code that names a class may make instances of it.
        if issubclass(kind, type) and ref.role != "class":
            for base in filter(is_users, kinds.ancestors(value)):
                if type(init := kinds.members(base).get("__init__")) is types.FunctionType:
                    self._add_mentioned(init)
        if id(value) in self._seen or family(kind):
            return
        self._seen.add(id(value))
        if len(self.references) > self._budget:
            self._leave_out(ref)
        elif kind is types.FunctionType:
            self._enter_function(value)
        elif issubclass(kind, types.ModuleType):
            self._modules += [attributes(value)] if is_users(value) else []
        elif issubclass(kind, type):
            self.references += _class_members(ref) if is_users(value) else ()
        elif self.reads_tables and tables.is_table(kind):
            self._enter_table(ref)
        else:
            base = kinds.container_base(kind)
            if base and base.__len__(value) > SMALL_CONTAINER:
                self._large.append(ref)
            elif base:
                self._add_elements(ref, base.__len__(value))
            self.references += _object_members(ref)

    def _enter_table(self, ref: Reference) -> None:
        try:
            contents = tables.Contents(ref.value, _is_no_part_of_a_table)
        except OverflowError:
            self._leave_out(ref)
            return
        self.tables[id(ref.value)] = contents.checksum
        self.references += [
            Reference(f"{ref.path}.<part {at}>", part, in_library=True, owner=ref)
            for at, part in contents.parts.values()
        ]

    def _enter_large(self, ref: Reference) -> None:
        length = kinds.container_base(type(ref.value)).__len__(ref.value)
        if length <= self._rows and self._is_plain(ref.value):
            self.plain.add(id(ref.value))
        elif len(self.references) + length * _REFERENCES_PER_ROW <= self._budget:
            self._add_elements(ref, length)
        else:
            self._leave_out(ref)
            self.sampled.append(ref)
            self._add_elements(ref, _SAMPLED)

    def _is_plain(self, container: object) -> bool:
        """Level by level in native code, which is a hundred times as fast as making places."""
        left = self._rows * _REFERENCES_PER_ROW
        for level in in_chunks(container):
            while level:
                left -= len(level)
                if left < 0 or not _PLAIN_IDS.issuperset(map(id, map(type, level))):
                    return False
                level = gc.get_referents(*level)
        self._rows = left // _REFERENCES_PER_ROW
        return True

    def _add_elements(self, ref: Reference, most: int) -> None:
        container, found = ref.value, list[tuple[str, Any, Any]]()
        base = kinds.container_base(type(container))
        if base is dict:
            for at, (key, value) in enumerate(itertools.islice(dict.items(container), most)):
                mark = "" if type(key) in (str, bytes) or self._format_1 else "="
                found.append((f"{mark}{key!r:.40}" if is_scalar(key) else f"#{at}", value, key))
                found += [] if is_scalar(key) else [(f"key #{at}", key, None)]
        elif base not in (set, frozenset):
            length = base.__len__(container)
            chosen = range(0, length, max(1, length // max(1, most)))
            found = [(str(at), base.__getitem__(container, at), at) for at in chosen]
        elif most >= base.__len__(container) and self._is_plain(container):
            self.plain.add(id(container))
        else:  # A set's order differs between processes, so its members can have no paths.
            self._leave_out(ref, "is a set of objects")
        holder = container if base in (dict, list) else None
        self.references += [
            Reference(f"{ref.path}[{label}]", value, holder, key, "element", ref.in_library, ref)
            for label, value, key in found
        ]

    def _enter_function(self, function: types.FunctionType) -> None:
        name, is_own = function.__qualname__, is_users(function)
        role, cells = "shared" if is_own else "attribute", function.__closure__ or ()
        for variable, cell in zip(function.__code__.co_freevars, cells, strict=True):
            if variable != "__class__" and is_filled(cell):
                path, value = f"{name}.{variable}", cell.cell_contents
                self.references.append(
                    Reference(path, value, cell, "cell_contents", role, not is_own)
                )
        if is_own:
            if function.__name__ != "__init__":  # The constructor ran before the workers started.
                self._add_mentioned(function)
            for key in ("__defaults__", "__kwdefaults__"):
                if value := getattr(function, key):
                    self.references.append(
                        Reference(f"{name}.{key}", value, function, key, "shared")
                    )
            self.references += [
                p._replace(role="shared") for p in _object_members(Reference(name, function))
            ]

    def _add_mentioned(self, function: types.FunctionType) -> None:
        names = names_in(function.__code__)
        self.names.update(names)
        self.codes.append(function.__code__)
        if _DYNAMIC_LOOKUPS.intersection(names):
            self.unseen.append(
                (Reference(function.__qualname__, function), "looks names up as it runs")
            )
        used = names if self._format_1 else globals_in(function.__code__)
        self._add_globals(function.__globals__, used)
        if not ASKING.isdisjoint(names):
            self._asked |= {None} if self._format_1 else asked_for(function.__code__)
        if "environ" in names:
            self._add_global(Reference("os.environ", os.environ))
        if has_import(function.__code__):
            package = str(function.__globals__.get("__package__") or "").split(".")
            for depth, name in itertools.product(range(len(package) + 1), names):
                self._add_module(".".join(filter(None, [*package[:depth], name])))

    def _add_module(self, name: str) -> None:
        if name in sys.modules and name not in self._seen:
            self._seen.add(name)
            self._add_global(Reference(name, sys.modules[name]))

    def _add_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        module = namespace.get("__name__")
        prefix = "" if module in ("__main__", "__mp_main__") else f"{module}."
        for name in names:
            key = id(namespace), name
            if name in namespace and not name.startswith("__") and key not in self._seen:
                self._seen.add(key)
                self._add_global(
                    Reference(prefix + name, namespace[name], namespace, name, "shared")
                )

    def _add_global(self, ref: Reference) -> None:
        (self.references if self._held_back is None else self._held_back).append(ref)

    def _enter_modules(self) -> bool:
        """Code reaches only those names of a module that it mentions, unless it can ask for any."""
        count = len(self.references)
        takes_any = not self.names or None in self._asked
        mentioned = self.names | self._asked
        for namespace in self._modules:
            names = [name for name in list(namespace) if type(name) is str]
            self._add_globals(namespace, [n for n in names if takes_any or n in mentioned])
        return len(self.references) > count


def _is_no_part_of_a_table(thing: Any) -> bool:
    """Whether it has state of its own, as a generator has, or the user's code."""
    kind = type(thing)
    is_code = kind is types.FunctionType or issubclass(kind, type)
    is_method = kind is types.MethodType  # Pickle would take it by its name.
    return family(kind) not in ("", "array") or is_method or is_users(thing if is_code else kind)


def _class_members(ref: Reference) -> Iterator[Reference]:
    kind = ref.value
    for name, value in list(kinds.members(kind).items()):
        if not name.startswith(("__", "_abc_")) or callable(value):
            yield Reference(f"{name_of(kind)}.{name}", value, kind, name, "shared", owner=ref)
    for base in kinds.ancestors(kind)[1:]:
        yield Reference(name_of(base), base, role="class")


def _object_members(ref: Reference) -> Iterator[Reference]:
    path, thing, kind = ref.path, ref.value, type(ref.value)
    is_builtin = kinds.package_of(kind) in ("builtins", "functools", "types")
    inside = ref.in_library if is_builtin else not is_users(kind)
    namespace = attributes(thing)
    for name, value in list(namespace.items()):
        yield Reference(f"{path}.{name}", value, namespace, name, "attribute", inside, ref)
    for name, value in kinds.slot_values(thing, _references(kind)):
        yield Reference(f"{path}.{name}", value, thing, name, "attribute", inside, ref)
    if kinds.package_of(kind) != "builtins":
        yield Reference(f"{path}.__class__", kind, role="class", owner=ref)


@per_type
def _references(kind: type) -> list[tuple[str, Any]]:
    """The members through which built-in objects lead to code and to its owners."""
    names = ("__self__", "__func__", "fget", "fset", "default_factory")
    bases = [b for b in kinds.ancestors(kind) if kinds.package_of(b) in ("builtins", "collections")]
    return [(name, vars(base)[name]) for base in bases for name in names if name in vars(base)]


def in_chunks(container: Any) -> Iterator[list[Any]]:
    """Its items, or its keys and then its values, in lists that are small enough to hold."""
    base = kinds.container_base(type(container))
    items = base.__iter__(container)
    items = itertools.chain(items, dict.values(container)) if base is dict else items
    while chunk := list(itertools.islice(items, 4096)):
        yield chunk


def is_filled(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False
