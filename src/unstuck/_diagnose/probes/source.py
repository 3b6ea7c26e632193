"""Reads the shape of a loop from its source, which tells a retry or a poll from work."""

from __future__ import annotations

import ast
import functools
import re
import warnings
from collections.abc import Iterator

from unstuck._core.frames import Frame, Stack
from unstuck._diagnose.rules.threads import SourceLoop
from unstuck._os.stacks import origin, source_lines

_RETRY_NAME = re.compile(r"(?i)retr(y|ies)|attempt|(?<![a-z])tries|backoff|tenacity")
_TIME_NAME = re.compile(r"(?i)wait|slept|elapsed|sec|time|delay|poll|tick|beat|fail|error")
_COUNTS = re.compile(r"(\w+\.)?(range|count|repeat)\(")
_PAUSE = re.compile(r"(^|\.)(sleep|wait)$")
_IDLE_CALL = re.compile(
    r"(^|\.)(sleep|wait|print|log|debug|info|warn|warning|error|exception|flush|refresh"
    r"|time|monotonic|now|strftime|ctime|str|len|int|round|format|qsize)$|^sys\.std|^tqdm\."
    r"|(bar|progress)\w*\.\w+$"
)
_ASKS_WORKERS = re.compile(
    r"\.(is_alive|poll|ready|done|running|exitcode|returncode|qsize|empty|full|join|value)\b"
    r"|active_(children|count)|waitpid"
)
_Loop = ast.For | ast.AsyncFor | ast.While
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def loop_of(stack: Stack, sleeps: bool) -> SourceLoop | None:
    """The innermost loop of the user's that the thread is in, or of a library's if it sleeps."""
    for frame in stack.frames:
        in_library = sleeps and origin(frame.file) == "library"
        # Some libraries retry by calling themselves.
        if in_library and is_for_retries(frame.file, frame.function):
            return SourceLoop(frame, is_for=False, retries=True)
        if (in_library or origin(frame.file) == "user") and (loops := loops_around(frame)):
            return loops[-1]
    return None


def is_for_retries(file: str, function: str) -> bool:
    return bool(_RETRY_NAME.search(file.rpartition("-packages")[2] + function))


@functools.lru_cache(maxsize=512)
def loops_around(frame: Frame) -> tuple[SourceLoop, ...]:
    """The loops of the frame's function that hold its line, outermost first."""
    return tuple(_describe(node, frame) for node in _around(frame) if isinstance(node, _Loop))


@functools.lru_cache(maxsize=512)
def open_contexts(frame: Frame) -> int | None:
    """How many context managers the frame's line is under, or None if that cannot be told."""
    nodes = _around(frame)
    blocks = (node for node in nodes if isinstance(node, ast.With | ast.AsyncWith))
    return sum(len(block.items) for block in blocks) if nodes else None


def _around(frame: Frame) -> list[ast.AST]:
    path = list(_path_to(_parsed(frame.file), frame.line))
    return path[max((i for i, node in enumerate(path) if isinstance(node, _SCOPES)), default=0) :]


@functools.lru_cache(maxsize=1)
def _parsed(file: str) -> ast.AST:
    try:
        with warnings.catch_warnings():  # The job has had its own warnings about this file.
            warnings.simplefilter("ignore")
            return ast.parse("".join(source_lines(file)))
    except (SyntaxError, ValueError, RecursionError):  # It may be of a newer Python.
        return ast.Pass()


def _path_to(node: ast.AST, line: int) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.match_case):  # It has no lines of its own.
            yield from _path_to(child, line)
        elif getattr(child, "lineno", 1) <= line <= getattr(child, "end_lineno", 0):
            yield child
            yield from _path_to(child, line)


def _describe(loop: _Loop, frame: Frame) -> SourceLoop:
    nodes = [node for statement in loop.body for node in ast.walk(statement)]
    header = Frame(frame.file, loop.lineno, frame.function)
    retries = _retries(loop)
    if not isinstance(loop, ast.While):
        return SourceLoop(header, is_for=True, retries=retries, idles=_counts_polls(loop, nodes))
    test = "" if isinstance(loop.test, ast.Constant) else ast.unparse(loop.test)
    exits = bool(test) or any(isinstance(node, ast.Break | ast.Return) for node in nodes)
    counted = [
        name
        for node in nodes
        if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add)
        if not _RETRY_NAME.search(name := ast.unparse(node.target)) and not _TIME_NAME.search(name)
    ]
    tested = {ast.unparse(node) for node in ast.walk(loop.test) if isinstance(node, ast.expr)}
    idles = _only_logs_and_sleeps([*nodes, *ast.walk(loop.test)], exits) or bool(
        re.search(r"exists\(|is_?(file|dir)\(", test)
    )
    # A loop that waits for something else counts its polls, not its steps.
    counters = [name for name in counted if name in tested or not (idles and exits)]
    return SourceLoop(
        header,
        is_for=False,
        retries=retries,
        idles=idles,
        endless=not exits,
        watches_workers=bool(_ASKS_WORKERS.search(ast.unparse(loop))),
        counters=() if retries else tuple(counters),
        drains=tuple(name for name in sorted(tested) if test in (name, f"len({name}) > 0")),
    )


def _only_logs_and_sleeps(nodes: list[ast.AST], exits: bool) -> bool:
    # What a loop assigns is for its test, unless it has no exit or never reads that.
    read = {ast.unparse(n) for n in nodes if isinstance(getattr(n, "ctx", None), ast.Load)}
    statements = [n for n in nodes if isinstance(n, ast.Expr)] + [
        n.value
        for n in nodes
        if isinstance(n, ast.Assign | ast.AugAssign)
        if not exits or read.isdisjoint(_assigned(n))
    ]
    calls = [call for node in statements for call in ast.walk(node) if isinstance(call, ast.Call)]
    names = [ast.unparse(call.func) for call in calls]
    files = (ast.unparse(k.value) for call in calls for k in call.keywords if k.arg == "file")
    logs = all(map(_IDLE_CALL.search, names)) and all(re.search("std|log", file) for file in files)
    pauses = (n for n in nodes if isinstance(n, ast.Call) and _PAUSE.search(ast.unparse(n.func)))
    return logs and any(pauses)


def _assigned(statement: ast.Assign | ast.AugAssign) -> Iterator[str]:
    target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
    return map(ast.unparse, target.elts if isinstance(target, ast.Tuple) else [target])


def _counts_polls(loop: ast.For | ast.AsyncFor, nodes: list[ast.AST]) -> bool:
    """Whether it asks one question up to so many times, and otherwise only logs and sleeps."""
    # A test after the sleep is how a loop of real steps stops early.
    questions = [
        ast.unparse(step.test)
        for step in loop.body[:-1]
        if isinstance(step, ast.If) and any(_ends(loop, inner) for inner in step.body)
    ]
    counter = rf"\b{re.escape(ast.unparse(loop.target))}\b"
    asks = any("(" in question and not re.search(counter, question) for question in questions)
    counts = _COUNTS.match(ast.unparse(loop.iter)) is not None
    return asks and counts and _only_logs_and_sleeps(nodes, exits=False)


def _retries(loop: _Loop) -> bool:
    if not isinstance(loop, ast.While):
        if not _COUNTS.match(ast.unparse(loop.iter)):
            return False
        if _RETRY_NAME.search(ast.unparse(loop.target)):
            return True
    elif re.search(r"\b(subprocess\.(run|call)|os\.system)\(", ast.unparse(loop.test)):
        return True
    for index, statement in enumerate(loop.body):
        if isinstance(statement, ast.Try) and statement.handlers:
            on_success = [*statement.body, *statement.orelse, *loop.body[index + 1 :]]
            if any(_ends(loop, step) for step in on_success):
                return True
    return False


def _ends(loop: _Loop, statement: ast.stmt) -> bool:
    """Whether the statement ends the loop, whatever the data."""
    if isinstance(statement, ast.With):
        return any(_ends(loop, step) for step in statement.body)
    if isinstance(statement, ast.Assign) and isinstance(loop, ast.While):
        name = ast.unparse(statement.targets[0])
        return ast.unparse(loop.test) in (f"not {name}", f"{name} is None")
    return isinstance(statement, ast.Break | ast.Return)
