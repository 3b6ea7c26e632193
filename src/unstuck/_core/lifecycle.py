"""A worker's life, and what follows its death: retry, replace, shrink or give up.

Every scheduler asks here, so that each rule is written once. How work is done again, by a resend or
by a replay, is the scheduler's own business.
"""

from __future__ import annotations

import enum
import math
from collections import Counter
from dataclasses import dataclass

from unstuck._core.events import Cause, WorkerId


class Decision(enum.Enum):
    FORGET = enum.auto()  # the worker had been let go, so its end changes nothing
    RETRY = enum.auto()  # replace it, and do again whatever it was doing
    FAIL_WORK = enum.auto()  # its task or item fails, and the job may go on without that
    SHRINK = enum.auto()  # go on with one process fewer
    GIVE_UP = enum.auto()  # the whole job fails


class State(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()


@dataclass(frozen=True)
class Policy:
    retries: int  # how often one piece of work is done again
    start_retries: int  # how often a worker is started again that dies before it is ready
    deaths_without_progress: float = math.inf  # of one worker's generations, wherever they fall
    shrinks_while_running: bool = False  # at the second kill for memory
    shrinks_at_start: bool = True  # when a worker lacks the memory to start


def after_lost_work(cause: Cause, deaths: int, retries: int) -> Decision:
    """`deaths` counts the workers that have died on this piece of work, the latest included."""
    # Work that hung once would only hang again, at the price of another wait.
    is_bad_luck = cause in (Cause.CRASH, Cause.OUT_OF_MEMORY)
    return Decision.RETRY if is_bad_luck and deaths <= retries else Decision.FAIL_WORK


class Lifecycle:
    """Knows which workers count, and how often they have died. `size` is how many may run."""

    def __init__(self, size: int, policy: Policy) -> None:
        self.size, self.policy = size, policy
        self.workers: dict[WorkerId, State] = {}
        self.memory_kills = 0
        self._generations: Counter[int] = Counter()
        self._bad_starts: Counter[int] = Counter()
        self._deaths: Counter[int] = Counter()
        self._has_been_ready: set[int] = set()

    def start(self, number: int) -> WorkerId:
        self._generations[number] += 1
        worker = WorkerId(number, self._generations[number])
        self.workers[worker] = State.STARTING
        return worker

    def counts(self, worker: WorkerId) -> bool:
        """Whatever a worker says after this has become false must be ignored."""
        return worker in self.workers

    def note_ready(self, worker: WorkerId) -> None:
        if worker in self.workers:
            self.workers[worker] = State.READY
            self._has_been_ready.add(worker.number)
            self._bad_starts.pop(worker.number, None)

    def note_progress(self, worker: WorkerId) -> None:
        if self._deaths:
            self._deaths.pop(worker.number, None)

    def let_go(self, worker: WorkerId) -> None:
        """Call when it is stopped or killed with nothing more expected of it."""
        self.workers.pop(worker, None)

    def on_death(self, worker: WorkerId, cause: Cause, deaths: int = 0) -> Decision:
        """`deaths` is as for after_lost_work(), and 0 if the worker was starting or idle."""
        state = self.workers.pop(worker, None)
        if state is None:
            return Decision.FORGET
        if cause in (Cause.OUT_OF_MEMORY, Cause.MEMORY_ERROR) and self._should_shrink(state):
            self.size -= 1
            return Decision.SHRINK
        self._deaths[worker.number] += 1
        is_hopeless = self._deaths[worker.number] > self.policy.deaths_without_progress
        if state is State.STARTING:
            return self._after_bad_start(worker.number, cause, is_hopeless)
        if deaths:
            retries = 0 if is_hopeless else self.policy.retries
            return after_lost_work(cause, deaths, retries)
        return Decision.GIVE_UP if is_hopeless else Decision.RETRY

    def _should_shrink(self, state: State) -> bool:
        if state is State.STARTING:
            return self.policy.shrinks_at_start and self.size > 1
        self.memory_kills += 1
        return self.policy.shrinks_while_running and self.memory_kills > 1 and self.size > 1

    def _after_bad_start(self, number: int, cause: Cause, is_hopeless: bool) -> Decision:
        self._bad_starts[number] += 1
        # Once a predecessor has started well, such a death is bad luck like any other.
        is_bounded = self.policy.deaths_without_progress < math.inf
        if not (is_bounded and number in self._has_been_ready):
            is_hopeless = self._bad_starts[number] > self.policy.start_retries
        would_repeat = cause in (Cause.START_ERROR, Cause.MEMORY_ERROR, Cause.DEADLOCK)
        return Decision.GIVE_UP if is_hopeless or would_repeat else Decision.RETRY
