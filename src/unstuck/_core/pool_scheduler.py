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


class Seat(Generic[T]):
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
        self.seats: list[Seat[T]] = []
        self.typical = math.inf  # seconds that a task takes

    @property
    def depth(self) -> int:
        return 1 if self.typical > LONG else min(_DEEPEST, 2 + int(_AHEAD / (self.typical + 1e-6)))

    def room(self, seat: Seat[T]) -> int:
        depth = 1 if seat.occupied or seat.full else self.depth
        return int(min(depth - len(seat.held), seat.quota)) if seat.open else 0

    def offers(self) -> Iterator[tuple[Seat[T], int]]:
        """How many tasks to send to each seat: the emptiest first, and none more than its share."""
        seats = sorted((s for s in self.seats if self.room(s) > 0), key=lambda s: len(s.held))
        share = -(
            -(len(self.queue) + sum([len(seat.held) for seat in seats])) // max(1, len(seats))
        )
        for seat in seats:
            if (count := min(self.room(seat), share - len(seat.held), len(self.queue))) > 0:
                yield seat, count

    def give(self, seat: Seat[T], task: T, now: float) -> None:
        if not seat.held:
            seat.since = now
        seat.sent = task.serial = seat.sent + 1
        seat.quota -= 1
        seat.held.append(task)

    def measured(self, seat: Seat[T], count: int, seconds: float, now: float) -> None:
        """The seat has answered `count` tasks, which took `seconds`."""
        seat.since, seat.occupied, seat.full = now, False, False
        mean = seconds / count
        # Quick to believe that tasks have become long, slow to believe the opposite.
        known = mean < self.typical < math.inf
        self.typical = mean + (min(self.typical, 2 * LONG) - mean) * 0.6**count if known else mean

    def crowded(self, now: float) -> list[Seat[T]]:
        """The seats whose unstarted tasks should be taken back."""
        some_idle = not self.queue and any(self.room(s) > 0 and not s.held for s in self.seats)
        patience = LONG_BESIDE_IDLE if some_idle else LONG
        crowded = []
        for seat in self.seats:
            if len(seat.held) > 1:
                seat.occupied = seat.occupied or now - seat.since > patience
                backlog = (len(seat.held) - 1) * self.typical
                if seat.occupied or (some_idle and backlog > 2 * patience):
                    crowded.append(seat)
        return crowded

    def take_back(self, seat: Seat[T], claimed: int) -> list[T]:
        """Requeue, in order, all that it holds after the task with the serial `claimed`."""
        taken = []
        while seat.held and seat.held[-1].serial > claimed:
            taken.append(seat.held.pop())
        seat.quota += len(taken)
        self.queue.extendleft(taken)
        return taken
