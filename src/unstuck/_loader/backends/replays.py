"""Says how far a lane's replay has come, and why it has failed."""

from __future__ import annotations

import time

from unstuck._core.loader_scheduler import CannotRestore
from unstuck._core.paths import without_keys
from unstuck._core.replay import NOT_RECORDED
from unstuck._ipc.failure import Failure
from unstuck._loader import restore_messages as messages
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
        if seconds >= self._due and 1 < self.done < self._total:
            left = seconds * (self._total - self.done) / (self.done - 1)
            lines = messages.replaying(self._who, self.done, self._total, left, self._unchecked)
            self._reporter.say("replay", lines, done=self.done, total=self._total)
            self._due, self._unchecked = seconds + min(max(seconds, 10.0), 600.0), ""


def say_unchecked(who: str, unchecked: str, reporter: Reporter, once: bool = False) -> None:
    if unchecked not in ("", NOT_RECORDED):
        say = reporter.warn_once if once else reporter.say
        say("not_repeatable", messages.inexact(who, unchecked), unchecked=without_keys(unchecked))


def cannot_restore(command: CannotRestore, iterable: bool) -> NotRepeatable:
    lane, step = command.lane, command.step
    if step is None:
        return NotRepeatable(paragraph(messages.history_gone(lane)))
    failure: Failure | None = command.detail and getattr(command.detail[0], "failure", None)
    if failure:
        lines = messages.replay_raised(lane, step.position, failure.name)
    elif step.kind == "check":
        lines = messages.state_differs(lane)
    else:
        lines = messages.batch_differs(f"worker {lane}", step.position, iterable)
    error = NotRepeatable(paragraph(lines))
    error.__cause__ = failure.rebuild() if failure else None
    return error
