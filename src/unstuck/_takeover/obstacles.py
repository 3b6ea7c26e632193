"""Finds what our engine could not honour in a subclass or a context."""

from __future__ import annotations

import inspect
import multiprocessing
import types
from collections.abc import Collection, Iterator
from typing import Any

_RUNS_A_PROCESS = {"__init__", "start", "run", "_bootstrap", "_Popen"}


def in_context(context: Any) -> str | None:
    """Our workers are multiprocessing's own kind of process, whatever the context's kind does."""
    if context is None or isinstance(context, types.ModuleType):
        context = (context or multiprocessing).get_context()
    kind = getattr(context, "Process", None)
    if not (isinstance(kind, type) and issubclass(kind, multiprocessing.process.BaseProcess)):
        return "its context does not start multiprocessing's processes"
    for base in kind.__mro__[:-1]:
        if not base.__module__.startswith("multiprocessing.") and _RUNS_A_PROCESS & set(vars(base)):
            return f"its context starts processes in a way of its own, {base.__qualname__}"
    return None


def in_subclass(kind: type, stock: Any, provided: Collection[str]) -> str | None:
    """A subclass that replaces or uses stock's inner parts needs them to be there."""
    known = {*vars(stock), *inspect.unwrap(stock.__init__).__code__.co_names}
    inner = {name for name in known if name[0] == "_" and name[-1] != "_"} - set(provided)
    for base in kind.__mro__[: kind.__mro__.index(stock)]:
        if "Process" in vars(base) and "Process" in vars(stock):
            return "it starts processes in a way of its own"
        if used := sorted(inner.intersection(_names_in(base))):
            return f"it relies on stock's private {used[0]}"
    return None


def _names_in(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        yield name
        function = member.fget if isinstance(member, property) else member
        while isinstance(function, (types.FunctionType, staticmethod, classmethod)):
            if isinstance(function, types.FunctionType):
                yield from _names_used(function.__code__)
            function = getattr(function, "__wrapped__", None)


def _names_used(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_used(constant)
