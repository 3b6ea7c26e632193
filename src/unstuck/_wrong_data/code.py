"""What the code that a worker runs does with names, as far as its bytecode tells."""

from __future__ import annotations

import dis
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from unstuck._core.frames import Frame
from unstuck._inspect import kinds
from unstuck._inspect.bytecode import names_in, with_inner
from unstuck._inspect.walk import ObjectWalk, Reference, is_users

# Python or torch calls these methods, so no code needs to name them.
_ENTRIES = (
    *("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward"),
    *("__enter__", "__getattr__", "__contains__"),
)
_VARIABLES = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "STORE_FAST_LOAD_FAST")


class Use(NamedTuple):
    """A dotted expression, such as `self.file.seek`."""

    names: tuple[str, ...]
    is_store: bool
    where: Frame

    def after(self, name: str) -> str:
        """The attribute that follows `name`, if any does."""
        return (*self.names, "")[self.names.index(name) + 1]


class WorkerCode:
    """The functions of a walk that reading an item can reach, going by the names that they call.

    That leaves out what only the parent runs, such as a dataset's `set_epoch`.
    """

    def __init__(self, walk: ObjectWalk, with_libraries: bool = False) -> None:
        # Only paths are kept, since the objects must be free to go.
        self._named = [
            ref.path
            for ref in walk.references
            if type(ref.key) is str and ref.role != "element" and not ref.in_library
        ]
        by_name: dict[str, list[types.CodeType]] = defaultdict(list)
        held = []
        self.modules: dict[str, str] = {}  # by the global that names each
        for ref in walk.references:
            if type(ref.value) is types.FunctionType and is_users(ref.value):
                self.modules |= _modules_named_by(ref.value)
                if name := _name_to_call(ref):
                    by_name[name].append(ref.value.__code__)
                elif ref.path != "worker_init_fn" and not ref.path.startswith("worker_init_fn."):
                    held.append(ref.value.__code__)
            elif with_libraries and ref.role == "class":
                for name, code in _library_methods(ref.value):
                    by_name[name].append(code)
        self.codes = [code for name in _ENTRIES for code in by_name.pop(name, ())] + held
        self.names: set[str] = set()
        for code in self.codes:  # The list grows as it is read.
            for name in names_in(code):
                self.names.add(name)
                self.codes += by_name.pop(name, ()) if name != "__init__" else ()

    def words(self) -> set[str]:
        """Its names, and those of its variables and of the keywords that it passes."""
        found = set(self.names)
        for code in with_inner(*self.codes):
            keywords = (word for c in code.co_consts if type(c) is tuple for word in c)
            found.update(code.co_varnames, (word for word in keywords if type(word) is str))
        return found

    def constants(self) -> set[str]:
        found = (c for code in with_inner(*self.codes) for c in code.co_consts)
        return {constant for constant in found if type(constant) is str}

    def uses(self, is_wanted: Callable[[str], object]) -> Iterator[Use]:
        """The expressions that hold a wanted name, from the entry points inwards."""
        for code in with_inner(*self.codes):
            if any(map(is_wanted, (*code.co_names, *code.co_freevars, *code.co_varnames))):
                yield from (use for use in _uses_in(code) if any(map(is_wanted, use.names)))

    def name_of(self, path: str) -> str | None:
        """What the user's code calls the thing at this path, or the library's object around it."""
        inside = (p for p in self._named if f"{path}.".startswith((f"{p}.", f"{p}[")))
        return max(inside, key=len, default="").rpartition(".")[2] or None


def assigned_by(function: object) -> list[str]:
    """The attributes that a method sets on its own object."""
    uses = _uses_in(function.__code__) if type(function) is types.FunctionType else ()
    return [use.names[1] for use in uses if use.is_store and len(use.names) == 2]


def _modules_named_by(function: types.FunctionType) -> dict[str, str]:
    named = ((name, function.__globals__.get(name)) for name in names_in(function.__code__))
    return {name: value.__name__ for name, value in named if type(value) is types.ModuleType}


def _name_to_call(ref: Reference) -> str | None:
    """None for a function that is held as a value, which any code may call."""
    function = ref.value
    if function.__name__ == "__init__":
        return str(function.__qualname__.removesuffix(".__init__").rpartition(".")[2])
    if issubclass(type(ref.holder), (property, staticmethod, classmethod)):
        return str(function.__name__)
    return ref.key if ref.role == "shared" and type(ref.holder) is not types.CellType else None


def _library_methods(kind: type) -> Iterator[tuple[str, types.CodeType]]:
    for base in kinds.ancestors(kind):
        for name, member in list(kinds.members(base).items()):
            function = member.fget if type(member) is property else member
            if type(function) is types.FunctionType and not is_users(function):
                yield name, function.__code__


def _uses_in(code: types.CodeType) -> Iterator[Use]:
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    names: tuple[str, ...] = ()
    where = Frame(code.co_filename, line, code.co_name)
    for step in dis.get_instructions(code):
        line = starts.get(step.offset) or line
        if step.opname == "EXTENDED_ARG":
            continue
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            names, where = (*names, step.argval), Frame(code.co_filename, line, code.co_name)
            if step.opname != "STORE_ATTR":
                continue
        if names:
            yield Use(names, step.opname == "STORE_ATTR", where)
        names = ()
        if step.opname.startswith(_VARIABLES):
            # From Python 3.13 on, one instruction may load two variables.
            names = (step.argval[-1] if type(step.argval) is tuple else step.argval,)
            where = Frame(code.co_filename, line, code.co_name)
