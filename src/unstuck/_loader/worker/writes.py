"""Reads a function's source for anything that could write to data which it has not just made.

This only decides what is copied at once. Data that is not copied is still watched.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
import types
from collections.abc import Iterator

_WRITING_METHODS = {
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "clear"),
    *("update", "setdefault", "add", "discard", "sort", "reverse", "rotate", "move_to_end", "fill"),
}
_WRITING_FUNCTIONS = {"shuffle", "setattr", "copyto", "heappush", "heappop", "insort"}
_COPYING_CALLS = {
    *("dict", "list", "set", "sorted", "copy", "deepcopy", "array", "astype", "clone", "tensor"),
    *("zeros", "ones", "empty", "full", "rand", "randn", "stack", "load", "imread", "int", "len"),
}
_NEW_VALUES = (ast.Dict, ast.List, ast.Set, ast.ListComp, ast.DictComp, ast.BinOp, ast.Constant)


def may_write(function: types.FunctionType) -> bool:
    try:
        lines, _ = inspect.getsourcelines(function.__code__)
        nodes = list(ast.walk(ast.parse(textwrap.dedent("".join(lines)))))
    except (OSError, SyntaxError, ValueError):  # a dataclass's own methods have no source either
        return function.__name__ not in ("__eq__", "__hash__", "__repr__", "__new__", "__setattr__")
    assigned = [node for node in nodes if isinstance(node, ast.Assign)]
    new = {id(t) for node in assigned for t in node.targets if _is_new(node.value)}
    new |= {id(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
    bound = [n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    own = {name.id for name in bound} - {name.id for name in bound if id(name) not in new}
    own -= {node.arg for node in nodes if isinstance(node, ast.arg)}
    targets = (target for node in nodes for target in _written_by(node))
    return any(not (isinstance(target, ast.Name) and target.id in own) for target in targets)


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _is_new(value: ast.expr) -> bool:
    is_copy = isinstance(value, ast.Call) and _called(value) in _COPYING_CALLS
    return is_copy or isinstance(value, _NEW_VALUES)


def _written_by(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, (ast.Subscript, ast.Attribute)) and not isinstance(node.ctx, ast.Load):
        # Each lane has its own `self`, whose attributes it may set.
        if isinstance(node, ast.Subscript) or getattr(node.value, "id", "") != "self":
            yield node.value
    elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield node.target
    elif isinstance(node, ast.Call):
        name = _called(node)
        is_in_place = name in _WRITING_METHODS or (name.endswith("_") and "__" not in name)
        if is_in_place and isinstance(node.func, ast.Attribute) and not _is_new(node.func.value):
            yield node.func.value
        yield from node.args[:1] if name in _WRITING_FUNCTIONS else ()
        yield from (keyword.value for keyword in node.keywords if keyword.arg == "out")
