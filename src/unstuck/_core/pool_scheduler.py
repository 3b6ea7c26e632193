"""Decides when a pool starts or rouses a worker, and how each task ends.

Tasks go from the `queue` into a ring that all workers share, where they are `posted`. A worker that
is free takes the oldest by itself, and then holds it. So tasks start in the order of submission, as
with stock's one queue, and a short task costs no round trip.

`_pools/processes.py` turns pipes and deaths into these events, and carries out the commands. A
`detail` is the back end's own, and is only handed back to it.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Protocol

from unstuck._core.events import Cause, Kill, Start, Stop, WorkerId, WorkerReady
from unstuck._core.lifecycle import Decision, Lifecycle, Policy, State

_UNTIL_TAKEN = 0.01  # seconds between looks at the ring, while a free worker has yet to take a task
RECALLED = -1  # in the place of a task's taker
SLOW_EXIT = 1.0  # seconds. A worker that takes longer to exit is replaced before it has gone.
_START_ATTEMPTS = 3  # for each worker


class Task(Protocol):
    number: int  # its place in the order of submission
    serial: int  # its place in the ring; 0 while it is in the queue
    attempts: int  # how many workers have died on it

    def is_cancelled(self) -> bool: ...


class ShareOut:
    """Start and rouse the workers that are needed, and stop them at the end."""


class Close:
    """No more tasks will come."""


class Abort:
    """Forget every worker, and put its tasks in the queue for the back end to fail."""


class Taken(NamedTuple):
    """The oldest posted tasks have left the ring, each for the worker of that generation.

    This comes before any answer to them, and before the death of a worker that took one.
    """

    generations: list[int]  # or RECALLED


class Answered(NamedTuple):
    """The worker has ended so many of its oldest tasks."""

    worker: WorkerId
    tasks: int
    detail: Any = None


class Outgrown(NamedTuple):
    """The worker has passed `max_memory`, and starts no other task."""

    worker: WorkerId


class Running(NamedTuple):
    """The worker has been on its oldest task, or on one item of it, for so long."""

    worker: WorkerId
    seconds: float


class StillRunning(NamedTuple):
    """The task has not moved on during an Examine, and its worker will take no other."""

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


WorkerEvent = WorkerReady | Answered | Outgrown | Running | StillRunning | WorkerDied
Event = ShareOut | Close | Abort | Taken | WorkerEvent


class Rouse(NamedTuple):
    """Have the worker look at the ring. One that finds it empty sleeps until it is roused."""

    worker: WorkerId


class Recall:
    """Take all posted tasks back, and answer at once with Taken."""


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


Command = Start | Rouse | Recall | Examine | Stop | Kill | Deliver | Fail | Notify | GiveUp


class Rules(NamedTuple):
    retries: int = 0
    timeout: float | None = None
    max_tasks: int | None = None  # for each worker
    on_demand: bool = False  # whether a worker is started only when a task finds none free


class Assignment:
    """One worker's share of the work."""

    def __init__(self, worker: WorkerId, quota: int | None) -> None:
        self.worker = worker
        self.held: deque[Any] = deque()  # tasks taken and not yet answered, in order
        self.quota: float = quota or math.inf  # tasks that it may still answer
        self.is_open = False  # to more tasks
        self.latest = 0  # the serial of the latest task that it has answered
        self.roused_for = 0  # the newest serial when it was roused, if it has not answered since
        self.stopped_at: float | None = None
        self.overdue: StillRunning | None = None  # why it was killed


class PoolScheduler:
    def __init__(self, size: int, rules: Rules) -> None:
        self._rules = rules
        self.lifecycle = Lifecycle(size, Policy(rules.retries, _START_ATTEMPTS * size - 1))
        # Any thread submits by appending here. An event for each task would cost too much.
        self.queue: deque[Any] = deque()
        # The back end moves tasks here from the queue's front, and gives each its serial.
        self.posted: deque[Any] = deque()
        self.assignments: dict[WorkerId, Assignment] = {}
        self._held_by: dict[int, deque[Any]] = {}  # by generation
        self._is_closed = self._starts_lazily = False

    def handle(self, event: Event, now: float) -> list[Command]:
        if isinstance(event, ShareOut):
            return self._start_workers(now) + self._rouse() + self._wind_down(now)
        if isinstance(event, Taken):
            self._on_taken(event.generations)
        elif isinstance(event, Close):
            self._is_closed = True
        elif isinstance(event, Abort):
            self._abort()
        elif self.lifecycle.counts(event.worker):
            return self._on_worker_event(self.assignments[event.worker], event, now)
        return []

    def is_finished(self) -> bool:
        return self._is_closed and not (self.assignments or self.queue or self.posted)

    def free_workers(self) -> list[Assignment]:
        return [each for each in self.assignments.values() if each.is_open and not each.held]

    def may_grow(self) -> bool:
        """Whether a new task could cause a worker to start."""
        return sum(a.stopped_at is None for a in self.assignments.values()) < self.lifecycle.size

    def poll_timeout(self, now: float) -> float | None:
        """Seconds until another turn is due even if no worker speaks."""
        if self.queue and self._needs_worker(now):
            return 0
        return _UNTIL_TAKEN if self.posted and self.free_workers() else None

    def _on_worker_event(
        self, assignment: Assignment, event: WorkerEvent, now: float
    ) -> list[Command]:
        match event:
            case Answered():
                return self._on_answers(assignment, event, now)
            case WorkerReady():
                self.lifecycle.note_ready(event.worker)
                assignment.is_open = assignment.stopped_at is None
            case Outgrown():
                return self._stop(assignment, now)
            case Running() if event.seconds > (self._rules.timeout or math.inf):
                return [Examine(event.worker)]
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
            free = sum(a.stopped_at is None and not a.held for a in present)
            return len(self.queue) + len(self.posted) > free
        return True

    def _start_workers(self, now: float) -> list[Command]:
        commands: list[Command] = []
        while self._needs_worker(now):
            # Any worker can replace any other, so all are generations of one number. Failed starts
            # are thereby counted for the pool as a whole.
            worker = self.lifecycle.start(0)
            self.assignments[worker] = Assignment(worker, self._rules.max_tasks)
            self._held_by[worker.generation] = self.assignments[worker].held
            commands.append(Start(worker))
        return commands

    def _stop(self, assignment: Assignment, now: float) -> list[Command]:
        """It stays on record until its death, because an exit can hang too."""
        if assignment.stopped_at is not None:
            return []
        assignment.stopped_at, assignment.is_open = now, False
        return [Stop(assignment.worker)]

    def _is_drained(self) -> bool:
        return self._is_closed and not (self.queue or self.posted or any(self._held_by.values()))

    def _wind_down(self, now: float) -> list[Command]:
        if not self._is_drained():
            return []
        return [stop for a in self.assignments.values() for stop in self._stop(a, now)]

    def _abort(self) -> None:
        """The tasks keep their serials: they may have started, so no cancel must succeed."""
        self._is_closed = True
        for tasks in (self.posted, *self._held_by.values()):
            self.queue.extendleft(reversed(tasks))
            tasks.clear()
        for worker in self.assignments:
            self.lifecycle.let_go(worker)
        self.assignments.clear()
        self._held_by.clear()

    # The way of a task

    def _rouse(self) -> list[Command]:
        """Free workers take turns. If one does not come, the next turn rouses another."""
        if not self.posted:
            return []
        newest = self.posted[-1].serial
        asleep = [each for each in self.free_workers() if each.roused_for < newest]
        chosen = sorted(asleep, key=lambda each: each.latest)[: len(self.posted)]
        for assignment in chosen:
            assignment.roused_for = newest
        return [Rouse(assignment.worker) for assignment in chosen]

    def _on_taken(self, generations: list[int]) -> None:
        recalled: deque[Task] = deque()
        for generation in generations:
            holder = recalled if generation == RECALLED else self._held_by[generation]
            holder.append(self.posted.popleft())
        if recalled:
            self._requeue(recalled)

    def _on_answers(self, assignment: Assignment, event: Answered, now: float) -> list[Command]:
        delivery = Deliver([assignment.held.popleft() for _ in range(event.tasks)], event.detail)
        assignment.latest, assignment.roused_for = delivery.tasks[-1].serial, 0
        assignment.quota -= event.tasks
        self._starts_lazily = False
        return [delivery, *self._stop(assignment, now)] if assignment.quota <= 0 else [delivery]

    def _requeue(self, tasks: Iterable[Task]) -> None:
        """Put tasks back among the others, in the order of submission."""
        queue, front = self.queue, [task for task in tasks if not task.is_cancelled()]
        newest = max((task.number for task in front), default=-1)
        while queue and queue[0].number < newest:
            front.append(queue.popleft())
        for task in sorted(front, key=lambda task: task.number, reverse=True):
            task.serial = 0
            queue.appendleft(task)

    def _on_death(self, assignment: Assignment, event: WorkerDied) -> list[Command]:
        worker, cause, timeout = event.worker, event.cause, None
        del self.assignments[worker], self._held_by[worker.generation]
        task = assignment.held.popleft() if event.was_running else None
        again, commands = list(assignment.held), list[Command]()
        was_ready = self.lifecycle.workers[worker] is State.READY
        if task is not None:
            task.attempts += 1
            if assignment.overdue and assignment.overdue.task is task:
                cause, timeout = Cause.TIMEOUT, assignment.overdue.error
        elif was_ready and (event.was_ended or assignment.stopped_at is not None):
            self.lifecycle.let_go(worker)
        match self.lifecycle.on_death(worker, cause, 0 if task is None else task.attempts):
            case Decision.GIVE_UP:
                commands.append(GiveUp(event.detail))
            case Decision.SHRINK:
                commands.append(Notify("shrunk", event.detail))
            case Decision.FAIL_WORK:
                commands.append(Fail(task, timeout, event.detail))
            case Decision.RETRY if task is not None:
                again.append(task)
                commands.append(Notify("retry", event.detail))
            case Decision.RETRY if was_ready:
                # Workers that keep dying while idle would otherwise be replaced for ever.
                self._starts_lazily = True
                commands.append(Notify("idle_death", event.detail))
        self._requeue(again)
        # What is run again is older than all that waits in the ring.
        return [Recall(), *commands] if again else commands
