"""The pools' scheduler against simulated workers, in any order of faults, with no process."""

import random
from collections import Counter, deque
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unstuck._core import pool_scheduler as core
from unstuck._core.events import Cause, Kill, Start, Stop, WorkerReady
from unstuck._core.pool_scheduler import PoolScheduler, Rules

TIMEOUT = 5.0


@dataclass(eq=False)
class Task:
    seconds: float = 1e-5
    is_picklable: bool = True
    is_large: bool = False
    outcome: str | None = None
    runs: int = 0
    deaths: int = 0
    serial: int = 0
    attempts: int = 0
    assignment: object = None

    def is_cancelled(self):
        return self.outcome == "cancelled"

    def end(self, outcome):
        assert self.outcome is None, "a task ended twice"
        self.outcome = outcome


class Worker:
    """Follows `_worker/tasks.py`, in steps between which the parent can act."""

    def __init__(self, id_, rules):
        self.id, self.rules = id_, rules
        self.inbox, self.outbox = deque(), deque()
        self.claimed = self.revoked = self.runs = 0  # The first two are the slot's fields.
        self.next = self.running = self.cause = self.stopped_at = None
        self.is_ready = self.is_killed = self.is_outgrown = False

    def step(self, outgrows=False):
        if self.cause:
            return
        if not self.is_ready:
            self.is_ready = True
            self.outbox.append(WorkerReady(self.id))
        elif task := self.running:
            if outgrows:
                self.is_outgrown = True
                self.outbox.append(core.Outgrown(self.id))
            self.outbox.append(core.Answered(self.id, 1, task.seconds, [task]))
            self.running = None
        elif task := self.next:
            self.next = None
            if self.claimed <= self.revoked:
                self.outbox.append(core.Declined(self.id, self.claimed))
            else:
                self.run(task)
        elif self.inbox and not (self.is_outgrown or self.is_killed):
            self.claimed, self.next = self.inbox.popleft()
        elif self.stopped_at is not None or self.is_killed:
            self.die()

    def run(self, task):
        assert not task.is_cancelled(), "a cancelled task ran"
        assert task.runs == task.deaths <= self.rules.retries, "a task ran too often"
        self.running, task.runs, self.runs = task, task.runs + 1, self.runs + 1
        assert self.runs <= (self.rules.max_tasks or self.runs), "a worker passed its quota"

    def die(self, cause=Cause.CRASH):
        if not self.cause:
            self.cause = cause
            if self.running:
                self.running.deaths += 1


class Simulation:
    """Stands in for `_pools/engine.py` and `_pools/processes.py`."""

    def __init__(self, size=1, rules=None, seed=0, scheduler=PoolScheduler):
        self.size, self.rules, self.random = size, rules or Rules(), random.Random(seed)
        self.scheduler = scheduler(size, self.rules)
        self.workers, self.gone, self.tasks, self.seen = {}, [], [], Counter()
        self.now, self.is_woken, self.is_closed, self.is_broken = 0.0, True, False, False

    # What the user does

    def submit(self, **traits):
        self.tasks.append(task := Task(**traits))
        self.scheduler.queue.append(task)
        self.is_woken |= self.scheduler.wants_tasks()
        return task

    def cancel(self, task):
        self.handle(core.Withdraw(task))
        if task.assignment is None and task.outcome is None:
            task.end("cancelled")
        self.is_woken = True

    def close(self):
        self.is_closed = self.is_woken = True

    def abort(self):
        self.handle(core.Abort())
        self.workers.clear()
        self.is_broken = self.is_closed = True
        while self.scheduler.queue:
            if not (task := self.scheduler.queue.popleft()).is_cancelled():
                task.end("broken")

    # The pool's thread

    def turn(self, most=1000):
        """Read up to `most` messages of each worker. A death comes after the last one."""
        for worker in list(self.workers.values()):
            self.read(worker, most)
            if worker.cause and not worker.outbox and not self.is_broken:
                self.gone.append(self.workers.pop(worker.id))
                was_running = worker.running is not None
                self.handle(
                    core.WorkerDied(worker.id, worker.cause, was_running, worker.is_killed, worker)
                )
        if self.is_closed:
            self.handle(core.Close())
        self.handle(core.Rebalance())
        self.handle(core.ShareOut())
        self.is_woken = False

    def read(self, worker, most):
        events = []
        while worker.outbox and len(events) < most and not self.is_broken:
            event, last = worker.outbox.popleft(), events[-1] if events else None
            if isinstance(event, core.Answered) and isinstance(last, core.Answered):
                sums = [old + new for old, new in zip(events.pop()[1:], event[1:], strict=True)]
                event = core.Answered(worker.id, *sums)
            events.append(event)
        for event in events:
            self.handle(event)

    def handle(self, event):
        self.seen[type(event).__name__] += 1
        for command in self.scheduler.handle(event, self.now):
            self.seen[getattr(command, "topic", type(command).__name__)] += 1
            worker = self.workers.get(getattr(command, "worker", None))
            match command:
                case Start():
                    self.workers[command.worker] = Worker(command.worker, self.rules)
                case core.Send():
                    self.send(worker, command.tasks)
                case core.Revoke():
                    self.revoke(worker, command.serial)
                case core.Examine():
                    self.examine(worker)
                case Stop():
                    worker.stopped_at = self.now
                case Kill():
                    self.race(worker)
                    worker.is_killed = True
                    self.race(worker)
                    worker.die()
                case core.Deliver():
                    assert command.tasks == command.detail, "a task got another's result"
                    for task in command.tasks:
                        task.end("result")
                case core.Fail():
                    self.fail(*command)
                case core.GiveUp():
                    assert not command.detail.is_ready
                    self.abort()

    def race(self, worker):
        for _ in range(self.random.choice([0, 0, 0, 0, 1, 2, 3])):
            worker.step()

    def send(self, worker, tasks):
        assert worker.is_ready and worker.stopped_at is None and not worker.is_killed
        for task in tasks:
            if task.assignment is None:
                assert task.is_cancelled()
            elif not task.is_picklable:
                task.end("unsendable")
                self.handle(core.Unsendable(worker.id))
            else:
                worker.inbox.append((task.serial, task))
                if task.is_large:
                    self.handle(core.Filled(worker.id))
                    break

    def revoke(self, worker, serial):
        self.race(worker)
        worker.revoked = serial
        self.race(worker)
        self.handle(core.Revoked(worker.id, worker.claimed))
        begun = [event.detail[0] for event in worker.outbox if isinstance(event, core.Answered)]
        begun += [worker.running] if worker.running else []
        assert all(task.assignment for task in begun), "a task was both taken back and run"

    def oldest_running(self, worker):
        held = self.scheduler.assignments[worker.id].held
        return worker.running if held and held[0] is worker.running else None

    def stall(self, worker, seconds):
        self.now += seconds
        if self.oldest_running(worker) and not worker.is_killed:
            self.handle(core.Running(worker.id, seconds))

    def examine(self, worker):
        task = self.oldest_running(worker)
        self.race(worker)
        if task and self.oldest_running(worker) is task:
            self.handle(core.StillRunning(worker.id, task, TimeoutError(task)))

    def fail(self, task, timeout, worker):
        if timeout:
            assert timeout.args[0] is task, "a task got another's timeout"
        else:
            assert not worker.is_killed, "a task died of another's timeout"
            assert task.deaths > self.rules.retries or worker.cause is Cause.DEADLOCK
        assert task is worker.running
        task.end("timeout" if timeout else "died")

    # Schedules

    def check(self):
        assignments = self.scheduler.assignments.values()
        known = [*self.scheduler.queue, *(task for each in assignments for task in each.held)]
        waiting = [task for task in known if not task.is_cancelled()]
        assert len(waiting) == len(set(waiting)), "a task is in two places"
        assert set(waiting) == {task for task in self.tasks if not task.outcome}, "a task is lost"
        counted = [
            worker
            for worker in self.workers.values()
            if worker.stopped_at is None or self.now - worker.stopped_at < core.SLOW_EXIT
        ]
        assert len(counted) <= self.size, "there are too many workers"

    def act(self):
        draw, choose = self.random.random(), self.random.choice
        worker = choose(list(self.workers.values())) if self.workers else None
        if draw < 0.12 and not self.is_closed:
            for _ in range(choose([1, 1, 3, 8])):
                traits = self.random.random()
                seconds = choose([1e-5, 1e-5, 1e-5, 1e-3, 0.1])
                self.submit(seconds=seconds, is_picklable=traits > 0.05, is_large=traits > 0.9)
        elif draw < 0.40 or not worker:
            self.turn(choose([1, 2, 1000]))
        elif draw < 0.80:
            for _ in range(choose([1, 2, 3, 9])):
                worker.step(outgrows=self.random.random() < 0.02)
        elif draw < 0.85 and self.tasks:
            self.cancel(choose(self.tasks[-8:]))
        elif draw < 0.88:
            self.stall(worker, choose([0.003, 0.03]))
        elif draw < 0.94:
            self.turn()
            if busy := [each for each in self.workers.values() if each.next or each.running]:
                worker = choose(busy)
                if worker.next:
                    worker.step()
                self.stall(worker, 2 * TIMEOUT)
        elif draw < 0.975:
            worker.die(choose([Cause.CRASH] * 4 + [Cause.OUT_OF_MEMORY, Cause.DEADLOCK]))
        elif draw < 0.99 and self.gone:
            late = choose(self.gone).id
            event = choose([core.Answered(late, 1, 0.0), core.Declined(late, 1), WorkerReady(late)])
            assert self.scheduler.handle(event, self.now) == []
        elif draw < 0.998:
            self.close()
        else:
            self.abort()

    def settle(self):
        """Go on without faults. As in the engine, a turn needs news, a wake-up or a timeout."""
        for _ in range(2000):
            for worker in self.workers.values():
                for _ in range(12):
                    worker.step()
            has_news = any(worker.outbox or worker.cause for worker in self.workers.values())
            if not (has_news or self.is_woken or self.scheduler.poll_timeout(self.now) is not None):
                return
            self.turn()
            self.check()
        raise AssertionError("the pool never comes to rest")

    def run(self, steps=80):
        for _ in range(steps):
            self.act()
            self.check()
        if self.random.random() < 0.5:
            self.settle()
            assert all(task.outcome for task in self.tasks), "the pool sleeps beside a task"
        self.close()
        self.settle()
        assert self.scheduler.is_finished() and not self.workers, "the pool never ends"
        assert all(task.outcome for task in self.tasks)
        return self


def simulate(seed, scheduler=PoolScheduler):
    choose = random.Random(-seed).choice
    rules = Rules(
        retries=choose([0, 0, 1, 2]),
        timeout=choose([None, TIMEOUT, TIMEOUT]),
        max_tasks=choose([None, None, 1, 3]),
        on_demand=choose([False, True]),
    )
    return Simulation(choose([1, 2, 3]), rules, seed, scheduler).run()


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_each_task_ends_once_in_any_schedule(first_seed):
    for seed in range(first_seed * 25, first_seed * 25 + 25):
        simulate(seed)


def test_the_schedules_reach_every_event_and_outcome():
    seen = Counter()
    for simulation in map(simulate, range(300)):
        seen += simulation.seen + Counter(task.outcome for task in simulation.tasks)
    assert seen.keys() >= {kind.__name__ for kind in core.Event.__args__}
    assert seen.keys() >= {"retry", "idle_death", "shrunk", "GiveUp", "Kill", "Stop"}
    assert seen.keys() >= {"result", "cancelled", "unsendable", "timeout", "died", "broken"}


class BlamesTheNextTask(PoolScheduler):
    """A fault that the pools once had: a task ends as it is killed, and the next is blamed."""

    def _on_overdue(self, assignment):
        return [core.Examine(assignment.worker)]

    def _on_death(self, assignment, event):
        if assignment.overdue and event.was_running:
            assignment.overdue = assignment.overdue._replace(task=assignment.held[0])
        return super()._on_death(assignment, event)


class TakesBackAClaimedTask(PoolScheduler):
    """It overlooks that the worker may have moved on from the oldest task that it holds."""

    def _take_back(self, assignment, claimed):
        oldest = assignment.held[0].serial if assignment.held else 0
        super()._take_back(assignment, min(claimed, oldest))


class SleepsWhenDrained(PoolScheduler):
    """It waits for a worker's word, though the last task was cancelled and none will come."""

    def poll_timeout(self, now):
        return None if self._is_drained() else super().poll_timeout(now)


@pytest.mark.parametrize(
    ("faulty", "complaint"),
    [
        (BlamesTheNextTask, "got another's timeout"),
        (TakesBackAClaimedTask, "both taken back and run"),
        (SleepsWhenDrained, "never ends"),
    ],
)
def test_the_simulation_catches_a_race(faulty, complaint):
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(2500):
            simulate(seed, faulty)


# Single decisions


def warmed_up(size, **rules):
    """A pool that has seen short tasks, and so sends many ahead."""
    pool = Simulation(size, Rules(**rules))
    pool.race = lambda worker: None
    for _ in range(20):
        pool.submit()
    pool.settle()
    return pool


def begin(pool, task):
    pool.turn()
    worker = pool.workers[task.assignment.worker]
    while worker.running is not task:
        worker.step()
    return worker


def test_a_short_task_does_not_wait_behind_a_long_one():
    pool = warmed_up(2)
    long, *short = [pool.submit() for _ in range(50)]
    busy = begin(pool, long)
    assert busy.inbox
    busy.step = lambda: None
    pool.stall(busy, 2 * core.LONG)
    pool.settle()
    assert [task.outcome for task in (long, *short)] == [None] + ["result"] * 49


def test_a_task_that_was_sent_ahead_can_be_cancelled_until_it_starts():
    pool = warmed_up(1)
    running, behind = pool.submit(), pool.submit()
    assert begin(pool, running).inbox
    pool.cancel(running)
    pool.cancel(behind)
    pool.settle()
    assert (running.outcome, behind.outcome, behind.runs) == ("result", "cancelled", 0)


@pytest.mark.parametrize(
    ("cause", "runs"), [(Cause.CRASH, 3), (Cause.OUT_OF_MEMORY, 3), (Cause.DEADLOCK, 1)]
)
def test_retries_are_for_bad_luck_only(cause, runs):
    pool = warmed_up(1, retries=2)
    task = pool.submit()
    while not task.outcome:
        begin(pool, task).die(cause)
        pool.turn()
        for worker in pool.workers.values():
            worker.step()
    assert (task.outcome, task.runs) == ("died", runs)


def test_a_timeout_ends_its_task_alone_and_is_not_retried():
    pool = warmed_up(1, retries=2, timeout=TIMEOUT)
    stuck, later = pool.submit(), pool.submit()
    worker = begin(pool, stuck)
    pool.stall(worker, TIMEOUT - 1)
    assert not worker.is_killed
    pool.stall(worker, TIMEOUT + 1)
    pool.settle()
    assert (stuck.outcome, stuck.runs, later.outcome) == ("timeout", 1, "result")


def test_a_worker_is_replaced_when_it_has_used_its_whole_quota():
    pool = warmed_up(1, max_tasks=4)
    assert [worker.runs for worker in pool.gone] == [4] * 5


@pytest.mark.parametrize(("on_demand", "counts"), [(False, [3, 3, 3]), (True, [0, 1, 3])])
def test_workers_start_at_once_or_on_demand(on_demand, counts):
    pool = Simulation(3, Rules(on_demand=on_demand))
    for tasks, count in zip([0, 1, 9], counts, strict=True):
        for _ in range(tasks):
            pool.submit()
        pool.turn()
        assert len(pool.workers) == count


def test_a_worker_that_dies_while_idle_is_replaced_only_when_there_is_work():
    pool = warmed_up(1)
    next(iter(pool.workers.values())).die()
    pool.settle()
    assert not pool.workers
    task = pool.submit()
    pool.settle()
    assert task.outcome == "result"


@pytest.mark.parametrize(
    ("cause", "starts"), [(Cause.START_ERROR, 1), (Cause.CRASH, 6), (Cause.MEMORY_ERROR, 2)]
)
def test_workers_that_cannot_start_break_the_pool(cause, starts):
    pool = Simulation(2, Rules(on_demand=True))
    task = pool.submit()
    while not pool.is_broken:
        for worker in pool.workers.values():
            worker.die(cause)
        pool.turn()
    assert (task.outcome, pool.seen["Start"]) == ("broken", starts)
