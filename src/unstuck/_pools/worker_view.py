"""Reads from a pool worker's slot which task it is running, and times how long that takes."""

from __future__ import annotations

from collections.abc import Sized

from unstuck._core.pool_scheduler import Assignment
from unstuck._core.stalls import Stall
from unstuck._ipc import slot
from unstuck._ipc.protocol import Call, RunChunk
from unstuck._pools import messages
from unstuck._pools.options import PoolOptions
from unstuck._pools.task import Task
from unstuck._report.output import paragraph
from unstuck._supervisor import messages as worker_messages
from unstuck._supervisor.watcher import diagnose_now
from unstuck._supervisor.worker import Worker
from unstuck._worker.tasks import BARRED
from unstuck.errors import Timeout


class WorkerView:
    def __init__(
        self, worker: Worker, assignment: Assignment, posted: Sized, options: PoolOptions
    ) -> None:
        self.worker, self.assignment, self._options = worker, assignment, options
        self._posted = posted
        self.id = assignment.worker
        self._on_task = Stall(options.notice_after)

    def running(self) -> Task | None:
        fields, held = self.worker.fields, self.assignment.held
        begun = held and held[0].serial == fields.task
        return held[0] if begun and fields.phase != slot.IDLE else None

    def offset(self) -> int:
        """The item of its task that the worker is on, or -1."""
        fields = self.worker.fields
        in_item = self.running() and fields.phase == slot.WORKING
        return fields.offset_in_task() if in_item else -1

    def doing(self) -> str | None:
        if self.assignment.held:
            task: Task = self.assignment.held[0]
            return task.describe(self.offset())
        if self.assignment.stopped_at is not None:
            return "in its exit"
        return "on its way to a task" if self._posted else None

    def look(self, now: float) -> float:
        """Call at each tick. Returns the seconds that count towards the user's time limit."""
        worker, task = self.worker, self.running()
        self._on_task.see(now, task and task.serial)
        if task is None or worker.killed_by_us:
            return 0.0
        if task.kind is Call:
            self._tell_progress(task)
        return (worker.stall if task.kind is RunChunk else self._on_task).seconds

    def _tell_progress(self, task: Task) -> None:
        """A chunk whose items go by never stalls, so without this it could be silent for hours."""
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

    def examine(self) -> tuple[Task, Timeout] | None:
        """The overdue task and its error, or None if it moves on while its stack is being read."""
        task, limit = self.running(), self._options.timeout
        if task is None or limit is None:
            return None
        offset, per_item = self.offset(), task.kind is RunChunk
        finding = diagnose_now(self.worker)
        # The task may end just before the kill, and the next must not start then.
        self.worker.fields.revoked = BARRED
        slot.Fence()()
        if self.running() is not task or (per_item and self.offset() != offset):
            self.worker.fields.revoked = 0
            return None
        what = task.describe(offset).removeprefix("on ")
        option = "timeout" if per_item else "task_timeout"
        return task, Timeout(paragraph(worker_messages.timed_out(what, limit, option, finding)))
