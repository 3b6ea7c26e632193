"""The iterator behind `unstuck.map`: brings `MapScheduler` its events, and obeys its commands."""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from unstuck._core import map_scheduler as core
from unstuck._core.map_scheduler import Chunk, Fault, Outcome
from unstuck._map.backend import MapJob, Runner
from unstuck._map.inputs import Input
from unstuck._os import interrupts
from unstuck._pools import messages
from unstuck._report.progress import Progress
from unstuck._report.skips import Skip, check_skips, record_skip
from unstuck._report.text import location, without_text
from unstuck._supervisor import exits

_Result = TypeVar("_Result", covariant=True)
_LOOK_EVERY = 0.1  # seconds


class MapIterator(itertools.chain, Generic[_Result]):  # type: ignore[type-arg]
    """The results. Closing it, or dropping it, lets the running items finish and ends the workers.

    It is a chain because a `__next__` in Python would cost more than a tiny item does.
    """

    _mapping: Mapping
    _batches: Generator[Iterable[Any], None, None]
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
        job.outlives_deaths = job.may_repeat or scheduler.rules.skips
        self._runner: Runner | None = None
        self._outcomes = deque[Outcome]()
        self._bell = queue.SimpleQueue[None]()  # An interrupted get() may lose what it took.
        self.skipped: list[Skip] = []
        self._pid, self._has_ended, self._is_broken = os.getpid(), False, False

    def run(self) -> Generator[Iterable[Any], None, None]:
        job, scheduler, total = self._job, self._scheduler, self._scheduler.rules.total
        name = messages.name_of(job.fn)
        progress = Progress(name, total, job.progress, job.reporter, job.notice_after)
        finished, next_look, self._pid = False, 0.0, os.getpid()
        try:
            if self._resume:
                self._resume.tell_start(total)
                self._handle(core.Begin(self._resume.next_run(0)))
            while not finished:
                while not self._bell.empty():
                    self._bell.get()
                while self._outcomes:
                    self._handle(self._outcomes.popleft())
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
                    try:
                        self._wait()
                    except Exception as error:  # A signal's handler has raised it.
                        # The chain outlives an error from a batch, but not one from this generator.
                        yield map(_raise, [error])
                finished = isinstance(step, core.Finish)
        except KeyboardInterrupt as interrupt:
            # Python would print the empty queue's exception as a second error.
            if isinstance(interrupt.__context__, queue.Empty):
                interrupt.__context__ = None
            raise
        finally:
            try:
                self._end(finished)
            finally:
                progress.close(scheduler.done)

    def _end(self, finished: bool = False) -> None:
        """Waits for the items that are running, whose results are still saved."""
        # The exit may come before the iterator is dropped, and a forked child may drop its copy.
        if self._has_ended or self._pid != os.getpid():
            return
        self._has_ended = True
        exits.cancel(self._end)
        try:
            if self._runner:
                self._runner.close(is_broken=self._is_broken)
        finally:
            if self._resume and self._runner and not finished:
                self._resume.tell_early_end(self._scheduler.rules.total)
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
                self._is_broken = command is self._scheduler.death
                raise _with_note(*command)
            else:
                return command
        return None

    def _wait(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._bell.get(timeout=_LOOK_EVERY)

    def _workers(self) -> int:
        return self._runner.workers if self._runner else 1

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
                exits.register(self._end, exits.POOLS)
        self._runner.submit(chunk)

    def _deliver(self, outcome: Outcome) -> None:
        """Runs in the runner's thread, so that results are saved while the consumer is away."""
        chunk, results = outcome.chunk, outcome.results
        try:
            if self._resume and results:
                self._resume.save(chunk.start, chunk.items[: len(results)], results)
        except Exception as error:
            outcome.fault = Fault("fatal", error)
        self._outcomes.append(outcome)
        self._bell.put(None)

    def _report_retry(self, position: int, fault: Fault) -> None:
        cause = str(fault.error).partition("\n")[0]
        where = f" ({location(fault.where)})" if fault.where else ""
        self._job.reporter.say("death", [f"{cause}{where}; that is run again"], item=position)

    def _report_skip(self, position: int, fault: Fault) -> None:
        cause = f"{type(fault.error).__name__}: {fault.error}".partition("\n")[0]
        job = self._job
        record_skip(self.skipped, Skip(position, cause), str(position), fault.where, job.reporter)
        check_skips(len(self.skipped), job.max_errors, f"item {position}, {without_text(cause)}")


def _raise(error: Exception) -> None:
    raise error


def _with_note(error: BaseException, position: int | None) -> BaseException:
    if position is not None and f"item {position}" not in str(error):
        note = f"It was raised on item {position} of unstuck.map's input, counting from 0."
        with contextlib.suppress(AttributeError):
            error.__notes__ = [*getattr(error, "__notes__", ()), note]
    return error
