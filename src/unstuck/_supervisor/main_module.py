"""Decides whether a spawned worker imports the main script, and what that would give it.

It does, as in stock, unless it would be sure to start workers again. A guard can be spelled in any
way and lie in any module, so every condition on the way to this call counts as one.
"""

from __future__ import annotations

import ast
import builtins
import os
import sys
import threading
import traceback
import types
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unstuck._os.stacks import origin
from unstuck._supervisor.leading_imports import parse

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_CHOICES = (ast.If, ast.IfExp, ast.BoolOp, ast.Match)
_JUMPS = (ast.Return, ast.Break, ast.Continue)
# A script that holds one of these may choose even its arguments by whether it is a worker.
_TELLTALES = {"__main__", "__mp_main__", "MainProcess", "parent_process", "_inheriting"}
_WITHOUT_GUARDS = "torch.utils.data.", "tqdm."
_STANDS_IN_FOR_LOKY = "unstuck._pools.joblib_backend"  # Loky's workers never import the script.


class _Call(NamedTuple):
    module: str
    file: str
    line: int
    is_script: bool  # whether this is the script's own body


def importable_names() -> frozenset[str] | None:
    """The names that a worker gets by importing the main script.

    None if importing it would run the program again, or if there is no file, as in a notebook.
    """
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    name = getattr(getattr(main, "__spec__", None), "name", "")
    if not file or not os.path.isfile(file) or name.rpartition(".")[2] == "__main__":
        return None
    calls = _calls(main, threading.get_ident())
    if any(call.module == _STANDS_IN_FOR_LOKY for call in calls):
        return None
    script = _statements(file)
    if script is None:  # There is only bytecode, so trust it as stock does.
        return frozenset(vars(main))
    if main.__name__ == "__main__" and _has_no_guard(script, calls):
        return None
    running = [call.line for call in _calls(main, threading.main_thread().ident) if call.is_script]
    return frozenset(_bound(script, running, False)) - frozenset(_bound(script, running, True))


def _statements(file: str) -> list[ast.stmt] | None:
    try:
        with open(file, "rb") as source:
            return parse(source.read())
    except (OSError, SyntaxError, ValueError):
        return None


def _calls(main: types.ModuleType, thread: int | None) -> list[_Call]:
    """A thread's stack, from the innermost call out to the script's body if it comes from there."""
    if thread not in sys._current_frames():
        return []
    calls = []
    # No variable may keep this function's own frame, since that cycle would keep every caller's
    # arguments alive. The loop ends on an outer one.
    for frame, line in traceback.walk_stack(sys._current_frames()[thread]):
        code, names = frame.f_code, frame.f_globals
        is_script = names is vars(main) and code.co_name == "<module>"
        calls.append(_Call(str(names.get("__name__")), code.co_filename, line, is_script))
        if is_script:
            break
    return calls


def _has_no_guard(script: list[ast.stmt], calls: list[_Call]) -> bool:
    if not calls[-1].is_script or any(map(_is_telltale, ast.walk(ast.Module(script, [])))):
        return False
    for call in calls:
        if origin(call.file) in ("unstuck", "stdlib") or call.module.startswith(_WITHOUT_GUARDS):
            continue
        statements = _statements(call.file)
        if statements is None or not call.line or _may_skip(statements, call.line):
            return False
    return True


def _is_telltale(node: ast.AST) -> bool:
    words = (getattr(node, field, None) for field in ("value", "id", "attr"))
    return any(type(word) is str and word in _TELLTALES for word in words)


def _may_skip(body: Sequence[ast.AST], line: int) -> bool:
    """Whether the function or module that this line is in can get past it without raising."""
    nodes = list(_own_nodes(body))
    for node in nodes:
        if isinstance(node, _FUNCTIONS) and _holds(node, line) and node.body[0].lineno <= line:
            return _may_skip(node.body, line)
    return any(
        (isinstance(node, _JUMPS) and node.lineno < line and not _holds(node, line))
        or (_holds(node, line) and _is_conditional(node))
        for node in nodes
    )


def _own_nodes(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all below them, except the insides of functions."""
    for node in nodes:
        yield node
        if not isinstance(node, _FUNCTIONS):
            yield from _own_nodes(list(ast.iter_child_nodes(node)))


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0)


def _is_conditional(node: ast.AST) -> bool:
    """A block that catches the RuntimeError of a second start is a guard too."""
    if isinstance(node, ast.While):
        return not isinstance(node.test, ast.Constant)
    if isinstance(node, ast.With):
        return any("suppress" in ast.unparse(item) for item in node.items)
    for handler in getattr(node, "handlers", ()):
        caught = getattr(builtins, getattr(handler.type, "id", ""), Exception)
        if not isinstance(caught, type) or issubclass(RuntimeError, caught):
            return True
    return isinstance(node, _CHOICES)


def _is_guard(node: ast.AST, running: list[int]) -> bool:
    return isinstance(node, ast.If) and (
        any(_holds(node, line) for line in running)
        or any(isinstance(part, ast.Name) and part.id == "__name__" for part in ast.walk(node.test))
    )


def _bound(
    nodes: Sequence[ast.AST], running: list[int], guarded: bool, inside: bool = False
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
            parts = list(ast.iter_child_nodes(node))
            yield from _bound(parts, running, guarded, inside or _is_guard(node, running))
