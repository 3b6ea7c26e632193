"""How many processes fit in memory, how many `"auto"` runs, and how large map's chunks are."""

from __future__ import annotations

import math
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


_FIRST_SPELL, _LONGEST_SPELL = 0.08, 2.0
_QUICK_BATCH = 0.001  # seconds; only such a one can cost more to send than to read


@dataclass(frozen=True)
class Spell:
    """A stretch of the loop. Times are seconds for each batch."""

    period: float
    waiting: float  # of which, in the loader
    work: float  # reading and collating, wherever that ran
    cores_used: float  # by the workers and the loop together
    start_up: float = 0.0  # the workers', spread over the epoch


class Tuner:
    """One for each loader, over all its epochs. A count of 0 means the main process."""

    def __init__(self, cores: float) -> None:
        """`cores` is this rank's share."""
        self.count, self._cores = max(1, int(cores)), cores
        self._to_beat: tuple[float, int] | None = None  # the period that a count of workers gave
        self._inline_lost = False
        self.spell_seconds = _FIRST_SPELL  # how long to watch before the next see()

    def see(self, spell: Spell, most: int, may_go_inline: bool) -> None:
        self.spell_seconds = min(1.5 * self.spell_seconds, _LONGEST_SPELL)
        if self.count == 0:
            self.count = self._after_inline(spell)
        elif may_go_inline and not self._inline_lost and _may_be_quicker_inline(spell):
            self._to_beat, self.count = (spell.period + spell.start_up, self.count), 0
        elif spell.waiting > 0.1 * spell.period:
            room = self._cores / max(spell.cores_used, 0.01)  # above 1 when workers wait for I/O
            gain = spell.period / max(spell.period - spell.waiting, 1e-9)
            if room > 1.5:
                self.count = max(self.count, min(most, math.ceil(self.count * min(room, gain, 8))))
        else:
            self.count = max(1, min(self.count, math.ceil(1.5 * spell.work / spell.period)))

    def _after_inline(self, spell: Spell) -> int:
        to_beat, self._to_beat = self._to_beat, None
        if to_beat and spell.period > to_beat[0]:
            self._inline_lost = True
            return to_beat[1]
        # A batch that costs so much more than it did will pay for a worker.
        return int(spell.work > 2 * _QUICK_BATCH and spell.waiting > 0.2 * spell.period)


def _may_be_quicker_inline(spell: Spell) -> bool:
    """Generous, since workers slow each other, and a trial costs little."""
    inline = spell.period - spell.waiting + spell.work
    return spell.work < _QUICK_BATCH and inline < 1.3 * (spell.period + spell.start_up)


_SECONDS = 0.05  # long enough to drown a round trip, short enough that no core idles at the end
_BYTES = 4 << 20
_MOST_ITEMS = 8192


class ChunkSizer:
    def __init__(self) -> None:
        self._size = 1
        self._reading = 0.0

    def saw_input(self, count: int, seconds: float) -> None:
        """A slow input must not be waited on for long while results lie ready."""
        self._reading = seconds / max(1, count)

    def saw_chunk(self, count: int, seconds: float, size: int) -> None:
        if count:
            by_time = _SECONDS * count / max(seconds, 1e-9)
            fits = int(min(by_time, _BYTES * count / max(size, 1), _MOST_ITEMS))
            self._size = max(1, min(fits, max(self._size, 4 * count)))

    def next_size(self, remaining: int | None, workers: int) -> int:
        size = min(self._size, int(_SECONDS / self._reading)) if self._reading else self._size
        if remaining is not None and remaining > 0:
            size = min(size, -(-remaining // (2 * workers)))
        return max(1, size)
