"""Runs the pipeline on one worker, for a loader's or pool's own notices. It raises nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from unstuck._core.frames import Frame
from unstuck._diagnose.judge.report import Report
from unstuck._diagnose.render import chain, processes
from unstuck._diagnose.render import report as render
from unstuck._diagnose.watch import Watch

_SECONDS = 0.9


@dataclass(frozen=True)
class Finding:
    """The answer about one worker, in words."""

    pid: int
    verdict: str = "unknown"
    headline: str = "is in an unknown state"
    is_gone: bool = False
    is_deadlocked: bool = False  # Every thread of its own is, so that killing it loses nothing.
    places: list[str] = field(default_factory=list)  # The user's line comes first.
    details: list[str] = field(default_factory=list)
    helps: list[str] = field(default_factory=list)
    has_lost_a_thread: bool = False  # at the fork, and no library is known to be behind that
    threads: dict[int, Frame | None] = field(default_factory=dict)  # each one's line, by its ident
    facts: dict[str, Any] = field(default_factory=dict)  # for the event

    def lines(self, threads_at_fork: str) -> list[str]:
        """What follows the headline."""
        alive = f"threads alive when it was forked: {threads_at_fork}"
        is_told = bool(threads_at_fork and self.has_lost_a_thread)
        return [*self.places, *self.details, *[alive] * is_told, *self.helps]


class WorkerWatch:
    def __init__(
        self,
        pid: int,
        signal: Callable[[], str] = str,
        ask_thread: Callable[[], str | None] = lambda: None,
    ) -> None:
        """Both give faulthandler's text, and are tried only if its memory cannot be read."""
        self._watch, self._asks = Watch(pid), (ask_thread, signal)

    def is_deadlocked(self, waker: str = "") -> bool:
        """Takes one more sample. `waker` is a way to wake it that the system does not show."""
        try:
            return self._watch.is_deadlocked(waker)
        except Exception:
            return False

    def finding(self, at_once: bool = False) -> Finding:
        watch = self._watch
        try:
            report = watch.look(0.0, readings=1, hops=0) if at_once else None
            if not (report and report.job.root.main.frames):
                report = watch.look(_SECONDS)
            if report and not report.job.root.main.frames:
                report = watch.ask_for_stack(*self._asks, _SECONDS)
            return worded(report) if report else Finding(watch.pid, "unknown", "is gone", True)
        except Exception:
            return Finding(watch.pid, facts={"pid": watch.pid, "verdict": "unknown", "where": None})


def worded(report: Report) -> Finding:
    root, end, verdict = report.job.root, report.chain.end, report.verdict
    own, helps = processes.finding(report, root), render.helps(report)
    places = processes.location_lines(own)[: 1 if verdict == "working" else None]
    text, details = render.summary(report), []
    if render.tells_chain(report):
        text, details = chain.summary(report.chain, about=root.main), render.places(report)
    details = [line for line in details if not any(place in line for place in places)]
    details += processes.evidence([own]) if verdict != "working" else []
    return Finding(
        report.pid,
        verdict,
        f"is {text}"
        if text.startswith(verdict)
        else f"is {verdict}: {text}".replace("is unknown", "is in an unknown state", 1),
        is_deadlocked=root.is_deadlocked,
        places=places,
        details=details,
        helps=[f"help: {line}" for line in helps],
        has_lost_a_thread=end.edge.kind == "fork" and not end.node.uses("loses threads"),
        threads={thread.strand.id: thread.where for thread in root.threads},
        facts={**processes.as_data(own), "verdict": verdict, "help": helps},
    )
