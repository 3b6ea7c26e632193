"""Runs map's chunks on this machine."""

from __future__ import annotations

import queue
import threading
import time
from typing import Any

from unstuck._api.chunks import Chunk, Fault, MapJob, Outcome
from unstuck._api.options import context_from, worker_count
from unstuck._child.tasks import PoolProgram, run_some
from unstuck._os import threads
from unstuck._report import pool as words
from unstuck._report import workers as worker_words
from unstuck._report.output import paragraph
from unstuck._runtime.pool import TaskPool
from unstuck._runtime.seat import PoolOptions
from unstuck._runtime.task import Task, made_safe
from unstuck._runtime.threads import ThreadWatch
from unstuck._wire import frames, slot
from unstuck._wire.failure import Failure
from unstuck.errors import Deadlock, RemoteError, Timeout, WorkerDied, WorkerError


def describe(chunk: Chunk, offset: int, function: object) -> str:
    name, count = words.name_of(function), len(chunk.items)
    if offset >= 0 or count == 1:
        return f"on item {chunk.start + max(0, offset)} ({name})"
    return f"on items {chunk.start} to {chunk.start + count - 1} ({name})"


def fault_from(
    failure: Failure | None, chunk: Chunk, offset: int, function: object
) -> Fault | None:
    if failure is None:
        return None
    error = made_safe(failure, describe(chunk, offset, function), in_iterator=True)
    return Fault("raised", error, offset, failure.where)


class _ChunkTask(Task):
    __slots__ = ("chunk", "job", "pool")
    kind = frames.CHUNK

    def __init__(self, chunk: Chunk, job: MapJob, pool: TaskPool) -> None:
        super().__init__(chunk.items)
        self.chunk, self.job, self.pool, self.attempts = chunk, job, pool, chunk.deaths
        self.number = chunk.start

    def succeed(self, value: Any, seconds: float) -> None:
        results, failure = value
        fault = fault_from(failure, self.chunk, len(results), self.job.fn)
        self.job.deliver(Outcome(self.chunk, results, seconds, self.size, fault))

    def fail(self, error: BaseException, offset: int | None = None) -> None:
        known = offset if offset is not None and offset >= 0 else None
        if error is self.pool.broken:
            fault = Fault("fatal", error)
        elif isinstance(error, WorkerDied):
            fault = Fault("died", error, known, error.where)
        else:
            stuck = isinstance(error, (Timeout, Deadlock))
            fault = Fault("timeout" if stuck else "transfer", error, known)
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
        if finished:
            self._pool.close()
        else:
            self._pool.abort(WorkerError("the map was left"), "interrupt")
        self._pool.join()


class _Thread(threading.Thread):
    def __init__(self, number: int, job: MapJob, chunks: queue.SimpleQueue[Chunk | None]) -> None:
        super().__init__(name=f"worker {number}", daemon=True)
        self._job, self._chunks = job, chunks
        self.fields = slot.blank_fields()
        self.current: list[Chunk] = []  # whoever pops it answers for it

    def run(self) -> None:
        fields, job = self.fields, self._job
        while (chunk := self._chunks.get()) and not fields[slot.STOP]:
            fields[slot.TASK_TICKS], started = fields[slot.TICKS], time.perf_counter()
            self.current.append(chunk)
            results, error = run_some(job.fn, chunk.items, fields)
            if not self.take():
                return
            if isinstance(error, (SystemExit, StopIteration)):
                cause, doing = error, describe(chunk, len(results), job.fn)
                error = RemoteError(f"{cause!r} was raised {doing}")
                error.__cause__ = cause
            fault = Fault("raised", error, len(results)) if error else None
            job.deliver(Outcome(chunk, results, time.perf_counter() - started, 0, fault))

    def take(self) -> Chunk | None:
        try:
            return self.current.pop()
        except IndexError:
            return None


class ThreadRunner:
    """A thread cannot be ended: one whose item times out is left to itself, and replaced."""

    def __init__(self, job: MapJob) -> None:
        self._job, self._chunks = job, queue.SimpleQueue[Chunk | None]()
        self.workers = worker_count(job.workers, "workers")
        self._watch = ThreadWatch(job.reporter, job.notice_after)
        self._threads = [self._start(number) for number in range(self.workers)]

    def _start(self, number: int) -> _Thread:
        thread = _Thread(number, self._job, self._chunks)
        threads.start(thread)
        return thread

    def submit(self, chunk: Chunk) -> None:
        self._chunks.put(chunk)

    def look(self, done: int, total: int | None) -> None:
        job = self._job
        for number, thread in enumerate(self._threads) if self._watch.is_due() else ():
            offset, current = slot.offset_in_task(thread.fields), thread.current[:]
            doing = describe(current[0], offset, job.fn) if current else ""
            seconds = self._watch.look(thread, thread.fields, doing or None)
            if job.timeout and seconds > job.timeout and (chunk := thread.take()):
                lines = worker_words.timed_out(doing[3:], job.timeout, "timeout", None)
                error = Timeout(paragraph(lines + self._watch.whereabouts(thread)))
                job.deliver(Outcome(chunk, fault=Fault("timeout", error, offset)))
                self._threads[number] = self._start(number)

    def close(self, finished: bool) -> None:
        for thread in self._threads:
            thread.fields[slot.STOP] = 1
        for _ in self._threads:
            self._chunks.put(None)
        for thread in self._threads if finished else ():
            thread.join()
