"""A set of worker processes, and the loop that reads their messages and notices their deaths."""

from __future__ import annotations

import contextlib
import operator
import os
import sys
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
from unstuck._supervisor import exits, messages, stall_messages
from unstuck._supervisor.launchers import Launcher, SpawnLauncher
from unstuck._supervisor.lock_watch import LockWatch
from unstuck._supervisor.memory_watch import MemoryWatch
from unstuck._supervisor.start_errors import explained, explaining_limits, start_error
from unstuck._supervisor.watcher import Watcher, diagnose_now
from unstuck._supervisor.worker import Worker, let_go
from unstuck._worker.spawned import Imported
from unstuck.errors import WorkerError

Arrivals = list[tuple[Worker, list[Message] | Death]]

_ORDERLY_EXIT = 0.4  # seconds that terminate() gives an idle worker to exit by itself
GRACE = 5.0  # seconds that a worker gets to finish its item, as in torch
_has_unsent = operator.attrgetter("unsent")


class WorkerGroup:
    """The workers of one loader, pool or map. Only one thread at a time may use a group.

    `doing` describes a worker's current work, and returns None if nothing is expected of it.
    `doing_now` does so for a worker whose latest answers may be unread. `remark` ends each
    notice of a stall.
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
        remark: str = "",
    ) -> None:
        self.workers: list[Worker] = []
        self.reporter, self._notice_after, self._doing = reporter, notice_after, doing
        self.tick = min(0.25, notice_after / 8)
        self.ticks = 0  # Callers check `Worker.stall` whenever this count has changed.
        self._next_tick = time.monotonic() + min(0.05, self.tick)  # A short pool needs none.
        self._owner = os.getpid()
        self._by_pipe: dict[pipes.Pipe, Worker] = {}
        self._keeper_stall = Stall(notice_after)
        self._oom_kills = limits.oom_kills()  # as of the latest death
        self._closed = False
        self._closing = threading.Lock()
        self._closer: int | None = None  # the thread that holds that lock
        self._grace, self._is_hurried = GRACE, False
        with explaining_limits():
            self.launcher = make_launcher()
            try:
                self._poller = pipes.Poller(wakeable)
            except OSError:
                self.launcher.close()
                raise
        self.wake = self._poller.wake
        self._watcher = Watcher(reporter, self.launcher.other_threads, remark)
        self._memory = MemoryWatch(reporter, doing_now or self.describe)
        # A group that is not wakeable has no thread of its own, so it runs only when the program
        # calls it.
        self.locks = LockWatch(self.workers, reporter, unattended=not wakeable)
        self._user = threading.get_ident()  # the thread that used it last
        self._is_released = self._is_abandoned = False
        self.is_cut_short = False  # Any thread may set this, to cut terminate() short.
        exits.register(self._close_at_exit, exits.GROUPS)
        self._memory.start(self.workers.copy)

    @interrupts.deferred()
    def start_workers(self, identities: dict[str, Identity]) -> list[Worker]:
        """Start one for each name, all before any is enlisted.

        Each fork makes every page that this process then writes to fault again.
        """
        launched: dict[str, Worker] = {}
        with explaining_limits():
            try:
                for name, identity in identities.items():
                    launched[name] = self.launcher.launch(identity)
            finally:
                for name, worker in launched.items():
                    worker.identity = identities[name]
                    self.add(worker, name).list_as_child()
        return list(launched.values())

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
        worker.unlist()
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
        self._user = threading.get_ident()
        return self._poller.wait(timeout, [*filter(_has_unsent, self._by_pipe)])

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
            if error.errno is None:  # A signal handler of the program's has raised it.
                raise
            raise explained(error) from error
        now = time.monotonic()
        if now >= self._next_tick:
            self._next_tick = now + self.tick * 0.9
            self._look(now, arrivals)
        if self.locks.suspects:
            self.locks.check(may_block=self.launcher.recovers)
        return arrivals

    def _read(self, worker: Worker, arrivals: Arrivals) -> None:
        messages = worker.link.read()
        if messages is None:
            arrivals.append((worker, self._reap(worker)))
        elif messages:
            if not worker.ready:
                worker.ready = isinstance(messages[0], Ready)
                if isinstance(messages[0], StartFailed):
                    worker.failed = messages[0]
                    return
            arrivals.append((worker, messages))

    @interrupts.deferred()
    def _reap(self, worker: Worker) -> Death:
        if self._is_abandoned:
            time.sleep(GRACE)  # Torch notices no sooner, and the program has usually ended by then.
        self.remove(worker)
        worker.link.close()
        keeper = self.launcher.keeper
        code = worker.process.wait(GRACE)  # Its pipe closes a moment before it ends.
        if code is None:
            worker.kill()
            code = worker.process.wait(GRACE)
        let_go(worker.process)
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
                # Some other process may hold its end of the pipe open. Its messages come first, in
                # calls of their own, since the caller may reply to them.
                if worker not in answered and not worker.link.pipe.wait(0):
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
        self._keeper_stall.see(now, held_up or None)
        if self._keeper_stall.seconds >= self._keeper_stall.due:
            self._keeper_stall.noticed()
            self._look_at_starter()

    def _look_at_starter(self) -> None:
        """Report the keeper or the fork server, if that is what holds the workers up."""
        if (keeper := self.launcher.keeper) and processes.is_stopped(pid := keeper.process.pid):
            self.reporter.say("stall", messages.stopped_keeper(pid), pid=pid, verdict="starved")
        elif self.launcher.is_served and not all(worker.pid for worker in self.workers):
            from multiprocessing import forkserver

            pid = forkserver._forkserver._forkserver_pid  # type: ignore[attr-defined]
            lines = stall_messages.slow_server(pid, self._keeper_stall.seconds)
            self.reporter.say("stall", lines, pid=pid, verdict="unknown")

    def describe(self, worker: Worker) -> str:
        return (worker.ready and self._doing(worker)) or "in its start-up"

    def stop(self, worker: Worker) -> None:
        """Ask the worker to exit once it has finished what it has been sent."""
        worker.link.send(Finish())

    @interrupts.deferred()
    def close(self, grace: float = GRACE, wait: bool = False) -> None:
        """End every worker as torch does: each in turn gets `grace` seconds, and then SIGTERM.

        With no grace they are killed. Unless `wait`, a thread does the waiting, and a later call
        can wait for that thread.
        """
        if self._is_released or os.getpid() != self._owner:
            return
        was_closed, self._grace = self._closed, min(grace, self._grace) if self._closed else grace
        self._ask_to_finish()
        if wait or not grace or not self.workers:
            self._finish()
        elif not was_closed:
            try:
                threads.start(threading.Thread(None, self._finish, "unstuck-close", daemon=True))
            except RuntimeError:  # The interpreter is exiting.
                self._finish()

    def terminate(self, has_signalled_busy: bool = True) -> None:
        """End every worker, and wait as stock does for those that handle SIGTERM."""
        if self._closed:
            return
        try:
            self._ask_to_finish()
            waited = Stall(self._notice_after)
            while self.workers and self._grace and not self.is_cut_short:
                self._drain()
                waited.see(time.monotonic(), True)
                if waited.seconds > _ORDERLY_EXIT:
                    self._escalate(waited, has_signalled_busy)
        finally:
            self._grace = 0.0
            self._finish()

    def _escalate(self, waited: Stall, spares_busy: bool) -> None:
        """Kill stopped workers, signal the others, and report any that outlive SIGTERM."""
        for worker in self.workers:
            if worker.pid and processes.is_stopped(worker.pid):
                worker.kill()
            # An idle worker runs its SIGTERM handler by itself, and its phase is WORKING meanwhile.
            elif not (worker.terminated or (spares_busy and worker.fields.phase == slot.WORKING)):
                worker.fields.revoked = 0
                worker.terminate()
        if self.workers and waited.seconds >= waited.due:
            waited.noticed()
            first = self.workers[0]
            lines = stall_messages.outlives_sigterm(
                first.name, first.pid, waited.seconds, diagnose_now(first)
            )
            self.reporter.say("stall", lines, worker=first.name, pid=first.pid, verdict="waiting")

    def _ask_to_finish(self) -> None:
        if self._closed:
            return
        self._closed, self._doing = True, lambda _: None
        self.locks.close()
        self._memory.close()
        for worker in self.workers:
            worker.fields.stop = 1
            worker.link.send(Finish(self.launcher.keeps_workers))

    def _finish(self) -> None:
        if self._closer == threading.get_ident():  # A finalizer has interrupted this very call.
            return
        while not self._closing.acquire(timeout=0.02):
            self._is_hurried |= interrupts.is_pending()
        try:
            self._closer = threading.get_ident()
            if not self._is_released:
                try:
                    self._wait_out_grace()
                finally:
                    self._release()
        finally:
            self._closer = None
            self._closing.release()

    def _wait_out_grace(self) -> None:
        for worker in list(self.workers):
            began = time.monotonic()
            while worker in self.workers and time.monotonic() - began < self._grace:
                if self._is_hurried or interrupts.is_pending():
                    break
                self._drain()
        began = time.monotonic()
        while self.workers and time.monotonic() - began < GRACE and self._grace:
            for worker in self.workers:
                if not worker.terminated:
                    worker.terminate()
                elif processes.is_stopped(worker.pid):
                    worker.kill()
            self._drain()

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
                worker.unlist()
                worker.link.close()
                let_go(worker.process)
            self.workers.clear()
            self._poller.close()
            self.launcher.close()
            self._is_released = True
            exits.cancel(self._close_at_exit)

    def _close_at_exit(self) -> None:
        """Stock sends SIGTERM to the workers of a loader that is still alive at the exit."""
        other_threads = sys._current_frames().keys() - {threading.get_ident()}
        if not self._closed and self._user in other_threads:
            # A daemon thread still reads the pipes, so leave it to multiprocessing to end them.
            self._is_abandoned = True
            return
        self.terminate(has_signalled_busy=False)
        # An uncaught error keeps its loader alive, so that one is not waited for either.
        self._is_hurried |= exits.uncaught_error() is not None
        self.close(self._grace, wait=True)


def start_keeper(group: WorkerGroup, deadline: float | None = None) -> None:
    """Start the spawned keeper that the group's workers will be forked from, and wait for it.

    It is a member of the group while it imports, so that a slow or stuck import is reported.
    """
    launcher = group.launcher
    while isinstance(launcher, SpawnLauncher) and not launcher.keeper and launcher.needs_keeper():
        with interrupts.deferred(), explaining_limits():
            importer = group.add(launcher.importer(), "the first worker")
        refused = None
        while importer in group.workers:
            if deadline and time.monotonic() > deadline:
                importer.kill()
                return
            for _, arrival in group.pump(group.tick):
                if isinstance(arrival, Death):
                    if importer.kill_error or importer.failed:
                        raise start_error(importer, arrival)
                    launcher.stop_sharing(refused)  # The workers will report an import's error.
                elif isinstance(answer := arrival[0], Imported):
                    refused = answer.refused
                    if not (refused or importer.killed_by_us):
                        with interrupts.deferred():
                            group.remove(importer)
                            launcher.adopt(importer, answer)
