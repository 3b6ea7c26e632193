"""The iterator behind `unstuck.map`: brings `MapScheduler` its events, and obeys its commands."""

from __future__ import annotations

import contextlib
import itertools
import queue
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from unstuck._core import map_scheduler as core
from unstuck._core.map_scheduler import Chunk, Fault, Outcome
from unstuck._map.backend import MapJob, Runner
from unstuck._map.inputs import Input
from unstuck._map.resume.matching import check_sample
from unstuck._os import interrupts
from unstuck._pools import messages
from unstuck._report.progress import Progress
from unstuck._report.skips import Skip, check_skips, record_skip
from unstuck._report.text import location

_Result = TypeVar("_Result", covariant=True)
_LOOK_EVERY = 0.1  # seconds


class MapIterator(itertools.chain, Generic[_Result]):  # type: ignore[type-arg]
    """The results. Closing it, or dropping it, ends the workers.

    It is a chain because a `__next__` in Python would cost more than a tiny item does.
    """

    _mapping: Mapping
    _batches: Generator[list[Any], None, None]
    skipped: list[Skip]

    def __new__(cls, mapping: Mapping) -> MapIterator[_Result]:
        self: Any = cls.from_iterable(batches := mapping.run())
        self._mapping, self._batches, self.skipped = mapping, batches, mapping.skipped
        return self  # type: ignore[no-any-return]

    if TYPE_CHECKING:

        def __next__(self) -> _Result: ...

    def close(self) -> None:
        self._batches.close()
        for _ in self:  # This drops the rest of the current chunk.
            pass
        self._mapping.close_file()

    def __del__(self) -> None:
        # Ctrl-C may have cut __new__ short.
        if hasattr(self, "_batches"):
            self.close()

    def __enter__(self) -> MapIterator[_Result]:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Mapping:
    def __init__(
        self,
        job: MapJob,
        items: Input,
        scheduler: core.MapScheduler,
        start_runner: Callable[[MapJob], Runner],
    ) -> None:
        self._job, self._input, self._resume = job, items, items.resume
        self._scheduler, self._start_runner = scheduler, start_runner
        job.deliver, job.may_repeat = self._deliver, scheduler.rules.may_repeat
        self._runner: Runner | None = None
        self._outcomes = queue.SimpleQueue[Outcome]()
        self.skipped: list[Skip] = []

    def run(self) -> Generator[list[Any], None, None]:
        job, scheduler, total = self._job, self._scheduler, self._scheduler.rules.total
        name = messages.name_of(job.fn)
        progress = Progress(name, total, job.progress, job.reporter, job.notice_after)
        finished, next_look = False, 0.0
        try:
            self._begin()
            while not finished:
                while not self._outcomes.empty():
                    self._handle(self._outcomes.get())
                step = self._handle(core.Demand(self._workers()))
                while isinstance(step, core.Read):
                    step = self._handle(self._read(step))
                if time.monotonic() >= next_look:
                    next_look = time.monotonic() + _LOOK_EVERY / 2
                    progress.show(scheduler.done, scheduler.restored)
                    if self._runner:
                        self._runner.look(scheduler.done, total)
                if isinstance(step, core.Yield):
                    if self._resume:
                        self._resume.forget(step.start, step.length)
                    yield step.results
                elif isinstance(step, core.Wait):
                    self._wait()
                finished = isinstance(step, core.Finish)
        except KeyboardInterrupt as interrupt:
            # Python would print the empty queue's exception as a second error.
            if isinstance(interrupt.__context__, queue.Empty):
                interrupt.__context__ = None
            raise
        finally:
            try:
                if self._runner:
                    self._runner.close(finished)
            finally:
                progress.close(scheduler.done)
                self.close_file()

    def close_file(self) -> None:
        if self._resume:
            self._resume.close()

    def _handle(self, event: core.Event) -> core.Command | None:
        """Carries out the commands, but returns a last one that is for the loop in `run`."""
        for command in self._scheduler.handle(event, time.monotonic()):
            if isinstance(command, core.Submit):
                self._submit(command.chunk)
            elif isinstance(command, core.NotifyRetry):
                self._report_retry(*command)
            elif isinstance(command, core.SkipItem):
                self._report_skip(*command)
            elif isinstance(command, core.Raise):
                raise _with_note(*command)
            else:
                return command
        return None

    def _wait(self) -> None:
        try:
            outcome = self._outcomes.get(timeout=_LOOK_EVERY)
        except queue.Empty:
            return
        self._handle(outcome)

    def _workers(self) -> int:
        return self._runner.workers if self._runner else 1

    def _begin(self) -> None:
        if resume := self._resume:
            if resume.doubt:
                end = self._input.look_ahead(resume.runs())
                check_sample(resume, end, self._input.peek, self._run_sample)
            self._handle(core.Begin(resume.next_run(0)))

    def _run_sample(self, picks: list[tuple[int, Any]]) -> list[list[Any]]:
        """Runs each item once, with no retry. Each gives a list of its result, or an empty one."""
        chunks = [Chunk(position, [self._input.spare(item)]) for position, item in picks]
        results: dict[Chunk, list[Any]] = {}
        for chunk in chunks:
            self._submit(chunk)
        while len(results) < len(chunks) and self._runner:
            self._runner.look(0, self._scheduler.rules.total)
            with contextlib.suppress(queue.Empty):
                outcome = self._outcomes.get(timeout=_LOOK_EVERY)
                results[outcome.chunk] = outcome.results
                if outcome.fault and isinstance(outcome.fault.error, KeyboardInterrupt):
                    raise outcome.fault.error
        return [results[chunk] for chunk in chunks]

    def _read(self, read: core.Read) -> core.ItemsRead:
        items: list[Any] = []
        began, error, loaded, next_saved = time.perf_counter(), None, None, None
        try:
            self._input.read(read.length, items)
        except Exception as raised:
            error = raised
        seconds = time.perf_counter() - began
        if read.is_saved and self._resume:
            loaded = self._resume.load(read.start, items) if items else None
            next_saved = self._resume.next_run(read.start + len(items))
        return core.ItemsRead(items, seconds, self._workers(), error, loaded, next_saved)

    def _submit(self, chunk: Chunk) -> None:
        if self._runner is None:
            with interrupts.deferred():
                self._runner = self._start_runner(self._job)
        self._runner.submit(chunk)

    def _deliver(self, outcome: Outcome) -> None:
        """Runs in the runner's thread, so that results are saved while the consumer is away."""
        chunk, results = outcome.chunk, outcome.results
        try:
            if self._resume and results:
                self._resume.unwrap(results)
                # The results of a sample must not replace those that they are compared with.
                if not self._resume.doubt:
                    self._resume.save(chunk.start, chunk.items[: len(results)], results)
        except Exception as error:
            outcome.fault = Fault("fatal", error)
        self._outcomes.put(outcome)

    def _report_retry(self, position: int, fault: Fault) -> None:
        cause = str(fault.error).partition("\n")[0]
        where = f" ({location(fault.where)})" if fault.where else ""
        self._job.reporter.say("death", [f"{cause}{where}; that is run again"], item=position)

    def _report_skip(self, position: int, fault: Fault) -> None:
        cause = f"{type(fault.error).__name__}: {fault.error}".partition("\n")[0]
        job = self._job
        record_skip(self.skipped, Skip(position, cause), str(position), fault.where, job.reporter)
        check_skips(len(self.skipped), job.max_errors, f"item {position}, {cause}")


def _with_note(error: BaseException, position: int | None) -> BaseException:
    if position is not None and f"item {position}" not in str(error):
        note = f"It was raised on item {position} of unstuck.map's input, counting from 0."
        with contextlib.suppress(AttributeError):
            error.__notes__ = [*getattr(error, "__notes__", ()), note]
    return error
