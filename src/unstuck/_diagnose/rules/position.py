"""Follows the loops of a process from reading to reading, to find one that really advances."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

# Eight readings of a loop that keeps starting over come in rising order once in 40,320 times.
READINGS_NEEDED = 8
_TRUST_AFTER_RESTART = 5.0  # seconds
_STALE_AFTER = 5.0
_GAP_BETWEEN_WORK = 1.5
_MOST_SITES = 4096
_FASTEST_STEPS = 5000  # a second; a faster counter may as well be counting spins

Unit = Literal[
    "item", "batch", "task", "byte", "step"
]  # Steps are a variable's value, so never shown.


@dataclass(frozen=True)
class Loop:
    """One reading of an iterator, or of the offset in an open file."""

    site: Hashable  # which loop of the program
    run: Hashable  # which run of that loop; without counts, which piece of work
    done: int | None
    left: int | None
    file: str
    function: str = ""
    thread: int | None = None  # threading.get_ident()
    depth: int = 0  # 0 is outermost
    unit: Unit = "item"


@dataclass(frozen=True)
class Position:
    done: int
    total: int | None
    rate: float = 0.0  # units a second
    seconds_left: tuple[float, float] | None = None
    unit: Unit = "item"
    file: str = ""
    function: str = ""
    thread: int | None = None


def time_left(left: int, moved: int, seconds: float) -> tuple[float, float]:
    """A range, since counts are whole numbers and the items to come may be unlike those seen."""
    estimate = left * seconds / moved
    # With uneven items, a short observation is off by up to 1.8 times. A longer one has seen more
    # of them, so its range is narrower.
    spread = 1.8 - 0.55 * min(1.0, 4 * seconds / (seconds + estimate))
    return left * seconds / (moved + 1) / spread, left * seconds / max(moved - 1, 0.5) * spread


@dataclass
class _LoopHistory:
    first: Loop
    last: Loop
    since: float
    until: float
    moved_at: float
    restarted: bool
    readings: int = 1

    def advance(self, loop: Loop) -> int:
        return _count(loop) - _count(self.last)

    @property
    def moved(self) -> int:
        return _count(self.last) - _count(self.first)

    def position(self) -> Position:
        loop, seconds = self.last, self.until - self.since
        done = self.moved if loop.done is None else loop.done
        total = None if loop.left is None else done + loop.left
        position = Position(done, total, 0, None, loop.unit, loop.file, loop.function, loop.thread)
        if not self.moved:
            return position
        left = None if loop.left is None else time_left(loop.left, self.moved, seconds)
        return replace(position, rate=self.moved / seconds, seconds_left=left)


def _count(loop: Loop) -> int:
    return -(loop.left or 0) if loop.done is None else loop.done


class LoopTracker:
    def __init__(self) -> None:
        self._histories: dict[Hashable, _LoopHistory] = {}
        self._times = (0.0, 0.0)  # of the last two readings

    def see(self, now: float, loops: Iterable[Loop]) -> None:
        self._times = (self._times[1], now)
        for loop in loops:
            history = self._histories.get(loop.site)
            is_new = history is None or history.last.run != loop.run
            if loop.done is None and loop.left is None:  # Count the changes of its work at hand.
                done = _count(history.last) + is_new if history else 0
                loop, is_new = replace(loop, done=done), False
            if history is None or is_new or history.advance(loop) < 0:
                self._histories[loop.site] = _LoopHistory(
                    loop, loop, now, now, now, history is not None
                )
                continue
            if history.advance(loop):
                history.moved_at = now
            history.last, history.until = loop, now
            history.readings += 1
        if len(self._histories) > _MOST_SITES:
            self._histories = {site: t for site, t in self._histories.items() if t.until == now}

    def moving(self, threads: Container[int | None]) -> Position | None:
        """The outermost loop that advances in these threads, preferring one of known length."""
        histories = [history for history in self._established(threads) if self._advances(history)]
        histories.sort(key=lambda history: (history.last.left is None, history.last.depth))
        return histories[0].position() if histories else None

    def standing(self, threads: Container[int | None]) -> list[Position]:
        """The loops that are under way but do not advance, outermost first."""
        histories = sorted(self._established(threads), key=lambda history: history.last.depth)
        still = (t for t in histories if not t.moved or t.until - t.moved_at > _STALE_AFTER)
        return [history.position() for history in still if not self._advances(history)]

    def counts(self, thread: int) -> tuple[int, ...]:
        """How far the thread's loops have come, but for those that keep starting over."""
        histories = sorted(self._established([thread]), key=lambda history: history.last.depth)
        return tuple(_count(history.last) for history in histories if not history.restarted)

    def _established(self, threads: Container[int | None]) -> list[_LoopHistory]:
        return [
            history
            for history in self._histories.values()
            if history.last.thread in threads
            and self._is_current(history)
            # The inner loop of an endless `while` advances too, for a while.
            and (not history.restarted or history.until - history.since >= _TRUST_AFTER_RESTART)
        ]

    def _is_current(self, history: _LoopHistory) -> bool:
        before, last = self._times  # A single reading of a running process may fail.
        if history.last.unit == "step" and history.last.run and history.moved > 1:
            # Between two pieces of work there is nothing to read.
            return history.until >= min(before, last - _GAP_BETWEEN_WORK)
        return history.until >= before and history.readings >= READINGS_NEEDED

    @staticmethod
    def _advances(history: _LoopHistory) -> bool:
        if not history.moved:
            return False
        usual_step = (history.moved_at - history.since) / history.moved
        # A short loop that is about to end may just as well be one round of an endless retry.
        position = history.position()
        if position.unit == "step" and position.rate > _FASTEST_STEPS:
            return False
        if position.seconds_left and (position.total or 0) < 10 and position.seconds_left[0] < 5:
            return False
        return history.until - history.moved_at <= max(_STALE_AFTER, 3 * usual_step)
