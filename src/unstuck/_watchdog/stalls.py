"""Decides when to look at a job, when to tell and when to end it. It has no I/O and no clock."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

LEAST_LIMIT = 300.0
_LIMIT_PER_PAUSE = 3.0
_EARLY_LOOK = 4.0  # It finds a dead end long before the limit.
_LOOK_BEFORE_A_SIGNAL = 20.0
# A job that has stood for 30 s may have been seen to stand for two samples less.
_TELL_AT_A_SIGNAL = 26.0
_CLEAN_UP = 10.0
_REST_PER_LOOK = 300  # Looks that are not needed get one part in so many of the time.
_LONGEST_STEP = 15.0  # After a longer gap the watchdog was suspended, and the job with it.
_MOST_PLACES = 64


@dataclass(frozen=True)
class Sample:
    """What the cheap sampler saw since its last sample."""

    moved: bool = False  # False is "not seen to move"; only a look can tell more.
    ran: bool = True  # Some thread on the main thread's chain has had the CPU.
    computing: bool = False
    stopped: bool = False  # as by Ctrl-Z


@dataclass(frozen=True)
class Answer:
    """The result of one full look."""

    verdict: str
    at_rest: bool = False
    place: str = ""
    lines: list[str] = field(default_factory=list)
    pids: list[int] = field(default_factory=list)  # the processes that decide the verdict
    is_outside: bool = False  # None of those belongs to the job.
    cost: float = 0.0  # seconds of CPU time
    facts: dict[str, Any] = field(default_factory=dict)  # for the event
    ranks: list[dict[str, Any]] = field(default_factory=list)  # of a distributed job

    @property
    def waits(self) -> bool:
        return self.verdict in ("waiting", "deadlocked") and not self.at_rest


@dataclass(frozen=True)
class Command:
    kind: Literal["look", "cancel", "tell", "resume", "end"]
    seconds: float = 0.0
    answer: Answer | None = None


class Stalls:
    """`notice_after` and `exit_after` are the user's limits, if any."""

    def __init__(self, notice_after: float | None, exit_after: float | None) -> None:
        self._notice_after = notice_after
        self._exit_after = exit_after or math.inf
        self._longest_pause = 0.0  # that the job has ended by itself
        self._longest_doubt = 0.0  # the same, with rests and the times that only a look has ended
        self._now: float | None = None
        self._cost, self._credit_at = 1.0, 0.0  # of a look, and when the next is free
        self._computing = False
        self._looking = self._woken = False
        self._places: dict[str, bool] = {}  # seen lately, and whether the job has rested there
        self._last_stall: tuple[float, float, Answer] | None = None  # its end, length and answer
        self._start_over()

    def _start_over(self) -> None:
        self.seconds = 0.0  # without progress
        self.answer: Answer | None = None  # the latest of this stall
        self.told = False
        self._waited = 0.0  # without progress, and without computing
        self._looked_at = self._first_look = 0.0
        self._ran = True  # since the last look began
        self._due = self.limit

    @property
    def limit(self) -> float:
        return self._notice_after or max(LEAST_LIMIT, _LIMIT_PER_PAUSE * self._longest_pause)

    @property
    def shortest_limit(self) -> float:
        return min(self.limit, self._exit_after)

    @property
    def worth_last_words(self) -> bool:
        """Whether a job that is ended now should leave the answer in its log."""
        return self.seconds >= _TELL_AT_A_SIGNAL and not (self.answer and self.answer.at_rest)

    @property
    def just_ended(self) -> tuple[float, Answer] | None:
        """A long wait that the job has only just left, perhaps for its handler of a signal."""
        if self._last_stall and (self._now or 0.0) - self._last_stall[0] <= _CLEAN_UP:
            return self._last_stall[1:]
        return None

    def see(self, now: float, sample: Sample) -> list[Command]:
        step = 0.0 if self._now is None else min(now - self._now, _LONGEST_STEP)
        self._now = now
        if sample.moved or sample.stopped:
            commands = self._cancel()
            if sample.moved:
                self._places.clear()
                commands += self._progress(learn=True)
            return commands
        self.seconds += step
        self._waited = 0.0 if self._computing and not sample.computing else self._waited + step
        self._computing = sample.computing
        self._ran = self._ran or sample.ran
        return self._look() if not self._looking and self._wants_a_look(now, sample) else []

    def wake(self) -> list[Command]:
        """Somebody in the job knows better than the limit."""
        self._woken = True
        return [] if self._looking else self._look()

    def answered(self, answer: Answer) -> list[Command]:
        self._looking = False
        self._cost = answer.cost
        self._pay()
        woken, self._woken = self._woken, False
        before = self.answer
        # Steps that take longer than a look show as a new place. A poller has only a few places.
        is_new = answer.place not in self._places
        has_moved = before is not None and is_new
        # A job that wakes for a moment during a look, to sleep on at the same line, still rests.
        if self._places.get(answer.place) and answer.verdict == "waiting":
            answer = replace(answer, at_rest=True)
        self._places = dict([*self._places.items(), (answer.place, answer.at_rest)][-_MOST_PLACES:])
        commands = []
        if answer.verdict == "working" or has_moved:
            commands = self._progress(learn=False)
        if self.answer is None:
            self._first_look = self._looked_at
        if answer.verdict != "working":
            self.answer = answer
        if not answer.waits:
            self._waited = 0.0
        # One look cannot tell a slow step from a stall, unless it proves a dead end.
        is_dead_end = answer.verdict == "deadlocked"
        is_sure = is_dead_end or (before is not None and not has_moved and self._can_compare)
        if is_sure and answer.waits and self._waited >= self._exit_after:
            return [*commands, Command("end", self.seconds, answer)]
        # A look into other jobs takes longer, and may have covered a short limit by itself.
        is_long = answer.is_outside and self.seconds - self._looked_at >= self.limit
        is_due = (is_sure or is_long) and self.seconds >= self._due
        if is_due:
            self._due = 2 * self.seconds
        if woken or (is_due and not answer.at_rest) or (is_dead_end and not self.told):
            self.told = answer.verdict != "working"
            self._due = max(self._due, 2 * self.seconds)
            commands.append(Command("tell", self.seconds, answer))
        return commands

    @property
    def _can_compare(self) -> bool:
        return self.seconds - self._first_look >= self.shortest_limit / 3

    def _wants_a_look(self, now: float, sample: Sample) -> bool:
        is_free, limit = now >= self._credit_at, self.shortest_limit
        if self.answer is None:
            # The look that is due will be compared with this one. A user's limit is kept on time.
            is_users = self._notice_after is not None or limit < self.limit
            if self.seconds >= (limit / 2 if is_free or is_users else limit):
                return True
        elif self.answer.at_rest:
            gap = self.seconds - self._looked_at
            is_time = self.seconds >= self._due or (is_free and gap >= limit)
            return self._ran and is_time
        elif self.seconds >= self._due or self._waited >= self._exit_after:
            return self._can_compare
        first = _LOOK_BEFORE_A_SIGNAL if sample.computing or self.answer else _EARLY_LOOK
        if self.seconds < max(first, 2 * self._looked_at) or not self._ran:
            return False
        is_unusual = self.seconds > 1.5 * self._longest_doubt
        return is_free or (is_unusual and self._looked_at < _LOOK_BEFORE_A_SIGNAL)

    def _pay(self) -> None:
        self._credit_at = (self._now or 0.0) + self._cost * _REST_PER_LOOK

    def _look(self) -> list[Command]:
        self._looking, self._looked_at, self._ran = True, self.seconds, False
        return [Command("look")]

    def _cancel(self) -> list[Command]:
        if not self._looking or self._woken:
            return []
        self._looking, self._ran = False, True
        self._pay()
        return [Command("cancel")]

    def _progress(self, learn: bool) -> list[Command]:
        commands = [Command("resume", self.seconds)] if self.told else []
        if self.worth_last_words and self.answer and self.answer.waits:
            self._last_stall = self._now or 0.0, self.seconds, self.answer
        if learn and not (self.answer and self.answer.at_rest):
            self._longest_pause = max(self._longest_pause, self.seconds)
        self._longest_doubt = max(self._longest_doubt, self.seconds)
        self._start_over()
        return commands
