"""Says how far a loop has come, and how long it may still take."""

from __future__ import annotations

import os
from typing import Any

from unstuck._diagnose.rules.position import Position
from unstuck._report.text import size


def reached(position: Position) -> str:
    if position.unit == "byte":
        name = os.path.basename(position.file)
        return f"{size(position.done)} of {size(position.total or 0)} of {name} read"
    if position.total is None:
        return f"{position.unit} {position.done + 1:,}"
    return f"{position.unit} {min(position.done + 1, position.total):,} of {position.total:,}"


def progress(position: Position) -> str:
    if position.seconds_left is None:
        return f"{reached(position)}, {rate(position)}"
    return f"{reached(position)}, {time_range(*position.seconds_left)} left"


def rate(position: Position) -> str:
    if position.unit == "byte":
        return f"{size(position.rate * 60)} a minute"
    if position.rate < 1:
        return f"{_rounded(position.rate * 60)} a minute"
    return f"{_rounded(position.rate)} a second"


def time_range(low: float, high: float) -> str:
    if high < 2:
        return "a moment"
    units = ((86400, "days"), (3600, "h"), (60, "min"))
    seconds, unit = next(((s, u) for s, u in units if high >= 2 * s and low >= s / 2), (1, "s"))
    return f"{_rounded(low / seconds)} to {_rounded(high / seconds)} {unit}"


def position_data(position: Position | None) -> dict[str, Any] | None:
    if position is None:
        return None
    return {
        "done": position.done,
        "total": position.total,
        "unit": position.unit,
        "per_second": position.rate,
        "seconds_left": list(position.seconds_left) if position.seconds_left else None,
    }


def _rounded(number: float) -> str:
    """Two significant digits, since an estimate has no more."""
    kept = float(f"{number:.2g}")
    return f"{kept:,.0f}" if kept >= 3 else f"{round(kept, 1) or kept:g}"
