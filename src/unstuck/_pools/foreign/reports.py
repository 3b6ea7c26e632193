"""Puts the stalls and deaths of another package's workers into words."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from unstuck._core.events import Death
from unstuck._core.frames import Frame
from unstuck._ipc import slot
from unstuck._os import limits
from unstuck._os.stacks import with_its_file
from unstuck._pools import messages
from unstuck._report import output
from unstuck._report.text import escape_controls
from unstuck._supervisor import messages as worker_messages
from unstuck._supervisor.memory_watch import MemoryWatch
from unstuck._supervisor.watcher import Watcher
from unstuck._supervisor.worker import Worker
from unstuck._worker.foreign import TaskNote
from unstuck.errors import WorkerDied

if TYPE_CHECKING:
    from unstuck._pools.foreign.watch import Member, PoolWatch


class _ForeignWorker(Worker):
    """What the watchers need of a worker. We have no pipe to this one."""

    def __init__(self, member: Member, first_item: Callable[[TaskNote], int | None]) -> None:
        super().__init__(cast(Any, None), member.slot, cast(Any, member))
        self.name, self.stall, self.note = member.name, member.stall, member.note
        self.oom_kills_before, self._first_item = member.oom_kills_before, first_item
        self.ready = True

    def function(self) -> str:
        return escape_controls(self.note.function.decode(errors="replace"))

    def doing(self, whole_task: bool = False) -> str:
        note, phase, name = self.note, self.fields.phase, self.function()
        if phase in (slot.STARTING, slot.IDLE):
            return "while idle" if phase == slot.IDLE else "in its start-up"
        if not name:
            return "on a task that it was unpickling"
        first = note.first_row if note.rows_per_call else self._first_item(note)
        if first is None:
            return f"on a task ({name})"
        noun, step = "row" if note.rows_per_call else "item", note.rows_per_call or 1
        last, offset = first + max(note.size, 1) - 1, self.fields.offset_in_task()
        if phase == slot.WORKING and offset >= 0 and not whole_task:
            first += offset * step
            last = min(last, first + step - 1)
        if last > first:
            return f"on {noun}s {first} to {last} ({name})"
        return f"on {noun} {first} ({name})"


@dataclass
class Loss:
    death: Death
    note: TaskNote
    phase: int
    lines: list[str]
    error: BaseException  # for the task that it had
    facts: dict[str, Any]

    def had_a_task(self) -> bool:
        return self.phase in (slot.WORKING, slot.SENDING)


class Reports:
    def __init__(self, watch: PoolWatch) -> None:
        self._reporter, self._first_item = watch.reporter, watch.first_item
        self._notice_after = watch.notice_after
        self._watcher = Watcher(watch.reporter, watch.threads_at_fork)
        self._memory = MemoryWatch(watch.reporter, lambda w: cast(_ForeignWorker, w).doing())
        self._workers: dict[Member, _ForeignWorker] = {}

    def watch_memory(self, members: list[Member]) -> Callable[[], None]:
        """Return the function that ends the watch."""
        self._memory.start(lambda: [self._worker(m) for m in members.copy() if m.pid])
        return self._memory.close

    def _worker(self, member: Member) -> _ForeignWorker:
        return self._workers.get(member) or _ForeignWorker(member, self._first_item)

    def look(self, now: float, busy: list[Member]) -> None:
        killed = {m: w for m, w in self._workers.items() if w.killed_by_us}
        self._workers = {member: self._worker(member) for member in busy} | killed
        living = [worker for worker in self._workers.values() if not worker.killed_by_us]
        stalled = [worker for worker in living if worker.stall.seconds]
        self._watcher.look(now, stalled, lambda worker: cast(_ForeignWorker, worker).doing())
        self._memory.look(now, living)
        for member in busy:
            self._tell_progress(self._workers[member], member)

    def _tell_progress(self, worker: _ForeignWorker, member: Member) -> None:
        """A chunk or a shard whose items go by never stalls, and could be silent for hours."""
        note, clock = member.note, member.on_task
        done = worker.fields.offset_in_task() * (note.rows_per_call or 1)
        if clock.seconds < clock.due or done <= 0:
            return
        clock.noticed()
        bars = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
        has_a_bar = note.is_datasets and bars and bars._instances
        if note.size and worker.stall.seconds < self._notice_after / 2:
            doing, position = worker.doing(whole_task=True), {"done": done, "total": note.size}
            lines = messages.chunk_progress(
                worker.name, worker.pid, doing, done, note.size, clock.seconds
            )
            self._reporter.say(
                "stall", lines, shown=not has_a_bar, verdict="working", position=position
            )

    def loss(self, member: Member) -> Loss:
        worker, note = self._worker(member), member.note
        self._workers.pop(member, None)
        if note.prints_crash:
            _print_crash(worker.slot.log())
        death = worker.death(member.exit_code() or 0, limits.oom_kills())
        phase, defined_at = worker.fields.phase, ""
        if phase in (slot.WORKING, slot.SENDING):
            if note.function and note.file:
                name = worker.function()
                start = Frame(os.fsdecode(note.file), note.line, name.rpartition(".")[2])
                defined_at = messages.defined_at(name, with_its_file(start).file, note.line)
            lines = messages.task_died(worker.name, death, worker.doing(), 1, defined_at)
        else:
            lines = [
                worker_messages.died(worker.name, death, worker.doing()),
                worker_messages.place_of(death) if phase == slot.STARTING else "",
                worker_messages.cause_advice(death),
            ]
        if (error := worker.kill_error) is None:
            error = WorkerDied(output.paragraph(lines))
            error.exitcode, error.where = death.code, death.where
        facts = {"worker": worker.name, **worker_messages.death_facts(death)}
        return Loss(death, note, phase, [str(error)], error, facts)


def _print_crash(log: str) -> None:
    """Faulthandler has one file, which is now the slot's, so pass on what it would have printed."""
    for start in ("Fatal Python error", "Windows fatal exception"):
        if start in log:
            output.write(log[log.index(start) :])
