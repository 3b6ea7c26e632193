"""Decides what `map` reads, runs, retries, skips and yields, and in which order.

`_map/iterator.py` brings the events and carries out the commands. Items, results and errors are
only passed along here, never looked into.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from unstuck._core.events import Cause
from unstuck._core.frames import Frame
from unstuck._core.lifecycle import Decision, after_lost_work
from unstuck._core.sizing import ChunkSizer

HELD_BYTES = 256 << 20  # of results that wait for an earlier item
HELD_CHUNKS = 64  # for each worker
_LONGEST_READING = 0.05  # seconds, after which results that are ready come first


@dataclass(eq=False)
class Chunk:
    """One attempt at some consecutive items. A retry is a new chunk."""

    start: int  # the position of its first item in the input
    items: list[Any]
    deaths: int = 0  # of workers that had these very items


@dataclass
class Fault:
    """Why a chunk ended early.

    A `Cause` says that the worker is gone, with all the results. "raised": the item after the last
    result raised. "unsent": the items did not reach the function. "transfer": the results did not
    come back. "fatal": nothing can run.
    """

    kind: Cause | Literal["raised", "unsent", "transfer", "fatal"]
    error: BaseException
    offset: int | None = None  # the item at fault, where that is known
    where: Frame | None = None


class SavedRun(NamedTuple):
    """Consecutive items that the resume file has results for."""

    start: int
    length: int


class Begin(NamedTuple):
    saved: SavedRun | None  # the first


class Demand(NamedTuple):
    """The consumer waits for a result. Nothing is read or submitted while it is away."""

    workers: int


class ItemsRead(NamedTuple):
    """The answer to `Read`. Fewer items than were asked for mean that the input has ended."""

    items: list[Any]
    seconds: float
    workers: int
    error: Exception | None = None  # raised by the input, after these items
    loaded: tuple[list[Any], int] | None = None  # their saved results, and the size of those
    next_saved: SavedRun | None = None  # given after a saved run


@dataclass
class Outcome:
    """How a chunk ended. With no fault and too few results, the other items were not started."""

    chunk: Chunk
    results: list[Any] = field(default_factory=list)
    seconds: float = 0.0
    size: int = 0  # bytes that went and came
    fault: Fault | None = None


Event = Begin | Demand | ItemsRead | Outcome


class Read(NamedTuple):
    """Draw these items, and answer with `ItemsRead` before the next `Demand`."""

    start: int
    length: int
    is_saved: bool


class Submit(NamedTuple):
    chunk: Chunk


class NotifyRetry(NamedTuple):
    position: int
    fault: Fault


class SkipItem(NamedTuple):
    position: int
    fault: Fault


class Yield(NamedTuple):
    """The results of a stretch of the input. A skipped item has none."""

    start: int
    length: int
    results: list[Any]
    size: int = 0


class Raise(NamedTuple):
    error: BaseException
    position: int | None = None  # of the item to blame, if there is one


class Wait(NamedTuple):
    """Nothing can happen before the next outcome."""


class Finish(NamedTuple):
    """Every item has been yielded or skipped."""


Command = Read | Submit | NotifyRetry | SkipItem | Yield | Raise | Wait | Finish


@dataclass(frozen=True)
class Rules:
    retries: int
    ordered: bool = True
    skips: bool = False
    total: int | None = None  # the expected length of the input
    may_lose_chunks: bool = True  # false on threads that have no time limit

    @property
    def may_repeat(self) -> bool:
        """Whether an item may run again when its result was lost through no fault of its own."""
        return after_lost_work(Cause.CRASH, 1, self.retries) is Decision.RETRY


class MapScheduler:
    def __init__(self, rules: Rules, sizer: ChunkSizer) -> None:
        self.rules, self._sizer = rules, sizer
        self.done = self.restored = 0  # counts of items
        self._workers = 1
        self._waiting: deque[Chunk] = deque()
        self._running: set[Chunk] = set()
        self._ready: dict[int, Yield | Raise] = {}  # by position
        self._read = self._yielded = self._held_bytes = 0
        self._has_input = True
        self._saved: SavedRun | None = None
        self._reading = Read(0, 0, False)
        self._read_until = 0.0
        self._failed_at: int | None = None
        self.death: Raise | None = None  # Without retries, it waits for no item that still runs.
        # Going on after a death would run the finished items of a longer chunk a second time.
        self._runs_singly = rules.skips and rules.may_lose_chunks and not rules.may_repeat

    def handle(self, event: Event, now: float) -> Sequence[Command]:
        if isinstance(event, Outcome):
            return self._on_outcome(event)
        if isinstance(event, Begin):
            self._saved = event.saved
            return []
        self._workers = max(1, event.workers)
        if isinstance(event, Demand):
            self._read_until = now + _LONGEST_READING
            return self._advance(now, may_wait=True)
        self._on_items(event)
        return self._next_result(may_wait=False) if event.loaded else self._advance(now, False)

    def _advance(self, now: float, may_wait: bool) -> list[Command]:
        """Supplies the workers first, so that they are busy while the consumer is away."""
        commands: list[Command] = []
        while len(self._running) < 2 * self._workers + 1:
            if self._waiting:
                chunk = self._waiting.popleft()
                if self._failed_at is None or chunk.start < self._failed_at:
                    self._running.add(chunk)
                    commands.append(Submit(chunk))
            elif self._has_input and self._has_room() and now < self._read_until:
                return [*commands, self._next_read()]
            else:
                break
        # The first submission starts the workers, so the next demand may find room for more.
        return commands + self._next_result(may_wait and not commands)

    def _has_room(self) -> bool:
        if self._failed_at is not None:
            return False
        # Results that are ready to be yielded show a slow consumer, not a slow item.
        is_flowing = not self.rules.ordered or self._yielded in self._ready
        most = (2 if is_flowing else HELD_CHUNKS) * self._workers
        return self._held_bytes < HELD_BYTES and len(self._ready) <= most

    def _next_result(self, may_wait: bool) -> list[Command]:
        position = self._yielded if self.rules.ordered else next(iter(self._ready), -1)
        if result := self._ready.pop(position, None):
            if isinstance(result, Yield):
                self._yielded += result.length
                self._held_bytes -= result.size
            return [result]
        if self.death:
            return [self.death]
        if self._running:
            return [Wait()] if may_wait else []
        return [] if self._has_input or self._waiting or self._ready else [Finish()]

    def _next_read(self) -> Read:
        start, saved, total = self._read, self._saved, self.rules.total
        if saved and saved.start == start:
            self._reading = Read(start, saved.length, True)
        else:
            length = self._chunk_size(None if total is None else total - start)
            length = min(length, saved.start - start) if saved else length
            self._reading = Read(start, length, False)
        return self._reading

    def _chunk_size(self, remaining: int | None) -> int:
        return 1 if self._runs_singly else self._sizer.next_size(remaining, self._workers)

    def _on_items(self, event: ItemsRead) -> None:
        (start, length, is_saved), items = self._reading, event.items
        self._sizer.saw_input(len(items), event.seconds)
        self._read += len(items)
        self._has_input = len(items) == length
        if event.error is not None:
            self._fail(self._read, Raise(event.error))
        if is_saved:
            self._saved = event.next_saved
        if event.loaded:
            self.restored += len(items)
            self._finish(Yield(start, len(items), *event.loaded))
        elif items:
            self._waiting += self._split(start, items) if is_saved else [Chunk(start, items)]

    def _on_outcome(self, outcome: Outcome) -> list[Command]:
        chunk, results, fault = outcome.chunk, outcome.results, outcome.fault
        if chunk not in self._running:
            return []
        self._running.remove(chunk)
        if fault and isinstance(fault.error, KeyboardInterrupt):
            return [Raise(fault.error)]
        if fault and fault.kind == "fatal":
            self._fail(chunk.start, Raise(fault.error))
            return []
        if fault and fault.kind != "raised":
            return self._on_lost_chunk(chunk, fault)
        if results:
            self._sizer.saw_chunk(len(results), outcome.seconds, outcome.size)
            self._finish(Yield(chunk.start, len(results), results, outcome.size))
        self._run_again(chunk, len(results) + bool(fault), len(chunk.items), chunk.deaths)
        return self._give_up(chunk.start + len(results), fault) if fault else []

    def _on_lost_chunk(self, chunk: Chunk, fault: Fault) -> list[Command]:
        start, items = chunk.start, chunk.items
        offset = 0 if len(items) == 1 else fault.offset
        commands: list[Command] = []
        is_retried = False
        if len(items) > 1 and fault.kind != "unsent" and not self.rules.may_repeat:
            self._fail(start, Raise(fault.error), fault)
            return []
        if isinstance(fault.kind, Cause):
            decision = after_lost_work(fault.kind, chunk.deaths + 1, self.rules.retries)
            if is_retried := decision is Decision.RETRY:
                commands.append(NotifyRetry(start + (offset or 0), fault))
        if offset is None:
            # Halving finds the item. It counts as one death, however many steps it takes.
            half, deaths = len(items) // 2, max(chunk.deaths, int(isinstance(fault.kind, Cause)))
            self._waiting.appendleft(Chunk(start + half, items[half:], deaths))
            self._waiting.appendleft(Chunk(start, items[:half], deaths))
            return commands
        self._run_again(chunk, offset + 1, len(items))
        if is_retried:
            self._waiting.appendleft(Chunk(start + offset, [items[offset]], chunk.deaths + 1))
        else:
            commands += self._give_up(start + offset, fault)
        self._run_again(chunk, 0, offset)
        return commands

    def _run_again(self, chunk: Chunk, first: int, end: int, deaths: int = 0) -> None:
        if first < end:
            parts = self._split(chunk.start + first, chunk.items[first:end], deaths)
            self._waiting.extendleft(reversed(parts))

    def _split(self, start: int, items: list[Any], deaths: int = 0) -> list[Chunk]:
        size = self._chunk_size(len(items))
        offsets = range(0, len(items), size)
        return [Chunk(start + at, items[at : at + size], deaths) for at in offsets]

    def _give_up(self, position: int, fault: Fault) -> list[Command]:
        if not self.rules.skips:
            self._fail(position, Raise(fault.error, position), fault)
            return []
        self._finish(Yield(position, 1, []))
        return [SkipItem(position, fault)]

    def _fail(self, position: int, failure: Raise, fault: Fault | None = None) -> None:
        """The error takes its turn like a result, and nothing beyond it is submitted."""
        if fault and fault.kind in (Cause.CRASH, Cause.OUT_OF_MEMORY) and not self.rules.retries:
            self.death = self.death or failure
        self._failed_at = position if self._failed_at is None else min(position, self._failed_at)
        self._ready[position] = failure

    def _finish(self, result: Yield) -> None:
        self._ready[result.start] = result
        self._held_bytes += result.size
        self.done += result.length
