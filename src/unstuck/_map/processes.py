"""Runs map's chunks on this machine's processes."""

from __future__ import annotations

from typing import Any

from unstuck._core.events import Cause
from unstuck._core.map_scheduler import Chunk, Fault, Outcome
from unstuck._ipc.failure import Failure
from unstuck._ipc.protocol import RunChunk, Stage
from unstuck._map.backend import MapJob, describe, fault_from
from unstuck._pools import messages
from unstuck._pools.engine import TaskPool
from unstuck._pools.options import PoolOptions, context_from, worker_count
from unstuck._pools.task import Task
from unstuck._report.output import lines_of, paragraph
from unstuck._worker.tasks import PoolProgram
from unstuck.errors import Deadlock, Timeout, WorkerDied, WorkerError


class _ChunkTask(Task):
    __slots__ = ("chunk", "is_unsent", "job", "pool")
    kind = RunChunk

    def __init__(self, chunk: Chunk, job: MapJob, pool: TaskPool) -> None:
        super().__init__(chunk.items)
        self.chunk, self.job, self.pool, self.attempts = chunk, job, pool, chunk.deaths
        self.number, self.is_unsent = chunk.start, False

    def succeed(self, value: Any, seconds: float) -> None:
        results, failure = value
        fault = fault_from(failure, self.chunk, len(results), self.job.fn)
        size = self.size + self.result_size
        self.job.deliver(Outcome(self.chunk, results, seconds, size, fault))

    def fail(self, error: BaseException, offset: int | None = None) -> None:
        known = offset if offset is not None and offset >= 0 else None
        if error is self.pool.broken:
            fault = Fault("fatal", error)
        elif isinstance(error, WorkerDied):
            advice = "" if self.job.may_repeat else messages.RETRIES_GO_ON
            error.args = (paragraph([*lines_of(error), advice, messages.BROKEN_POOL]),)
            fault = Fault(Cause.CRASH, error, known, error.where)
        elif isinstance(error, (Timeout, Deadlock)):
            cause = Cause.DEADLOCK if isinstance(error, Deadlock) else Cause.TIMEOUT
            fault = Fault(cause, error, known)
        else:
            fault = Fault("unsent" if self.is_unsent else "transfer", error, known)
        self.job.deliver(Outcome(self.chunk, fault=fault))

    def unsendable(self, error: BaseException) -> BaseException:
        self.is_unsent = True
        return super().unsendable(error)

    def error_for(self, stage: Stage, failure: Failure) -> BaseException:
        self.is_unsent = stage == Stage.RECEIVING
        return super().error_for(stage, failure)

    def rows(self) -> int:
        return len(self.chunk.items)

    def function(self) -> Any:
        return self.job.fn

    def describe(self, offset: int = -1) -> str:
        return describe(self.chunk, offset, self.job.fn)

    def blamed(self) -> tuple[object, str]:
        return self.chunk.items[0], f"item {self.chunk.start}"


class ProcessRunner:
    def __init__(self, job: MapJob, context: Any, program: PoolProgram) -> None:
        self._job = job
        size = worker_count(job.workers, "workers")
        options = PoolOptions(size, context_from(context), job.reporter, job.notice_after)
        options.timeout, options.on_demand = job.timeout, True
        options.keeper = job.outlives_deaths
        self._pool = TaskPool(program, options)
        self._pool.counts_tasks = False

    @property
    def workers(self) -> int:
        return self._pool.size

    def submit(self, chunk: Chunk) -> None:
        self._pool.submit(_ChunkTask(chunk, self._job, self._pool))

    def look(self, done: int, total: int | None) -> None:
        self._pool.done, self._pool.total = done, total

    def close(self, is_broken: bool) -> None:
        if is_broken:  # Stock's executor, too, ends the other workers at a death.
            self._pool.abort(WorkerError("another worker of the map died"), "terminate")
        else:
            self._pool.drop_waiting()
        self._pool.join()
