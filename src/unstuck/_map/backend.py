"""What `map` asks of whatever runs its chunks: processes, threads or a cluster."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from unstuck._core.frames import Frame
from unstuck._core.sizing import ChunkSizer
from unstuck._ipc.failure import Failure
from unstuck._pools import messages
from unstuck._pools.task import made_safe
from unstuck._report.output import Reporter


@dataclass
class Chunk:
    start: int  # the place of its first item in the input
    items: list[Any]
    deaths: int = 0  # of workers that had these very items


@dataclass
class Fault:
    """Why a chunk ended early.

    raised: the item after the last result did. died, timeout: the worker is gone, with all the
    results. transfer: the chunk or its results would not travel. fatal: nothing more can run.
    """

    kind: Literal["raised", "died", "timeout", "transfer", "fatal"]
    error: BaseException
    offset: int | None = None  # the item at fault, where that is known
    where: Frame | None = None


@dataclass
class Outcome:
    """With no fault and too few results, the other items were not started."""

    chunk: Chunk
    results: list[Any] = field(default_factory=list)
    seconds: float = 0.0
    size: int = 0  # bytes that went and came
    fault: Fault | None = None


@dataclass
class MapJob:
    fn: Callable[[Any], Any]
    workers: int | None
    timeout: float | None  # for each item
    notice_after: float
    reporter: Reporter
    sizer: ChunkSizer = field(default_factory=ChunkSizer)  # a runner may bring its own
    call: Callable[[Any], Any] = field(init=False)  # `fn`, or a wrapper that workers run for it
    may_repeat: bool = field(init=False)  # whether an item may run again if its result is lost
    deliver: Callable[[Outcome], None] = field(init=False)  # once for each chunk, from any thread


class Runner(Protocol):
    @property
    def workers(self) -> int: ...

    def submit(self, chunk: Chunk) -> None: ...

    def look(self, done: int, total: int | None) -> None:
        """Called a few times a second while the consumer waits."""

    def close(self, finished: bool) -> None:
        """Unless `finished`, what is pending is dropped."""


def describe(chunk: Chunk, offset: int, function: object) -> str:
    name, count = messages.name_of(function), len(chunk.items)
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
