"""Reads the user's source for the names of the stored data that it writes to.

This only decides what is copied at once. Data that is not copied is still watched.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
import types
from collections.abc import Iterator

from unstuck._inspect.walk import ObjectWalk, is_users

ARGUMENT = "*"  # stands for whatever a caller has passed
_WRITING_METHODS = {
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "clear"),
    *("update", "setdefault", "add", "discard", "sort", "reverse", "rotate", "move_to_end", "fill"),
}
_WRITING_FUNCTIONS = {"shuffle", "setattr", "copyto", "heappush", "heappop", "insort", "next"}
_LOOKUPS = {"get", "values", "items", "view", "reshape"}  # Their results are no copies.


def written_names(walk: ObjectWalk) -> set[str]:
    """Of attributes and globals. A method that only `__init__` calls has already run."""
    names: set[str] = set()
    for ref in walk.references:
        if type(function := ref.value) is types.FunctionType and is_users(function):
            name, is_method = function.__name__, issubclass(type(ref.holder), type)
            is_called = name in walk.names or name == "forward" or name.startswith("__")
            if name != "__init__" and (is_called or not is_method):
                names.update(_written_in(function))
    return names


def _written_in(function: types.FunctionType) -> Iterator[str]:
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))))
    except (OSError, SyntaxError, ValueError):  # There is no source, or a lambda's is not whole.
        return
    sources = {node.arg: {ARGUMENT} for node in nodes if isinstance(node, ast.arg)}
    sources = {name: set[str]() for name in function.__code__.co_varnames} | sources
    sources["self"] = set()
    bindings = [(t, n.value) for n in nodes if isinstance(n, ast.Assign) for t in n.targets]
    bindings += [(node.target, node.iter) for node in nodes if isinstance(node, ast.For)]
    for target, value in sorted(bindings, key=lambda binding: binding[0].lineno):
        for name in getattr(target, "elts", [target]):
            sources.get(getattr(name, "id", ""), set()).update(_stored_under(value, sources))
    for node in nodes:
        for target in _targets_of(node):
            yield from _stored_under(target, sources)


def _stored_under(value: ast.expr, sources: dict[str, set[str]]) -> Iterator[str]:
    """The names through which an expression reaches stored data, if it gives no copy."""
    if isinstance(value, ast.Name):
        yield from list(sources.get(value.id, {value.id}))
    elif isinstance(value, ast.Attribute):
        yield value.attr
        yield from _stored_under(value.value, sources)
    elif isinstance(value, ast.Subscript) and not isinstance(value.slice, ast.Slice):
        yield from _stored_under(value.value, sources)
    elif isinstance(value, ast.Call) and getattr(value.func, "attr", "") in _LOOKUPS:
        yield from _stored_under(value.func, sources)


def _targets_of(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, (ast.Subscript, ast.Attribute)) and not isinstance(node.ctx, ast.Load):
        yield node.value
    elif isinstance(node, ast.AugAssign):
        yield node.target
    elif isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        is_in_place = name in _WRITING_METHODS or (name.endswith("_") and "__" not in name)
        if is_in_place and isinstance(node.func, ast.Attribute):
            yield node.func.value
        yield from node.args[:1] if name in _WRITING_FUNCTIONS else ()
        yield from (keyword.value for keyword in node.keywords if keyword.arg == "out")
