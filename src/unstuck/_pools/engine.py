"""The engine of every pool: one thread that turns the group's pump and hands out tasks."""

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
from unstuck._ipc.protocol import Call
from unstuck._os import threads
from unstuck._pools.assignment import PoolOptions
from unstuck._pools.pickler import TaskPickler
from unstuck._pools.roster import Roster
from unstuck._pools.sender import TaskSender
from unstuck._pools.task import Task
from unstuck._supervisor import exits
from unstuck._supervisor.group import WorkerGroup, start_keeper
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
        self._group = WorkerGroup(
            lambda: launcher_for(options.context, program, reusable=False),
            options.reporter,
            options.notice_after,
            self._doing,
            wakeable=True,
        )
        # Stock's executor pickles one more task than it has workers, and its Pool a pipeful.
        ahead = size + 1 if options.finish_at_exit else 1024
        self._pickler = TaskPickler(self._group.launcher.definitions, ahead)
        self._sender = TaskSender(self._group, self._dispatch, self._pickler, options.retries)
        self._roster = Roster(
            self._group, self._dispatch, self._sender, options, size, program.initializer
        )
        self._assignments = self._roster.assignments
        self._thread = threading.Thread(target=self._run, name="unstuck-pool", daemon=True)
        try:
            start_keeper(self._group)
            self._roster.start_worker()
            exits.expect(self._at_exit, exits.EXECUTORS if options.finish_at_exit else exits.POOLS)
            threads.start(self._thread)
        except BaseException:
            exits.cancel(self._at_exit)
            self._group.close(0.0)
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
        if task.packed is None and task.kind is Call:
            self._pickler.unpickled.append(task)
        if self._wants_work:
            self._wants_work = False
            self._group.wake()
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
            if task.assignment is not None and not self._is_deciding:
                self._sender.take_back(task.assignment)
            cancelled = task.assignment is None and cancel()
        self._group.wake()
        return cancelled

    def has_started(self, task: Task) -> bool:
        assignment = task.assignment
        return assignment is not None and task.serial <= assignment.worker.fields.task

    def unstarted(self) -> list[Task]:
        with self._lock:
            held = [task for assignment in self._assignments.values() for task in assignment.held]
            return held + list(self._dispatch.queue.copy())

    def workers(self) -> list[Worker]:
        return [
            worker
            for worker, assignment in self._assignments.copy().items()
            if not assignment.leaving
        ]

    def handles(self) -> list[WorkerHandle]:
        deadline = time.monotonic() + 2.0
        while any(not worker.pid for worker in self.workers()) and time.monotonic() < deadline:
            time.sleep(0.001)  # the keeper is about to fork it
        return [WorkerHandle(worker) for worker in self.workers() if worker.pid]

    def close(self) -> None:
        """End once every task is done."""
        self._roster.accepts_work = False
        self._group.wake()

    def abort(self, error: BaseException, how: str) -> None:
        """Fail every task with `error`. `how` is "interrupt", "terminate" or "kill"."""
        self._abort = self._abort or (error, how)
        self._group.is_hurried |= how != "terminate"
        self._group.wake()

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
                self._sender.tell_front_ends()
                busy = any(assignment.held for assignment in self._assignments.values())
                if not self.accepts_work and not busy and not self._dispatch.queue:
                    if not self._assignments:
                        return
                    for (
                        assignment
                    ) in self._assignments.values():  # still watched: an exit can hang too
                        self._roster.stop(assignment)
                ready = self._group.wait(self._poll_timeout(busy))
            self.broken, how = self._abort
        except BaseException as error:
            self.broken, how = error, "kill"
        finally:
            self._shut(how)

    def _turn(self, ready: Any) -> None:
        news = self._group.collect(ready)
        now = time.monotonic()
        for worker, heard in news:
            if isinstance(heard, Death):
                self._roster.on_death(worker, heard)
            else:
                answered = self._sender.hear(self._assignments[worker], heard, now)
                self.done += answered * self.counts_tasks
                self._roster.heard(self._assignments[worker], answered)
        if self._group.ticks != self._ticks:
            self._ticks = self._group.ticks
            self._look(now)
        for assignment in self._dispatch.crowded(now):
            self._sender.take_back(assignment)
        self._roster.start_worker()
        for assignment, count in self._dispatch.offers():
            self._sender.send(assignment, count, now)
        for assignment in self._assignments.values():
            self._sender.let_go(assignment)
        self._pickler.pickle_ahead()

    def _poll_timeout(self, busy: bool) -> float | None:
        assignments = self._assignments.values()
        has_room = any(self._dispatch.room(assignment) > 0 for assignment in assignments)
        may_pickle = self._pickler.has_room()
        self._wants_work = has_room or may_pickle or len(self.workers()) < self.size
        if may_pickle and self._pickler.unpickled:
            return 0
        if self._dispatch.queue and (has_room or self._roster.is_short_handed()):
            return 0
        if any(len(assignment.held) > 1 for assignment in assignments):
            some_idle = any(assignment.open and not assignment.held for assignment in assignments)
            return pool_scheduler.LONG_BESIDE_IDLE if some_idle else pool_scheduler.LONG / 2
        is_watching = busy or self._roster.unseen or self._group.locks.suspects
        if is_watching or any(not s.open or s.worker.link.holds_blocks() for s in assignments):
            return min(self._group.tick, (self._options.timeout or math.inf) / 8)
        return None

    def _look(self, now: float) -> None:
        submitted = (
            self.done
            + len(self._dispatch.queue)
            + sum(len(s.held) for s in self._assignments.values())
        )
        self._group.publish(self.done, submitted if self.counts_tasks else self.total)
        self._roster.tell_unseen(now)
        for assignment in self._assignments.values():
            if assignment.look(now):
                self._sender.take_back(assignment)
                assignment.end_overdue()

    def _doing(self, worker: Worker) -> str | None:
        return self._assignments[worker].doing() if worker in self._assignments else None

    def _shut(self, how: str) -> None:
        self._roster.accepts_work = False
        try:
            with self._lock:
                assignments = self._assignments.copy()
                self._assignments.clear()
                for worker, assignment in assignments.items():
                    worker.fields.stop = 1
                    if how == "terminate" and (assignment.held or not worker.ready):
                        worker.terminate()
                    elif how == "terminate":
                        worker.fields.revoked = TERMINATED
                    self._dispatch.take_back(assignment, 0)
            self._sender.tell_front_ends()
            if self.broken is not None:
                self._fail_queued(self.broken)
        finally:
            self._pickler.unpickled.clear()
            self._pickler.room.set()
            if how == "terminate":
                self._group.terminate()
            else:  # a task that Ctrl-C has reached gets a moment for its own clean-up
                self._group.close(0.0 if how == "kill" else 0.3, patient=True)
            exits.cancel(self._at_exit)

    def _fail_queued(self, error: BaseException) -> None:
        with contextlib.suppress(IndexError):
            while True:
                task = self._dispatch.queue.popleft()
                task.packed = None
                if not task.is_cancelled():
                    task.fail(error)
