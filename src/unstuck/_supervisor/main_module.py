"""Decides whether a spawned worker may import the main script, and what that would give it."""

from __future__ import annotations

import ast
import functools
import os
import sys
import traceback
import types
from collections.abc import Iterator

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def importable_names() -> frozenset[str] | None:
    """The names that a worker gets by importing the main script.

    None if importing it would run the program again, or if there is no file, as in a notebook.
    """
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    name = getattr(getattr(main, "__spec__", None), "name", "")
    if not file or not os.path.isfile(file) or name.rpartition(".")[2] == "__main__":
        return None
    tree = _parse(file)
    if tree is None:  # There is only bytecode, so trust it as stock does.
        return frozenset(vars(main))
    guards = [node for node in ast.walk(tree) if _is_guard(node)]
    if main.__name__ == "__main__" and not _is_guarded(guards, _running_lines(main)):
        return None
    return frozenset(_bound(tree.body, guarded=False)) - frozenset(_bound(tree.body, guarded=True))


@functools.cache
def _parse(file: str) -> ast.Module | None:
    try:
        with open(file, "rb") as source:
            return ast.parse(source.read())
    except (OSError, SyntaxError, ValueError):
        return None


def _is_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and any(
        isinstance(part, ast.Name) and part.id == "__name__" for part in ast.walk(node.test)
    )


def _is_guarded(guards: list[ast.AST], lines: list[int]) -> bool:
    """Whether the call that led here is under a guard. Merely having one is not enough."""
    spans = [range(g.lineno, (g.end_lineno or 0) + 1) for g in guards if isinstance(g, ast.If)]
    return any(line in span for line in lines for span in spans) if lines else bool(spans)


def _running_lines(main: types.ModuleType) -> list[int]:
    """The script's lines on the stack of the thread that runs its body, if that still runs."""
    # No local variable may refer to this frame, since the cycle would keep every caller's arguments
    # alive.
    return next(
        filter(None, map(functools.partial(_lines, main), sys._current_frames().values())), []
    )


def _lines(main: types.ModuleType, innermost: types.FrameType) -> list[int]:
    stack = traceback.walk_stack(innermost)
    own = [(frame.f_code.co_name, line) for frame, line in stack if frame.f_globals is vars(main)]
    return [line for _, line in own] if own and own[-1][0] == "<module>" else []


def _bound(
    nodes: list[ast.stmt] | list[ast.AST], guarded: bool, inside: bool = False
) -> Iterator[str]:
    """The names that these statements bind under a guard if `guarded`, or else outside any."""
    for node in nodes:
        if inside == guarded:
            if isinstance(node, _SCOPES):
                yield node.name
            elif isinstance(node, ast.alias):
                yield node.asname or node.name.partition(".")[0]
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                yield node.id
        if not isinstance(node, (*_SCOPES, ast.Lambda, ast.comprehension)):
            yield from _bound(list(ast.iter_child_nodes(node)), guarded, inside or _is_guard(node))
