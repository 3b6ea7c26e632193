"""How many processes fit in memory, how many `"auto"` runs, and how large map's chunks are."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

_LOW_SHARE, _LAST_SHARE = 0.4, 0.15
_HORIZON = 120.0  # seconds ahead that a warning looks
_LEAST_GROWTH, _LEAST_STEP = 20e6, 1e6  # bytes
_PEAKS = 6  # The rate of growth is taken over this many.


def processes_that_fit(wanted: int, running: int, available: int, cost: int) -> int:
    """At least one: if even that does not fit, its failure to start will say so."""
    return max(1, running, min(wanted, running + available // max(1, cost)))


def share_out(lanes: int, processes: int) -> list[list[int]]:
    """Deal lanes out in turn, since the batches of adjacent lanes are needed in sequence."""
    return [list(range(first, lanes, processes)) for first in range(min(lanes, processes))]


def is_low(available: int, limit: int) -> bool:
    return available < limit * _LOW_SHARE


def is_nearly_full(available: int, limit: int) -> bool:
    return available < limit * _LAST_SHARE


@dataclass(frozen=True)
class Reading:
    time: float
    private: int
    resident: int


@dataclass(frozen=True)
class Climb:
    """The memory growth of one worker."""

    private: int
    grown: int
    rate: float  # bytes a second
    seconds_left: float
    copying: bool  # True if private memory grows but resident does not, as in copy-on-write.


def with_reading(series: list[Reading], new: Reading) -> list[Reading]:
    """Keep the first reading and the latest peaks, since a leak may grow in rare steps."""
    if not series or new.private < (series[0].private + series[-1].private) / 2:
        return [new]  # What is given back was no leak.
    if new.private < series[-1].private + _LEAST_STEP:
        return series
    return [series[0], *series[1:][-_PEAKS:], new]


def find_climb(
    readings: dict[int, list[Reading]], available: int, is_fatal: bool = False
) -> tuple[int, Climb] | None:
    """The worker that grows fastest, if the workers together would soon meet the limit.

    If the limit `is_fatal`, one step is evidence enough when a second would not fit.
    """
    now = max((series[-1].time for series in readings.values()), default=0.0)
    climbs = {}
    for pid, series in readings.items():
        first, last, recent = series[0], series[-1], series[-_PEAKS:]
        grown, step = last.private - first.private, last.private - series[-2:][0].private
        is_last_step = is_fatal and step >= available and last.time == now
        is_rising = len(series) >= 3 and series[-3].private < series[-2].private < last.private
        if grown >= _LEAST_GROWTH and (is_rising or is_last_step):
            rate = (last.private - recent[0].private) / max(now - recent[0].time, 1e-3)
            copying = last.resident - first.resident < grown / 2
            left = 0.0 if is_last_step else math.inf
            climbs[pid] = Climb(last.private, grown, rate, left, copying)
    # Healthy workers grow too as they warm up, but by less than is left. Before a limit that is
    # not fatal, the readings begin late and show only the end of the growth.
    least = available if is_fatal else available / 4
    if not climbs or sum(climb.grown for climb in climbs.values()) < least:
        return None
    pid = max(climbs, key=lambda pid: (-climbs[pid].seconds_left, climbs[pid].rate))
    left = min(climbs[pid].seconds_left, available / sum(c.rate for c in climbs.values()))
    return (pid, replace(climbs[pid], seconds_left=left)) if left <= _HORIZON else None


_FIRST_SPELL, _LONGEST_SPELL = 0.08, 2.0
# Only a batch that is read in fewer seconds than this can cost more to send than to read.
_QUICK_BATCH = 0.001


@dataclass(frozen=True)
class Spell:
    """Measurements over an interval of the user's loop. Times are seconds per batch."""

    period: float
    waiting: float  # the part of the period spent in the loader
    work: float  # reading and collating, wherever that ran
    cores_used: float  # by the workers and the loop together
    start_up: float = 0.0  # the workers' start-up time, spread over the epoch


class Tuner:
    """Chooses a loader's worker count across its epochs. A count of 0 means the main process."""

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
            # This is above 1 when the workers mostly wait for I/O.
            room = self._cores / max(spell.cores_used, 0.01)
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
        # Batches that have become this slow are worth a worker again.
        return int(spell.work > 2 * _QUICK_BATCH and spell.waiting > 0.2 * spell.period)


def _may_be_quicker_inline(spell: Spell) -> bool:
    """The test is lenient, since workers slow each other down and a trial costs little."""
    inline = spell.period - spell.waiting + spell.work
    return spell.work < _QUICK_BATCH and inline < 1.3 * (spell.period + spell.start_up)


# A chunk should take long enough to hide a round trip, but not so long that cores idle at the end.
_SECONDS = 0.05
_BYTES = 4 << 20
_MOST_ITEMS = 8192


class ChunkSizer:
    """Sizes the chunks of `map` from the time and bytes that earlier ones took."""

    def __init__(self) -> None:
        self._size = 1
        self._reading = 0.0

    def saw_input(self, count: int, seconds: float) -> None:
        """Record the input's speed: filling a chunk from a slow one must not delay results."""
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
