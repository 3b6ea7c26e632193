"""Watches workers: notices for stalls, and an end to deadlocks."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from unstuck._diagnose.render import findings
from unstuck._diagnose.rules.verdict import Finding
from unstuck._os import threads
from unstuck._os.native import processes
from unstuck._report.output import Reporter, paragraph
from unstuck._supervisor import messages
from unstuck._supervisor.worker import Worker
from unstuck.errors import Deadlock

if TYPE_CHECKING:
    from unstuck._diagnose.process_watch import Watch

_SAMPLE_AFTER = 1.0 if processes.CAN_PROVE_DEADLOCK else math.inf  # seconds of stall
_SAMPLE_EVERY = 0.5
_EXAM_TAKES = 1.0
_MOST_EXAMINED = 3


def _watch(worker: Worker) -> Watch:
    from unstuck._diagnose.process_watch import Watch  # a healthy run need not load it

    return Watch(worker.pid, worker.ask_stack)


class _Case:
    """One stall of one worker."""

    def __init__(self, worker: Worker) -> None:
        self.watch = _watch(worker)
        self.sampled = 0.0
        self.exam: threading.Thread | None = None
        self.finding: Finding | None = None

    def examine(self) -> None:
        """In a thread: reading stacks takes a second, and the other workers must be served."""

        def run() -> None:
            self.finding = self.watch.finding()

        self.exam = threading.Thread(target=run, name="unstuck-watch", daemon=True)
        try:
            threads.start(self.exam)
        except RuntimeError:  # no more threads, or the interpreter is exiting
            run()


class Watcher:
    def __init__(self, reporter: Reporter, forked_beside: list[str]) -> None:
        self._reporter, self._forked_beside = reporter, forked_beside
        self._cases: dict[Worker, _Case] = {}

    def look(self, now: float, stalled: Sequence[Worker], doing: Callable[[Worker], str]) -> None:
        """`stalled` are those that have not moved since the last look."""
        cases = self._cases = {w: self._cases[w] for w in stalled if w in self._cases}
        due, unexamined = [], []
        for worker in stalled:
            seconds = worker.stall.seconds
            soon = seconds >= max(worker.stall.due - _EXAM_TAKES, worker.stall.due / 3)
            if not (soon or seconds >= _SAMPLE_AFTER):
                continue
            case = cases.get(worker) or cases.setdefault(worker, _Case(worker))
            if case.finding and case.finding.verdict == "deadlocked":
                self._end_deadlock(worker, doing(worker), case.finding)
            elif case.finding and seconds >= worker.stall.due:
                due.append((worker, case.finding))
            elif case.finding and not soon:
                case.exam = case.finding = None
            elif case.exam is None:
                if now - case.sampled >= _SAMPLE_EVERY:
                    case.sampled = now
                    case.watch.sample()
                busy = sum(other.exam is not None for other in cases.values())
                if (soon or case.watch.deadlocked()) and busy < _MOST_EXAMINED:
                    case.examine()
                elif seconds >= worker.stall.due:
                    unexamined.append(worker)
        for worker, finding in due:
            self._notice(worker, doing(worker), finding, unexamined if worker is due[-1][0] else [])

    def _notice(self, worker: Worker, doing: str, finding: Finding, others: list[Worker]) -> None:
        case = self._cases[worker]
        case.exam = case.finding = None
        if finding.obstacle == "gone":
            return
        lines = messages.stalled(worker.name, doing, worker.stall.seconds, finding)
        if others:
            lines.append(messages.also_stalled([other.name for other in others]))
        self._reporter.say(
            "stall",
            lines,
            worker=worker.name,
            doing=doing,
            seconds=worker.stall.seconds,
            **findings.as_data(finding),
        )
        for noticed in (worker, *others):
            noticed.stall.noticed()

    def _end_deadlock(self, worker: Worker, doing: str, finding: Finding) -> None:
        lines = messages.deadlocked(worker.name, doing, finding, self._forked_beside)
        self._reporter.say("deadlock", lines, shown=False, **findings.as_data(finding))
        worker.verdict = Deadlock(paragraph(lines))
        worker.kill()


def examine_now(worker: Worker) -> Finding | None:
    """Where a worker is, in a fraction of a second, before a time limit ends it."""
    if not worker.pid:
        return None
    watch = _watch(worker)
    watch.look()
    watch.read_stacks(timeout=2.0)
    time.sleep(0.05)
    watch.look()
    finding = watch.conclude()
    return finding if finding.stacks else watch.finding()
