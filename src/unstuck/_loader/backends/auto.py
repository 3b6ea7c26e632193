"""`num_workers="auto"`: moves between the main process and any count of workers as it runs."""

from __future__ import annotations

import math
import time
from typing import Any

from unstuck._core import sizing
from unstuck._loader.backends.local import InlineLanes
from unstuck._loader.backends.processes import ProcessLanes
from unstuck._loader.config import LaneConfig
from unstuck._loader.history import LoaderHistory
from unstuck._loader.options import Options
from unstuck._loader.request import BatchRequest
from unstuck._loader.worker.looks import ChangeDetector
from unstuck._os import limits
from unstuck._os.node import cores_of_rank, ranks_on_node
from unstuck._supervisor.worker import Worker

MOST_PROCESSES = 32


class AutoLanes:
    """Every item has its own seed, so where a batch is read makes no difference to it."""

    def __init__(
        self, config: LaneConfig, options: Options, context: Any, history: LoaderHistory
    ) -> None:
        self._arguments = config, options, context, history.meter
        self._history, self._meter = history, history.meter
        cores = min(cores_of_rank(), MOST_PROCESSES)
        self._tuner = history.tuner = history.tuner or sizing.Tuner(cores)
        self._changes: ChangeDetector | None = None
        self._inline = InlineLanes(config, options, history.meter)
        self._processes: ProcessLanes | None = None
        self._before: tuple[float, ...] | None = None
        self._next_look = 0.0
        self._reported: tuple[int, int | None] = 0, None
        self._began, self._start_up = time.perf_counter(), 0.0
        self._submitted = self._settled_at = self._meter.batches
        self.width = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self._processes and self._processes.is_waiting)

    def start(self) -> None:
        self._inline.start()
        self._resize()

    def _resize(self) -> None:
        """Fewer processes take effect in the next epoch: idle ones cost only their memory."""
        if self._tuner.count and self._processes is None and self._has_changed_dataset():
            self._tuner.count = 0
        if not (count := self._tuner.count):
            self._changes = self._changes or ChangeDetector(self._inline.lanes[0])
        elif self._processes is None:
            self._processes = ProcessLanes(*self._arguments)
            self._processes.start(count)
        while self._processes and self._processes.width < count and self._processes.add_process():
            pass
        width = self._processes.width if self._processes and count else 0
        # Batches that are on order are still read where they were sent, and must not be timed.
        if bool(width) != bool(self.width):
            self._settled_at = self._submitted
        self._meter.workers = self.width = width
        self._before = None

    def _has_changed_dataset(self) -> bool:
        """If it has, workers that are forked from now on would share what reading has opened."""
        if self._changes and self._changes.has_changed():
            self._history.must_stay_inline = True
        return self._history.must_stay_inline

    def _adjust(self) -> None:
        meter, now = self._meter, time.perf_counter()
        self._next_look = now + self._tuner.spell_seconds / 4
        if self._processes and not self._processes.has_warmed_up():
            return
        if meter.batches < self._settled_at:
            return
        if self._before and now - self._before[0] < self._tuner.spell_seconds:
            return
        self.report(*self._reported)  # This tells the meter of every worker.
        reading = (
            now,
            self._cpu_seconds(),
            meter.batches,
            meter.looping,
            meter.waiting,
            *meter.work(),
        )
        if self._before is None:
            self._before = reading
            return
        seconds, cpu, batches, looping, waiting, work, done = (
            after - before for before, after in zip(self._before, reading, strict=True)
        )
        if min(batches, done) >= max(2, self.width):
            start_up = self._start_up / (self._reported[1] or math.inf)
            spell = sizing.Spell(
                looping / batches, waiting / batches, work / done, cpu / seconds, start_up
            )
            fits_inline = bool(self._processes and self._processes.fits_inline)
            self._tuner.see(spell, self._most(), fits_inline)
            self._resize()

    def _cpu_seconds(self) -> float:
        """Queueing counts: workers that a busy machine holds up are not waiting for I/O."""
        return time.process_time() + sum(limits.cpu_demand(w.pid) for w in self.workers())

    def _most(self) -> int:
        costs = [limits.resident_memory(worker.pid) or 0 for worker in self.workers()]
        share = limits.memory_room().available // (2 * ranks_on_node())
        return sizing.processes_that_fit(MOST_PROCESSES, len(costs), share, max(costs, default=1))

    def submit(self, request: BatchRequest) -> None:
        if request.kind == "new_epoch":
            request.outcome = "batch"
            # After a break, some batches are never delivered.
            self._submitted = self._settled_at = self._meter.batches
            return
        self._submitted += 1
        if self.width and self._processes:
            self._processes.submit(request)
        else:
            self._inline.submit(request)

    def _owner(self, request: BatchRequest | None) -> InlineLanes | ProcessLanes:
        # Only a request that goes to a process is pickled.
        is_inline = request is not None and not request.body
        return self._inline if is_inline or self._processes is None else self._processes

    def flush(self) -> None:
        if time.perf_counter() >= self._next_look:
            self._adjust()
        if self._processes:
            self._processes.flush()

    def wait(self, wanted: BatchRequest | None, timeout: float) -> None:
        self._owner(wanted).wait(wanted, timeout)

    def batch_of(self, request: BatchRequest) -> Any:
        self._start_up = self._start_up or time.perf_counter() - self._began
        return self._owner(request).batch_of(request)

    def explain_wait(self, request: BatchRequest, limit: float) -> list[str]:
        return self._owner(request).explain_wait(request, limit)

    def workers(self) -> list[Worker]:
        return self._processes.workers() if self._processes else []

    def report(self, done: int, total: int | None) -> None:
        self._reported = done, total
        if self._processes:
            self._processes.report(done, total)
        self._inline.report(done, total)

    def close(self, at_once: bool, wait: bool) -> None:
        self._has_changed_dataset()
        self._inline.close(at_once, wait)
        if self._processes:
            self._processes.close(at_once, wait)
