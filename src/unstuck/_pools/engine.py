"""The engine of every pool: what any thread may ask of it, and the thread that does the work."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from unstuck import _settings as settings
from unstuck._core import pool_scheduler as core
from unstuck._os import threads
from unstuck._pools.deliveries import Deliveries
from unstuck._pools.options import PoolOptions
from unstuck._pools.processes import PoolProcesses
from unstuck._pools.task import Task
from unstuck._supervisor import exits
from unstuck._supervisor.group import start_keeper
from unstuck._supervisor.worker import Worker, WorkerHandle
from unstuck._worker.tasks import PoolProgram
from unstuck.errors import StartError


class TaskPool:
    def __init__(self, program: PoolProgram, options: PoolOptions) -> None:
        """Forks here, on the caller's thread, as stock does."""
        self._options, size = options, settings.worker_count(options.size)
        self.broken: BaseException | None = None
        self.accepts_work = True
        self.counts_tasks = True  # If not, the front end numbers them and sets `done` and `total`.
        self.join_inputs: Callable[[], None] | None = None  # set while a thread draws on one
        self.done = 0
        self.total: int | None = None
        rules = core.Rules(options.retries, options.timeout, options.max_tasks, options.on_demand)
        self._scheduler = core.PoolScheduler(size, rules)
        self._queue: deque[Task] = self._scheduler.queue
        self._numbers, self._lock = itertools.count(), threading.RLock()
        self._is_deciding = self._is_delivering = self._wants_work = False
        self._abort: tuple[BaseException, str] | None = None
        self._drops_waiting = False
        self._ticks = 0
        self._pid = os.getpid()
        self._deliveries = Deliveries(size)
        self._processes = PoolProcesses(self._scheduler, program, options)
        self._group, self._pickler = self._processes.group, self._processes.pickler
        self._poster = self._processes.poster
        # As in stock, a thread that a future's callback starts is waited for at exit.
        daemon = None if options.finish_at_exit else True
        self._thread = threading.Thread(target=self._run, name="unstuck-pool", daemon=daemon)
        # Before Python 3.13, a thread whose join() was interrupted passes for ended.
        self._has_ended = threading.Event()
        try:
            start_keeper(self._group)
            self._processes.handle(core.ShareOut())
            exits.register(
                self._at_exit, exits.EXECUTORS if options.finish_at_exit else exits.POOLS
            )
            threads.start(self._thread)
        except BaseException:
            exits.cancel(self._at_exit)
            self._poster.ring.close()
            self._group.close(0.0)
            raise

    # Any thread may call these.

    @property
    def size(self) -> int:
        return self._scheduler.lifecycle.size

    def may_start_for_next_task(self) -> bool:
        waiting = len(self._queue) + len(self._scheduler.posted)
        return len(self._processes.views) < self.size and waiting < self.size

    def wait_for_starts(self) -> None:
        """Wait until the pool's thread has started the workers that its tasks call for."""
        deadline = time.monotonic() + 1.0
        # That thread may be held up by the caller, in a callback or in an import.
        while self.accepts_work and not self._is_delivering and time.monotonic() < deadline:
            views = self._processes.views.copy().values()
            free = sum(not view.assignment.held for view in views)
            if len(views) >= self.size or len(self._queue) + len(self._scheduler.posted) <= free:
                return
            time.sleep(0.0005)

    def submit(self, task: Task) -> None:
        if self.counts_tasks:
            task.number = next(self._numbers)
        self._queue.append(task)
        if self._wants_work:
            self._wants_work = False
            self._group.wake()
        if self.broken is not None:  # The pool's thread may have ended without seeing this task.
            self._fail_queued(self.broken)

    def feed(self, task: Task) -> None:
        """Pickle it now, submit it, and wait until there is room for another."""
        pickler = self._pickler
        try:
            pickler.pickle(task, copy=True)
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
        """Holds the pool weakly, since the error that broke it may refer to `owner` by a frame."""
        reference = weakref.ref(self)

        def act() -> None:
            if pool := reference():
                action(pool)

        weakref.finalize(owner, act).atexit = False

    def withdraw(self, task: Task, cancel: Callable[[], bool]) -> bool:
        """Call `cancel` unless the task counts as running."""
        if self.is_running(task):
            return False
        with self._lock:
            if self._is_deciding:  # A finalizer cancels from inside the pool's own turn.
                is_being_posted = bool(self._queue) and self._queue[0] is task
                return not (task.serial or is_being_posted) and cancel()
            if is_cancelled := (not task.serial or self._poster.recall(task)) and cancel():
                self._pickler.discard(task)
        return is_cancelled

    def is_running(self, task: Task) -> bool:
        return self._poster.is_running(task)

    def unfinished(self) -> list[Task]:
        with self._lock:
            held = [task for each in self._scheduler.assignments.values() for task in each.held]
            return [*held, *self._scheduler.posted, *self._queue.copy()]

    def workers(self) -> list[Worker]:
        views = self._processes.views.copy().values()
        return [view.worker for view in views if view.assignment.stopped_at is None]

    def handles(self) -> list[WorkerHandle]:
        deadline = time.monotonic() + 2.0
        while any(not worker.pid for worker in self.workers()) and time.monotonic() < deadline:
            time.sleep(0.001)  # The keeper is about to fork it.
        return [WorkerHandle(worker) for worker in self.workers() if worker.pid]

    def close(self) -> None:
        """End once every task is done."""
        self.accepts_work = False
        self._group.wake()

    def drop_waiting(self) -> None:
        """Forget the tasks that have not begun, end map's chunks after their item, and close."""
        self._drops_waiting = True
        self.close()

    def abort(self, error: BaseException, how: str) -> None:
        """Fail every task with `error`. `how` is "terminate" or "kill"."""
        if os.getpid() != self._pid:  # A forked child has dropped its copy.
            return
        self._abort = self._abort or (error, how)
        self._deliveries.abort(error)
        self._group.is_cut_short |= how != "terminate"
        self._group.wake()

    def wait(self) -> None:
        """Wait for the pool's end."""
        if os.getpid() != self._pid or threading.current_thread() is self._thread:
            return
        if self._abort or not self._deliveries.is_in_callback():
            while self._thread.is_alive():
                self._thread.join(0.5)  # On Windows, Ctrl-C cannot end an unlimited wait.
            self._has_ended.wait()
            self._deliveries.join()

    def join(self) -> None:
        """Like wait(), but Ctrl-C kills the workers."""
        try:
            self.wait()
        except KeyboardInterrupt:
            self.abort(self._options.abort_error("the pool was ended by Ctrl-C"), "kill")
            self._has_ended.wait(2.0)
            raise

    def _at_exit(self) -> None:
        if self._options.finish_at_exit:
            self.close()
        else:
            error = self._options.abort_error("the program ended before this task did")
            self.abort(error, "terminate")
        self.join()
        if join_inputs := self.join_inputs:
            join_inputs()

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
                if outcomes := self._processes.take_outcomes():
                    self._is_delivering = True
                    self._deliveries.hand_over(outcomes)
                    self._is_delivering = False
                if self._scheduler.is_finished():
                    return
                ready = self._group.wait(self._poll_timeout())
            self.broken, how = self._abort
        except BaseException as error:
            self.broken, how = error, "terminate" if isinstance(error, StartError) else "kill"
        finally:
            try:
                self._shut(how)
            finally:
                self._has_ended.set()

    def _turn(self, ready: Any) -> None:
        self._processes.collect(ready)
        if self._group.ticks != self._ticks:
            self._ticks = self._group.ticks
            self._publish()
            self._processes.look()
        if not self.accepts_work:
            self._processes.handle(core.Close())
        if self._drops_waiting:
            self._processes.drop_waiting()
            while self._queue:
                self._pickler.discard(self._queue.popleft())
        self._processes.share_out()

    def _poll_timeout(self) -> float | None:
        # This is set before the queue is read, so a task that comes in between wakes the thread.
        self._wants_work = True
        now, has_queue = time.monotonic(), bool(self._queue)
        if has_queue and not self._scheduler.may_grow():
            self._wants_work = False
        dues = self._scheduler.poll_timeout(now), self._poster.seconds_until_due(now)
        timeout = min((due for due in dues if due is not None), default=None)
        if timeout is None and self._processes.needs_ticks():
            return min(self._group.tick, (self._options.timeout or math.inf) / 8)
        return timeout

    def _publish(self) -> None:
        if self.counts_tasks:
            held = sum(len(each.held) for each in self._scheduler.assignments.values())
            self.done = self._processes.answered
            self.total = self.done + held + len(self._scheduler.posted) + len(self._queue)
        self._group.publish(self.done, self.total)

    def _shut(self, how: str) -> None:
        self.accepts_work = False
        try:
            with self._lock:
                is_cut_short = any(each.held for each in self._scheduler.assignments.values())
                self._processes.abort(terminate=how == "terminate")
            self._deliveries.hand_over(self._processes.take_outcomes())
            self._deliveries.close()
            if self.broken is not None:
                self._fail_queued(self.broken)
            if meter := self._processes.meter:
                meter.report(self.size, is_cut_short, [self._options.remark])
        finally:
            with self._lock:
                self._poster.ring.close()
            self._pickler.room.set()
            if how == "terminate":
                self._group.terminate()
            else:
                self._group.close(0.0)
            exits.cancel(self._at_exit)

    def _fail_queued(self, error: BaseException) -> None:
        with contextlib.suppress(IndexError):
            while True:
                task = self._queue.popleft()
                if not task.serial:  # Otherwise a worker may be loading it.
                    self._pickler.discard(task)
                task.packed = None
                if not task.is_cancelled():
                    task.fail(error)
