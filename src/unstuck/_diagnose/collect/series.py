"""Follows one count or one value from reading to reading. The values themselves stay here."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from unstuck._diagnose.collect.values import Value
from unstuck._diagnose.snapshot import Count, Mark, Tally, Track

_MOST_CHANGES = 96
_RECENT_MARKS = 48
_OLD_MARKS = 48


def _count(tally: Tally) -> int:
    return -(tally.left or 0) if tally.done is None else tally.done


class Tallies:
    """The latest run at each site."""

    def __init__(self) -> None:
        self._runs: dict[Hashable, tuple[Hashable, Tally]] = {}
        self._times = (0.0, 0.0)  # of the last two readings

    def begin(self, now: float) -> None:
        self._times = self._times[1], now
        if len(self._runs) > 1024:
            self._runs = {site: run for site, run in self._runs.items() if self._is_current(run[1])}

    def repeat(self, now: float) -> None:
        """Notes a reading in which nothing has changed."""
        for site, (run, tally) in self._runs.items():
            if tally.until == self._times[1]:
                self._runs[site] = run, replace(tally, until=now, readings=tally.readings + 1)
        self.begin(now)

    def see(self, site: Hashable, run: Hashable, tally: Tally) -> None:
        old_run, old = self._runs.get(site, (run, None))
        if old is None or run != old_run or (step := _count(tally) - _count(old)) < 0:
            tally = replace(tally, restarted=old is not None)
        else:
            tally = replace(
                tally,
                since=old.since,
                moved=old.moved + step,
                moved_at=tally.until if step else old.moved_at,
                readings=old.readings + 1,
                restarted=old.restarted,
            )
        self._runs[site] = run, tally

    def _is_current(self, tally: Tally) -> bool:
        return tally.until >= self._times[0]  # A single reading of a running process may fail.

    def current(self) -> tuple[Tally, ...]:
        return tuple(tally for _, tally in self._runs.values() if self._is_current(tally))


class Marks:
    """A thread's levels over its whole life: all recent readings, and evenly spaced old ones."""

    def __init__(self) -> None:
        self._recent: deque[Mark] = deque()
        self._old: list[Mark] = []
        self._spacing = 0.0

    def see(self, now: float, counts: tuple[Count, ...]) -> None:
        self._recent.append(Mark(now, counts))
        if len(self._recent) > _RECENT_MARKS:
            mark = self._recent.popleft()
            if not self._old or mark.time - self._old[-1].time >= self._spacing:
                self._old.append(mark)
            if len(self._old) > _OLD_MARKS:
                self._old = self._old[::2]
                self._spacing = (mark.time - self._old[0].time) / len(self._old)

    def repeat(self, now: float) -> None:
        if self._recent:
            self.see(now, self._recent[-1].counts)

    def kept(self) -> tuple[Mark, ...]:
        return *self._old, *self._recent


class Changes:
    def __init__(self, part: Any) -> None:
        self.part = part
        # When each value was first read, and how long before that the previous reading was.
        self._values: deque[tuple[float, float, Value]] = deque(maxlen=_MOST_CHANGES)
        self._until, self._count = 0.0, 0
        self._track: Track | None = None
        self._began_apart = False  # Its first value was read only once.

    def see(self, now: float, value: Value) -> None:
        if self.part not in ("item", "tasks"):
            value = value._replace(unseen=0)
        if not self._values or value != self._values[-1][2]:
            self._began_apart |= self._count == 1 and self.part not in ("tasks", "items", "place")
            self._values.append((now, now - self._until, value))
            self._track = None
        self._until, self._count = now, self._count + 1

    def repeat(self, before: float, now: float) -> None:
        """The thread has slept since the last reading, so the value is none of mid-turn."""
        if self._until == before:
            self._until, self._count = now, self._count + 1

    def track(self) -> Track:
        if self._track is None:
            clocks = self._clocks()
            order: dict[Hashable, int] = {}
            seen: list[tuple[float, int]] = []
            drifted_at, before = 0.0, None
            # That one may have been caught in the middle of a turn, unless more changes follow.
            skipped = self._began_apart and len(self._values) == 2
            for time, _, value in list(self._values)[skipped:]:
                numbers = tuple(n for i, n in enumerate(value.numbers) if i not in clocks)
                # Addresses are used again and again, so each change of one is a new item.
                key = value.firm, numbers, value.unseen and time
                if (ordinal := order.setdefault(key, len(order))) != before:
                    seen.append((time, ordinal))
                else:
                    drifted_at = time
                before = ordinal
            self._track = Track(self.part, self._values[-1][2].sort, tuple(seen), 0.0, drifted_at)
        return replace(self._track, until=self._until)

    def _clocks(self) -> set[int]:
        """The places of the numbers that grow by one a second."""
        found = set()
        values = list(self._values)
        for place in range(
            min(len(value.numbers) for _, _, value in values) * (self.part != "tasks")
        ):
            numbers = [value.numbers[place] for _, _, value in values]
            changes = [
                (*values[i][:2], n) for i, n in enumerate(numbers) if i and n != numbers[i - 1]
            ]
            if len(changes) > 1 and numbers == sorted(numbers):
                (start, first_gap, first), (end, last_gap, last) = changes[0], changes[-1]
                slack = max(first_gap, last_gap) + 0.05 * (end - start)
                if abs(last - first - (end - start)) <= min(slack, (end - start) / 2):
                    found.add(place)
        return found
