"""The engine of every pool: one thread that turns the crew's pump and hands out tasks."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from unstuck import _settings as settings
from unstuck._core import pool_scheduler
from unstuck._core.events import Death
from unstuck._ipc import frames, slot
from unstuck._os import threads
from unstuck._pools.assignment import PoolOptions
from unstuck._pools.pickler import TaskPickler
from unstuck._pools.roster import Roster
from unstuck._pools.sender import Courier
from unstuck._pools.task import Task
from unstuck._supervisor import exits
from unstuck._supervisor.group import Crew
from unstuck._supervisor.importer import start_keeper
from unstuck._supervisor.launchers import launcher_for
from unstuck._supervisor.worker import Worker, WorkerHandle
from unstuck._worker.tasks import TERMINATED, PoolProgram
from unstuck.errors import WorkerError


class TaskPool:
    def __init__(self, program: PoolProgram, options: PoolOptions) -> None:
        """Forks here, on the caller's thread, as stock does."""
        self._options, size = options, settings.worker_count(options.size)
        self.broken: BaseException | None = None
        self.done = 0
        self.total: int | None = None
        self.counts_tasks = True  # else its front end numbers them, and sets `done` and `total`
        self._dispatch = pool_scheduler.Dispatch[Task]()
        self._numbers, self._lock = itertools.count(), threading.RLock()
        self._is_deciding = self._wants_work = False
        self._abort: tuple[BaseException, str] | None = None
        self._ticks = 0
        self._pid = os.getpid()
        self._crew = Crew(
            lambda: launcher_for(options.context, program, reusable=False),
            options.reporter,
            options.notice_after,
            self._doing,
            wakeable=True,
        )
        # Stock's executor pickles one more task than it has workers, and its Pool a pipeful.
        ahead = size + 1 if options.finish_at_exit else 1024
        self._pickler = TaskPickler(self._crew.launcher.definitions, ahead)
        self._courier = Courier(self._crew, self._dispatch, self._pickler, options.retries)
        self._roster = Roster(
            self._crew, self._dispatch, self._courier, options, size, program.initializer
        )
        self._seats = self._roster.seats
        self._thread = threading.Thread(target=self._run, name="unstuck-pool", daemon=True)
        try:
            start_keeper(self._crew)
            self._roster.hire()
            exits.expect(self._at_exit, exits.EXECUTORS if options.finish_at_exit else exits.POOLS)
            threads.start(self._thread)
        except BaseException:
            exits.cancel(self._at_exit)
            self._crew.close(0.0)
            raise

    # Any thread may call these.

    @property
    def size(self) -> int:
        return self._roster.size

    @property
    def accepts_work(self) -> bool:
        return self._roster.accepts_work

    def submit(self, task: Task) -> None:
        if self.counts_tasks:
            task.number = next(self._numbers)
        self._dispatch.queue.append(task)
        if task.packed is None and task.kind == frames.CALL:
            self._pickler.unpickled.append(task)
        if self._wants_work:
            self._wants_work = False
            self._crew.wake()
        if self.broken is not None:  # its thread may have gone before it saw this one
            self._fail_queued(self.broken)

    def feed(self, task: Task) -> None:
        """Pickle it now, submit it, and wait until there is room for another."""
        pickler = self._pickler
        try:
            pickler.pickle(task, waits=True)
        except BaseException as error:
            task.fail(task.unsendable(error))
            return
        if not self._options.retries:
            task.drop_arguments()
        self.submit(task)
        while not pickler.has_room() and self.broken is None:
            pickler.room.clear()
            if not pickler.has_room():
                pickler.room.wait(0.5)

    def when_dropped(self, owner: object, action: Callable[[TaskPool], None]) -> None:
        """Weakly both ways: the error that broke this pool may hold a frame that holds `owner`."""
        reference = weakref.ref(self)

        def act() -> None:
            if pool := reference():
                action(pool)

        weakref.finalize(owner, act).atexit = False

    def withdraw(self, task: Task, cancel: Callable[[], bool]) -> bool:
        """Call `cancel` if the task has not started, even if it has been sent ahead."""
        with self._lock:
            if task.seat is not None and not self._is_deciding:
                self._courier.take_back(task.seat)
            cancelled = task.seat is None and cancel()
        self._crew.wake()
        return cancelled

    def has_started(self, task: Task) -> bool:
        seat = task.seat
        return seat is not None and task.serial <= seat.worker.fields[slot.TASK]

    def unstarted(self) -> list[Task]:
        with self._lock:
            held = [task for seat in self._seats.values() for task in seat.held]
            return held + list(self._dispatch.queue.copy())

    def workers(self) -> list[Worker]:
        return [worker for worker, seat in self._seats.copy().items() if not seat.leaving]

    def handles(self) -> list[WorkerHandle]:
        deadline = time.monotonic() + 2.0
        while any(not worker.pid for worker in self.workers()) and time.monotonic() < deadline:
            time.sleep(0.001)  # the keeper is about to fork it
        return [WorkerHandle(worker) for worker in self.workers() if worker.pid]

    def close(self) -> None:
        """End once every task is done."""
        self._roster.accepts_work = False
        self._crew.wake()

    def abort(self, error: BaseException, how: str) -> None:
        """Fail every task with `error`. `how` is "interrupt", "terminate" or "kill"."""
        self._abort = self._abort or (error, how)
        self._crew.is_hurried |= how != "terminate"
        self._crew.wake()

    def join(self) -> None:
        if os.getpid() == self._pid and threading.current_thread() is not self._thread:
            try:
                while self._thread.is_alive():
                    self._thread.join(0.5)  # on Windows, a wait without end is deaf to Ctrl-C
            except KeyboardInterrupt:
                self.interrupt()
                raise

    def interrupt(self) -> None:
        self.abort(WorkerError("the pool was ended by Ctrl-C"), "interrupt")
        if threading.current_thread() is not self._thread:
            self._thread.join(2.0)

    def _at_exit(self) -> None:
        if exits.ending_by_interrupt():
            self.interrupt()
        elif self._options.finish_at_exit:
            self.close()
        else:
            self.abort(WorkerError("the program ended before this task did"), "terminate")
        self.join()

    # The rest runs in the pool's thread.

    def _run(self) -> None:
        how = "finish"
        try:
            ready: Any = []
            while not self._abort:
                with self._lock:
                    self._is_deciding = True
                    try:
                        self._turn(ready)
                    finally:
                        self._is_deciding = False
                self._courier.tell_front_ends()
                busy = any(seat.held for seat in self._seats.values())
                if not self.accepts_work and not busy and not self._dispatch.queue:
                    if not self._seats:
                        return
                    for seat in self._seats.values():  # still watched: an exit can hang too
                        self._roster.dismiss(seat)
                ready = self._crew.wait(self._patience(busy))
            self.broken, how = self._abort
        except BaseException as error:
            self.broken, how = error, "kill"
        finally:
            self._shut(how)

    def _turn(self, ready: Any) -> None:
        news = self._crew.collect(ready)
        now = time.monotonic()
        for worker, heard in news:
            if isinstance(heard, Death):
                self._roster.mourn(worker, heard)
            else:
                answered = self._courier.hear(self._seats[worker], heard, now)
                self.done += answered * self.counts_tasks
                self._roster.heard(self._seats[worker], answered)
        if self._crew.ticks != self._ticks:
            self._ticks = self._crew.ticks
            self._look(now)
        for seat in self._dispatch.crowded(now):
            self._courier.take_back(seat)
        self._roster.hire()
        for seat, count in self._dispatch.offers():
            self._courier.send(seat, count, now)
        for seat in self._seats.values():
            self._courier.let_go(seat)
        self._pickler.pickle_ahead()

    def _patience(self, busy: bool) -> float | None:
        seats = self._seats.values()
        has_room = any(self._dispatch.room(seat) > 0 for seat in seats)
        may_pickle = self._pickler.has_room()
        self._wants_work = has_room or may_pickle or len(self.workers()) < self.size
        if may_pickle and self._pickler.unpickled:
            return 0
        if self._dispatch.queue and (has_room or self._roster.is_short_handed()):
            return 0
        if any(len(seat.held) > 1 for seat in seats):
            some_idle = any(seat.open and not seat.held for seat in seats)
            return pool_scheduler.LONG_BESIDE_IDLE if some_idle else pool_scheduler.LONG / 2
        is_watching = busy or self._roster.unseen or self._crew.locks.suspects
        if is_watching or any(not s.open or s.worker.link.holds_blocks() for s in seats):
            return min(self._crew.tick, (self._options.timeout or math.inf) / 8)
        return None

    def _look(self, now: float) -> None:
        submitted = (
            self.done + len(self._dispatch.queue) + sum(len(s.held) for s in self._seats.values())
        )
        self._crew.publish(self.done, submitted if self.counts_tasks else self.total)
        self._roster.tell_unseen(now)
        for seat in self._seats.values():
            if seat.look(now):
                self._courier.take_back(seat)
                seat.end_overdue()

    def _doing(self, worker: Worker) -> str | None:
        return self._seats[worker].doing() if worker in self._seats else None

    def _shut(self, how: str) -> None:
        self._roster.accepts_work = False
        try:
            with self._lock:
                seats = self._seats.copy()
                self._seats.clear()
                for worker, seat in seats.items():
                    worker.fields[slot.STOP] = 1
                    if how == "terminate" and (seat.held or not worker.ready):
                        worker.terminate()
                    elif how == "terminate":
                        worker.fields[slot.REVOKED] = TERMINATED
                    self._dispatch.take_back(seat, 0)
            self._courier.tell_front_ends()
            if self.broken is not None:
                self._fail_queued(self.broken)
        finally:
            self._pickler.unpickled.clear()
            self._pickler.room.set()
            if how == "terminate":
                self._crew.terminate()
            else:  # a task that Ctrl-C has reached gets a moment for its own clean-up
                self._crew.close(0.0 if how == "kill" else 0.3, patient=True)
            exits.cancel(self._at_exit)

    def _fail_queued(self, error: BaseException) -> None:
        with contextlib.suppress(IndexError):
            while True:
                task = self._dispatch.queue.popleft()
                task.packed = None
                if not task.is_cancelled():
                    task.fail(error)
