"""`num_workers="auto"`: moves between the main process and any count of workers as it runs."""

from __future__ import annotations

import os
import time
from typing import Any

from unstuck._core import autoscale, budget
from unstuck._os import limits
from unstuck._torch.journal import Journal
from unstuck._torch.local import InlineLanes
from unstuck._torch.options import Options
from unstuck._torch.processes import ProcessLanes
from unstuck._torch.recipe import Recipe
from unstuck._torch.ticket import Ticket
from unstuck._wire import frames

MOST_PROCESSES = 32
_FIRST_SPELL, _LONGEST_SPELL = 0.08, 2.0


def ranks_on_node() -> int:
    for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if (text := os.environ.get(name, "")).isdigit():
            return max(1, int(text))
    return 1


class AutoLanes:
    """Every item has its own seed, so where a batch is read makes no difference to it."""

    def __init__(self, recipe: Recipe, options: Options, context: Any, journal: Journal) -> None:
        self._arguments = recipe, options, context, journal.meter
        self._journal, self._meter = journal, journal.meter
        self._cores = max(1.0, limits.usable_cores() / ranks_on_node())
        # The main process can be neither killed nor set up as a worker.
        guarded = options.skip or options.item_timeout or options.max_memory or options.timeout
        self._may_go_inline = not (guarded or recipe.worker_init_fn)
        self._inline = InlineLanes(recipe, options, journal.meter)
        self._processes: ProcessLanes | None = None
        self._spell = _FIRST_SPELL
        self._before: tuple[float, ...] | None = None
        self._next_look = 0.0
        self._reported: tuple[int, int | None] = 0, None
        self.width = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self._processes and self._processes.is_waiting)

    def start(self) -> None:
        self._inline.start()
        remembered = self._journal.auto_count
        first = autoscale.first_count(limits.usable_cores(), ranks_on_node())
        self._resize(min(first, MOST_PROCESSES) if remembered is None else remembered)

    def _resize(self, count: int) -> None:
        """Fewer processes take effect in the next epoch: idle ones cost only their memory."""
        self._journal.auto_count = count
        if count and self._processes is None:
            self._processes = ProcessLanes(*self._arguments)
            self._processes.start(count)
        while self._processes and self._processes.width < count and self._processes.add_process():
            pass
        self._meter.workers = self.width = self._processes.width if self._processes and count else 0
        self._before = None

    def _adjust(self) -> None:
        meter, now = self._meter, time.perf_counter()
        self._next_look = now + self._spell / 4
        if self._processes and not self._processes.has_warmed_up():
            return
        if self._before and now - self._before[0] < self._spell:
            return
        self.report(*self._reported)  # so that the meter knows every worker
        reading = (
            now,
            self._cpu_seconds(),
            meter.batches,
            meter.waiting,
            *meter.work(),
        )
        if self._before is None:
            self._before = reading
            return
        seconds, cpu, batches, waiting, work, done = (
            after - before for before, after in zip(self._before, reading, strict=True)
        )
        if min(batches, done) >= max(2, self.width):
            spell = autoscale.Spell(
                seconds / batches, waiting / batches, work / done, cpu / seconds
            )
            self._spell = min(1.5 * self._spell, _LONGEST_SPELL)
            self._resize(
                autoscale.next_count(
                    self.width, spell, self._cores, self._most(), self._may_go_inline
                )
            )

    def _cpu_seconds(self) -> float:
        """Queueing counts: workers that a busy machine holds up are not waiting for I/O."""
        return time.process_time() + sum(map(limits.cpu_demand, self.pids()))

    def _most(self) -> int:
        costs = [limits.resident_memory(pid) or 0 for pid in self.pids()]
        share = limits.memory_room().available // (2 * ranks_on_node())
        return budget.processes_that_fit(MOST_PROCESSES, len(costs), share, max(costs, default=1))

    def submit(self, ticket: Ticket) -> None:
        if ticket.kind == frames.NEW_EPOCH:
            ticket.outcome = frames.RESULT
        elif self.width and self._processes:
            self._processes.submit(ticket)
        else:
            self._inline.submit(ticket)

    def _owner(self, ticket: Ticket | None) -> InlineLanes | ProcessLanes:
        is_inline = ticket is not None and not ticket.body  # it was never packed
        return self._inline if is_inline or self._processes is None else self._processes

    def flush(self) -> None:
        if time.perf_counter() >= self._next_look:
            self._adjust()
        if self._processes:
            self._processes.flush()

    def wait(self, wanted: Ticket | None, timeout: float) -> None:
        self._owner(wanted).wait(wanted, timeout)

    def batch_of(self, ticket: Ticket) -> Any:
        return self._owner(ticket).batch_of(ticket)

    def explain_wait(self, ticket: Ticket, limit: float) -> list[str]:
        return self._owner(ticket).explain_wait(ticket, limit)

    def pids(self) -> list[int]:
        return self._processes.pids() if self._processes else []

    def report(self, done: int, total: int | None) -> None:
        self._reported = done, total
        if self._processes:
            self._processes.report(done, total)
        self._inline.report(done, total)

    def close(self, at_once: bool, patient: bool) -> None:
        self._inline.close(at_once, patient)
        if self._processes:
            self._processes.close(at_once, patient)
