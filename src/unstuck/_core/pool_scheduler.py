"""Which worker gets which task.

Short tasks are sent ahead in bulk, since a round trip for each would cost more than the task. What
a worker has not started can be taken back, so a short task never has to wait behind a long one.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

_AHEAD = 0.012  # seconds of work to send ahead; the parent's threads swap the GIL every 5 ms
_DEEPEST = 1024
LONG = 0.02  # what waits behind a task this long goes back to the queue, to keep the order
LONG_BESIDE_IDLE = 0.002


class Sendable(Protocol):
    serial: int  # among the tasks sent to its worker


T = TypeVar("T", bound=Sendable)


class Assignment(Generic[T]):
    """One worker's share of the work."""

    def __init__(self, quota: int | None) -> None:
        self.held: deque[T] = deque()  # sent and not yet answered, in order
        self.sent = 0
        self.quota: float = quota or math.inf  # tasks that it may still be sent
        self.open = False
        self.since = 0.0  # when its first held task got to the front
        self.occupied = False  # by a task that has proved long
        self.full = False  # what it holds is large


class Dispatch(Generic[T]):
    def __init__(self) -> None:
        self.queue: deque[T] = deque()  # other threads append here
        self.assignments: list[Assignment[T]] = []
        self.typical = math.inf  # seconds that a task takes

    @property
    def depth(self) -> int:
        return 1 if self.typical > LONG else min(_DEEPEST, 2 + int(_AHEAD / (self.typical + 1e-6)))

    def room(self, assignment: Assignment[T]) -> int:
        depth = 1 if assignment.occupied or assignment.full else self.depth
        return int(min(depth - len(assignment.held), assignment.quota)) if assignment.open else 0

    def offers(self) -> Iterator[tuple[Assignment[T], int]]:
        """How many tasks each worker gets: the emptiest first, and none more than its share."""
        assignments = sorted(
            (s for s in self.assignments if self.room(s) > 0), key=lambda s: len(s.held)
        )
        share = -(
            -(len(self.queue) + sum([len(assignment.held) for assignment in assignments]))
            // max(1, len(assignments))
        )
        for assignment in assignments:
            if (
                count := min(self.room(assignment), share - len(assignment.held), len(self.queue))
            ) > 0:
                yield assignment, count

    def give(self, assignment: Assignment[T], task: T, now: float) -> None:
        if not assignment.held:
            assignment.since = now
        assignment.sent = task.serial = assignment.sent + 1
        assignment.quota -= 1
        assignment.held.append(task)

    def measured(self, assignment: Assignment[T], count: int, seconds: float, now: float) -> None:
        """The worker has answered `count` tasks, which took `seconds`."""
        assignment.since, assignment.occupied, assignment.full = now, False, False
        mean = seconds / count
        # Quick to believe that tasks have become long, slow to believe the opposite.
        known = mean < self.typical < math.inf
        self.typical = mean + (min(self.typical, 2 * LONG) - mean) * 0.6**count if known else mean

    def crowded(self, now: float) -> list[Assignment[T]]:
        """The workers whose unstarted tasks should be taken back."""
        some_idle = not self.queue and any(
            self.room(s) > 0 and not s.held for s in self.assignments
        )
        patience = LONG_BESIDE_IDLE if some_idle else LONG
        crowded = []
        for assignment in self.assignments:
            if len(assignment.held) > 1:
                assignment.occupied = assignment.occupied or now - assignment.since > patience
                backlog = (len(assignment.held) - 1) * self.typical
                if assignment.occupied or (some_idle and backlog > 2 * patience):
                    crowded.append(assignment)
        return crowded

    def take_back(self, assignment: Assignment[T], claimed: int) -> list[T]:
        """Requeue, in order, all that it holds after the task with the serial `claimed`."""
        taken = []
        while assignment.held and assignment.held[-1].serial > claimed:
            taken.append(assignment.held.pop())
        assignment.quota += len(taken)
        self.queue.extendleft(taken)
        return taken
