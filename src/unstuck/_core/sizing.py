"""How many processes fit in memory, and whether one of them is about to use it up."""

from __future__ import annotations

from dataclasses import dataclass

_LOW_SHARE = 0.4
_HORIZON = 120.0  # seconds
_LEAST_GROWTH = 20e6


def processes_that_fit(wanted: int, running: int, available: int, cost: int) -> int:
    """Never fewer than one: if that does not fit, its own error says so."""
    return max(1, running, min(wanted, running + available // max(1, cost)))


def share_out(lanes: int, processes: int) -> list[list[int]]:
    """Neighbours go apart, since their batches are wanted one after the other."""
    return [list(range(first, lanes, processes)) for first in range(min(lanes, processes))]


def is_low(available: int, limit: int) -> bool:
    return available < limit * _LOW_SHARE


@dataclass(frozen=True)
class Reading:
    time: float
    private: int
    resident: int


@dataclass(frozen=True)
class Climb:
    private: int
    rate: float  # bytes a second
    seconds_left: float
    copying: bool  # its own memory grows while its size does not: shared pages are being copied


def find_climb(readings: dict[int, list[Reading]], available: int) -> tuple[int, Climb] | None:
    """The worker that grows fastest, if the workers together would soon meet the limit."""
    rates = {}
    for pid, series in readings.items():
        if len(series) >= 3 and series[-3].private < series[-2].private < series[-1].private:
            grown = series[-1].private - series[0].private
            if grown >= _LEAST_GROWTH:
                rates[pid] = grown / (series[-1].time - series[0].time)
    if not rates or available / sum(rates.values()) > _HORIZON:
        return None
    pid = max(rates, key=rates.__getitem__)
    first, last = readings[pid][0], readings[pid][-1]
    copying = last.resident - first.resident < (last.private - first.private) / 2
    return pid, Climb(last.private, rates[pid], available / sum(rates.values()), copying)
