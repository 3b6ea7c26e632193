"""Finds the exits of a loop that compare a moving value with a fixed bound."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from unstuck._diagnose.collect import source
from unstuck._diagnose.collect.flow import Body, is_exit, operands, path_of, step_of, targets
from unstuck._diagnose.collect.names import Path
from unstuck._diagnose.collect.numbers import Numbers
from unstuck._diagnose.collect.outline import may_leave
from unstuck._diagnose.collect.shapes import is_a_retry

_ZERO = ast.Constant(0)


@dataclass(eq=False)
class Bound:
    """The loop goes on while `small` is below `big`."""

    small: ast.AST
    big: ast.AST
    mover: Path
    rises: bool  # `small` moves, and not `big`.
    is_inclusive: bool = False
    is_a_clock: bool = False
    is_a_count: bool = True  # It moves by one, so that it tells no value of the user's.
    is_sure: bool = False  # No condition stands over its step.
    step_line: int = 0  # if it moves by one in each turn of this very loop
    provisos: list[ast.AST] = field(default_factory=list)  # It holds only if these do.
    scale: float = 0.0  # the most that was seen to be left


@dataclass
class Exits:
    bounds: list[Bound] = field(default_factory=list)
    early: int = 0  # the line of any other exit that depends on what the turns do
    has_any: bool = False
    retries: bool = False  # A turn that raises nothing ends it.
    only_watches: bool = False  # It asks whether threads or processes are done, and does no work.


def exits_of(body: Body, numbers: Numbers, caught: set[str]) -> Exits:
    """`caught` names the exceptions that a `try` around the loop takes."""
    calls = [callee for each in body.family for callee in each.callees.values()]
    found, top = Exits(only_watches="watches" in calls and None not in calls), body.top
    found.retries = is_a_retry(body)
    clauses: list[tuple[list[ast.AST], bool, bool]] = []
    if isinstance(top, ast.While) and not isinstance(top.test, ast.Constant):
        clauses += (([test], True, True) for test in operands(top.test, ast.And))
    for node in body.parents:
        if may_leave(node):
            # A bound that ends an inner loop ends the work too, if no turn resets its count.
            first, *outer = [*body.conditions(node), _ZERO]
            for test in operands(first, ast.Or):
                tests = [p for t in (test, *outer[:-1]) for p in operands(t, ast.And)]
                clauses.append((tests, False, isinstance(node, ast.Call) or is_exit(body, node)))
    for tests, goes_on, is_own in clauses:
        found.has_any |= is_own
        bounds = [(t, bound) for t in tests if (bound := _bound(body, numbers, t, goes_on))]
        others = [test for test in tests if not bounds or test is not bounds[0][0]]
        if varying := [test for test in others if _varies(body, test)]:
            found.early = found.early or is_own * getattr(varying[0], "lineno", 0)
        elif bounds:
            bounds[0][1].provisos = others
            found.bounds.append(bounds[0][1])
    raises = (n.exc for each in body.family for n in each.parents if isinstance(n, ast.Raise))
    for error in filter(None, raises):
        if set(path_of(getattr(error, "func", error))[-1:]) & caught:
            found.early = found.early or error.lineno
    return found


def _paths(node: ast.AST) -> Iterator[Path]:
    if path := path_of(node):
        yield path
    else:
        yield from (path for child in ast.iter_child_nodes(node) for path in _paths(child))


def _own(body: Body) -> list[Path]:
    target = getattr(body.top, "target", None)
    return [path_of(name) for name in targets(target)] if target else []


def is_assigned(body: Body, path: Path) -> bool:
    """Whether a turn gives it, or the object that holds it, a new value."""
    refs = {body.ref(path[:length]) for length in range(1, len(path) + 1)}
    return any(each.ref(p) in refs for each in body.family for p in (*each.assigned, *each.passing))


def _steps(body: Body, path: Path) -> list[tuple[Body, ast.AST]]:
    ref = body.ref(path)
    updates = ((each, *pair) for each in body.family for pair in each.updated.items())
    return [(each, step) for each, p, steps in updates if each.ref(p) == ref for step in steps]


def _varies(body: Body, test: ast.AST) -> bool:
    changes = (is_assigned(body, p) or _steps(body, p) or p[:1] in _own(body) for p in _paths(test))
    return any(changes) or any(node in body.callees for node in ast.walk(test))


def _bound(body: Body, numbers: Numbers, test: ast.AST, goes_on: bool) -> Bound | None:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _bound(body, numbers, test.operand, not goes_on)
    if not isinstance(test, ast.Compare):  # `while todo:`
        if goes_on and path_of(test) and numbers.length(test) and numbers.of(test) is None:
            test = ast.Call(ast.Name("len"), [test], [])  # type: ignore[list-item]
        elif not goes_on or not (_is_a_length(test) or _steps(body, path_of(test))):
            return None
        return _moving(body, numbers, Bound(_ZERO, test, (), False))
    small, op, big = test.left, test.ops[0], test.comparators[0]
    if isinstance(op, ast.NotEq if goes_on else ast.Eq):
        is_below = (numbers.of(small) or 0) <= (numbers.of(big) or 0)
    elif isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE) and len(test.ops) == 1:
        is_below = isinstance(op, ast.Lt | ast.LtE) == goes_on
    else:
        return None
    small, big = (small, big) if is_below else (big, small)
    is_inclusive = isinstance(op, ast.LtE | ast.GtE if goes_on else ast.Lt | ast.Gt)
    tries = (Bound(small, big, (), rises, is_inclusive) for rises in (True, False))
    found = next(filter(None, (_moving(body, numbers, bound) for bound in tries)), None)
    is_hidden = goes_on and len(path_of(small)) > 1 and not _varies(body, test)
    # Code that we do not read may move an object's attribute.
    return found or (Bound(small, big, path_of(small), True, is_inclusive) if is_hidden else None)


def _is_a_length(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and path_of(node.func) == ("len",)


def _moving(body: Body, numbers: Numbers, bound: Bound) -> Bound | None:
    """Fills the bound in, if the side that it says moves does so in even steps."""
    moving, fixed = (bound.small, bound.big) if bound.rises else (bound.big, bound.small)
    paths = [*_paths(moving), *_paths(fixed)]
    if any(is_assigned(body, p) for p in paths) or any(_steps(body, p) for p in _paths(fixed)):
        return None
    if any(path[:1] in _own(body) for path in paths if path != path_of(moving)):
        return None
    if any(map(numbers.clock, ast.walk(moving))):
        bound.is_a_clock = bound.is_sure = True
        return bound
    if _is_a_length(moving):
        bound.mover = [*_paths(moving)][-1]
        is_constant = not any(path_of(n)[:-1] == bound.mover for n in body.parents)
        return None if is_constant and not isinstance(fixed, ast.Constant) else bound
    bound.mover = next(_paths(moving), ())
    if bound.mover in _own(body)[:1]:
        counter = path_of(getattr(getattr(body.top, "iter", moving), "func", moving))[-1:]
        bound.is_sure, bound.step_line = True, 1 << 30
        return (
            bound if bound.rises and counter in [("enumerate",), ("count",), ("range",)] else None
        )
    steps = _steps(body, bound.mover) if path_of(moving) else []
    sums = [step_of(step) for _, step in steps]
    if not sums or not all(isinstance(op, ast.Add if bound.rises else ast.Sub) for op, _ in sums):
        return None
    bound.is_a_count = all(isinstance(size, ast.Constant) and size.value == 1 for _, size in sums)
    (each, step), *others = steps
    holders = [holder for holder, _ in each.above(step) if holder is not body.top]
    bound.is_sure = not any(isinstance(h, ast.If | ast.ExceptHandler) for h in holders)
    is_direct = each is body and not (others or any(isinstance(h, source.LOOPS) for h in holders))
    bound.step_line = getattr(step, "lineno", 0) * (
        is_direct and bound.is_sure and bound.is_a_count
    )
    return bound
