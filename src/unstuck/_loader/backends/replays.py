"""Brings a lane back in a new process, by one plan after another, until its digests match."""

from __future__ import annotations

import itertools
import pickle
import time
from typing import TYPE_CHECKING, Any

from unstuck._core.replay import NOT_RECORDED
from unstuck._ipc import frames
from unstuck._loader import messages as words
from unstuck._loader.backends.lane_state import Step, Track
from unstuck._loader.config import (
    REPLAY,
    Recipe,
)
from unstuck._report.output import Reporter, paragraph
from unstuck.errors import NotRepeatable

if TYPE_CHECKING:
    from unstuck._loader.backends.loader_process import Host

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
            lines = words.replaying(self._who, self.done, self._total, seconds, self._unchecked)
            self._reporter.say("replay", lines, done=self.done, total=self._total)
            self._due, self._unchecked = seconds + min(max(seconds, 10.0), 600.0), ""


def say_unchecked(who: str, unchecked: str, reporter: Reporter, once: bool = False) -> None:
    if unchecked not in ("", NOT_RECORDED):
        say = reporter.warn_once if once else reporter.say
        say("not_repeatable", words.unchecked(who, unchecked), unchecked=unchecked)


def start_of(
    track: Track, recipe: Recipe, reporter: Reporter, seconds_per_batch: float
) -> dict[str, Any] | None:
    """The saved state that its plan starts from; None for the lane's very start."""
    if not track.plans:
        track.plan(recipe.iterable, track.history.length * seconds_per_batch > _LONGEST_REPLAY)
        if track.repeats and track.plans and not track.plans[0].exact:
            lines = words.dataset_differs(track.number, 0, only_state=True)
            reporter.say("not_repeatable", lines, worker=track.number)
    if not track.plans:
        raise NotRepeatable(paragraph(words.history_gone(track.number)))
    mark = track.plans[0].start
    return mark.saved if mark else None


def post_steps(host: Host) -> bool:
    """As many as there is room for. True once the last has gone."""
    assert host.worker and host.replay
    for step in itertools.islice(host.replay, _AT_ONCE - len(host.expected)):
        host.worker.link.post(step.kind, step.lane, step.flags | REPLAY, step.body)
        host.expected.append(step)
    if len(host.expected) < _AT_ONCE:
        host.replay = None
    return host.replay is None


def holds(
    track: Track, step: Step, digests: tuple[int, int], failure: bytes, reporter: Reporter
) -> bool:
    """Whether the plan stands after this answer. If not, the next one takes its place.

    `digests` are without and with what lies in containers.
    """
    found = digests[0] if step.kind == frames.CHECK and track.lenient else digests[1]
    if step.digest in (found, None) or not track.plans[0].exact:
        return True
    del track.plans[0]
    raised = pickle.loads(failure) if failure else None
    error = raised and raised.summary()
    if not track.plans:
        lines = words.stream_differs(step.lane, step.position, error)
        raise NotRepeatable(paragraph(lines)) from raised.rebuild() if raised else None
    if not track.plans[0].exact:
        track.repeats = bool(error)
        lines = words.dataset_differs(step.lane, step.position, step.kind == frames.CHECK, error)
        reporter.say("not_repeatable", lines, worker=step.lane)
    return False
