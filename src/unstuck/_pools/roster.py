"""Which workers a pool has: hires them, lets them go, and sees to what a dead one held."""

from __future__ import annotations

import itertools
import time
from collections import deque

from unstuck._core import pool_scheduler
from unstuck._core.events import Death
from unstuck._ipc import frames
from unstuck._ipc.failure import RemoteTraceback
from unstuck._pools import messages as words
from unstuck._pools.assignment import PoolOptions, Seat
from unstuck._pools.sender import Courier
from unstuck._pools.task import Task
from unstuck._report.output import paragraph
from unstuck._supervisor import messages as worker_words
from unstuck._supervisor.group import Crew
from unstuck._supervisor.launchers import new_identity
from unstuck._supervisor.start_errors import memory_cause, start_error
from unstuck._supervisor.worker import Worker
from unstuck._worker.tasks import IN_INITIALIZER
from unstuck.errors import StartError, WorkerDied

_START_ATTEMPTS = 3
_UNSEEN_FOR = 1.0  # seconds, after which an error that has not been raised is printed


class Roster:
    def __init__(
        self,
        crew: Crew,
        shares: pool_scheduler.Dispatch[Task],
        courier: Courier,
        options: PoolOptions,
        size: int,
        initializer: object,
    ) -> None:
        self._crew, self._dispatch, self._courier = crew, shares, courier
        self._options, self._initializer = options, initializer
        self.size = size
        self.seats: dict[Worker, Seat] = {}
        self.accepts_work = True
        self._names = itertools.count()
        self._hire_lazily = False
        self._bad_starts = 0
        self.unseen: deque[tuple[float, BaseException]] = deque()

    def heard(self, seat: Seat, answered: int) -> None:
        """A worker has started well, and answered so many tasks."""
        if seat.open and not seat.sent:
            self._bad_starts = 0
        if answered:
            self._hire_lazily = False
        if seat.quota <= 0 and (not seat.held or seat.quota < 0):
            self._courier.take_back(seat)
            self.dismiss(seat)

    def is_short_handed(self) -> bool:
        staying = [seat for seat in self.seats.values() if not seat.leaving]
        # A worker that is leaving counts, or a cap would be passed, unless it takes its time.
        going = [s for s in self.seats.values() if s.leaving and s.worker.stall.seconds < 1.0]
        if len(staying) + len(going) >= self.size:
            return False
        if self._options.on_demand or self._hire_lazily or not self.accepts_work:
            return len(self._dispatch.queue) > sum(not seat.held for seat in staying)
        return True

    def hire(self) -> None:
        options = self._options
        while self.is_short_handed():
            kind = "PoolWorker" if options.daemon else "Process"
            identity = new_identity(options.context, options.daemon, kind)
            worker = self._crew.hire(f"worker {next(self._names)}", identity)
            self.seats[worker] = seat = Seat(worker, options)
            self._dispatch.seats.append(seat)

    def dismiss(self, seat: Seat) -> None:
        if not seat.leaving:
            seat.leaving, seat.open = True, False
            self._crew.dismiss(seat.worker)

    def mourn(self, worker: Worker, death: Death) -> None:
        seat = self.seats.pop(worker)
        self._dispatch.seats.remove(seat)
        if not worker.ready:
            self._note_bad_start(worker, death)
            return
        running, offset = seat.running(), seat.offset()
        for task in self._dispatch.take_back(seat, running.serial if running else 0):
            task.seat = None
        facts = {"worker": worker.name, **worker_words.death_facts(death)}
        if running is None:
            if not (seat.leaving or worker.doomed or worker.terminated):
                self._hire_lazily = True  # or workers that die when idle would be forked for ever
                lines = words.replaced(worker.name, death, "while idle", again=False)
                self._options.reporter.say("death", lines, **facts)
            return
        doing = running.describe(offset)
        running.attempts += 1
        error = seat.overdue.get(running) or worker.verdict
        if error is None and running.attempts <= self._options.retries:
            self._options.reporter.say(
                "death", words.replaced(worker.name, death, doing, True), **facts
            )
            running.seat = None
            # A pickled tensor or connection hands over a descriptor, which works only once.
            if running.packed and b"multiprocessing." in running.packed.stream:
                running.packed = None
            self._dispatch.queue.appendleft(running)
            return
        if error is None:
            lines = words.task_died(worker.name, death, doing, running.attempts, running.function())
            if running.kind == frames.CALL:  # map says for itself what it does about it
                self._options.reporter.say("death", lines, shown=False, **facts)
            error = WorkerDied(paragraph(lines))
            error.exitcode, error.where = death.code, death.where
        running.packed = None
        self._courier.ended.append((running.fail, error, offset))
        if running.kind == frames.CALL:
            self.unseen.append((time.monotonic() + _UNSEEN_FOR, error))

    def tell_unseen(self, now: float) -> None:
        """A map keeps an error until other chunks end, and a future until it is asked."""
        while self.unseen and self.unseen[0][0] <= now:
            error = self.unseen.popleft()[1]
            if error.__traceback__ is None:
                self._options.reporter.show(str(error))

    def _note_bad_start(self, worker: Worker, death: Death) -> None:
        stage, failure = worker.failure or (0, None)
        if failure and stage == IN_INITIALIZER:
            error = failure.blend(
                StartError, words.initializer_failed(self._initializer, failure.message)
            )
            raise error from RemoteTraceback(failure.trace)
        if (cause := memory_cause(worker, death)) and self.size > 1:
            self.size -= 1
            self._options.reporter.warn_once(
                "fewer_processes", words.fewer_workers(self.size, cause)
            )
            return
        self._bad_starts += 1
        if failure or worker.verdict or self._bad_starts >= _START_ATTEMPTS * self.size:
            raise start_error(worker, death)
