"""Reads from bytecode which names a function can reach."""

from __future__ import annotations

import dis
import functools
import opcode
import types
from collections.abc import Iterator
from typing import NamedTuple

ASKING = {"getattr", "vars", "__dict__"}  # With these, code may read any name of a module.
# With these, code reaches values that it does not name.
_OPEN_BUILTINS = {"eval", "exec", "globals"}
_OPEN_ATTRIBUTES = {"__subclasses__", "__globals__", "f_globals", "resolve_name"}
_GLOBAL_OPCODES = {
    code for name, code in opcode.opmap.items() if "GLOBAL" in name or name == "LOAD_NAME"
}


def with_inner(*codes: types.CodeType) -> Iterator[types.CodeType]:
    """Each, followed by the functions, classes and comprehensions inside it."""
    for code in codes:
        yield code
        yield from with_inner(*(c for c in code.co_consts if type(c) is types.CodeType))


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for inner in with_inner(code) for name in inner.co_names))


@functools.lru_cache(maxsize=4096)
def globals_in(code: types.CodeType) -> tuple[str, ...]:
    """The names that it uses as globals: `self.labels` does not reach the global `labels`."""
    steps = (step for inner in with_inner(code) for step in dis.get_instructions(inner))
    used = {step.argval for step in steps if step.opcode in _GLOBAL_OPCODES}
    return tuple(filter(used.__contains__, names_in(code)))


@functools.lru_cache(maxsize=4096)
def asked_for(code: types.CodeType) -> frozenset[str | None]:
    """The names in calls such as `getattr(thing, "name")`, and None if it may ask for others."""
    inner = (asked_for(c) for c in code.co_consts if isinstance(c, types.CodeType))
    steps, asked = list(dis.get_instructions(code)), set[str | None]().union(*inner)
    for at, step in enumerate(steps):
        if step.opcode in dis.hasname and step.argval in ASKING:
            thing, name, *rest = [*steps[at + 1 : at + 5], step, step, step, step][:4]
            is_plain = step.argval == "getattr" and thing.opname.startswith("LOAD_FAST")
            is_name = name.opname == "LOAD_CONST" and type(name.argval) is str
            # The call follows, or a simple default and then the call.
            end = rest[rest[0].opname.startswith("LOAD_") and "METHOD" not in rest[0].opname]
            is_whole = "CALL" in end.opname and rest[0].opname != "LOAD_ATTR"
            asked.add(name.argval if is_plain and is_name and is_whole else None)
    return frozenset(asked)


def has_import(code: types.CodeType) -> bool:
    return any(opcode.opmap["IMPORT_NAME"] in inner.co_code[::2] for inner in with_inner(code))


class Names(NamedTuple):
    read: list[str]  # globals
    mentioned: list[str]  # every name and string
    imports: list[str]  # modules, and what may be submodules; relative ones begin with dots
    unfollowed: list[str]


@functools.lru_cache(maxsize=4096)
def mentions(code: types.CodeType) -> Names:
    read, mentioned, imports, unfollowed = (set[str]() for _ in range(4))
    for inner in with_inner(code):
        mentioned.update(inner.co_names, [v for v in inner.co_consts if type(v) is str])
        unfollowed |= _OPEN_ATTRIBUTES.intersection(inner.co_names)
        if {"sys", "modules"} <= {*inner.co_names}:
            unfollowed.add("sys.modules")
        fillers = "EXTENDED_ARG", "PUSH_NULL", "PRECALL"
        steps = [step for step in dis.get_instructions(inner) if step.opname not in fillers]
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                read.add(step.argval)
            if step.opname == "IMPORT_NAME":
                name = "." * steps[at - 2].argval + step.argval
                prefix = name if name.endswith(".") else f"{name}."
                imports.update([name], [prefix + word for word in steps[at - 1].argval or ()])
            elif step.opname[:5] == "LOAD_" and _is_importer(step.argval):
                argument = steps[at + 1]
                is_constant = argument.opname == "LOAD_CONST" and type(argument.argval) is str
                if is_constant and steps[at + 2].opname.startswith("CALL"):
                    imports.add(argument.argval)
                else:
                    unfollowed.add(step.argval)
    # Importing a submodule runs its packages too.
    imports |= {name[:at] for name in imports for at in range(1, len(name)) if name[at] == "."}
    unfollowed |= read & _OPEN_BUILTINS
    return Names(sorted(read), sorted(mentioned), sorted(imports), sorted(unfollowed))


def _is_importer(name: object) -> bool:
    return type(name) is str and name in ("import_module", "__import__")
