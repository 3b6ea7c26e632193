"""The parent's record of one lane, and the replay that brings the lane back in a new process."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from unstuck._core.replay import Checkpoint, Checkpoints, Plan
from unstuck._ipc import frames
from unstuck._loader.backends.request_log import RequestLog
from unstuck._loader.request import BatchRequest


class Step(NamedTuple):
    """A request that is repeated, and the digest that it gave."""

    lane: int
    position: int
    kind: int
    flags: int
    body: bytes
    digest: int | None  # a saved state holds only the latest


class LaneState:
    def __init__(self, number: int) -> None:
        self.number = number
        self.log, self.checkpoints = RequestLog(), Checkpoints()
        self.waiting: deque[BatchRequest] = deque()  # submitted and not yet answered
        self.ended = False
        self.plans: list[Plan] = []  # while it is being restored: the one in use, then fallbacks
        self.lenient = False  # containers may differ: it was recycled to empty them
        self.repeats = True

    def record(self, request: BatchRequest, checkpoint: Checkpoint | None) -> None:
        request.position = before = self.log.length
        self.log.add((request.kind, request.flags, request.body, request.digest))
        if checkpoint:
            checkpoint.position = before if request.kind == frames.NEW_EPOCH else before + 1
            self.checkpoints.add(checkpoint)

    def plan(self, iterable: bool, urgent: bool) -> None:
        """No plans are left for a stream whose history is too long gone."""
        log = self.log
        self.plans = self.checkpoints.plans(log.length, log.oldest, iterable, self.lenient, urgent)
        if not self.repeats:
            del self.plans[:-1]

    def steps_to_repeat(self) -> int:
        return self.log.length - max(self.plans[0].position, self.log.oldest)

    def steps(self) -> Iterator[Step]:
        plan = self.plans[0]
        check = plan.check and Step(
            self.number,
            plan.check.position,
            frames.CHECK,
            0,
            b"",
            plan.check.core if self.lenient else plan.check.whole,
        )
        first = max(plan.position, self.log.oldest)
        for position, entry in enumerate(self.log.since(first), first):
            if check and check.position == position:
                yield check
            yield Step(self.number, position, *entry)
        if check and check.position == self.log.length:
            yield check
