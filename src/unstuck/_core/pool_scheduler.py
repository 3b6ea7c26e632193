"""Decides when a pool starts a worker, which worker gets which task, and how each task ends.

Short tasks are sent ahead in bulk, since a round trip for each would cost more than the task. What
a worker has not started can be taken back, so a short task never has to wait behind a long one.

`_pools/processes.py` turns pipes and deaths into these events, and carries out the commands. A
`detail` is the back end's own, and is only handed back to it.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Protocol

from unstuck._core.events import Cause, Kill, Start, Stop, WorkerId, WorkerReady
from unstuck._core.lifecycle import Decision, Lifecycle, Policy, State

_AHEAD = 0.012  # seconds of work to send ahead; the parent's threads swap the GIL every 5 ms
_DEEPEST = 1024
LONG = 0.02  # seconds. What waits behind a task this long goes back to the queue.
_LONG_BESIDE_IDLE = 0.002
SLOW_EXIT = 1.0  # seconds. A worker that takes longer to exit is replaced before it has gone.
_START_ATTEMPTS = 3  # for each worker


class Task(Protocol):
    serial: int  # among the tasks sent to its worker
    attempts: int  # how many workers have died on it
    assignment: Assignment | None  # None while it is in the queue

    def is_cancelled(self) -> bool: ...


class Rebalance:
    """Take back what waits behind long tasks. Each turn has one, before its ShareOut."""


class ShareOut:
    """Start the workers that are needed, hand out tasks, and stop the workers at the end."""


class Close:
    """No more tasks will come."""


class Abort:
    """Forget every worker, and put its tasks in the queue for the back end to fail."""


class Withdraw(NamedTuple):
    """The task may be cancelled if, after the commands, it has no assignment."""

    task: Task


class Answered(NamedTuple):
    """The worker has ended so many of its oldest tasks, which took `seconds` in all."""

    worker: WorkerId
    tasks: int
    seconds: float
    detail: Any = None


class Declined(NamedTuple):
    """The worker came to this task after a Revoke, and has passed over it."""

    worker: WorkerId
    serial: int


class Revoked(NamedTuple):
    """The worker will start nothing that it holds after the serial `claimed`."""

    worker: WorkerId
    claimed: int


class Unsendable(NamedTuple):
    """The task that was just drawn from a Send cannot be pickled, and the back end fails it."""

    worker: WorkerId


class Filled(NamedTuple):
    """The worker holds so many bytes that more would only take memory."""

    worker: WorkerId


class Outgrown(NamedTuple):
    """The worker has passed `max_memory`, and starts no other task."""

    worker: WorkerId


class Running(NamedTuple):
    """The worker has been on its oldest task, or on one item of it, for so long."""

    worker: WorkerId
    seconds: float


class StillRunning(NamedTuple):
    """The task has not moved on during an Examine."""

    worker: WorkerId
    task: Task
    error: BaseException


class WorkerDied(NamedTuple):
    """This comes after all that the worker had sent."""

    worker: WorkerId
    cause: Cause
    was_running: bool = False  # whether it had begun its oldest task
    was_ended: bool = False  # on purpose, by us or by the user
    detail: Any = None


WorkerEvent = (
    WorkerReady
    | Answered
    | Declined
    | Revoked
    | Unsendable
    | Filled
    | Outgrown
    | Running
    | StillRunning
    | WorkerDied
)
Event = Rebalance | ShareOut | Close | Abort | Withdraw | WorkerEvent


class Send(NamedTuple):
    """A task is assigned as it is drawn, so the back end may stop early, as at a large one.

    One that comes without an assignment has been cancelled, and is only to be dropped.
    """

    worker: WorkerId
    tasks: Iterator[Any]


class Revoke(NamedTuple):
    """Forbid the worker to start any task up to `serial`, and answer at once with Revoked."""

    worker: WorkerId
    serial: int


class Examine(NamedTuple):
    """Read the stack of an overdue task, and answer with StillRunning unless it moves on."""

    worker: WorkerId


class Deliver(NamedTuple):
    tasks: list[Any]
    detail: Any


class Fail(NamedTuple):
    """The task ends with its worker's death, or with `timeout` if it was killed for that."""

    task: Any
    timeout: BaseException | None
    detail: Any


class Notify(NamedTuple):
    topic: Literal["retry", "idle_death", "shrunk"]
    detail: Any


class GiveUp(NamedTuple):
    detail: Any


Command = Start | Send | Revoke | Examine | Stop | Kill | Deliver | Fail | Notify | GiveUp


class Rules(NamedTuple):
    retries: int = 0
    timeout: float | None = None
    max_tasks: int | None = None  # for each worker
    on_demand: bool = False  # whether a worker is started only when a task finds none free


class Assignment:
    """One worker's share of the work."""

    def __init__(self, worker: WorkerId, quota: int | None) -> None:
        self.worker = worker
        self.held: deque[Any] = deque()  # tasks sent and not yet answered, in order
        self.sent = 0  # the latest serial
        self.quota: float = quota or math.inf  # tasks that it may still be sent
        self.is_open = False  # to more tasks
        self.since = 0.0  # when its oldest task got to the front
        self.is_occupied = False  # by a task that has proved long
        self.is_full = False
        self.stopped_at: float | None = None
        self.overdue: StillRunning | None = None  # why it was killed


class PoolScheduler:
    def __init__(self, size: int, rules: Rules) -> None:
        self._rules = rules
        self.lifecycle = Lifecycle(size, Policy(rules.retries, _START_ATTEMPTS * size - 1))
        # Any thread submits by appending here. An event for each task would cost too much.
        self.queue: deque[Any] = deque()
        self.assignments: dict[WorkerId, Assignment] = {}
        self._typical = math.inf  # seconds that a task takes
        self._depth = 1  # tasks that a worker may hold
        self._is_closed = self._starts_lazily = False

    def handle(self, event: Event, now: float) -> list[Command]:
        if isinstance(event, Rebalance):
            return self._rebalance(now)
        if isinstance(event, ShareOut):
            return self._start_workers(now) + self._share_out(now) + self._wind_down(now)
        if isinstance(event, Withdraw):
            holder = event.task.assignment
            return self._revoke(holder) if holder else []
        if isinstance(event, Close):
            self._is_closed = True
        elif isinstance(event, Abort):
            self._abort()
        elif self.lifecycle.counts(event.worker):
            return self._on_worker_event(self.assignments[event.worker], event, now)
        return []

    def is_finished(self) -> bool:
        return self._is_closed and not self.assignments and not self.queue

    def wants_tasks(self) -> bool:
        """Whether a new task could be sent, or could cause a worker to start."""
        staying = [a for a in self.assignments.values() if a.stopped_at is None]
        return len(staying) < self.lifecycle.size or any(map(self._room, staying))

    def poll_timeout(self, now: float) -> float | None:
        """Seconds until another turn is due even if no worker speaks."""
        assignments = self.assignments.values()
        if self.queue and (any(map(self._room, assignments)) or self._needs_worker(now)):
            return 0
        # The last tasks of a closed pool may have ended without a worker, which then says nothing.
        if self._is_drained() and any(a.stopped_at is None for a in assignments):
            return 0
        if any(len(assignment.held) > 1 for assignment in assignments):
            some_idle = any(a.is_open and not a.held for a in assignments)
            return _LONG_BESIDE_IDLE if some_idle else LONG / 2
        return None

    def _on_worker_event(
        self, assignment: Assignment, event: WorkerEvent, now: float
    ) -> list[Command]:
        held = assignment.held
        match event:
            case Answered():
                return self._on_answers(assignment, event, now)
            case Declined() if held and held[0].serial == event.serial:
                self._requeue(assignment, held.popleft())
            case Revoked():
                self._take_back(assignment, event.claimed)
            case Filled():
                assignment.is_full = True
            case Unsendable():
                held.pop().assignment = None
                assignment.quota += 1
            case WorkerReady():
                self.lifecycle.note_ready(event.worker)
                assignment.is_open = assignment.stopped_at is None
            case Outgrown():
                return self._revoke(assignment) + self._stop(assignment, now)
            case Running() if event.seconds > (self._rules.timeout or math.inf):
                return self._on_overdue(assignment)
            case StillRunning():
                assignment.overdue, assignment.is_open = event, False
                return [Kill(event.worker)]
            case WorkerDied():
                return self._on_death(assignment, event)
        return []

    # Starting and stopping workers

    def _needs_worker(self, now: float) -> bool:
        # A worker that is on its way out counts, since the size may be a cap on memory.
        present = [
            assignment
            for assignment in self.assignments.values()
            if assignment.stopped_at is None or now - assignment.stopped_at < SLOW_EXIT
        ]
        if len(present) >= self.lifecycle.size:
            return False
        if self._rules.on_demand or self._starts_lazily or self._is_closed:
            return len(self.queue) > sum(a.stopped_at is None and not a.held for a in present)
        return True

    def _start_workers(self, now: float) -> list[Command]:
        commands: list[Command] = []
        while self._needs_worker(now):
            # Any worker can replace any other, so all are generations of one number. Failed starts
            # are thereby counted for the pool as a whole.
            worker = self.lifecycle.start(0)
            self.assignments[worker] = Assignment(worker, self._rules.max_tasks)
            commands.append(Start(worker))
        return commands

    def _stop(self, assignment: Assignment, now: float) -> list[Command]:
        """It stays on record until its death, because an exit can hang too."""
        if assignment.stopped_at is not None:
            return []
        assignment.stopped_at, assignment.is_open = now, False
        return [Stop(assignment.worker)]

    def _is_drained(self) -> bool:
        assignments = self.assignments.values()
        return self._is_closed and not self.queue and not any(a.held for a in assignments)

    def _wind_down(self, now: float) -> list[Command]:
        if not self._is_drained():
            return []
        return [stop for a in self.assignments.values() for stop in self._stop(a, now)]

    def _abort(self) -> None:
        self._is_closed = True
        while self.assignments:
            worker, assignment = self.assignments.popitem()
            self.lifecycle.let_go(worker)
            # They keep their assignment: they may have started, so no cancel must succeed.
            self.queue.extendleft(reversed(assignment.held))
            assignment.held.clear()

    # Handing out tasks

    def _room(self, assignment: Assignment) -> int:
        if not assignment.is_open:
            return 0
        depth = 1 if assignment.is_occupied or assignment.is_full else self._depth
        return max(0, int(min(depth - len(assignment.held), assignment.quota)))

    def _share_out(self, now: float) -> list[Command]:
        """The emptiest worker is served first, and none gets more than an even share."""
        commands: list[Command] = []
        left = len(self.queue)
        if left and (takers := list(filter(self._room, self.assignments.values()))):
            share = math.ceil((left + sum([len(taker.held) for taker in takers])) / len(takers))
            for taker in sorted(takers, key=lambda taker: len(taker.held)):
                if (count := min(self._room(taker), share - len(taker.held), left)) > 0:
                    left -= count
                    commands.append(Send(taker.worker, self._draw(taker, count, now)))
        return commands

    def _draw(self, assignment: Assignment, count: int, now: float) -> Iterator[Task]:
        queue, held = self.queue, assignment.held
        if not held:
            assignment.since = now
        for _ in range(count):
            task = queue.popleft()
            if not task.is_cancelled():
                assignment.sent = task.serial = assignment.sent + 1
                assignment.quota -= 1
                task.assignment = assignment
                held.append(task)
            yield task

    def _on_answers(self, assignment: Assignment, event: Answered, now: float) -> list[Command]:
        held, count = assignment.held, event.tasks
        delivery = Deliver([held.popleft() for _ in range(count)], event.detail)
        assignment.since, assignment.is_occupied, assignment.is_full = now, False, False
        self._starts_lazily = False
        # The estimate rises at once and falls slowly, since sending too much ahead costs more.
        typical = event.seconds / count
        if typical < self._typical < math.inf:
            typical += (min(self._typical, 2 * LONG) - typical) * 0.6**count
        self._typical = typical
        self._depth = 1 if typical > LONG else min(_DEEPEST, 2 + int(_AHEAD / (typical + 1e-6)))
        if assignment.quota <= 0 and not held:
            return [delivery, *self._stop(assignment, now)]
        return [delivery]

    # Taking tasks back

    def _rebalance(self, now: float) -> list[Command]:
        commands: list[Command] = []
        assignments = self.assignments.values()
        if crowded := [assignment for assignment in assignments if len(assignment.held) > 1]:
            some_idle = not self.queue and any(not a.held and self._room(a) for a in assignments)
            patience = _LONG_BESIDE_IDLE if some_idle else LONG
            for assignment in crowded:
                assignment.is_occupied |= now - assignment.since > patience
                backlog = (len(assignment.held) - 1) * self._typical
                if assignment.is_occupied or (some_idle and backlog > 2 * patience):
                    commands += self._revoke(assignment)
        return commands

    def _revoke(self, assignment: Assignment) -> list[Command]:
        return [Revoke(assignment.worker, assignment.sent)] if assignment.held else []

    def _take_back(self, assignment: Assignment, claimed: int) -> None:
        while assignment.held and assignment.held[-1].serial > claimed:
            self._requeue(assignment, assignment.held.pop())

    def _requeue(self, assignment: Assignment, task: Task) -> None:
        task.assignment = None
        assignment.quota += 1
        self.queue.appendleft(task)

    # Timeouts and deaths

    def _on_overdue(self, assignment: Assignment) -> list[Command]:
        # The task may end just before the kill. The Revoke keeps the next from starting then.
        return [*self._revoke(assignment), Examine(assignment.worker)]

    def _on_death(self, assignment: Assignment, event: WorkerDied) -> list[Command]:
        worker, cause, timeout = event.worker, event.cause, None
        del self.assignments[worker]
        task = assignment.held.popleft() if event.was_running else None
        self._take_back(assignment, 0)
        was_ready = self.lifecycle.workers[worker] is State.READY
        if task is not None:
            task.attempts += 1
            if assignment.overdue and assignment.overdue.task is task:
                cause, timeout = Cause.TIMEOUT, assignment.overdue.error
        elif was_ready and (event.was_ended or assignment.stopped_at is not None):
            self.lifecycle.let_go(worker)
        match self.lifecycle.on_death(worker, cause, 0 if task is None else task.attempts):
            case Decision.GIVE_UP:
                return [GiveUp(event.detail)]
            case Decision.SHRINK:
                return [Notify("shrunk", event.detail)]
            case Decision.FAIL_WORK:
                return [Fail(task, timeout, event.detail)]
            case Decision.RETRY if task is not None:
                self._requeue(assignment, task)
                return [Notify("retry", event.detail)]
            case Decision.RETRY if was_ready:
                # Workers that keep dying while idle would otherwise be replaced for ever.
                self._starts_lazily = True
                return [Notify("idle_death", event.detail)]
        return []
