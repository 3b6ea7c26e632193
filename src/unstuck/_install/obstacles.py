"""Finds why a class or a context must be left to stock."""

from __future__ import annotations

import inspect
import multiprocessing
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from unstuck._os.stacks import origin

_RUNS_A_PROCESS = {"__init__", "start", "run", "_bootstrap", "_Popen"}


def in_context(context: Any) -> str | None:
    """Why we cannot use this context, if it customises how its processes start or run."""
    if context is None or isinstance(context, types.ModuleType):
        context = (context or multiprocessing).get_context()
    kind = getattr(context, "Process", None)
    if not (isinstance(kind, type) and issubclass(kind, multiprocessing.process.BaseProcess)):
        return "its context does not start multiprocessing's processes"
    for base in kind.__mro__[:-1]:
        if not base.__module__.startswith("multiprocessing.") and _RUNS_A_PROCESS & set(vars(base)):
            return f"its context starts processes in a way of its own, {base.__qualname__}"
    return None


def in_class(kind: type, stock: Any, provided: Collection[str]) -> str | None:
    """Why we cannot run this class, if it replaces or uses private parts of stock's.

    Such code may be in a subclass, or patched into stock's class, as the popular `istarmap` recipe
    is.
    """
    init = inspect.unwrap(stock.__init__).__code__
    known = {*vars(stock), *init.co_names}
    inner = {name for name in known if name[0] == "_" and name[-1] != "_"} - set(provided)
    for base in kind.__mro__[: kind.__mro__.index(stock) + 1]:
        for name, member in vars(base).items():
            others = (code for code in _code_of(member) if code.co_filename != init.co_filename)
            foreign = [code for code in others if origin(code.co_filename) != "unstuck"]
            if base is stock and not (foreign or isinstance(member, type)):
                continue
            if name == "Process" and name in known:
                return "it starts processes in a way of its own"
            if used := sorted(inner & {name, *_names_used(foreign)}):
                return f"its {name} relies on stock's private {used[0]}"
    return None


def _code_of(member: object) -> Iterator[types.CodeType]:
    function = member.fget if isinstance(member, property) else member
    while isinstance(function, (types.FunctionType, staticmethod, classmethod)):
        if isinstance(function, types.FunctionType):
            yield function.__code__
        function = getattr(function, "__wrapped__", None)


def _names_used(constants: Iterable[object]) -> Iterator[str]:
    for code in constants:
        if isinstance(code, types.CodeType):
            yield from code.co_names
            yield from _names_used(code.co_consts)
