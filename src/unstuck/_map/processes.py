"""Runs map's chunks on this machine's processes."""

from __future__ import annotations

import sys
from typing import Any

from unstuck._core.events import Cause
from unstuck._core.map_scheduler import Chunk, Fault, Outcome
from unstuck._ipc.protocol import RunChunk
from unstuck._map.backend import MapJob, describe, fault_from
from unstuck._pools.engine import TaskPool
from unstuck._pools.options import PoolOptions, context_from, worker_count
from unstuck._pools.task import Task
from unstuck._worker.tasks import PoolProgram
from unstuck.errors import Deadlock, Timeout, WorkerDied, WorkerError


class _ChunkTask(Task):
    __slots__ = ("chunk", "job", "pool")
    kind = RunChunk

    def __init__(self, chunk: Chunk, job: MapJob, pool: TaskPool) -> None:
        super().__init__(chunk.items)
        self.chunk, self.job, self.pool, self.attempts = chunk, job, pool, chunk.deaths
        self.number = chunk.start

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
            fault = Fault(Cause.CRASH, error, known, error.where)
        elif isinstance(error, (Timeout, Deadlock)):
            cause = Cause.DEADLOCK if isinstance(error, Deadlock) else Cause.TIMEOUT
            fault = Fault(cause, error, known)
        else:
            fault = Fault("transfer", error, known)
        self.job.deliver(Outcome(self.chunk, fault=fault))

    def rows(self) -> int:
        return len(self.chunk.items)

    def function(self) -> Any:
        return self.job.fn

    def describe(self, offset: int = -1) -> str:
        return describe(self.chunk, offset, self.job.fn)

    def blamed(self) -> tuple[object, str]:
        return self.chunk.items[0], f"item {self.chunk.start}"


class ProcessRunner:
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, job: MapJob, context: Any, program: PoolProgram) -> None:
        self._job = job
        size = worker_count(job.workers, "workers")
        options = PoolOptions(size, context_from(context), job.reporter, job.notice_after)
        options.timeout, options.on_demand = job.timeout, True
        self._pool = TaskPool(program, options)
        self._pool.counts_tasks = False

    @property
    def workers(self) -> int:
        return self._pool.size

    def submit(self, chunk: Chunk) -> None:
        self._pool.submit(_ChunkTask(chunk, self._job, self._pool))

    def look(self, done: int, total: int | None) -> None:
        self._pool.done, self._pool.total = done, total

    def close(self, finished: bool) -> None:
        # At exit the pool has ended already, and the globals of modules may be gone.
        if self._is_finalizing():
            return
        if finished:
            self._pool.close()
        else:
            self._pool.abort(WorkerError("the map was left"), "interrupt")
        self._pool.join()
