"""Reads the shape of a loop from its source, which tells a retry or a poll from work."""

from __future__ import annotations

import ast
import functools
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace

from unstuck._core.frames import Frame, Stack
from unstuck._diagnose.rules.threads import SourceLoop
from unstuck._os.stacks import origin, source_lines

_RETRY_NAME = re.compile(r"(?i)retr(y|ies)|attempt|(?<![a-z])tries|backoff|tenacity")
_TIME_NAME = re.compile(r"(?i)wait|slept|elapsed|sec|time|delay|poll|tick|beat|fail|error")
_COUNTS = re.compile(r"(\w+\.)?(range|count|repeat)\(")
_ENDLESS = re.compile(r"(\w+\.)?count\(")
_PAUSE = re.compile(r"(^|\.)(sleep|wait)$")
_IDLE_CALL = re.compile(
    r"(^|\.)(sleep|wait|print|log|debug|info|warn|warning|error|exception|flush|refresh|reload"
    r"|raise_for_status|time|monotonic|now|strftime|ctime|str|len|int|round|format|qsize)$"
    r"|^sys\.std|^tqdm\.|(bar|progress)\w*\.\w+$"
)
_NEW_BAR = re.compile(r"([\w.]+) = (?:\w+\.)*tqdm\(|\btqdm\(.*\) as ([\w.]+)")
_BAR_METHOD = re.compile(r"\.(update|write|set_\w+)$")
_ASKS_WORKERS = re.compile(
    r"\.(is_alive|poll|ready|done|running)\(|\.(exitcode|returncode)\b"
    r"|active_(children|count)|waitpid"
)
# A loop that works may use these names for other things.
_MAY_ASK_WORKERS = re.compile(r"\.(ready|done|running|qsize|empty|full|join|value)\b")
_ASKS_A_QUEUE = re.compile(r"(?m)^ *if .*\.(qsize|empty|full)\(")
_Loop = ast.For | ast.AsyncFor | ast.While
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_SCOPES = (*_FUNCTIONS, ast.ClassDef)


def loop_of(stack: Stack, sleeps: bool) -> SourceLoop | None:
    """The innermost loop of the user's that the thread is in, or of a library's if it sleeps."""
    attempts = None
    for depth, frame in enumerate(stack.frames):
        in_library = sleeps and origin(frame.file) == "library"
        # Some libraries retry by calling themselves.
        if in_library and is_for_retries(frame.file, frame.function):
            return attempts or SourceLoop(frame, is_for=False, retries=True)
        if not (in_library or origin(frame.file) == "user"):
            continue
        for loop in reversed(loops_around(frame)):
            if attempts and loop.retries:
                continue
            # A pause within an attempt is part of the work of whichever loop has asked for it.
            if sleeps and loop.retries and (depth or loop.is_for) and _is_in_attempt(frame):
                attempts = loop
                continue
            outer = (f for f in stack.frames[depth + 1 :] if origin(f.file) == "user")
            in_handler = any(map(_is_in_handler, (loop.header, *outer)))
            return replace(loop, in_handler=in_handler)
    return attempts


def is_readable(stack: Stack) -> bool:
    """Whether the user's frames all have a source, so that a loop among them would be seen."""
    return all(_has_source(frame) for frame in stack.frames if origin(frame.file) == "user")


@functools.lru_cache(maxsize=512)
def _has_source(frame: Frame) -> bool:
    return bool(_around(frame))


@functools.lru_cache(maxsize=512)
def _is_in_attempt(frame: Frame) -> bool:
    """Whether the line is in the body of a `try`, within its innermost loop."""
    for inner, outer in itertools.pairwise(reversed(_around(frame))):
        if isinstance(outer, ast.Try | _Loop):
            return isinstance(outer, ast.Try) and inner in outer.body
    return False


@functools.lru_cache(maxsize=512)
def _is_in_handler(frame: Frame) -> bool:
    return any(isinstance(node, ast.ExceptHandler) for node in _around(frame))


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
        idles = _counts_polls(loop, nodes, frame.file)
        return SourceLoop(header, is_for=True, retries=retries, idles=idles)
    test = "" if isinstance(loop.test, ast.Constant) else ast.unparse(loop.test)
    exits = bool(test) or _has_exit(nodes)
    tested = {ast.unparse(node) for node in ast.walk(loop.test) if isinstance(node, ast.expr)}
    spins = bool(re.search(r"exists\(|is_?(file|dir)\(", test))
    idles = _only_logs_and_sleeps([*nodes, *ast.walk(loop.test)], exits, frame.file, spins)
    text = ast.unparse(loop)
    may_ask = (_MAY_ASK_WORKERS if idles else _ASKS_A_QUEUE).search(text)
    # A loop that waits for something else counts its polls, not its steps.
    counted = dict.fromkeys([*_counted(nodes), *_counted_elsewhere(nodes, frame.file, tested)])
    counters = [name for name in counted if name in tested or not (idles and exits)]
    return SourceLoop(
        header,
        is_for=False,
        retries=retries,
        idles=idles,
        endless=not exits,
        watches_workers=bool(may_ask or _ASKS_WORKERS.search(text)),
        counters=() if retries else tuple(counters),
        drains=tuple(name for name in sorted(tested) if test in (name, f"len({name}) > 0")),
    )


def _has_exit(nodes: list[ast.AST]) -> bool:
    return any(isinstance(node, ast.Break | ast.Return) for node in nodes)


def _counted(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add):
            name = ast.unparse(node.target)
            if not _RETRY_NAME.search(name) and not _TIME_NAME.search(name):
                yield name


def _counted_elsewhere(nodes: list[ast.AST], file: str, tested: set[str]) -> Iterator[str]:
    """The counters of the file's functions that a loop calls, where the loop can see them too."""
    called = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    for function, names in _counters_by_function(file):
        if f"self.{function}" in called:
            yield from (name for name in names if name.startswith("self."))
        elif function in called:
            yield from (name for name in names if name in tested)


@functools.lru_cache(maxsize=8)
def _counters_by_function(file: str) -> list[tuple[str, list[str]]]:
    functions = (n for n in ast.walk(_parsed(file)) if isinstance(n, _FUNCTIONS))
    return [(function.name, [*_counted(ast.walk(function))]) for function in functions]


@functools.lru_cache(maxsize=8)
def _bars(file: str) -> set[str]:
    """The variables that hold a progress bar, whatever they are called."""
    text = "".join(source_lines(file))
    return {before or after for before, after in _NEW_BAR.findall(text)}


def _keeps_results(nodes: list[ast.AST], pauses: list[ast.Call]) -> bool:
    """Whether it adds what it has just got to something, or yields it. Time slept is no result."""
    slept = {ast.unparse(argument) for call in pauses for argument in call.args}
    assigned = (name for n in nodes if isinstance(n, ast.Assign) for name in _assigned(n))
    fetched = {name for name in assigned if not _TIME_NAME.search(name)} - slept
    kept = [n.value for n in nodes if isinstance(n, ast.Yield | ast.YieldFrom) and n.value] + [
        n.value
        for n in nodes
        if isinstance(n, ast.AugAssign)
        or (isinstance(n, ast.Assign) and isinstance(n.targets[0], ast.Subscript))
        if not any(map(_TIME_NAME.search, _assigned(n)))
    ]
    used = (part for value in kept for part in ast.walk(value))
    return any(isinstance(part, ast.Name) and part.id in fetched for part in used)


def _only_logs_and_sleeps(
    nodes: list[ast.AST], exits: bool, file: str, may_spin: bool = False
) -> bool:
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
    names = [name for name in names if _BAR_METHOD.sub("", name) not in _bars(file)]
    files = (ast.unparse(k.value) for call in calls for k in call.keywords if k.arg == "file")
    logs = all(map(_IDLE_CALL.search, names)) and all(re.search("std|log", f) for f in files)
    pauses = [n for n in nodes if isinstance(n, ast.Call) and _PAUSE.search(ast.unparse(n.func))]
    return logs and (may_spin or bool(pauses)) and not _keeps_results(nodes, pauses)


def _assigned(statement: ast.Assign | ast.AugAssign) -> Iterator[str]:
    target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
    return map(ast.unparse, target.elts if isinstance(target, ast.Tuple) else [target])


def _counts_polls(loop: ast.For | ast.AsyncFor, nodes: list[ast.AST], file: str) -> bool:
    """Whether it asks one question again and again, and otherwise only logs and sleeps."""
    if _ENDLESS.match(ast.unparse(loop.iter)):  # This is `while True`, with a count.
        return _only_logs_and_sleeps(nodes, _has_exit(nodes), file)
    # A test after the sleep is how a loop of real steps stops early.
    questions = [
        ast.unparse(step.test)
        for step in loop.body[:-1]
        if isinstance(step, ast.If) and any(_ends(loop, inner) for inner in step.body)
    ]
    counter = rf"\b{re.escape(ast.unparse(loop.target))}\b"
    asks = any("(" in question and not re.search(counter, question) for question in questions)
    counts = _COUNTS.match(ast.unparse(loop.iter)) is not None
    return asks and counts and _only_logs_and_sleeps(nodes, exits=False, file=file)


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
