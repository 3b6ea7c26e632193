"""Computes a few saved results again, to see whether the function still gives them."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable
from typing import Any

from unstuck._map.resume.matching import Resume

_ITEMS = 12
_REPEATS = 4  # so that the function is called 16 times at most


def check_sample(
    resume: Resume,
    end: int,
    items_at: Callable[[int, int], list[Any]],
    compute: Callable[[list[tuple[int, Any]]], list[list[Any]]],
) -> None:
    """Of the items before `end`. `compute` gives each one's result in a list, empty on a fault."""
    runs = [(start, count) for start, count in resume.runs() if start + count <= end]
    picks, saved = [], []
    for (start, count), offsets in _spread(runs).items():
        items = items_at(start, count)
        if loaded := resume.load(start, items):
            picks += [(start + offset, items[offset]) for offset in offsets]
            saved += [loaded[0][offset] for offset in offsets]
    fresh = compute(picks)
    if not picks or not all(fresh):
        resume.settle(len(picks), "differ")
        return
    others = [at for at, (new,) in enumerate(fresh) if not resume.are_equal(new, saved[at])]
    repeats = list(itertools.islice(itertools.cycle(others), _REPEATS))
    again = zip(repeats, compute([picks[at] for at in repeats]), strict=True)
    if any(new and resume.are_equal(new, fresh[at]) is False for at, new in again):
        resume.settle(len(picks), "vary")
    else:
        resume.settle(len(picks), "differ" if others else "agree")


def _spread(runs: list[tuple[int, int]]) -> dict[tuple[int, int], list[int]]:
    """Offsets in runs, from the first saved item to the last."""
    firsts = [0, *itertools.accumulate(count for _, count in runs)]
    total, offsets = firsts[-1], dict[tuple[int, int], list[int]]()
    count = min(_ITEMS, total)
    for step in range(count):
        # The shift keeps an even stride from meeting only even items, say.
        shift = step % 2 if total >= 2 * _ITEMS and step < count - 1 else 0
        number = step * (total - 1) // max(1, count - 1) + shift
        run = bisect.bisect_right(firsts, number) - 1
        offsets.setdefault(runs[run], []).append(number - firsts[run])
    return offsets
