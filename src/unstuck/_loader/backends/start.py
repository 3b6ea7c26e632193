"""Starts a loader's processes: all of them, or if the user asks, as many as fit in memory."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from unstuck._core import sizing
from unstuck._core.events import Death
from unstuck._core.lifecycle import Decision, Lifecycle, Policy
from unstuck._loader import slow_starts
from unstuck._loader.backends.worker_position import failed_start
from unstuck._loader.messages import may_not_fit
from unstuck._loader.options import Options
from unstuck._loader.worker.program import LoaderProgram
from unstuck._os import limits
from unstuck._report.text import size
from unstuck._supervisor import idle, messages
from unstuck._supervisor.group import WorkerGroup, start_keeper
from unstuck._supervisor.launchers import Launcher, SpawnLauncher, launcher_for
from unstuck._supervisor.start_errors import cause_of, memory_cause
from unstuck._supervisor.worker import Worker
from unstuck.errors import Timeout

_last_fit = 0  # how many fitted, the last time that not all did


def launcher_for_loader(context: Any, program: LoaderProgram, options: Options) -> Launcher:
    # A worker that starts later must get the dataset as it was when the first ones started.
    snapshot = program.replays or options.auto
    return launcher_for(context, program, options.reuse_workers, True, snapshot)


class FirstStart:
    """`start_worker(n)` starts the nth process. If fewer start, `cause` says why."""

    def __init__(
        self, group: WorkerGroup, start_worker: Callable[[int], Worker], options: Options
    ) -> None:
        self._group, self._start_worker, self._retries = group, start_worker, options.retries
        self._fits, timeout = options.fits_processes, options.timeout
        # A loader's timeout is meant for batches; imports get longer.
        self._deadline = time.monotonic() + timeout + 60 if timeout else None
        self.workers: dict[int, Worker] = {}
        self.cause: str | None = None
        self.shared_imports = 0.0  # seconds, which later epochs do not spend again
        self._error: BaseException | None = None

    def run(self, wanted: int) -> list[Worker]:
        launcher = self._group.launcher
        if not isinstance(launcher, SpawnLauncher):
            return [self._start_worker(number) for number in range(self._forks_that_fit(wanted))]
        began = time.monotonic()
        workers = self._spawn(launcher, wanted)
        if not launcher.keeps_workers:
            slow_starts.count(time.monotonic() - began, self._group.reporter)
        return workers

    def _forks_that_fit(self, wanted: int) -> int:
        """Only what each fork is sure to take is known, so fitting leaves as much again free."""
        room = limits.memory_room()
        cost = limits.fork_cost(room)
        free = room.available // 2 if self._fits else room.available
        fit = sizing.processes_that_fit(wanted, 0, free, cost) if room.hard else wanted
        return self._heed(wanted, fit, f"each process takes at least {size(cost)}")

    def _heed(self, wanted: int, fit: int, reason: str) -> int:
        """Return how many to start. A forecast may be wrong, so unasked it is only a notice."""
        if fit >= wanted:
            return wanted
        if self._fits:
            self.cause = f"{reason}, and no more fit in memory"
            return fit
        lines = may_not_fit(wanted, reason, limits.memory_room().source)
        self._group.reporter.warn_once("may_not_fit", lines, workers=wanted, processes=fit)
        return wanted

    def _spawn(self, launcher: SpawnLauncher, wanted: int) -> list[Worker]:
        global _last_fit
        if _last_fit and self._fits:  # The last epoch's workers may still hold the memory.
            for thread in threading.enumerate():
                if thread.name == "unstuck-close" and thread.is_alive():
                    thread.join()
        began = time.monotonic()
        start_keeper(self._group, self._deadline)
        self.shared_imports = time.monotonic() - began
        parked = idle.worker_count() if launcher.keeps_workers else 0
        if self._fits and 0 < _last_fit <= parked < wanted:
            wanted = parked  # No more fitted in the last epoch, and a notice said so then.
        room = limits.memory_room()
        # A worker imports no more than we did, less what it shares, and gets the dataset.
        shared = _size(launcher.keeper.process.pid) if launcher.keeper else 0
        most = launcher.payload_size + max(0, _size(os.getpid()) - shared)
        if room.effect is limits.Effect.REFUSES:
            most = max(most, limits.fork_cost(room))
        if room.hard and room.available < most * (wanted - parked):
            self._start(max(1, min(parked, wanted)))
            wanted = self._measure(wanted, room)
        self._start(wanted)
        while not self.workers and wanted > 1:
            # If all died for lack of memory, fewer may still fit.
            wanted //= 2
            self._start(wanted)
        if not self.workers:
            assert self._error
            raise self._error
        if self.cause:
            _last_fit = len(self.workers)
        return [self.workers[number] for number in sorted(self.workers)]

    def _measure(self, wanted: int, before: limits.MemoryRoom) -> int:
        costs = [limits.private_memory(worker.pid) or 0 for worker in self.workers.values()]
        if not costs:
            return 1
        available = limits.memory_room().available
        # Private memory may be unknown, and a commit limit also charges what is never written.
        if not all(costs) or (before.effect is limits.Effect.REFUSES and sys.platform == "linux"):
            costs = [(before.available - available) // len(costs)] * len(costs)
        fit = sizing.processes_that_fit(wanted, len(costs), available, max(costs))
        return self._heed(wanted, fit, f"each process takes {size(max(costs))}")

    def _start(self, count: int) -> None:
        """Start them all at once, and wait until each is ready or has died for lack of memory."""
        policy = Policy(self._retries, self._retries, shrinks_at_start=self._fits)
        # One more than there are, so that the last may go too: run() then tries with fewer.
        lifecycle = Lifecycle(count + 1, policy)
        ids = {number: lifecycle.start(number) for number in {*range(count), *self.workers}}
        self.workers |= {n: self._start_worker(n) for n in range(count) if n not in self.workers}
        while not all(worker.ready for worker in self.workers.values()):
            if self._deadline and time.monotonic() > self._deadline:
                raise Timeout("DataLoader timed out: its workers did not finish starting")
            for worker, news in self._group.pump(self._group.tick):
                number = next((n for n, known in self.workers.items() if known is worker), None)
                if number is None or not isinstance(news, Death):
                    continue
                del self.workers[number]
                self._error = failed_start(worker, news, count > 1 and not self._fits)
                decision = lifecycle.on_death(ids[number], cause_of(worker, news))
                if decision is Decision.SHRINK:
                    self.cause = memory_cause(worker, news)
                elif decision is Decision.GIVE_UP:
                    raise self._error
                else:
                    lines = [messages.died(worker.name, news, "in its start-up; replaced")]
                    self._group.reporter.say("death", lines, **messages.death_facts(news))
                    ids[number] = lifecycle.start(number)
                    self.workers[number] = self._start_worker(number)


def _size(pid: int) -> int:
    return limits.resident_memory(pid) or 0
