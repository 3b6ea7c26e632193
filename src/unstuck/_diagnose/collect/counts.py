"""Makes a level's count from an iterator's numbers, a row of the table, or a loop's bound."""

from __future__ import annotations

import ast
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from unstuck._diagnose.collect.bounds import Bound
from unstuck._diagnose.collect.numbers import Numbers
from unstuck._diagnose.collect.outline import name_of_a_step
from unstuck._diagnose.known import Row
from unstuck._diagnose.snapshot import Count, Level

_PARTS = 1_000_000


def relabelled(count: Count, **changes: Any) -> Count:
    return replace(count, level=replace(count.level, **changes))


def share(nest: Sequence[Count]) -> float:
    """The part that is done, as far as the counts show it."""
    if not nest or nest[0].done is None or nest[0].left is None:
        return 0.0
    inner = share(nest[1:]) if nest[0].level.kind == "loop" else 0.0
    return (nest[0].done + inner) / max(nest[0].done + nest[0].left, 1)


def of_iterator(level: Level, taken: int | None, left: int | None) -> Count:
    """The item that was handed out last is still being worked on."""
    if min(taken or 0, left or 0) < 0:
        raise OSError("the iterator is gone")
    at_hand = taken != 0
    done = None if taken is None else taken - at_hand
    return Count(level, done, None if left is None else left + at_hand)


def of_row(row: Row, numbers: Numbers, own: Level) -> Count | None:
    """None unless all that the row names can be read."""
    assert row.counts
    values = {}
    for name in ("total", "done", "left", "first", "began", "moved_at"):
        if text := getattr(row.counts, name):
            if (value := numbers.of(text)) is None or (name == "total" and value <= 0):
                return None
            values[name] = value
    total, done, left = values.get("total"), values.get("done"), values.get("left")
    if total is not None:
        done = min(max(total - (left or 0) if done is None else done, 0), total)
        left = total - done
    steps, rest = (None if number is None else max(int(number), 0) for number in (done, left))
    began, moved_at = (
        values[name] - time.time() + time.monotonic() if name in values else None
        for name in ("began", "moved_at")
    )
    count = Count(own, steps, rest, int(values.get("first", 0)), began, moved_at)
    unit = row.words if row.words in ("batch", "task") else "item"
    is_even = row.words in ("epoch", "batch", "step")
    name = row.words or own.name
    return relabelled(count, name=name, unit=unit, kind=row.counts.kind, is_even=is_even)


def of_bound(bound: Bound, numbers: Numbers, own: Level, line: int) -> Count | None:
    """`line` is the one that the loop's function is at."""
    small, big = numbers.of(bound.small), numbers.of(bound.big)
    if small is None or big is None or big <= 0 or small > big + 1:
        return None
    left = max(big - small, 0)
    level = replace(own, kind="loop" if bound.step_line else "flat", must_move=not bound.is_sure)
    if bound.is_a_clock:
        return Count(replace(level, unit="second"), None, math.ceil(left))
    if not (bound.is_a_count and isinstance(small + big, int)):
        bound.scale = big if bound.rises else max(bound.scale, left, 1e-300)
        parts = round(_PARTS * left / bound.scale)
        return Count(replace(level, unit="part"), _PARTS - parts if bound.rises else None, parts)
    # Once it has taken this turn's step, it is one ahead of the turns that are done.
    ahead = int(0 < bound.step_line < line)
    done = max(int(small) - ahead - bound.is_inclusive, 0) if bound.rises else None
    is_named = bound.rises and not isinstance(bound.small, ast.Call)
    name = name_of_a_step(ast.Name(bound.mover[-1])) if is_named else "item"
    level = replace(level, name=name, is_even=bool(bound.step_line))
    return Count(level, done, int(left) + ahead + bound.is_inclusive)
