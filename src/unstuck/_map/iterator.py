"""The iterator behind `unstuck.map`: reads lazily, chunks, retries, skips, saves and orders."""

from __future__ import annotations

import contextlib
import itertools
import queue
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from unstuck._map.backend import Chunk, Fault, MapJob, Outcome, Runner
from unstuck._map.inputs import Input
from unstuck._map.resume.sample import check_sample
from unstuck._os import interrupts
from unstuck._pools import messages
from unstuck._report.progress import Progress
from unstuck._report.skips import Skip, check_skips, record_skip
from unstuck._report.text import location

_Result = TypeVar("_Result", covariant=True)
_HELD_BYTES = 256 << 20  # of results that wait for an earlier item
_HELD_CHUNKS = 64  # for each worker
_LOOK_EVERY = 0.1


@dataclass
class Policy:
    ordered: bool
    retries: int
    skip: bool
    max_errors: int | None
    progress: bool | None
    total: int | None


@dataclass
class _Piece:
    """A stretch of the input that is dealt with: results, a skipped item, or an error."""

    length: int
    results: list[Any]
    size: int = 0
    error: BaseException | None = None


class MapIterator(Generic[_Result]):
    """The results. Closing it, or dropping it, ends the workers."""

    def __init__(self, mapping: Mapping) -> None:
        self._mapping, self._batches = mapping, mapping.run()
        self._results: Iterator[_Result] = itertools.chain.from_iterable(self._batches)
        self.skipped: list[Skip] = mapping.skipped

    def __iter__(self) -> MapIterator[_Result]:
        return self

    def __next__(self) -> _Result:
        return next(self._results)

    def close(self) -> None:
        self._results = iter(())
        self._batches.close()
        self._mapping.close_file()

    def __del__(self) -> None:
        if hasattr(self, "_batches"):  # Ctrl-C may have cut __init__ short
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
        policy: Policy,
        start_runner: Callable[[MapJob], Runner],
    ) -> None:
        self._job, self._policy, self._resume = job, policy, items.resume
        self._start_runner = start_runner
        job.deliver, job.may_repeat = self._deliver, policy.retries > 0
        self._total = policy.total
        self._input: Input | None = items
        self._runner: Runner | None = None
        self._outcomes = queue.SimpleQueue[Outcome]()
        self._again: deque[Chunk] = deque()
        self._pieces: dict[int, _Piece] = {}
        self._read = self._yielded = self._running = self._held = 0
        self._done = self._restored = 0
        self._failed_at: int | None = None
        self._saved_run: tuple[int, int] | None = None
        self.skipped: list[Skip] = []

    def run(self) -> Generator[list[Any], None, None]:
        job, policy = self._job, self._policy
        name = messages.name_of(job.fn)
        progress = Progress(name, self._total, policy.progress, job.reporter, job.notice_after)
        finished, next_look = False, 0.0
        try:
            self._find_saved()
            while self._input is not None or self._again or self._running or self._pieces:
                with contextlib.suppress(queue.Empty):
                    while True:
                        self._take(self._outcomes.get_nowait())
                fed = self._feed()
                if time.monotonic() >= next_look:
                    next_look = time.monotonic() + _LOOK_EVERY / 2
                    progress.show(self._done, self._restored)
                    if self._runner:
                        self._runner.look(self._done, self._total)
                start = self._yielded if policy.ordered else next(iter(self._pieces), -1)
                if piece := self._pieces.pop(start, None):
                    if piece.error is not None:
                        raise piece.error
                    self._yielded += piece.length
                    self._held -= piece.size
                    yield piece.results
                elif self._running and not fed:
                    try:
                        outcome = self._outcomes.get(timeout=_LOOK_EVERY)
                    except queue.Empty:
                        continue
                    self._take(outcome)
                    del outcome
            finished = True
        except KeyboardInterrupt as interrupt:
            if isinstance(interrupt.__context__, queue.Empty):  # it would print as a second error
                interrupt.__context__ = None
            raise
        finally:
            try:
                if self._runner:
                    self._runner.close(finished)
            finally:
                progress.close(self._done)
                self.close_file()

    def close_file(self) -> None:
        if self._resume:
            self._resume.close()

    def _find_saved(self) -> None:
        resume, source = self._resume, self._input
        if resume and source:
            if resume.doubt:
                check_sample(resume, source.look_ahead(resume.runs()), source.peek, self._compute)
            self._saved_run = resume.next_run(0)

    def _compute(self, picks: list[tuple[int, Any]]) -> list[list[Any]]:
        """Runs a sample's items. Each gives a list of its result, or an empty one."""
        assert self._input
        chunks = [Chunk(position, [self._input.spare(item)]) for position, item in picks]
        results = {}
        for chunk in chunks:
            self._submit(chunk)
        while self._running and self._runner:
            self._runner.look(0, self._total)
            with contextlib.suppress(queue.Empty):
                outcome = self._outcomes.get(timeout=_LOOK_EVERY)
                self._running -= 1
                results[id(outcome.chunk)] = outcome.results
                if outcome.fault and isinstance(outcome.fault.error, KeyboardInterrupt):
                    raise outcome.fault.error
        return [results[id(chunk)] for chunk in chunks]

    def _workers(self) -> int:
        return max(1, self._runner.workers) if self._runner else 1

    def _feed(self) -> bool:
        """Keep the workers supplied, but stop reading as soon as there is something to yield."""
        fed, deadline = False, time.monotonic() + _LOOK_EVERY / 2
        while self._running < 2 * self._workers() + 1:
            if self._again:
                chunk = self._again.popleft()
                if self._failed_at is None or chunk.start < self._failed_at:
                    self._submit(chunk)
            elif self._input is not None and self._has_room() and time.monotonic() < deadline:
                if self._read_chunk():
                    return True
            else:
                break
            fed = True
        return fed

    def _has_room(self) -> bool:
        if self._failed_at is not None:
            return False
        # Results that are ready to be yielded show a slow consumer, not a slow item.
        flowing = not self._policy.ordered or self._yielded in self._pieces
        most = (2 if flowing else _HELD_CHUNKS) * self._workers()
        return self._held < _HELD_BYTES and len(self._pieces) <= most

    def _read_chunk(self) -> bool:
        """True if its results were in the resume file."""
        assert self._input is not None
        start, saved = self._read, self._saved_run
        is_saved = saved is not None and saved[0] == start
        remaining = None if self._total is None else self._total - start
        size = 1 if self._is_careful() else self._job.sizer.next_size(remaining, self._workers())
        if saved:
            size = saved[1] if is_saved else min(size, saved[0] - start)
        items: list[Any] = []
        began = time.perf_counter()
        try:
            self._input.read(size, items)
        except Exception as error:  # it comes after the results of what was read
            self._fail(start + len(items), error)
        self._job.sizer.saw_input(len(items), time.perf_counter() - began)
        self._read += len(items)
        if len(items) < size:
            self._input = None
        loaded = None
        if is_saved and self._resume:
            loaded = self._resume.load(start, items) if items else None
            self._saved_run = self._resume.next_run(self._read)
        if loaded:
            self._restored += len(items)
            self._finish(start, _Piece(len(items), *loaded))
        elif items:
            self._again += self._split(start, items) if is_saved else [Chunk(start, items)]
        return bool(loaded)

    def _is_careful(self) -> bool:
        """Going on after a death would mean running its chunk's finished items again."""
        return self._policy.skip and not self._policy.retries

    def _submit(self, chunk: Chunk) -> None:
        if self._runner is None:
            with interrupts.held():
                self._runner = self._start_runner(self._job)
        self._running += 1
        self._runner.submit(chunk)

    def _deliver(self, outcome: Outcome) -> None:
        """In the runner's thread, so that results are saved even while the consumer is away."""
        chunk, results = outcome.chunk, outcome.results
        try:
            if self._resume and results:
                self._resume.unwrap(results)
                if not self._resume.doubt:  # a sample's results replace nothing
                    self._resume.save(chunk.start, chunk.items[: len(results)], results)
        except Exception as error:
            outcome.fault = Fault("fatal", error)
        self._outcomes.put(outcome)

    def _take(self, outcome: Outcome) -> None:
        self._running -= 1
        chunk, results, fault = outcome.chunk, outcome.results, outcome.fault
        if fault and isinstance(fault.error, KeyboardInterrupt):
            raise fault.error
        if fault and fault.kind == "fatal":
            self._fail(chunk.start, fault.error)
            return
        if results:
            self._job.sizer.saw_chunk(len(results), outcome.seconds, outcome.size)
            self._finish(chunk.start, _Piece(len(results), results, outcome.size))
        if fault is None:
            self._redo(chunk, len(results), len(chunk.items), chunk.deaths)
        elif fault.kind == "raised":
            self._give_up(chunk.start + len(results), fault)
            self._redo(chunk, len(results) + 1, len(chunk.items), chunk.deaths)
        else:
            self._recover(chunk, fault)

    def _recover(self, chunk: Chunk, fault: Fault) -> None:
        """The whole chunk is lost."""
        policy, count = self._policy, len(chunk.items)
        offset = 0 if count == 1 else fault.offset
        if fault.kind == "died" and chunk.deaths < policy.retries:
            cause = str(fault.error).partition("\n")[0]
            where = f" ({location(fault.where)})" if fault.where else ""
            self._job.reporter.say(
                "death", [f"{cause}{where}; that is run again"], item=chunk.start + (offset or 0)
            )
        elif count > 1 and not policy.retries and fault.kind != "transfer":
            self._fail(chunk.start, fault.error)  # the others may not run again
            return
        if offset is None:  # halve it until the item is found
            half, deaths = count // 2, max(chunk.deaths, int(fault.kind != "transfer"))
            parts = (
                Chunk(chunk.start + half, chunk.items[half:], deaths),
                Chunk(chunk.start, chunk.items[:half], deaths),
            )
            self._again.extendleft(parts)
            return
        self._redo(chunk, offset + 1, count)
        if fault.kind == "died" and chunk.deaths < policy.retries:
            self._again.appendleft(
                Chunk(chunk.start + offset, [chunk.items[offset]], chunk.deaths + 1)
            )
        else:
            self._give_up(chunk.start + offset, fault)
        self._redo(chunk, 0, offset)

    def _redo(self, chunk: Chunk, first: int, end: int, deaths: int = 0) -> None:
        if first < end:
            parts = self._split(chunk.start + first, chunk.items[first:end], deaths)
            self._again.extendleft(reversed(parts))

    def _split(self, start: int, items: list[Any], deaths: int = 0) -> list[Chunk]:
        size = 1 if self._is_careful() else self._job.sizer.next_size(len(items), self._workers())
        places = range(0, len(items), size)
        return [Chunk(start + at, items[at : at + size], deaths) for at in places]

    def _give_up(self, position: int, fault: Fault) -> None:
        error = fault.error
        if not self._policy.skip:
            if f"item {position}" not in str(error):
                note = f"It was raised on item {position} of unstuck.map's input, counting from 0."
                with contextlib.suppress(AttributeError):
                    error.__notes__ = [*getattr(error, "__notes__", ()), note]
            self._fail(position, error)
            return
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        record_skip(
            self.skipped, Skip(position, cause), str(position), fault.where, self._job.reporter
        )
        check_skips(len(self.skipped), self._policy.max_errors, f"item {position}, {cause}")
        self._finish(position, _Piece(1, []))

    def _fail(self, position: int, error: BaseException) -> None:
        """In order, it is raised after the results of the items before it."""
        self._failed_at = position if self._failed_at is None else min(position, self._failed_at)
        self._pieces[position] = _Piece(1, [], error=error)

    def _finish(self, start: int, piece: _Piece) -> None:
        if self._resume:
            self._resume.forget(start, piece.length)
        self._pieces[start] = piece
        self._held += piece.size
        self._done += piece.length
