"""Runs map's chunks on threads."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from typing import TYPE_CHECKING

from unstuck._core.events import Cause
from unstuck._core.map_scheduler import Chunk, Fault, Outcome
from unstuck._ipc import slot
from unstuck._ipc.failure import where_raised
from unstuck._ipc.samples import Table
from unstuck._map.backend import MapJob, describe
from unstuck._os import threads
from unstuck._pools.options import meter_if_wanted, worker_count
from unstuck._report.output import paragraph
from unstuck._supervisor import messages as worker_messages
from unstuck._supervisor.watcher import ThreadWatch
from unstuck._worker.sampler import sampling
from unstuck._worker.tasks import run_some
from unstuck.errors import RemoteError, Timeout

if TYPE_CHECKING:
    from unstuck._pools.meter import PoolMeter


class _Thread(threading.Thread):
    def __init__(
        self,
        number: int,
        job: MapJob,
        chunks: queue.SimpleQueue[Chunk | None],
        meter: PoolMeter | None,
    ) -> None:
        super().__init__(name=f"worker {number}", daemon=True)
        self._job, self._chunks, self._meter = job, chunks, meter
        self.fields = slot.Fields()
        # Popping is atomic, so either the thread or its timeout delivers the outcome, never both.
        self.current: list[Chunk] = []

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._meter:
                self._meter.add_worker(self, table := Table())
                self.fields.phase = slot.WORKING
                stack.enter_context(sampling(self.fields, table))
            self._serve()

    def _serve(self) -> None:
        fields, job = self.fields, self._job
        track = job.reporter.trace and job.reporter.trace.track(self.name)
        while (chunk := self._chunks.get()) and not fields.stop:
            fields.task_ticks, started = fields.ticks, time.perf_counter()
            self.current.append(chunk)
            results, error = run_some(job.call, chunk.items, fields)
            ended = time.perf_counter()
            if self._meter:
                self._meter.add(self, 1, ended - started, ended - started)
            if track:
                track.write(
                    track.span("chunk", started, ended, first=chunk.start, items=len(results))
                )
            if not self.take():
                return
            where = None if error is None else where_raised(error.__traceback__)
            if isinstance(error, (SystemExit, StopIteration)):
                cause, doing = error, describe(chunk, len(results), job.fn)
                error = RemoteError(paragraph([f"{cause!r} was raised {doing}"]))
                error.__cause__ = cause
            fault = None if error is None else Fault("raised", error, len(results), where)
            job.deliver(Outcome(chunk, results, ended - started, 0, fault))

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
        self._meter = meter_if_wanted(job.reporter, "chunk", are_threads=True)
        self._threads = [self._start(number) for number in range(self.workers)]

    def _start(self, number: int, is_stopped: int = 0) -> _Thread:
        thread = _Thread(number, self._job, self._chunks, self._meter)
        thread.fields.stop = is_stopped
        threads.start(thread)
        return thread

    def submit(self, chunk: Chunk) -> None:
        self._chunks.put(chunk)

    def look(self, done: int, total: int | None) -> None:
        job = self._job
        for number, thread in enumerate(self._threads) if self._watch.is_due() else ():
            offset, current = thread.fields.offset_in_task(), thread.current[:]
            doing = describe(current[0], offset, job.fn) if current else ""
            seconds = self._watch.look(thread, thread.fields, doing or None)
            if job.timeout and seconds > job.timeout and (chunk := thread.take()):
                lines = worker_messages.timed_out(doing[3:], job.timeout, "timeout", None)
                error = Timeout(paragraph(lines + self._watch.location_lines(thread)))
                job.deliver(Outcome(chunk, fault=Fault(Cause.TIMEOUT, error, offset)))
                self._threads[number] = self._start(number, is_stopped=thread.fields.stop)
                thread.fields.stop = 1

    def close(self, is_broken: bool) -> None:
        is_cut_short = not self._chunks.empty() or any(each.current for each in self._threads)
        for thread in self._threads:
            thread.fields.stop = 1
        for _ in self._threads:
            self._chunks.put(None)
        for thread in self._threads:
            # The garbage collector may end the map on one of its own threads.
            while (
                thread in self._threads
                and thread.is_alive()
                and thread is not threading.current_thread()
            ):
                thread.join(0.1)
                self.look(0, None)
        if self._meter:
            self._meter.report(self.workers, is_cut_short)
