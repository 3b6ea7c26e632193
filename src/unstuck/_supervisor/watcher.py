"""Watches workers for stalls and deadlocks, and reports what it finds."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from unstuck._core.stalls import Stall
from unstuck._ipc import slot, watchdog
from unstuck._os import threads
from unstuck._os.native import processes
from unstuck._os.stacks import users_running_frame
from unstuck._report.output import Reporter, paragraph
from unstuck._report.text import duration, place
from unstuck._supervisor import stall_messages as messages
from unstuck._supervisor.worker import Worker
from unstuck.errors import Deadlock

if TYPE_CHECKING:
    from unstuck._diagnose.worker_watch import Finding, WorkerWatch

_SAMPLE_AFTER = 1.0 if processes.CAN_PROVE_DEADLOCK else math.inf  # seconds of stall
_SAMPLE_EVERY = 0.5
_MOST_AT_ONCE = 3


def _watch(worker: Worker) -> WorkerWatch:
    from unstuck._diagnose.worker_watch import WorkerWatch  # A healthy run does not need it.

    return WorkerWatch(worker.pid, worker.ask_stack, worker.ask_stack_thread)


class _Diagnosis:
    """The sampling and diagnosis of one stall of one worker."""

    def __init__(self, worker: Worker) -> None:
        self.watch = _watch(worker)
        self.sampled = 0.0
        self.thread: threading.Thread | None = None
        self.finding: Finding | None = None

    def start(self) -> None:
        """Diagnose in a thread, since it takes a second and the other workers must be served."""

        def run() -> None:
            self.finding = self.watch.finding()

        self.thread = threading.Thread(target=run, name="unstuck-watch", daemon=True)
        try:
            threads.start(self.thread)
        except RuntimeError:  # No more threads can be started, or the interpreter is exiting.
            run()


class Watcher:
    """Reports stalls of worker processes, and kills those that are deadlocked."""

    def __init__(self, reporter: Reporter, threads_at_fork: list[str], remark: str = "") -> None:
        self._remark = remark
        self._reporter, self._threads_at_fork = reporter, threads_at_fork
        self._diagnoses: dict[Worker, _Diagnosis] = {}

    def look(self, now: float, stalled: Sequence[Worker], doing: Callable[[Worker], str]) -> None:
        """`stalled` are those that have not moved since the last look."""
        diagnoses = self._diagnoses = {
            w: self._diagnoses[w] for w in stalled if w in self._diagnoses
        }
        due, undiagnosed = [], []
        for worker in stalled:
            seconds = worker.stall.seconds
            soon = worker.stall.wants_look()
            if not (soon or seconds >= _SAMPLE_AFTER):
                continue
            diagnosis = diagnoses.get(worker) or diagnoses.setdefault(worker, _Diagnosis(worker))
            may_wake = worker.slot.handled_signal()
            if diagnosis.finding and diagnosis.finding.is_deadlocked and not may_wake:
                self._end_deadlock(worker, doing(worker), diagnosis.finding)
            elif diagnosis.finding and worker.stall.is_due:
                due.append((worker, diagnosis.finding))
            elif diagnosis.finding and not soon:
                diagnosis.thread = diagnosis.finding = None
            elif diagnosis.thread is None:
                is_urgent = soon
                if now - diagnosis.sampled >= _SAMPLE_EVERY:
                    diagnosis.sampled = now
                    is_urgent |= diagnosis.watch.is_deadlocked("a signal handler" * bool(may_wake))
                busy = sum(other.thread is not None for other in diagnoses.values())
                if is_urgent and busy < _MOST_AT_ONCE:
                    diagnosis.start()
                elif worker.stall.is_due:
                    undiagnosed.append(worker)
        for worker, finding in due:
            self._notice(
                worker, doing(worker), finding, undiagnosed if worker is due[-1][0] else []
            )

    def _notice(self, worker: Worker, doing: str, finding: Finding, others: list[Worker]) -> None:
        diagnosis = self._diagnoses[worker]
        diagnosis.thread = diagnosis.finding = None
        if finding.is_gone:
            return
        lines = messages.stalled(worker.name, doing, worker.stall.seconds, finding)
        if worker.slot.handled_signal() and (finding.facts.get("wait") or {}).get("kind") == "lock":
            lines.append(messages.may_be_woken(processes.exit_name(-worker.slot.handled_signal())))
        if others:
            lines.append(messages.also_stalled([other.name for other in others]))
        if self._remark:
            lines.append(self._remark)
        self._reporter.say(
            "stall",
            lines,
            worker=worker.name,
            doing=doing,
            seconds=worker.stall.seconds,
            **finding.facts,
        )
        for noticed in (worker, *others):
            noticed.stall.noticed()
            watchdog.send("told", noticed.pid)

    def _end_deadlock(self, worker: Worker, doing: str, finding: Finding) -> None:
        lines = messages.deadlocked(worker.name, doing, finding, self._threads_at_fork)
        self._reporter.say("deadlock", lines, shown=False, **finding.facts)
        worker.kill_error = Deadlock(paragraph(lines))
        worker.kill()


def diagnose_now(worker: Worker) -> Finding | None:
    """Find quickly where a worker is, before it is killed at a time limit."""
    return _watch(worker).finding(at_once=True) if worker.pid else None


class ThreadWatch:
    """Reports stalls of workers that are threads of this process."""

    def __init__(self, reporter: Reporter, notice_after: float) -> None:
        self._reporter = reporter
        self._stalls: dict[threading.Thread, Stall] = defaultdict(lambda: Stall(notice_after))
        self.tick = min(0.25, notice_after / 8)
        self._next = 0.0

    def is_due(self) -> bool:
        now = time.monotonic()
        if now < self._next:
            return False
        self._next = now + self.tick * 0.9
        return True

    def look(self, thread: threading.Thread, fields: slot.Fields, doing: str | None) -> float:
        """Report a stall if one is due, and return the seconds since the thread's last progress."""
        stall = self._stalls[thread]
        progress = fields.task, fields.ticks, fields.phase
        stall.see(time.monotonic(), progress if doing else None)
        if stall.is_due:
            stall.noticed()
            lines = [f"{thread.name} (a thread) has spent {duration(stall.seconds)} {doing}"]
            facts: dict[str, Any] = {
                "worker": thread.name,
                "doing": doing,
                "seconds": stall.seconds,
            }
            self._reporter.say(
                "stall", lines + self.location_lines(thread), verdict="unknown", **facts
            )
        return stall.seconds

    def location_lines(self, thread: threading.Thread) -> list[str]:
        innermost = sys._current_frames().get(thread.ident or 0)
        where = users_running_frame(innermost) if innermost else None
        return [place(where)] if where else []
