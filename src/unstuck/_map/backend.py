"""What `map` asks of whatever runs its chunks: processes, threads or a cluster."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from unstuck._core.map_scheduler import Chunk, Fault, Outcome
from unstuck._ipc.failure import Failure
from unstuck._pools import messages
from unstuck._pools.task import made_safe
from unstuck._report.output import Reporter


@dataclass
class MapJob:
    fn: Callable[[Any], Any]
    workers: int | None
    timeout: float | None  # for each item
    notice_after: float
    reporter: Reporter
    progress: bool | None
    max_errors: int | None
    call: Callable[[Any], Any] = field(init=False)  # `fn`, or a wrapper that workers run for it
    may_repeat: bool = field(init=False)  # whether an item may run again if its result is lost
    outlives_deaths: bool = field(init=False)  # whether a dead worker may have to be replaced
    deliver: Callable[[Outcome], None] = field(init=False)  # once for each chunk, from any thread


class Runner(Protocol):
    @property
    def workers(self) -> int: ...

    def submit(self, chunk: Chunk) -> None:
        """Answers through `MapJob.deliver`. Only the scheduler decides to run a chunk again."""

    def look(self, done: int, total: int | None) -> None:
        """Is called a few times a second while the consumer waits."""

    def close(self, is_broken: bool) -> None:
        """Drops the chunks that have not begun. Those that have may end, unless a worker died."""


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
