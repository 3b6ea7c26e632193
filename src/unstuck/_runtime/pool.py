"""The engine of every pool: one thread that turns the crew's pump and hands out tasks."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import pickle
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from unstuck._child.tasks import IN_INITIALIZER, PoolProgram
from unstuck._core import dispatch
from unstuck._core.death import Death
from unstuck._os import threads
from unstuck._report import pool as words
from unstuck._report import workers as worker_words
from unstuck._report.output import paragraph
from unstuck._runtime import exits, settings
from unstuck._runtime.crew import Crew
from unstuck._runtime.launchers import new_identity
from unstuck._runtime.seat import PoolOptions, Seat
from unstuck._runtime.start_errors import memory_cause, start_error
from unstuck._runtime.task import Task
from unstuck._runtime.worker import Worker, WorkerHandle
from unstuck._wire import frames, parcel, slot
from unstuck._wire.failure import RemoteTraceback
from unstuck._wire.link import Message
from unstuck._wire.packer import Packer
from unstuck.errors import StartError, WorkerDied, WorkerError

_START_ATTEMPTS = 3


class TaskPool:
    def __init__(self, program: PoolProgram, options: PoolOptions) -> None:
        """Forks here, on the caller's thread, as stock does."""
        self._options, self._initializer = options, program.initializer
        self.size = settings.worker_count(options.size)
        self.broken: BaseException | None = None
        self.accepts_work = True
        self.done = 0
        self.total: int | None = None
        self.counts_tasks = True  # else its front end numbers them, and sets `done` and `total`
        self._dispatch = dispatch.Dispatch[Task]()
        self._seats: dict[Worker, Seat] = {}
        self._numbers, self._names = itertools.count(), itertools.count()
        self._lock, self._fence = threading.RLock(), slot.Fence()
        self._is_deciding = self._wants_work = self._hire_lazily = False
        self._abort: tuple[BaseException, str] | None = None
        self._ended: list[tuple[Callable[..., None], Any, Any]] = []
        self._bad_starts = self._ticks = 0
        self._pid = os.getpid()
        self._crew = Crew(
            program,
            options.context,
            options.reporter,
            options.notice_after,
            self._doing,
            wakeable=True,
        )
        self._packer = Packer(self._crew.launcher.definitions, copy_tensors=False)
        self._thread = threading.Thread(target=self._run, name="unstuck-pool", daemon=True)
        try:
            self._hire()
            exits.expect(self._at_exit, exits.EXECUTORS if options.finish_at_exit else exits.POOLS)
            threads.start(self._thread)
        except BaseException:
            exits.cancel(self._at_exit)
            self._crew.close(0.0)
            raise

    # Any thread may call these.

    def submit(self, task: Task) -> None:
        if self.counts_tasks:
            task.number = next(self._numbers)
        self._dispatch.queue.append(task)
        if self._wants_work:
            self._wants_work = False
            self._crew.wake()
        if self.broken:  # its thread may have gone before it saw this one
            self._fail_queued(self.broken)

    def when_dropped(self, owner: object, action: Callable[[TaskPool], None]) -> None:
        """Weakly both ways: the error that broke this pool may hold a frame that holds `owner`."""
        reference = weakref.ref(self)

        def act() -> None:
            if pool := reference():
                action(pool)

        weakref.finalize(owner, act).atexit = False

    def appetite(self) -> int:
        """How many tasks to keep submitted, for a front end that reads its input lazily."""
        return self.size * (self._dispatch.depth + 1)

    def withdraw(self, task: Task, cancel: Callable[[], bool]) -> bool:
        """Call `cancel` if the task has not started, even if it has been sent ahead."""
        with self._lock:
            if task.seat is not None and not self._is_deciding:
                self._take_back(task.seat)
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
        self.accepts_work = False
        self._crew.wake()

    def abort(self, error: BaseException, how: str) -> None:
        """Fail every task with `error`. `how` is "interrupt", "terminate" or "kill"."""
        self._abort = self._abort or (error, how)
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
                self._tell_front_ends()
                busy = any(seat.held for seat in self._seats.values())
                if not self.accepts_work and not busy and not self._dispatch.queue:
                    if not self._seats:
                        return
                    for seat in self._seats.values():  # still watched: an exit can hang too
                        self._dismiss(seat)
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
                self._mourn(self._seats.pop(worker), heard)
            else:
                self._hear(self._seats[worker], heard, now)
        if self._crew.ticks != self._ticks:
            self._ticks = self._crew.ticks
            self._look(now)
        for seat in self._dispatch.crowded(now):
            self._take_back(seat)
        self._hire()
        for seat, count in self._dispatch.offers():
            self._send(seat, count, now)

    def _patience(self, busy: bool) -> float | None:
        seats = self._seats.values()
        has_room = any(self._dispatch.room(seat) > 0 for seat in seats)
        self._wants_work = has_room or len(self.workers()) < self.size
        if self._dispatch.queue and (has_room or self._is_short_handed()):
            return 0
        if any(len(seat.held) > 1 for seat in seats):
            some_idle = any(seat.open and not seat.held for seat in seats)
            return dispatch.LONG_BESIDE_IDLE if some_idle else dispatch.LONG / 2
        if busy or any(not s.open or s.worker.link.holds_blocks() for s in seats):
            return min(self._crew.tick, (self._options.timeout or math.inf) / 8)
        return None

    def _tell_front_ends(self) -> None:
        ended, self._ended = self._ended, []
        ended.reverse()
        while ended:  # each result is let go of as soon as it has been handed over
            tell, outcome, detail = ended.pop()
            tell(outcome, detail)

    def _is_short_handed(self) -> bool:
        staying = [seat for seat in self._seats.values() if not seat.leaving]
        # A worker that is leaving counts, or a cap would be passed, unless it takes its time.
        going = [s for s in self._seats.values() if s.leaving and s.worker.stall.seconds < 1.0]
        if len(staying) + len(going) >= self.size:
            return False
        if self._options.on_demand or self._hire_lazily or not self.accepts_work:
            return len(self._dispatch.queue) > sum(not seat.held for seat in staying)
        return True

    def _hire(self) -> None:
        options = self._options
        while self._is_short_handed():
            kind = "PoolWorker" if options.daemon else "Process"
            identity = new_identity(options.context, options.daemon, kind)
            worker = self._crew.hire(f"worker {next(self._names)}", identity)
            self._seats[worker] = seat = Seat(worker, options)
            self._dispatch.seats.append(seat)

    def _send(self, seat: Any, count: int, now: float) -> None:
        link, queue = seat.worker.link, self._dispatch.queue
        pack, definitions = self._packer.pack, self._crew.launcher.definitions
        # Most tasks call the same function as the last, so it is named only once.
        current, name = object(), None
        for _ in range(count):
            try:
                task = queue.popleft()
            except IndexError:
                break
            if task.is_cancelled():
                continue
            try:
                request = task.request
                if task.kind == frames.CALL:
                    if request[0] is not current:
                        name, current = self._packer.by_name(request[0]), request[0]
                        link.post(frames.FUNCTION, body=name or b"")
                    if name:
                        request = request[1:]
                packed = pack(request)
                if definitions.wanted or definitions.count != seat.worker.definitions:
                    definitions.settle()
                    self._crew.define(seat.worker)
            except BaseException as error:
                self._ended.append((task.fail, task.unsendable(error), None))
                continue
            self._dispatch.give(seat, task, now)
            task.seat = seat
            link.post_packed(task.kind, task.serial, task.number, packed)
            if packed.spans or len(packed.stream) > parcel.INLINE_LIMIT:
                task.size = packed.size()
                break  # the other workers should not wait while more are copied for this one
        link.flush()

    def _take_back(self, seat: Any) -> None:
        fields = seat.worker.fields
        if seat.held and seat.held[-1].serial > fields[slot.TASK]:
            fields[slot.REVOKED] = seat.sent
            self._fence()
            for task in self._dispatch.take_back(seat, fields[slot.TASK]):
                task.seat = None

    def _hear(self, seat: Seat, messages: list[Message], now: float) -> None:
        held, ended = seat.held, self._ended
        count = nanoseconds = 0
        for kind, serial, took, body in messages:
            if kind >= frames.RESULT:
                task = held.popleft()
                count, nanoseconds = count + 1, nanoseconds + took
                try:
                    if kind == frames.ERROR:
                        ended.append((task.fail, task.error_for(*pickle.loads(body)), None))
                    elif type(body) is bytes:
                        ended.append((task.succeed, pickle.loads(body), took / 1e9))
                    else:
                        task.size += body.size
                        ended.append((task.succeed, body.load(), took / 1e9))
                except BaseException as error:
                    ended.append((task.fail, task.unreadable(error), None))
            elif kind == frames.READY:
                seat.open, self._bad_starts = not seat.leaving, 0
            elif kind == frames.NOTE:
                lines = words.recycled(seat.worker.name, serial)
                self._options.reporter.say("recycle", lines, shown=False, memory=serial)
                seat.quota = -math.inf
            elif held and held[0].serial == serial:  # declined, though it seemed to have begun
                held[0].seat = None
                seat.quota += 1
                self._dispatch.queue.appendleft(held.popleft())
        if count:
            self.done += count * self.counts_tasks
            self._hire_lazily = False
            self._dispatch.measured(seat, count, nanoseconds / 1e9, now)
        if seat.quota <= 0 and (not held or seat.quota < 0):
            self._take_back(seat)
            self._dismiss(seat)

    def _dismiss(self, seat: Seat) -> None:
        if not seat.leaving:
            seat.leaving, seat.open = True, False
            self._crew.dismiss(seat.worker)

    def _mourn(self, seat: Seat, death: Death) -> None:
        worker = seat.worker
        self._dispatch.seats.remove(seat)
        if not worker.ready:
            self._note_bad_start(worker, death)
            return
        running, offset = seat.running(), seat.offset()
        for task in self._dispatch.take_back(seat, running.serial if running else 0):
            task.seat = None
        facts = {"worker": worker.name, **worker_words.death_facts(death)}
        if running is None:
            if not (seat.leaving or worker.doomed):
                self._hire_lazily = True  # or workers that die when idle would be forked for ever
                lines = words.replaced(worker.name, death, "while idle", again=False)
                self._options.reporter.say("death", lines, **facts)
            return
        doing = running.describe(offset)
        running.attempts += 1
        error = seat.overdue or worker.verdict
        if error is None and running.attempts <= self._options.retries:
            self._options.reporter.say(
                "death", words.replaced(worker.name, death, doing, True), **facts
            )
            running.seat = None
            self._dispatch.queue.appendleft(running)
            return
        if error is None:
            lines = words.task_died(worker.name, death, doing, running.attempts, running.function())
            if running.kind == frames.CALL:  # map says for itself what it does about it
                self._options.reporter.say("death", lines, shown=False, **facts)
            error = WorkerDied(paragraph(lines))
            error.exitcode, error.where = death.code, death.where
        self._ended.append((running.fail, error, offset))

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

    def _look(self, now: float) -> None:
        submitted = (
            self.done + len(self._dispatch.queue) + sum(len(s.held) for s in self._seats.values())
        )
        self._crew.publish(self.done, submitted if self.counts_tasks else self.total)
        for seat in self._seats.values():
            if seat.look(now):
                self._take_back(seat)
                seat.end_overdue()

    def _doing(self, worker: Worker) -> str | None:
        return self._seats[worker].doing() if worker in self._seats else None

    def _shut(self, how: str) -> None:
        self.accepts_work = False
        try:
            with self._lock:
                seats, self._seats = self._seats, {}
                for worker, seat in seats.items():
                    worker.fields[slot.STOP] = 1
                    if how == "terminate" and (seat.held or not worker.ready):
                        worker.kill(gently=True)
                    self._dispatch.take_back(seat, 0)
            self._tell_front_ends()
            if self.broken:
                self._fail_queued(self.broken)
        finally:
            # A task that Ctrl-C has reached gets a moment for its own clean-up.
            self._crew.close(0.0 if how == "kill" else 0.3, patient=True)
            exits.cancel(self._at_exit)

    def _fail_queued(self, error: BaseException) -> None:
        with contextlib.suppress(IndexError):
            while True:
                task = self._dispatch.queue.popleft()
                if not task.is_cancelled():
                    task.fail(error)
