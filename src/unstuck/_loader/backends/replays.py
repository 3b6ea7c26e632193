"""Says how far a lane's replay has come, and when its result is not exact."""

from __future__ import annotations

import time

from unstuck._core.loader_scheduler import CannotRestore, Inexact
from unstuck._core.replay import NOT_RECORDED
from unstuck._ipc.failure import Failure
from unstuck._loader import messages
from unstuck._report.output import Reporter, paragraph
from unstuck.errors import NotRepeatable

_FIRST_NOTICE = 3.0  # seconds


class ReplayProgress:
    """Says how far a replay has come, once it has taken some seconds, and then ever less often."""

    def __init__(self, who: str, total: int, unchecked: str, reporter: Reporter) -> None:
        self._who, self._total, self._reporter = who, total, reporter
        self._unchecked = "" if unchecked == NOT_RECORDED else unchecked
        self._started, self._due = 0.0, _FIRST_NOTICE
        self.done = 0

    def count_batch(self) -> None:
        self.done += 1
        if self.done == 1:  # The time until now includes the worker's start-up.
            self._started = time.monotonic()
        seconds = time.monotonic() - self._started
        if seconds >= self._due and self.done < self._total:
            left = seconds * (self._total - self.done) / (self.done - 1)
            lines = messages.replaying(self._who, self.done, self._total, left, self._unchecked)
            self._reporter.say("replay", lines, done=self.done, total=self._total)
            self._due, self._unchecked = seconds + min(max(seconds, 10.0), 600.0), ""


def say_unchecked(who: str, unchecked: str, reporter: Reporter, once: bool = False) -> None:
    if unchecked not in ("", NOT_RECORDED):
        say = reporter.warn_once if once else reporter.say
        say("not_repeatable", messages.unchecked(who, unchecked), unchecked=unchecked)


def _failure_in(command: Inexact | CannotRestore) -> Failure | None:
    return getattr(command.detail[0], "failure", None) if command.detail else None


def say_inexact(command: Inexact, reporter: Reporter) -> None:
    lane, step, failure = command.lane, command.step, _failure_in(command)
    if command.unchecked:
        say_unchecked(f"worker {lane}", command.unchecked, reporter, once=command.was_recycled)
        return
    only_state, error = step is None or step.kind == "check", failure.summary() if failure else None
    lines = messages.dataset_differs(lane, step.position if step else 0, only_state, error)
    reporter.say("not_repeatable", lines, worker=lane)


def cannot_restore(command: CannotRestore) -> NotRepeatable:
    if command.step is None:
        return NotRepeatable(paragraph(messages.history_gone(command.lane)))
    failure = _failure_in(command)
    lines = messages.stream_differs(
        command.lane, command.step.position, failure.summary() if failure else None
    )
    error = NotRepeatable(paragraph(lines))
    error.__cause__ = failure.rebuild() if failure else None
    return error
