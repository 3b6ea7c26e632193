"""A set of worker processes, and the loop that reads their messages and notices their deaths."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable

from unstuck._core.events import Death
from unstuck._core.stalls import Stall
from unstuck._ipc import slot
from unstuck._ipc.protocol import Finish, Identity, Message, Parked, Ready, StartFailed
from unstuck._os import interrupts, limits, threads
from unstuck._os.native import pipes, processes
from unstuck._report.output import Reporter, paragraph
from unstuck._supervisor import exits, messages
from unstuck._supervisor.launchers import Launcher, SpawnLauncher
from unstuck._supervisor.lock_watch import LockWatch
from unstuck._supervisor.memory_watch import MemoryWatch
from unstuck._supervisor.start_errors import explained, explaining_limits, start_error
from unstuck._supervisor.watcher import Watcher, diagnose_now
from unstuck._supervisor.worker import Worker
from unstuck.errors import WorkerError

Arrivals = list[tuple[Worker, list[Message] | Death]]

# Closing may block the caller for this many seconds. It is short, since the user may have pressed
# Ctrl-C.
_QUICK_CLOSE = 0.4
GRACE = 5.0  # seconds that a worker gets to finish its item, as in torch


class WorkerGroup:
    """The workers of one loader, pool or map. Only one thread at a time may use a group.

    `doing` describes a worker's current work, and returns None if nothing is expected of it.
    `doing_now` does so for a worker whose latest answers may be unread.
    """

    def __init__(
        self,
        make_launcher: Callable[[], Launcher],
        reporter: Reporter,
        notice_after: float,
        doing: Callable[[Worker], str | None],
        *,
        wakeable: bool = False,
        doing_now: Callable[[Worker], str] | None = None,
    ) -> None:
        self.workers: list[Worker] = []
        self.reporter, self._notice_after, self._doing = reporter, notice_after, doing
        self.tick = min(0.25, notice_after / 8)
        self.ticks = 0  # Callers check `Worker.stall` whenever this count has changed.
        self._next_tick = 0.0
        self._owner = os.getpid()
        self._by_pipe: dict[pipes.Pipe, Worker] = {}
        self._keeper_stall = Stall(notice_after)
        self._oom_kills = limits.oom_kills()  # as of the latest death
        self._closed = False
        self._closing = threading.Lock()
        self._deadline = 0.0
        with explaining_limits():
            self.launcher = make_launcher()
            try:
                self._poller = pipes.Poller(wakeable)
            except OSError:
                self.launcher.close()
                raise
        self.wake = self._poller.wake
        self._watcher = Watcher(reporter, self.launcher.other_threads)
        self._memory = MemoryWatch(reporter, doing_now or self.describe)
        # A group that is not wakeable has no thread of its own, so it runs only when the program
        # calls it.
        self.locks = LockWatch(self.workers, reporter, unattended=not wakeable)
        self._is_released = False
        self.is_cut_short = False  # Any thread may set this, to cut terminate() short.
        exits.register(self._close_at_exit, exits.GROUPS)
        self._memory.start(self.workers.copy)

    @interrupts.deferred()
    def start_worker(self, name: str, identity: Identity) -> Worker:
        with explaining_limits():
            worker = self.launcher.launch(identity)
            worker.daemon = identity.config["daemon"]
            return self.add(worker, name)

    def add(self, worker: Worker, name: str) -> Worker:
        worker.name, worker.stall = name, Stall(self._notice_after)
        worker.oom_kills_before = self._oom_kills
        worker.fields.job = slot.JOBS.index(self.reporter.job)
        worker.fields.owner = self._owner
        worker.link.flush()
        self.workers.append(worker)
        self._by_pipe[worker.link.pipe] = worker
        self._poller.add(worker.link.pipe)
        return worker

    def remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        self._poller.remove(worker.link.pipe)
        del self._by_pipe[worker.link.pipe]

    def send_definitions(self, worker: Worker) -> None:
        """Send the worker the definitions that the latest pickles depend on."""
        definitions = self.launcher.definitions
        if worker.definitions != definitions.count:
            worker.definitions = definitions.post(worker.link, worker.definitions)

    def publish(self, done: int, total: int | None) -> None:
        for worker in self.workers:
            worker.fields.job_done, worker.fields.job_total = done, total or 0

    def wait(self, timeout: float | None) -> list[pipes.Pipe]:
        """The first half of pump(). It changes nothing, so it is safe to interrupt."""
        return self._poller.wait(timeout, [pipe for pipe in self._by_pipe if pipe.unsent])

    def pump(self, timeout: float | None) -> Arrivals:
        """Wait for the workers, and return their new messages and deaths."""
        return self.collect(self.wait(timeout))

    def collect(self, ready: list[pipes.Pipe]) -> Arrivals:
        arrivals: Arrivals = []
        try:
            for pipe in ready:
                if pipe.unsent:
                    pipe.flush()
                self._read(self._by_pipe[pipe], arrivals)
        except OSError as error:
            raise explained(error) from error
        now = time.monotonic()
        if now >= self._next_tick:
            self._next_tick = now + self.tick * 0.9
            self._look(now, arrivals)
        if self.locks.suspects:
            self.locks.check()
        return arrivals

    def _read(self, worker: Worker, arrivals: Arrivals) -> bool:
        """Read the worker's messages, and return whether there may be more."""
        messages = worker.link.read()
        if messages is None:
            arrivals.append((worker, self._reap(worker)))
        elif messages:
            if not worker.ready:
                worker.ready = isinstance(messages[0], Ready)
                if isinstance(messages[0], StartFailed):
                    worker.failed = messages[0]
                    return True
            arrivals.append((worker, messages))
        return bool(messages)

    @interrupts.deferred()
    def _reap(self, worker: Worker) -> Death:
        self.remove(worker)
        worker.link.close()
        keeper = self.launcher.keeper
        code = worker.process.wait(GRACE)  # Its pipe closes a moment before it ends.
        if code is None:
            worker.kill()
            code = worker.process.wait(GRACE)
        worker.process.release()
        if code is None and keeper and not self._closed:
            lines = messages.lost_keeper(keeper.process.pid, keeper.process.wait(GRACE))
            raise WorkerError(paragraph(lines))
        if code:
            self._oom_kills = limits.oom_kills()
        death = worker.death(code or 0, self._oom_kills)
        self.locks.note(worker, death)
        return death

    def _look(self, now: float, arrivals: Arrivals) -> None:
        """The periodic check for deaths, stalls and growing memory."""
        self.ticks += 1
        keeper = self.launcher.keeper
        if keeper and keeper.is_lost() and not self._closed:
            lines = messages.lost_keeper(keeper.process.pid, keeper.process.wait(GRACE))
            raise WorkerError(paragraph(lines))
        stalled, held_up = [], False
        answered = {worker for worker, _ in arrivals}
        for worker in list(self.workers):
            if not keeper and worker.process.exit_code() is not None:
                # It has died without its pipe closing, so some other process holds that end open.
                while self._read(worker, arrivals):
                    pass
                if worker in self.workers:
                    arrivals.append((worker, self._reap(worker)))
                continue
            if worker.killed_by_us and worker.stall.seconds > 1.0:
                worker.kill()
            expected = (
                worker.killed_by_us or not worker.ready or worker in answered or self._doing(worker)
            )
            if not worker.stall.see(now, worker.progress() if expected else None):
                held_up = True
                if worker.pid and not worker.killed_by_us and worker not in answered:
                    stalled.append(worker)
        if self._closed:
            return
        self._watcher.look(now, stalled, self.describe)
        self._memory.look(now, self.workers)
        if keeper:
            self._keeper_stall.see(now, held_up or None)
            if self._keeper_stall.seconds >= self._keeper_stall.due:
                self._keeper_stall.noticed()
                if processes.is_stopped(keeper.process.pid):
                    lines = messages.stopped_keeper(keeper.process.pid)
                    self.reporter.say("stall", lines, pid=keeper.process.pid, verdict="starved")

    def describe(self, worker: Worker) -> str:
        return (worker.ready and self._doing(worker)) or "in its start-up"

    def stop(self, worker: Worker) -> None:
        """Ask the worker to exit once it has finished what it has been sent."""
        worker.link.send(Finish())

    @interrupts.deferred()
    def close(self, grace: float = GRACE, wait: bool = False) -> None:
        """End every worker. Unless `wait`, a thread waits out the `grace` of busy ones."""
        if self._closed or os.getpid() != self._owner:
            return
        self._ask_to_finish(grace)
        quick = time.monotonic() + _QUICK_CLOSE
        if self._finish(None if wait or grace <= _QUICK_CLOSE else quick):
            return
        try:
            threads.start(threading.Thread(target=self._finish, name="unstuck-close", daemon=True))
        except RuntimeError:  # The interpreter is exiting.
            self._finish()

    def terminate(self) -> None:
        """End every worker, and wait as stock does for those that handle SIGTERM."""
        if self._closed:
            return
        try:
            with self._closing:
                self._ask_to_finish(math.inf)
                waited = Stall(self._notice_after)
                while self.workers and self._deadline and not self.is_cut_short:
                    self._drain()
                    waited.see(time.monotonic(), True)
                    if waited.seconds > _QUICK_CLOSE:
                        self._escalate(waited)
        finally:
            self._deadline = 0.0
            self._finish()

    def _escalate(self, waited: Stall) -> None:
        """Kill stopped workers, signal the idle ones, and report any that outlive SIGTERM."""
        for worker in self.workers:
            if worker.pid and processes.is_stopped(worker.pid):
                worker.kill()
            # An idle worker runs its SIGTERM handler by itself, and its phase is WORKING meanwhile.
            elif not worker.terminated and worker.fields.phase != slot.WORKING:
                worker.fields.revoked = 0
                worker.terminate()
        if self.workers and waited.seconds >= waited.due:
            waited.noticed()
            first = self.workers[0]
            lines = messages.outlives_sigterm(
                first.name, first.pid, waited.seconds, diagnose_now(first)
            )
            self.reporter.say("stall", lines, worker=first.name, pid=first.pid, verdict="waiting")

    def _ask_to_finish(self, grace: float) -> None:
        self._closed, self._doing = True, lambda _: None
        self.locks.close()
        self._memory.close()
        self._deadline = time.monotonic() + grace
        for worker in self.workers:
            worker.fields.stop = 1
            worker.link.send(Finish(self.launcher.keeps_workers))

    def _finish(self, give_up: float | None = None) -> bool:
        with self._closing:
            if self._is_released:
                return True
            try:
                while self.workers and time.monotonic() < self._deadline:
                    if interrupts.is_pending():
                        break
                    if give_up and time.monotonic() > give_up:
                        return False
                    self._drain()
            except BaseException:
                self._release()
                raise
            self._release()
            return True

    def _drain(self) -> None:
        with contextlib.suppress(WorkerError):
            for worker, arrival in self.pump(0.02):
                # A worker's last message may still arrive after we have killed it.
                last = None if isinstance(arrival, Death) or worker.killed_by_us else arrival[-1]
                if isinstance(last, Parked) and worker in self.workers:
                    self.remove(worker)
                    self.launcher.park(worker, last.files)

    def _release(self) -> None:
        try:
            for worker in self.workers:
                worker.kill()
            deadline = time.monotonic() + 1.0
            while self.workers and time.monotonic() < deadline:
                self._drain()
        finally:
            for worker in self.workers:
                worker.link.close()
                worker.process.release()
            self.workers.clear()
            self._poller.close()
            self.launcher.close()
            self._is_released = True
            exits.cancel(self._close_at_exit)

    def _close_at_exit(self) -> None:
        """End the workers as the program exits, when stock does not wait for them at all."""
        self.close(0.0 if exits.ending_by_interrupt() else _QUICK_CLOSE)
        self._deadline = 0.0
        self._finish()


def start_keeper(group: WorkerGroup, deadline: float | None = None) -> None:
    """Start the spawned keeper that the group's workers will be forked from, and wait for it.

    It is a member of the group while it imports, so that a slow or stuck import is reported.
    """
    launcher = group.launcher
    if not isinstance(launcher, SpawnLauncher) or not launcher.needs_keeper():
        return
    with interrupts.deferred(), explaining_limits():
        importer = group.add(launcher.importer(), "the first worker")
    while importer in group.workers:
        if deadline and time.monotonic() > deadline:
            importer.kill()
            return
        for _, arrival in group.pump(group.tick):
            if not isinstance(arrival, Death):
                if not importer.killed_by_us:
                    with interrupts.deferred():
                        group.remove(importer)
                        launcher.adopt(importer, arrival[0])
            elif launcher.is_served or importer.kill_error or importer.failed:
                raise start_error(importer, arrival)
            # Otherwise there is no keeper: each worker does its own imports, and reports their
            # errors.
