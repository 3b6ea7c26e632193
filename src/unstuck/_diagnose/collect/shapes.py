"""The shape of a loop: what its exits depend on, and what else its turns do."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from unstuck._core.frames import Frame
from unstuck._diagnose.collect.flow import (
    Body,
    Flow,
    is_exit,
    is_stored,
    merged,
    operands,
    path_of,
    step_of,
    targets,
)
from unstuck._diagnose.collect.names import Path, Ref
from unstuck._diagnose.snapshot import Loop

Part = Literal["exit", "answer", "behind", "item", "other", "handled", "failure"]
_MOST_VARIABLES = 24


@dataclass(frozen=True)
class Shape:
    loop: Loop  # without what its variables did
    variables: dict[Ref, Part]
    rising: dict[Ref, bool]  # those of its exits that are only added to, and whether in every turn
    ignored: set[Ref]  # counts of turns, pauses and times
    path: Ref | str  # of the file whose existence is all that it asks
    mutates: bool  # A turn changes some object in place.
    drains: Ref | None  # It runs while this container holds something.
    sized: set[Ref]  # containers that others fill, of which it tests only the length


def shape_of(body: Body, header: Frame, depth: int, has_iterator: bool) -> Shape:
    """`has_iterator` is False for a `for` loop over something that never runs out."""
    top = body.top
    assert isinstance(top, ast.While | ast.For | ast.AsyncFor)
    own = [] if isinstance(top, ast.While) else [path_of(name) for name in targets(top.target)]
    leaves = [node for node in body.parents if is_exit(body, node)]
    retry = is_a_retry(body)
    # Each side of `not done and time() < end` is an exit of its own.
    flows = [body.flow(test) for test in _tests(body, leaves) for test in operands(test)]
    flows += _refreshed(body, merged(flows))
    exits = merged(flows)
    counts = {*_refs(body, own), *(ref for each in body.family for ref in _counts(each))}
    ignored = counts | {ref for each in body.family for ref in _incidental(each)}
    variables: dict[Ref, Part] = dict.fromkeys(sorted(exits.behind - (ignored - counts)), "behind")
    variables |= {r: "answer" if r in exits.answers else "exit" for r in sorted(exits.refs)}
    added = {ref for each in body.family for ref in _added_to(each)} | counts
    rising = {ref: ref in counts for ref in variables if ref in added}
    variables |= dict.fromkeys(_refs(body, [*_taken(body), *(own if has_iterator else ())]), "item")
    for ref in sorted({ref for each in body.family for ref in _mentioned(each)} - ignored):
        variables.setdefault(ref, "other")
    for ref in _refs(body, _set_by_handlers(body)) if retry else ():
        if variables.get(ref, "other") == "other":
            variables[ref] = "failure" if ref in ignored else "handled"
    calls = [(each, call, callee) for each in body.family for call, callee in each.callees.items()]
    tries = [node for node in body.parents if isinstance(node, ast.Try) and node.handlers]
    named = (
        ast.unparse(handler.type) for node in tries for handler in node.handlers if handler.type
    )
    is_timed = ["clock" in flow.marks and not flow.calls for flow in flows]
    questions = merged(flow for flow in flows if not flow.refs & counts).calls
    loop = Loop(
        header,
        top.body[-1].end_lineno or 0,
        depth,
        is_for=has_iterator,
        endless=not (has_iterator or leaves or flows),
        by_the_clock=not (has_iterator or retry) and bool(flows) and all(is_timed),
        asks=tuple(
            sorted({getattr(call, "lineno", 0) for call in questions if call in body.parents})
        ),
        unread="fetch" in exits.marks,
        draws="draw" in exits.marks,
        watches="watches" in exits.marks,
        pauses=any(callee == "pause" for _, _, callee in calls),
        acts=0 if retry else _first_act(body, exits) or _timed_store(body, exits),
        uses_count=any(_uses(body, node, counts, ignored) for node in body.parents),
        retries=retry,
        catches=next(named, ""),
        attempts=tuple((node.body[0].lineno, node.body[-1].end_lineno or 0) for node in tries),
        handlers=tuple((h.lineno, h.end_lineno or 0) for node in tries for h in node.handlers),
    )
    kept = dict(list(variables.items())[:_MOST_VARIABLES])
    mutates = any(_mutates(each, node, ignored) for each in body.family for node in each.parents)
    path, sized = _tested_path(body, exits), set() if mutates else _sized(body)
    return Shape(loop, kept, rising, ignored, path, mutates, _drained(body), sized)


def _set_by_handlers(body: Body) -> list[Path]:
    places: dict[Path, set[bool]] = defaultdict(set)
    for node in filter(is_stored, body.parents):
        is_handler = any(isinstance(holder, ast.ExceptHandler) for holder, _ in body.above(node))
        places[path_of(node)].add(is_handler)
    return [path for path, found in places.items() if found == {True}]


def _sized(body: Body) -> set[Ref]:
    def is_measured(node: ast.AST) -> bool:
        call = body.parents[node]
        return body.callees.get(call) == "pure" and path_of(getattr(call, "func", call)) == ("len",)

    used = [n for n in body.parents if path_of(n) and not path_of(body.parents[n])]
    otherwise = [path_of(node) for node in used if not is_measured(node)]
    paths = (path_of(node) for node in used if is_measured(node))
    return set(_refs(body, [p for p in paths if all(o[: len(p)] != p for o in otherwise)]))


def _drained(body: Body) -> Ref | None:
    """`todo` in `while todo:` and in `while len(todo) > 0:`."""
    test = getattr(body.top, "test", body.top)
    test = getattr(test, "left", test)
    if isinstance(test, ast.Call) and body.callees[test] == "pure" and test.args:
        test = test.args[0]
    return body.ref(path_of(test))


def _mutates(body: Body, node: ast.AST, ignored: set[Ref]) -> bool:
    if isinstance(node, ast.Expr):
        return body.callees.get(node.value) == "pure"
    if isinstance(node, ast.AugAssign):
        return body.ref(path_of(node.target)) not in ignored
    sets_a_part = isinstance(node, ast.Subscript | ast.Attribute) and is_stored(node)
    return sets_a_part and body.ref(path_of(node)) not in ignored


def _tested_path(body: Body, exits: Flow) -> Ref | str:
    call, *others = exits.calls or [body.top]
    if others or not isinstance(call, ast.Call) or body.callees.get(call) != "exists":
        return ""
    path = call.args[0] if call.args else getattr(call.func, "value", call)
    if isinstance(path, ast.Call) and len(path.args) == 1 and body.callees[path] == "pure":
        path = path.args[0]  # `Path(name).exists()`
    return str(path.value) if isinstance(path, ast.Constant) else body.ref(path_of(path)) or ""


def _refs(body: Body, paths: list[Path]) -> list[Ref]:
    return [ref for path in paths if (ref := body.ref(path))]


def _tests(body: Body, leaves: list[ast.AST]) -> Iterator[ast.AST]:
    if isinstance(body.top, ast.While) and not isinstance(body.top.test, ast.Constant):
        yield body.top.test
    for node in leaves:
        yield from body.conditions(node)
    # After `if not ready: continue`, an exit needs no condition of its own.
    if any(not body.conditions(node) for node in leaves):
        skips = (node for node in body.parents if isinstance(node, ast.Continue))
        yield from (test for node in skips for test in body.conditions(node))


def _refreshed(body: Body, exits: Flow) -> Iterator[Flow]:
    """After `job.reload()`, all of `job` is the answer that `job.state` is a part of."""
    for call, callee in body.callees.items():
        owner = body.ref(path_of(getattr(call, "func", call))[:-1])
        if owner is None or isinstance(callee, str) or not isinstance(body.parents[call], ast.Expr):
            continue
        parts = {
            r for r in exits.refs if r.function == owner.function and r.path[:-1] == owner.path
        }
        if callee is None and parts and not body.is_module(owner):
            yield Flow({owner}, {owner}, calls={call})
        for path in callee.assigned if callee else ():
            if callee and callee.ref(path) in parts:
                yield merged([callee.flow_of_variable(path, {}), Flow({owner}, calls={call})])


def _added_to(body: Body) -> list[Ref]:
    adds = (
        p
        for p, steps in body.updated.items()
        if all(isinstance(step_of(s)[0], ast.Add) for s in steps)
    )
    return _refs(body, [path for path in adds if path not in body.assigned])


def _counts(body: Body) -> list[Ref]:
    """The variables that change by the same step in every turn, whatever it achieves."""

    def is_regular(path: Path, statement: ast.AST) -> bool:
        operator, step = step_of(statement)
        # A branch is taken in every turn if the other one ends the loop.
        branches = (
            (p.orelse if c in p.body else p.body)
            for p, c in body.above(statement)
            if isinstance(p, ast.If)
        )
        is_sure = all(other and is_exit(body, other[-1]) for other in branches)
        # What is multiplied converges or grows, unless it is the length of a pause.
        is_count = isinstance(operator, ast.Add | ast.Sub) or path in _paces(body)
        is_even = isinstance(step, ast.Constant) or path_of(step) in _paces(body)
        return is_sure and is_count and is_even

    regular = (p for p, steps in body.updated.items() if all(is_regular(p, s) for s in steps))
    return _refs(body, list(regular))


def _paces(body: Body) -> set[Path]:
    pauses = (call for call, callee in body.callees.items() if callee == "pause")
    words = (word for call in pauses for word in getattr(call, "args", ()))
    return {path_of(node) for word in words for node in ast.walk(word)} - {()}


def _incidental(body: Body) -> list[Ref]:
    fresh = (p for p in body.assigned if body.ref(p) not in body.flow_of_variable(p, {}).refs)
    return _refs(body, [*_paces(body), *body.passing, *fresh])


def _taken(body: Body) -> list[Path]:
    def takes(value: ast.AST) -> bool:
        return body.callees.get(value.value if isinstance(value, ast.Await) else value) == "takes"

    return [path for path, values in body.assigned.items() if any(map(takes, values))]


def _mentioned(body: Body) -> list[Ref]:
    found = []
    for node, parent in body.parents.items():
        is_a_stream = isinstance(parent, ast.keyword) and (
            body.callees.get(body.parents[parent]) == "log"
        )
        if (path := path_of(node)) and not (isinstance(parent, ast.Attribute) or is_a_stream):
            is_called = getattr(parent, "func", None) is node
            if not (is_called and body.callees[parent] in ("log", "draw", "clock")):
                found.append(path[:-1] if is_called else path)
    return _refs(body, found)


def _first_act(body: Body, exits: Flow) -> int:
    """The line of the first thing that a turn does beyond asking, logging and pausing."""
    for node in sorted(body.parents, key=exits.calls.__contains__):  # Questions come last.
        callee = body.callees.get(node, "pure")
        is_unknown = (callee is None or callee == "takes") and node not in exits.calls
        yields = isinstance(node, ast.Yield | ast.YieldFrom)
        if is_unknown or yields or (isinstance(callee, Body) and _first_act(callee, exits)):
            return int(getattr(node, "lineno", 1))
    return 0


def _timed_store(body: Body, exits: Flow) -> int:
    """The line that sets a tested variable only when a time has come, as a quota's reset does."""
    for each in body.family:
        for node in each.parents:
            if is_stored(node) and each.ref(path_of(node)) in exits.refs:
                tests = merged(map(each.flow, each.conditions(node)))
                if "clock" in tests.marks and each.ref(path_of(node)) not in tests.refs:
                    return int(getattr(node if each is body else body.top, "lineno", 1))
    return 0


def _uses(body: Body, node: ast.AST, counts: set[Ref], ignored: set[Ref]) -> bool:
    is_read = isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)
    if not is_read or body.ref(path_of(node)) not in counts:
        return False
    holders = [parent for parent, _ in body.above(node)]
    if any(isinstance(n, ast.Raise) or body.callees.get(n) in ("log", "pause") for n in holders):
        return False
    stored = [target for n in holders if isinstance(n, ast.Assign) for target in n.targets]
    stored += (n.target for n in holders if isinstance(n, ast.AugAssign))
    if stored:
        return any(body.ref(path_of(t)) not in ignored for t in stored)
    return any(isinstance(n, ast.Call | ast.Subscript) for n in holders)


def is_a_retry(body: Body) -> bool:
    """Whether a turn that raises nothing ends the loop, whatever the data."""
    test = getattr(body.top, "test", None)

    def ends(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.With | ast.AsyncWith):
            return any(map(ends, statement.body))
        if isinstance(statement, ast.Assign) and test:
            name = ast.unparse(statement.targets[0])
            sets_a_flag = isinstance(statement.value, ast.Constant)
            return ast.unparse(test) in (f"{name} is None", f"not {name}" * sets_a_flag)
        return isinstance(statement, ast.Break | ast.Return)

    statements: list[ast.stmt] = getattr(body.top, "body", [])
    for index, node in enumerate(statements):
        if isinstance(node, ast.Try) and node.handlers:
            skips = any(isinstance(n, ast.Continue) for step in node.body for n in ast.walk(step))
            if not skips and any(map(ends, [*node.body, *node.orelse, *statements[index + 1 :]])):
                return True
    return False
