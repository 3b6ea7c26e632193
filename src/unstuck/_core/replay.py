"""How to bring a lane back to where it was, and the record that it takes.

A lane's history is the list of requests that it has answered. Replaying all of it in a fresh
process is exact whenever the dataset repeats itself. Starting from a checkpoint is a shortcut,
which counts only if the recomputed batches, and then the lane's visible state, equal the recorded
ones. Where some state could not be seen, even that is no proof, so the whole replay comes first.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

EVIDENCE = 4  # batches that a shortcut must recompute
NOT_RECORDED = "?"  # Release 0.1.0 did not record what a checkpoint left unchecked.


@dataclass
class Checkpoint:
    """A lane's state between two requests."""

    whole: int  # a fingerprint of all that has moved since the lane began
    core: int  # the same without the contents of containers, where leaks and caches lie
    saved: dict[str, Any] | None  # enough to start from, if the lane can start here
    boundary: bool = False  # between epochs
    position: int = 0  # requests answered before it
    unchecked: str = ""  # names the first state that `whole` cannot vouch for, if there is any
    unchecked_core: str = ""


@dataclass(frozen=True)
class Plan:
    start: Checkpoint | None  # None for the lane's beginning
    check: Checkpoint | None = None
    exact: bool = True  # A last resort is not exact, and goes on whatever it finds.
    unchecked: str = ""  # why passing its checks would not prove it exact

    @property
    def position(self) -> int:
        return self.start.position if self.start else 0


@dataclass
class Checkpoints:
    recent: deque[Checkpoint] = field(default_factory=lambda: deque(maxlen=2 * EVIDENCE))
    boundary: Checkpoint | None = None

    def add(self, checkpoint: Checkpoint) -> None:
        self.recent.append(checkpoint)
        if checkpoint.boundary:
            self.boundary = checkpoint

    def shortcut(self, length: int, evidence: int = EVIDENCE) -> Checkpoint | None:
        """The latest one that leaves enough to recompute, and a later one to compare with."""
        earlier = list(self.recent)[-2::-1]
        return next((m for m in earlier if m.saved and length - m.position >= evidence), None)

    def plans(
        self, length: int, oldest: int, iterable: bool, lenient: bool = False, urgent: bool = False
    ) -> list[Plan]:
        """Best first. The history from `oldest` to `length` is still to be had.

        With `lenient`, containers may differ. With `urgent`, a whole replay would take too long.
        """
        latest = self.shortcut(length, 2 if lenient else EVIDENCE)
        starts = {m.position: m for m in (self.boundary, latest) if m and m.position >= oldest}
        plans = []
        for _, start in sorted(starts.items(), reverse=True):
            ends = start, self.recent[-1]
            reasons = (
                checkpoint.unchecked_core if lenient else checkpoint.unchecked
                for checkpoint in ends
            )
            plans.append(Plan(*ends, unchecked=next(filter(None, reasons), "")))
        if oldest == 0:
            plans.append(Plan(None))
        if not (urgent or lenient):
            plans.sort(key=lambda plan: bool(plan.unchecked))
        if not iterable:
            latest = next((m for m in reversed(self.recent) if m.saved), None)
            plans.append(Plan(latest, exact=False))
        return plans


Kind = Literal["fetch", "new_epoch", "check"]
Outcome = Literal["", "batch", "error", "end"]  # empty until there is an answer
Entry = tuple[Kind, int, bytes, int | None]  # a request's kind, flags and body, and its digest


class Request:
    """What the scheduler sees of a request. Its flags and body are the back end's business."""

    __slots__ = ("body", "digest", "flags", "is_traced", "kind", "lane", "number", "position")

    def __init__(self, kind: Kind, lane: int, number: int) -> None:
        self.kind, self.lane, self.number = kind, lane, number
        self.flags, self.body, self.digest, self.is_traced = 0, b"", 0, False
        self.position = -1  # in its lane's log, once it is answered


class Step(NamedTuple):
    """A request that is repeated, and the digest that it gave."""

    lane: int
    position: int
    kind: Kind
    flags: int
    body: bytes
    digest: int | None  # A saved state holds only the latest.


class Log(Protocol):
    oldest: int  # What came before this position is gone.
    length: int

    def add(self, entry: Entry) -> None: ...
    def since(self, position: int) -> Iterator[Entry]: ...
    def close(self) -> None: ...


class LaneState:
    """The parent's record of one lane."""

    def __init__(self, number: int, log: Log) -> None:
        self.number, self.log, self.checkpoints = number, log, Checkpoints()
        self.waiting: deque[Request] = deque()  # submitted and not yet answered
        self.ended = False
        self.plans: list[Plan] = []  # while it is being restored: the one in use, then fallbacks
        self.lenient = False  # Containers may differ, since it was recycled to empty them.
        self.repeats = True

    def record(self, request: Request, checkpoint: Checkpoint | None) -> None:
        request.position = before = self.log.length
        self.log.add((request.kind, request.flags, request.body, request.digest))
        if checkpoint:
            checkpoint.position = before if request.kind == "new_epoch" else before + 1
            self.checkpoints.add(checkpoint)

    def plan(self, iterable: bool, urgent: bool) -> None:
        """No plans are left for a stream whose log no longer reaches far enough back."""
        log = self.log
        self.plans = self.checkpoints.plans(log.length, log.oldest, iterable, self.lenient, urgent)
        if not self.repeats:
            del self.plans[:-1]

    def steps_to_repeat(self) -> int:
        return self.log.length - max(self.plans[0].position, self.log.oldest)

    def steps(self) -> Iterator[Step]:
        checks = {}
        if check := self.plans[0].check:
            digest = check.core if self.lenient else check.whole
            checks[check.position] = [Step(self.number, check.position, "check", 0, b"", digest)]
        first = self.log.length - self.steps_to_repeat()
        for position, entry in enumerate(self.log.since(first), first):
            yield from checks.get(position, ())
            yield Step(self.number, position, *entry)
        yield from checks.get(self.log.length, ())
