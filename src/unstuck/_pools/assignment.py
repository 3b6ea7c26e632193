"""A pool's settings, and its record of one worker: what it runs, and for how long."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from unstuck._core import pool_scheduler
from unstuck._core.stalls import Stall
from unstuck._ipc import slot
from unstuck._ipc.protocol import Call, RunChunk
from unstuck._pools import messages
from unstuck._pools.task import Task
from unstuck._report.output import Reporter, paragraph
from unstuck._supervisor import messages as worker_messages
from unstuck._supervisor.watcher import examine_now
from unstuck._supervisor.worker import Worker
from unstuck.errors import Timeout


@dataclass
class PoolOptions:
    size: int
    context: Any
    reporter: Reporter
    notice_after: float
    retries: int = 0
    timeout: float | None = None  # for a task, or for each item of one of map's chunks
    max_tasks: int | None = None
    daemon: bool = False
    on_demand: bool = False  # start a worker only when a task finds none free
    finish_at_exit: bool = False


class Assignment(pool_scheduler.Assignment[Task]):
    def __init__(self, worker: Worker, options: PoolOptions) -> None:
        super().__init__(options.max_tasks)
        self.worker, self._options = worker, options
        self.leaving = False
        self.overdue: dict[Task, BaseException] = {}  # it may end, and another begin, as we kill
        self._on_task = Stall(options.notice_after)

    def running(self) -> Task | None:
        fields = self.worker.fields
        begun = self.held and self.held[0].serial == fields.task
        return self.held[0] if begun and fields.phase != slot.IDLE else None

    def offset(self) -> int:
        """The item of its task that the worker is on, or -1."""
        fields = self.worker.fields
        in_item = self.running() and fields.phase == slot.WORKING
        return fields.offset_in_task() if in_item else -1

    def doing(self) -> str | None:
        if self.held:
            return self.held[0].describe(self.offset())
        return "in its exit" if self.leaving else None

    def look(self, now: float) -> bool:
        """At each tick. True if its task has passed the user's time limit."""
        worker, task, limit = self.worker, self.running(), self._options.timeout
        self._on_task.see(now, task and task.serial)
        if self.open and worker.link.holds_blocks():
            worker.link.trim()
        if task is None or worker.killed_by_us:
            return False
        if task.kind is Call:
            self._tell_progress(task)
        clock = worker.stall if task.kind is RunChunk else self._on_task
        return limit is not None and clock.seconds > limit

    def _tell_progress(self, task: Task) -> None:
        """A chunk whose items go by never stalls, and would be silent for hours."""
        worker, clock, done = self.worker, self._on_task, self.offset()
        if clock.seconds >= clock.due and done > 0:
            clock.noticed()
            if worker.stall.seconds < self._options.notice_after / 2:
                total = task.rows() or 0
                lines = messages.chunk_progress(
                    worker.name, worker.pid, task.describe(), done, total, clock.seconds
                )
                position = {"done": done, "total": total}
                self._options.reporter.say("stall", lines, verdict="working", position=position)

    def end_overdue(self) -> None:
        """Unless it moves on while its stack is being read."""
        worker, task, limit = self.worker, self.running(), self._options.timeout
        if task is None or limit is None:
            return
        offset, per_item = self.offset(), task.kind is RunChunk
        finding = examine_now(worker)
        if self.running() is task and (not per_item or self.offset() == offset):
            what = task.describe(offset).removeprefix("on ")
            option = "timeout" if per_item else "task_timeout"
            lines = worker_messages.timed_out(what, limit, option, finding)
            self.overdue[task] = Timeout(paragraph(lines))
            self.open = False
            worker.kill()
