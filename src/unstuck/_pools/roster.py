"""Which workers a pool has: starts them, lets them go, and sees to what a dead one held."""

from __future__ import annotations

import itertools
import time
from collections import deque

from unstuck._core import pool_scheduler
from unstuck._core.events import Death
from unstuck._ipc.failure import RemoteTraceback
from unstuck._ipc.protocol import Call
from unstuck._pools import messages
from unstuck._pools.assignment import Assignment, PoolOptions
from unstuck._pools.sender import TaskSender
from unstuck._pools.task import Task
from unstuck._report.output import paragraph
from unstuck._supervisor import messages as worker_messages
from unstuck._supervisor.group import WorkerGroup
from unstuck._supervisor.launchers import new_identity
from unstuck._supervisor.start_errors import memory_cause, start_error
from unstuck._supervisor.worker import Worker
from unstuck.errors import StartError, WorkerDied

_START_ATTEMPTS = 3
_UNSEEN_FOR = 1.0  # seconds, after which an error that has not been raised is printed


class Roster:
    def __init__(
        self,
        group: WorkerGroup,
        shares: pool_scheduler.Dispatch[Task],
        sender: TaskSender,
        options: PoolOptions,
        size: int,
        initializer: object,
    ) -> None:
        self._group, self._dispatch, self._sender = group, shares, sender
        self._options, self._initializer = options, initializer
        self.size = size
        self.assignments: dict[Worker, Assignment] = {}
        self.accepts_work = True
        self._names = itertools.count()
        self._start_lazily = False
        self._bad_starts = 0
        self.unseen: deque[tuple[float, BaseException]] = deque()

    def heard(self, assignment: Assignment, answered: int) -> None:
        """A worker has started well, and answered so many tasks."""
        if assignment.open and not assignment.sent:
            self._bad_starts = 0
        if answered:
            self._start_lazily = False
        if assignment.quota <= 0 and (not assignment.held or assignment.quota < 0):
            self._sender.take_back(assignment)
            self.stop(assignment)

    def is_short_handed(self) -> bool:
        staying = [assignment for assignment in self.assignments.values() if not assignment.leaving]
        # A worker that is leaving counts, or a cap would be passed, unless it takes its time.
        going = [s for s in self.assignments.values() if s.leaving and s.worker.stall.seconds < 1.0]
        if len(staying) + len(going) >= self.size:
            return False
        if self._options.on_demand or self._start_lazily or not self.accepts_work:
            return len(self._dispatch.queue) > sum(not assignment.held for assignment in staying)
        return True

    def start_worker(self) -> None:
        options = self._options
        while self.is_short_handed():
            kind = "PoolWorker" if options.daemon else "Process"
            identity = new_identity(options.context, options.daemon, kind)
            worker = self._group.start_worker(f"worker {next(self._names)}", identity)
            self.assignments[worker] = assignment = Assignment(worker, options)
            self._dispatch.assignments.append(assignment)

    def stop(self, assignment: Assignment) -> None:
        if not assignment.leaving:
            assignment.leaving, assignment.open = True, False
            self._group.stop(assignment.worker)

    def on_death(self, worker: Worker, death: Death) -> None:
        assignment = self.assignments.pop(worker)
        self._dispatch.assignments.remove(assignment)
        if not worker.ready:
            self._note_bad_start(worker, death)
            return
        running, offset = assignment.running(), assignment.offset()
        for task in self._dispatch.take_back(assignment, running.serial if running else 0):
            task.assignment = None
        facts = {"worker": worker.name, **worker_messages.death_facts(death)}
        if running is None:
            if not (assignment.leaving or worker.killed_by_us or worker.terminated):
                self._start_lazily = True  # or workers that die when idle would be forked for ever
                lines = messages.replaced(worker.name, death, "while idle", again=False)
                self._options.reporter.say("death", lines, **facts)
            return
        doing = running.describe(offset)
        running.attempts += 1
        error = assignment.overdue.get(running) or worker.verdict
        if error is None and running.attempts <= self._options.retries:
            self._options.reporter.say(
                "death", messages.replaced(worker.name, death, doing, True), **facts
            )
            running.assignment = None
            # A pickled tensor or connection hands over a descriptor, which works only once.
            if running.packed and b"multiprocessing." in running.packed.stream:
                running.packed = None
            self._dispatch.queue.appendleft(running)
            return
        if error is None:
            lines = messages.task_died(
                worker.name, death, doing, running.attempts, running.function()
            )
            if running.kind is Call:  # map says for itself what it does about it
                self._options.reporter.say("death", lines, shown=False, **facts)
            error = WorkerDied(paragraph(lines))
            error.exitcode, error.where = death.code, death.where
        running.packed = None
        self._sender.ended.append((running.fail, error, offset))
        if running.kind is Call:
            self.unseen.append((time.monotonic() + _UNSEEN_FOR, error))

    def tell_unseen(self, now: float) -> None:
        """A map keeps an error until other chunks end, and a future until it is asked."""
        while self.unseen and self.unseen[0][0] <= now:
            error = self.unseen.popleft()[1]
            if error.__traceback__ is None:
                self._options.reporter.show(str(error))

    def _note_bad_start(self, worker: Worker, death: Death) -> None:
        failure = worker.failed and worker.failed.failure
        if failure and worker.failed and worker.failed.in_initializer:
            error = failure.blend(
                StartError, messages.initializer_failed(self._initializer, failure.message)
            )
            raise error from RemoteTraceback(failure.trace)
        if (cause := memory_cause(worker, death)) and self.size > 1:
            self.size -= 1
            self._options.reporter.warn_once(
                "fewer_processes", messages.fewer_workers(self.size, cause)
            )
            return
        self._bad_starts += 1
        if failure or worker.verdict or self._bad_starts >= _START_ATTEMPTS * self.size:
            raise start_error(worker, death)
