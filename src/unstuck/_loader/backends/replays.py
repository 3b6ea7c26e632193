"""Brings a lane back in a new process, by one plan after another, until its digests match."""

from __future__ import annotations

import itertools
import pickle
import time
from typing import TYPE_CHECKING, Any

from unstuck._core.replay import NOT_RECORDED
from unstuck._ipc import frames
from unstuck._loader import messages
from unstuck._loader.backends.lane_state import LaneState, Step
from unstuck._loader.config import (
    REPLAY,
    LaneConfig,
)
from unstuck._report.output import Reporter, paragraph
from unstuck.errors import NotRepeatable

if TYPE_CHECKING:
    from unstuck._loader.backends.loader_process import LoaderProcess

_AT_ONCE = 64
_LONGEST_REPLAY = 300.0  # seconds. Other ranks give up on this one after about twice as long.
_FIRST_NOTICE = 3.0


class ReplayProgress:
    """Says how far a replay has come, once it has taken some seconds, and then ever less often."""

    def __init__(self, who: str, total: int, unchecked: str, reporter: Reporter) -> None:
        self._who, self._total, self._reporter = who, total, reporter
        self._unchecked = "" if unchecked == NOT_RECORDED else unchecked
        self._started, self._due = time.monotonic(), _FIRST_NOTICE
        self.done = 0

    def look(self) -> None:
        seconds = time.monotonic() - self._started
        if seconds >= self._due and 0 < self.done < self._total:
            lines = messages.replaying(self._who, self.done, self._total, seconds, self._unchecked)
            self._reporter.say("replay", lines, done=self.done, total=self._total)
            self._due, self._unchecked = seconds + min(max(seconds, 10.0), 600.0), ""


def say_unchecked(who: str, unchecked: str, reporter: Reporter, once: bool = False) -> None:
    if unchecked not in ("", NOT_RECORDED):
        say = reporter.warn_once if once else reporter.say
        say("not_repeatable", messages.unchecked(who, unchecked), unchecked=unchecked)


def start_of(
    lane_state: LaneState, config: LaneConfig, reporter: Reporter, seconds_per_batch: float
) -> dict[str, Any] | None:
    """The saved state that its plan starts from; None for the lane's very start."""
    if not lane_state.plans:
        lane_state.plan(
            config.iterable, lane_state.log.length * seconds_per_batch > _LONGEST_REPLAY
        )
        if lane_state.repeats and lane_state.plans and not lane_state.plans[0].exact:
            lines = messages.dataset_differs(lane_state.number, 0, only_state=True)
            reporter.say("not_repeatable", lines, worker=lane_state.number)
    if not lane_state.plans:
        raise NotRepeatable(paragraph(messages.history_gone(lane_state.number)))
    checkpoint = lane_state.plans[0].start
    return checkpoint.saved if checkpoint else None


def post_steps(process: LoaderProcess) -> bool:
    """As many as there is room for. True once the last has gone."""
    assert process.worker and process.replay
    for step in itertools.islice(process.replay, _AT_ONCE - len(process.expected)):
        process.worker.link.post(step.kind, step.lane, step.flags | REPLAY, step.body)
        process.expected.append(step)
    if len(process.expected) < _AT_ONCE:
        process.replay = None
    return process.replay is None


def holds(
    lane_state: LaneState, step: Step, digests: tuple[int, int], failure: bytes, reporter: Reporter
) -> bool:
    """Whether the plan stands after this answer. If not, the next one takes its place.

    `digests` are without and with what lies in containers.
    """
    found = digests[0] if step.kind == frames.CHECK and lane_state.lenient else digests[1]
    if step.digest in (found, None) or not lane_state.plans[0].exact:
        return True
    del lane_state.plans[0]
    raised = pickle.loads(failure) if failure else None
    error = raised and raised.summary()
    if not lane_state.plans:
        lines = messages.stream_differs(step.lane, step.position, error)
        raise NotRepeatable(paragraph(lines)) from raised.rebuild() if raised else None
    if not lane_state.plans[0].exact:
        lane_state.repeats = bool(error)
        lines = messages.dataset_differs(step.lane, step.position, step.kind == frames.CHECK, error)
        reporter.say("not_repeatable", lines, worker=step.lane)
    return False
