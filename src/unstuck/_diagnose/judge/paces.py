"""Works out the time of a level's step, and the time left, from the readings of its count."""

from __future__ import annotations

import bisect
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

from unstuck._core.frames import Frame
from unstuck._diagnose.snapshot import Count, Level, Tally

_WELL_SEEN = 4  # changes of a count, from which on its own pace says more than the levels inside
_LEAP = 10  # times the usual, beyond which the first or last reading is taken to be wrong
# A doubt is the logarithm of the factor by which a figure may be off.
_NOISE, _LOOK = 0.25, 2.5  # the doubt of a pace that was measured for so many seconds
_DRIFT = 0.16  # that of the machine's speed, and of the cost of steps, in the time to come
_EVEN, _ALIKE, _UNEVEN, _TASK = 0.15, 0.3, 0.6, 1.2  # that of one step as a sample of all
_FAR_OFF = 2.0  # times, beyond which the age is about something else than the steps seen
_LOADING = 25e6  # bytes a second, at which imports and data are taken to fill the memory at least
_READ_AHEAD = 1 << 20  # bytes
_SLOW_START = 0.1  # the share of a job's age that may have gone on anything else
_PAUSES = 1.3  # times, by which validations and checkpoints may lengthen a trainer's epoch
_WIDEST = 30  # A range beyond so many times is no answer.
_OWN_SHARE = 0.6  # of a step, that a loop takes at least if others share the step with it


class Span(NamedTuple):
    low: float = 0.0
    high: float = math.inf

    def times(self, low: float, high: float | None = None) -> Span:
        high = low if high is None else high
        return Span(self.low * low, self.high * high if high else 0.0)

    @property
    def middle(self) -> float:
        return math.sqrt(self.low * self.high)

    @property
    def doubt(self) -> float:
        return math.log(self.high / self.low) / 2 if self.low else math.inf

    def doubted(self, doubt: float) -> Span:
        """Widens it by a doubt that is independent of its own."""
        more = math.hypot(self.doubt, doubt) - self.doubt if self.doubt < math.inf else doubt
        return self.times(math.exp(-more), math.exp(more))

    @property
    def is_bounded(self) -> bool:
        return self.high < math.inf


def _blended(a: Span, b: Span) -> Span:
    """What two estimates say together. The narrower weighs more, and disagreement widens it."""
    if math.inf in (a.doubt, b.doubt):
        low, high = max(a.low, b.low), min(a.high, b.high)
        return Span(min(low, high), max(low, high))
    both, apart = math.hypot(a.doubt, b.doubt), math.log(b.middle / a.middle)
    middle = a.middle * math.exp(apart * (a.doubt / both) ** 2)
    return Span(middle, middle).doubted(a.doubt * b.doubt / both * max(1, 1.3 * abs(apart) / both))


def _noise(seconds: float) -> float:
    return float(_NOISE * min(_LOOK / max(seconds, 1e-3), 4) ** 0.3)


@dataclass(frozen=True)
class Stage:
    """One level, as it is told."""

    level: Level
    done: int | None
    left: int | None  # None if it has no known end
    rate: float  # steps a second, as they were seen
    pace: Span  # seconds a step
    seconds_left: Span  # until it ends
    stood: Span | None = None
    width: int = 1  # the steps that run at once

    @property
    def total(self) -> int | None:
        return None if self.done is None or self.left is None else self.done + self.left

    @property
    def function(self) -> tuple[str, str]:
        return self.level.where.file, self.level.where.function

    @property
    def has_a_time(self) -> bool:
        left = self.seconds_left
        return left.high < max(_WIDEST * left.low, _WIDEST)


def stage_of(tally: Tally) -> Stage:
    """The level of a count of which only the first and the last reading are kept."""
    seconds, moved, left = tally.until - tally.since, tally.moved, tally.left
    name = os.path.basename(tally.file) if tally.unit == "byte" else tally.unit
    unit = "item" if tally.unit == "step" else tally.unit
    level, pace = Level(Frame(tally.file, tally.line, tally.function), name, unit), Span()
    if moved and seconds > 0:  # Counts are whole numbers, so there may be one step more or less.
        doubt = math.hypot(_UNEVEN / math.sqrt(min(moved, tally.readings)), _noise(seconds))
        pace = Span(seconds / (moved + 1), seconds / max(moved - 1, 0.5)).doubted(doubt)
    done, rate = moved if tally.done is None else tally.done, moved / seconds if seconds else 0.0
    return Stage(level, done, left, rate, pace, with_drift(pace.times(left)) if left else Span())


def together(top: Stage, stages: Sequence[Stage]) -> Stage:
    """The sum over threads that are in the same loop. `top`, the slowest, sets the time left."""
    done, left = sum(s.done or 0 for s in stages), sum(s.left or 0 for s in stages)
    rate = sum(stage.rate for stage in stages)
    return replace(top, done=done, left=None if top.left is None else left, rate=rate)


class Age(NamedTuple):
    """Of the process that runs an outermost level."""

    seconds: float
    memory: int  # bytes
    is_a_session: bool = False  # as in a notebook, where the level may have begun at any time


@dataclass(frozen=True)
class Point:
    time: float
    run: object  # It differs if a level around it has moved on.
    count: Count

    @property
    def steps(self) -> int:
        return -(self.count.left or 0) if self.count.done is None else self.count.done


def _believed(points: list[Point]) -> list[Point]:
    """The longest series that never falls. A number may be freed and reused while it is read."""
    ends: list[int] = []
    series: list[list[Point]] = [[]]  # of each length, the one that ends lowest
    for point in points:
        length = bisect.bisect_right(ends, point.steps)
        ends[length : length + 1] = [point.steps]
        series[length + 1 : length + 2] = [[*series[length], point]]
    found = series[-1]
    jumps = [b.steps - a.steps for a, b in pairwise(found)]
    if len(moves := [jump for jump in jumps if jump]) < _WELL_SEEN:
        return found
    # Readings may be far apart, so a jump must be large both by itself and for its time.
    usual = sorted(moves)[len(moves) // 2]
    rate = sum(jumps[1:-1]) / (found[-2].time - found[1].time)
    first, last = (
        b.steps - a.steps > _LEAP * max(usual, rate * (b.time - a.time))
        for a, b in (found[:2], found[-2:])
    )
    return found[first : len(found) - last]


def _in_runs(points: Sequence[Point]) -> list[Point]:
    found, run = [replace(points[0], run=(points[0].run, 0))], 0
    for before, point, after in zip(points, points[1:], [*points[2:], points[-1]], strict=False):
        is_torn = (
            len(found) > 1 and found[-2].run == found[-1].run and found[-2].steps <= point.steps
        )
        run += max(point.steps, after.steps) < before.steps and not is_torn
        found.append(replace(point, run=(point.run, run)))
    return found


class Inside(NamedTuple):
    """What is known of the step at hand, or of the tasks that a pool is running."""

    step: Span = Span()  # the seconds from one of the level's steps to the next
    part: Span = Span(0.0, 1.0)  # how many steps' worth of it is done
    left: Span = Span()  # seconds
    is_occasional: bool = False
    is_shared: bool = False  # The step does other work too, so that `part` is only a guess.
    width: int = 1  # the steps that run at once
    size: int = 0  # the steps of the loop inside, if all that run have as many


class Series:
    """The readings of one level's count."""

    def __init__(self, points: Sequence[Point], starts_over: bool = False) -> None:
        """`starts_over` is for a level whose runs nothing else tells apart, such as a task's."""
        points = _in_runs(points) if starts_over else points
        self.now, read, latest = points[-1].time, len(points), points[-3:][0].time
        runs = [_believed(list(run)) for _, run in groupby(points, lambda point: point.run)]
        points = [replace(point, run=index) for index, run in enumerate(runs) for point in run]
        self.count, self.level = points[-1].count, points[-1].count.level
        self._pairs = [(a, b) for a, b in pairwise(points) if a.run == b.run]
        self._changes = [(a, b) for a, b in self._pairs if b.steps > a.steps]
        self.moved = sum(b.steps - a.steps for a, b in self._changes)
        self.seconds = sum(b.time - a.time for a, b in self._pairs)
        # One that keeps starting over is the inner loop of some loop that cannot be seen.
        self.is_erratic = 4 * len(points) < 3 * read or points[-1].time < latest
        self.is_erratic |= starts_over and 4 * len(runs) > read + 4
        is_idle = self.level.must_move and len(self._changes) < 2
        self.has_an_end = self.count.left is not None and not (self.is_erratic or is_idle)
        self._are_alike = False  # Tasks that run side by side are seen to be of one size.
        self.is_well_seen = len(self._changes) >= _WELL_SEEN

    @property
    def rate(self) -> float:
        return self.moved / self.seconds if self.seconds else 0.0

    @cached_property
    def stood(self) -> Span | None:
        """For how long the count has stayed as it is, if its last change is known."""
        if self._changes and (last := self._changes[-1])[1].run == self._pairs[-1][1].run:
            return Span(self.now - last[1].time, self.now - last[0].time)
        at = self.count.moved_at
        return None if at is None else Span(max(self.now - at, 0.0), max(self.now - at, 0.0))

    def _chance(self, steps: float) -> float:
        """The doubt of the mean of so many steps."""
        one = _EVEN if self.level.is_even else _TASK if self.level.kind == "pool" else _UNEVEN
        return (min(one, _ALIKE) if self._are_alike else one) / math.sqrt(max(steps, 1))

    def _seen(self) -> Span | None:
        """The time of a step, by the changes of the count."""
        changes = self._changes
        if len(changes) < 2:
            return None
        (before, first), (previous, last) = changes[0], changes[-1]
        mean = usual = self.seconds / self.moved
        # A count that jumps now and then tells of as many steps as it has jumps.
        is_smooth = 2 * len(changes) > len(self._pairs) or self.level.kind == "pool"
        if first.run == last.run:  # This leaves out a pause at either end.
            between = (previous.time + last.time - before.time - first.time) / 2
            usual = between / (last.steps - first.steps)
        doubt = math.hypot(
            self._chance(self.moved if is_smooth else len(changes)), _noise(self.seconds)
        )
        return Span(min(usual, mean), max(usual, mean)).doubted(doubt)

    def _longest_stand(self) -> float:
        stands = groupby(self._pairs, lambda pair: (pair[0].run, pair[0].steps, pair[1].steps))
        spans = (
            sum(b.time - a.time for a, b in pairs) for key, pairs in stands if key[1] == key[2]
        )
        return max(spans, default=0.0)

    def _lately(self) -> Span | None:
        """The time of a step in the last quarter of a long watch, since a pace may change."""
        since = self.now - self.seconds / 4
        pairs = [(a, b) for a, b in self._pairs if a.time >= since]
        changes = [b.steps - a.steps for a, b in pairs if b.steps > a.steps]
        if len(changes) < _WELL_SEEN or self.seconds < 4 * _LOOK:
            return None
        seconds, moved = sum(b.time - a.time for a, b in pairs), sum(changes)
        doubt = math.hypot(self._chance(moved), _noise(seconds), 1 / len(changes))
        return Span(seconds / moved, seconds / moved).doubted(doubt)

    def _aged(self, age: Span | None, inside: Inside) -> Span:
        """The time of a step, by how long the level has been running."""
        if self.count.began is not None:
            age = Span(self.now - self.count.began, self.now - self.count.began)
        if age is None or self.count.done is None or age.high <= 0:
            return Span()
        done, part = max(self.count.done - self.count.first, 0), inside.part
        part = Span(0.0, part.high) if inside.is_shared and not done else part
        if self.level.unit == "byte":  # What was read last is still being worked through.
            lump = min(math.gcd(done, *(b.steps for _, b in self._changes)), done, _READ_AHEAD)
            done, part = done - lump, Span(0, lump)
        if self.stood and done and inside.width == 1 and self.stood.high < age.low:
            age, part = Span(age.low - self.stood.high, age.high - self.stood.low), Span(0, 0)
        most = age.high / (done + part.low) if done + part.low > 0 else math.inf
        pace = Span(age.low / max(done + part.high, 1e-9), most)
        return pace.doubted(math.hypot(self._chance(done), _noise(age.high)))

    def pace(self, inside: Inside, age: Age | None) -> Span:
        """The mean seconds of the steps to come."""
        if self.level.unit == "second":
            return Span(1.0, 1.0)
        self._are_alike = inside.width > 1 and inside.size > 1
        return self._pace_so_far(inside, age).doubted(self._chance(self.count.left or 0))

    def _pace_so_far(self, inside: Inside, age: Age | None) -> Span:
        seen, own = self._seen(), inside.step
        own = own if self.level.is_even else own.doubted(self._chance(inside.width))
        is_clear = self.is_well_seen or inside.is_occasional
        direct = own if seen is None else seen if is_clear else _blended(seen, own)
        aged = self._aged(age and self._lasted(age, direct, inside), inside)
        may_skip = not (self.count.began and self.level.is_even)  # A trainer says where it resumed.
        if direct.low > _FAR_OFF * aged.high and may_skip:
            # Such as a validation after every thousandth step, or steps that a resume has skipped.
            return self._pace_so_far(Inside(), age) if inside.is_occasional and not seen else direct
        if aged.low > _FAR_OFF * direct.high and self.is_well_seen and self.count.began is None:
            return direct.times(1, 1.5)  # Its start took long, or it has pauses.
        if inside.is_shared and not (seen or self.level.before) and aged.is_bounded and own.low:
            # What follows a loop in a step is more often short than long.
            direct = own._replace(high=own.low * 3) if inside.part.high < 1 else direct
        # The job's own record includes the steps just seen, and tells of many more.
        is_included = self.count.began is not None and seen and aged.doubt < seen.doubt
        pace = aged if is_included else _blended(direct, aged)
        if not direct.is_bounded and pace.is_bounded and inside.width == 1:
            # A step that was seen to last is a sample, though it may be a slow one.
            pace = Span(max(pace.low, min(self._longest_stand(), pace.high) / _PAUSES), pace.high)
        if now := self._lately() or (seen if self.is_well_seen else None):
            pace = Span(
                min(pace.low, max(now.high, pace.low / 2)),
                max(pace.high, min(now.low, pace.high * 2)),
            )
        return pace if may_skip else pace.times(1, 1 + (_PAUSES - 1) * (1 - self.part(inside).low))

    def _lasted(self, age: Age, direct: Span, inside: Inside) -> Span:
        """How much of the job's age this level has had."""
        if age.is_a_session or (self.level.before and direct.is_bounded):
            return Span(0.0, age.seconds)
        start = _SLOW_START * age.seconds + age.memory / _LOADING
        is_under_way = bool(self.count.done) or inside.part.high > 1 / 5
        least = max(
            0.0 if self.level.before else age.seconds - start, age.seconds / 5 * is_under_way
        )
        return Span(least, age.seconds)

    def part(self, inside: Inside) -> Span:
        """The share of all its steps that is done."""
        if self.count.left == 0:  # Something such as a validation holds it after its last step.
            return Span(_OWN_SHARE, 1.0)
        if self.count.done is None or not self.has_an_end:
            return Span(0.0, 1.0)
        done, total = self.count.done, max(self.count.done + (self.count.left or 0), 1)
        return Span(*(min((done + part) / total, 1.0) for part in inside.part))

    def time_left(self, inside: Inside, pace: Span) -> Span:
        if not (self.has_an_end and self.count.left):
            return Span(inside.left.low)
        steps, part = self.count.left or 0, inside.part
        if self.stood and pace.is_bounded and pace.low and inside == Inside():
            part = Span(min(self.stood.low / pace.high, 0.5), min(self.stood.high / pace.low, 1))
        queued = max(steps - inside.width, 0)
        if inside.left.is_bounded and (inside.width == 1 or not queued):
            # A step may have shown itself to take longer than the loop inside it.
            rest = (
                pace.middle - inside.step.middle
                if pace.is_bounded and inside.step.is_bounded
                else 0
            )
            later, rest = pace.times(queued), max(rest, 0) * (inside.width == 1)
            return Span(later.low + inside.left.low, later.high + inside.left.high + rest)
        left = pace.times(max(steps - part.high, 0), max(steps - part.low, 0))
        # In the end, some workers have nothing to do while others have a whole task.
        lag = 0.35 if self._are_alike else 0.7
        tail = pace.times(lag * inside.width * math.log(inside.width)).high
        low = max(left.low, inside.left.low + pace.low * queued * (inside.width == 1))
        return Span(low, max(left.high + tail, low))


def as_a_step(series: Series, inside: Inside, pace: Span, left: Span) -> Inside:
    """What a level says about the step of the level around it."""
    level, count, part = series.level, series.count, series.part(inside)
    if not series.has_an_end:
        return Inside(left=Span(left.low))
    whole = Span() if count.done is None else pace.times(count.done + (count.left or 0))
    whole = whole.times(1, _PAUSES if level.kind == "flat" else 1.1)  # A step has more to do.
    if level.early:
        whole, left, part = Span(0.0, whole.high), Span(0.0, left.high), Span(part.low, 1.0)
    if is_shared := bool(level.before or level.after or level.is_repeated):
        whole = Span(whole.low)
        part = Span(part.low * _OWN_SHARE, 1.0 if level.before else part.high)
    left = Span(left.low) if level.after or level.is_repeated else left
    is_shared |= inside.is_shared and not count.done
    size = (count.done or 0) + (count.left or 0)
    # A chunk of one task tells nothing, but the loop of that task may.
    return Inside(
        whole, part, left, level.is_occasional, is_shared, 1, size if size > 1 else inside.size
    )


def side_by_side(tasks: Sequence[Inside], width: int) -> Inside:
    """What the running tasks say about their pool. Those that were not read may be like them."""
    if not tasks:
        return Inside(part=Span(0.0, width), width=width)
    step, part = (
        Span(*(sum(ends) / len(tasks) for ends in zip(*spans, strict=True)))
        for spans in ([task.step for task in tasks], [task.part for task in tasks])
    )
    left = Span(max(task.left.low for task in tasks), max(task.left.high for task in tasks))
    size = tasks[0].size * (len(tasks) > 1 and len({task.size for task in tasks}) == 1)
    is_shared = any(task.is_shared for task in tasks)
    left = left if len(tasks) == width else Span(left.low)
    return Inside(step.times(1 / width), part.times(width), left, False, is_shared, width, size)


def with_drift(left: Span) -> Span:
    return left.doubted(_DRIFT)
