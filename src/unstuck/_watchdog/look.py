"""Runs the diagnosis in a thread, so that the watchdog outlasts one that fails or blocks."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from unstuck._core.stalls import Fate
from unstuck._diagnose.judge.activity import PROOF_SECONDS
from unstuck._diagnose.judge.report import Report
from unstuck._diagnose.render import report as render
from unstuck._diagnose.snapshot import Rank, Snapshot
from unstuck._diagnose.watch import RuleFailed, Watch, rules_on
from unstuck._diagnose.worker_watch import Finding, worded

_LONGEST_LOOK = 180.0


@dataclass(frozen=True)
class Answer:
    """What the watchdog needs of a report."""

    verdict: str = "unknown"
    fate: Fate = "open"
    advanced_at: float = 0.0
    stirred_at: float = 0.0
    nap: float = 0.0  # the seconds left of a sleep in a loop that cannot be judged
    is_python: bool = False
    is_early: bool = False  # Some process that it waits for has yet to be read twice.
    lines: list[str] = field(default_factory=list)
    pids: list[int] = field(default_factory=list)  # the processes that decide the verdict
    facts: dict[str, Any] = field(default_factory=dict)  # for the event
    ranks: list[Rank] = field(default_factory=list)
    finding: Finding | None = None  # the same answer, as one about a worker
    is_attended: bool = False  # A person has stopped it, or is asked for input.
    timers: list[float] = field(default_factory=list)
    snapshot: Snapshot | None = None

    @property
    def is_a_wait(self) -> bool:
        return self.verdict in ("waiting", "deadlocked")


def _answer(report: Report, in_full: bool) -> Answer:
    facts = {}
    if in_full:
        data = render.as_data(report, {})
        facts = {key: data[key] for key in ("summary", "chain", "help", "position")}
        facts["where"] = data["processes"][0]["where"]
    return Answer(
        report.verdict,
        "rests" if report.job.root.is_halted else report.fate,  # as after Ctrl-Z
        report.advanced_at,
        report.graph.stirred_at(),
        report.nap if report.verdict == "unknown" else 0.0,
        any(member.main.frames for member in report.job.members),
        bool(report.unseen) or any(len(m.process.samples) < 2 for m in report.job.members),
        render.notice(report) if report.fate != "advances" or in_full else [],
        [hop.node.member.pid for hop in report.subjects if not report.job.root.is_halted],
        facts,
        render.accounted(report),
        worded(report) if in_full else None,
        is_attended=report.is_attended,
        timers=report.timers,
        snapshot=report.job.snapshot,
    )


class Look:
    """One look or glance, under way."""

    def __init__(self, watch: Watch, glance: float = 0.0) -> None:
        """With `glance`, it takes one reading and judges so many of the last seconds."""
        self.watch, self.is_glance, self.cost = watch, bool(glance), 0.0
        self._deadline = time.monotonic() + _LONGEST_LOOK
        self._answer: Answer | None = None
        take = (lambda: watch.glance(glance)) if glance else (lambda: watch.look(PROOF_SECONDS))
        self._thread = threading.Thread(target=self._run, args=(take,), daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:  # The job may have used up the threads that it may have.
            self._answer = self._failed(type(error).__name__)

    def _run(self, take: Callable[[], Report | None]) -> None:
        start = time.thread_time()
        try:
            if (report := take()) is None:  # The job has ended.
                self._answer = Answer(fate="rests")
            else:
                with rules_on(report.job.snapshot):
                    self._answer = _answer(report, in_full=not self.is_glance)
        except RuleFailed as failure:
            self._answer = Answer(lines=render.failure(failure.snapshot, failure.__cause__))
        except Exception as error:
            self._answer = self._failed(type(error).__name__)
        self.cost = time.thread_time() - start

    def _failed(self, reason: str) -> Answer:
        lines = [f"the watchdog could not look at the job ({reason})"]
        return Answer(lines=[*lines, f"help: try `unstuck why {self.watch.pid}`"])

    def is_done(self, patience: float = 0.0) -> bool:
        if self._thread.is_alive():
            self._thread.join(patience)
        return not self._thread.is_alive() or time.monotonic() > self._deadline

    @property
    def is_blocked(self) -> bool:
        """Whether it was given up, after which its watch is of no use."""
        return self._thread.is_alive()

    def cancel(self) -> None:
        self.watch.is_cancelled = True

    def answer(self) -> Answer:
        return self._answer or self._failed("the look was cut short")
