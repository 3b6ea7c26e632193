"""How to bring a lane back to where it was, and the record that it takes.

A lane's history is the list of requests that it has answered. Replaying all of it in a fresh
process is exact whenever the dataset repeats itself. Starting from a checkpoint is a shortcut,
which counts only if the recomputed batches and the lane's visible state equal the recorded ones.
Where some state could not be seen, even that is no proof, so only the whole replay will do.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

EVIDENCE = 4  # batches that a shortcut must recompute
NOT_RECORDED = "?"  # Release 0.1.0 did not record what a checkpoint left unchecked.
DIFFERS = "read again, the dataset gave other batches or came to another state"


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
    is_complete: bool = False  # whether `saved` holds all that was seen to have moved
    unsaved: str = ""  # names the first such state that it lacks
    growing: str = ""  # names a container that has filled since the lane began
    size: int = 0  # bytes of changed values in `saved`
    # The dataset's generators as the lane began. Only a lane's first checkpoint has them.
    first_generators: dict[str, bytes] = field(default_factory=dict)

    @property
    def has_own_state(self) -> bool:
        """The user's state_dict() is their word for whatever else the dataset holds."""
        return bool(self.saved and self.saved.get("own"))

    @property
    def stands_alone(self) -> bool:
        """Whether it holds all that reading depends on."""
        return self.has_own_state or (self.is_complete and not self.unchecked)


@dataclass(frozen=True)
class Plan:
    start: Checkpoint | None  # None for the lane's beginning
    check: Checkpoint | None = None
    unchecked: str = ""  # why passing its checks would not prove it exact

    @property
    def position(self) -> int:
        return self.start.position if self.start else 0


@dataclass
class Checkpoints:
    recent: deque[Checkpoint] = field(default_factory=lambda: deque(maxlen=2 * EVIDENCE))
    boundary: Checkpoint | None = None
    first_generators: dict[str, bytes] = field(default_factory=dict)

    def add(self, checkpoint: Checkpoint) -> None:
        self.recent.append(checkpoint)
        self.first_generators = self.first_generators or checkpoint.first_generators
        if checkpoint.boundary:
            self.boundary = checkpoint

    def shortcut(self, length: int, evidence: int = EVIDENCE) -> Checkpoint | None:
        """The latest one that leaves enough to recompute, and a later one to compare with."""
        earlier = list(self.recent)[-2::-1]
        return next((m for m in earlier if m.saved and length - m.position >= evidence), None)

    def plans(
        self, length: int, oldest: int, lenient: bool = False, exact: bool = True
    ) -> list[Plan]:
        """Best first. The history from `oldest` to `length` is still to be had.

        With `lenient`, containers may differ, and a whole replay comes last, since it would fill
        them again. Otherwise a plan that proves nothing is offered only without `exact`.
        """
        latest = self.shortcut(length, 2 if lenient else EVIDENCE)
        starts = {m.position: m for m in (self.boundary, latest) if m and m.position >= oldest}
        plans = [self._from(start, lenient) for _, start in sorted(starts.items(), reverse=True)]
        if oldest == 0:
            saved = {"first": self.first_generators}
            plans.append(Plan(Checkpoint(0, 0, saved) if self.first_generators else None))
        elif (start := self.boundary) and start.position >= oldest and start.has_own_state:
            plans.append(Plan(start))  # load_state_dict() may leave marks that fail a check.
        if lenient:
            return plans
        plans.sort(key=lambda plan: bool(plan.unchecked))
        return [plan for plan in plans if not exact or plan.unchecked in ("", NOT_RECORDED)]

    def _from(self, start: Checkpoint, lenient: bool) -> Plan:
        last = self.recent[-1]
        if lenient:
            return Plan(start, last, start.unchecked_core or last.unchecked_core)
        if start.stands_alone and not start.has_own_state:
            return Plan(start, start)
        return Plan(start, last, start.unchecked or last.unchecked)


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
        self.exact = True  # whether it must be proven to be as it was
        self.may_differ = False  # whether it goes on even if it is found not to be

    def record(self, request: Request, checkpoint: Checkpoint | None) -> None:
        request.position = before = self.log.length
        self.log.add((request.kind, request.flags, request.body, request.digest))
        if checkpoint:
            checkpoint.position = before if request.kind == "new_epoch" else before + 1
            self.checkpoints.add(checkpoint)

    def plan(self) -> None:
        """No plans are left for a lane whose log no longer reaches far enough back."""
        log, checkpoints = self.log, self.checkpoints
        self.plans = checkpoints.plans(log.length, log.oldest, self.lenient, self.exact)
        if self.may_differ:
            latest = next((m for m in reversed(checkpoints.recent) if m.saved), None)
            self.plans.append(Plan(latest, unchecked=DIFFERS))

    def why_no_shortcut(self) -> str:
        recent = self.checkpoints.recent
        return recent[-1].unchecked if recent and not self.plans[0].check else ""

    def steps_to_repeat(self) -> int:
        return self.log.length - max(self.plans[0].position, self.log.oldest)

    def steps(self) -> Iterator[Step]:
        checks = {}
        if check := self.plans[0].check:
            state = check.core if self.lenient else check.whole
            checks[check.position] = [Step(self.number, check.position, "check", 0, b"", state)]
        first = self.log.length - self.steps_to_repeat()
        is_compared = self.plans[0].unchecked != DIFFERS
        for position, (kind, flags, body, digest) in enumerate(self.log.since(first), first):
            yield from checks.get(position, ())
            yield Step(self.number, position, kind, flags, body, digest if is_compared else None)
        yield from checks.get(self.log.length, ())
