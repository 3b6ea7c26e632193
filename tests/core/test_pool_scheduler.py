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
ROOM = 6  # tasks in the ring


@dataclass(eq=False)
class Task:
    number: int
    is_picklable: bool = True
    outcome: str | None = None
    runs: int = 0
    deaths: int = 0
    serial: int = 0
    attempts: int = 0

    def is_cancelled(self):
        return self.outcome == "cancelled"

    def end(self, outcome):
        assert self.outcome is None, "a task ended twice"
        self.outcome = outcome


class Worker:
    """Follows `_worker/tasks.py`, in steps between which the parent can act."""

    def __init__(self, id_, pool):
        self.id, self.pool, self.rules = id_, pool, pool.rules
        self.outbox, self.runs = deque(), 0
        self.next = self.running = self.cause = self.stopped_at = None
        self.is_ready = self.is_killed = self.is_barred = False
        self.is_awake = True

    def step(self, outgrows=False):
        if self.cause:
            return
        if not self.is_ready:
            self.is_ready = True
            self.outbox.append(WorkerReady(self.id))
        elif task := self.running:
            if outgrows:
                self.is_barred = True
                self.outbox.append(core.Outgrown(self.id))
            self.outbox.append(core.Answered(self.id, 1, [task]))
            self.running = None
        elif task := self.next:
            self.next = None
            self.run(task)
        elif self.is_awake:
            may_take = not self.is_barred and self.runs != self.rules.max_tasks
            self.next = self.pool.take(self) if may_take else None
            self.is_awake = self.next is not None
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
        self.ring, self.takers, self.recalled, self.serial = deque(), [], set(), 0
        self.now, self.is_woken, self.is_closed, self.is_broken = 0.0, True, False, False

    def take(self, worker):
        self.pass_over_recalled()
        if not self.ring:
            return None
        task = self.ring.popleft()
        waiting = [each for each in (*self.ring, *self.scheduler.queue) if not each.outcome]
        assert all(task.number < each.number for each in waiting), "a task started out of turn"
        self.takers.append(worker.id.generation)
        return task

    def pass_over_recalled(self):
        while self.ring and self.ring[0] in self.recalled:
            self.recalled.remove(self.ring.popleft())
            self.takers.append(core.RECALLED)

    # What the user does

    def submit(self, **traits):
        self.is_woken |= not self.scheduler.queue or self.scheduler.may_grow()
        self.tasks.append(task := Task(len(self.tasks), **traits))
        self.scheduler.queue.append(task)
        return task

    def cancel(self, task):
        if task.outcome is None and (not task.serial or task in self.ring):
            self.recall([task] if task.serial else [])
            task.end("cancelled")

    def close(self):
        self.is_closed = self.is_woken = True

    def abort(self):
        self.handle(core.Abort())
        self.workers.clear()
        self.ring.clear()
        self.takers.clear()
        self.is_broken = self.is_closed = True
        while self.scheduler.queue:
            if not (task := self.scheduler.queue.popleft()).is_cancelled():
                task.end("broken")

    # The pool's thread

    def turn(self, most=1000):
        """Read up to `most` messages of each worker. A death comes after the last one."""
        self.note_taken()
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
        self.post()
        self.handle(core.ShareOut())
        self.is_woken = False

    def may_post(self):
        return bool(self.scheduler.queue) and len(self.scheduler.posted) < ROOM

    def post(self):
        while self.may_post():
            task = self.scheduler.queue.popleft()
            if task.is_cancelled():
                continue
            if task.is_picklable:
                task.serial = self.serial = self.serial + 1
                self.scheduler.posted.append(task)
                self.ring.append(task)
            else:
                task.end("unsendable")

    def note_taken(self):
        takers, self.takers = self.takers, []
        self.handle(core.Taken(takers))

    def recall(self, tasks):
        self.recalled.update(tasks)
        self.pass_over_recalled()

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
                    self.workers[command.worker] = Worker(command.worker, self)
                case core.Rouse():
                    worker.is_awake = True
                case core.Recall():
                    self.recall(self.ring)
                    self.note_taken()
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
            worker.is_barred = True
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
        held = [task for each in assignments for task in each.held]
        known = [*self.scheduler.queue, *self.scheduler.posted, *held]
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
                self.submit(is_picklable=self.random.random() > 0.05)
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
            event = choose([core.Answered(late, 1), core.Outgrown(late), WorkerReady(late)])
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
            is_due = self.may_post() or self.scheduler.poll_timeout(self.now) is not None
            if not (has_news or self.is_woken or is_due):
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


@settings(max_examples=100, derandomize=True)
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


class RetriesLast(PoolScheduler):
    """It leaves younger tasks in the ring, ahead of one that is run again."""

    def _on_death(self, assignment, event):
        commands = super()._on_death(assignment, event)
        return [command for command in commands if not isinstance(command, core.Recall)]


class RousesOnce(PoolScheduler):
    """It overlooks that a worker may have found the ring empty since it was roused."""

    def _rouse(self):
        commands = super()._rouse()
        for command in commands:
            self.assignments[command.worker].roused_for = float("inf")
        return commands


@pytest.mark.parametrize(
    ("faulty", "complaint"),
    [
        (RetriesLast, "out of turn"),
        (RousesOnce, "never comes to rest"),
    ],
)
def test_the_simulation_catches_a_race(faulty, complaint):
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(2500):
            simulate(seed, faulty)


# Single decisions


def warmed_up(size, **rules):
    pool = Simulation(size, Rules(**rules))
    pool.race = lambda worker: None
    for _ in range(20):
        pool.submit()
    pool.settle()
    return pool


def begin(pool, task):
    pool.turn()
    while True:
        for worker in pool.workers.values():
            worker.step()
            if worker.running is task:
                pool.turn()
                return worker
        pool.turn()


def test_a_short_task_does_not_wait_behind_a_long_one():
    pool = warmed_up(2)
    long, *short = [pool.submit() for _ in range(50)]
    busy = begin(pool, long)
    busy.step = lambda: None
    pool.settle()
    assert [task.outcome for task in (long, *short)] == [None] + ["result"] * 49


def test_free_workers_take_turns():
    pool = warmed_up(3)
    before = [worker.runs for worker in pool.workers.values()]
    for _ in range(6):
        pool.submit()
        pool.settle()
    assert [worker.runs - 2 for worker in pool.workers.values()] == before


def test_another_worker_is_roused_if_the_first_does_not_come():
    pool = warmed_up(2)
    task = pool.submit()
    pool.turn()
    [roused] = [worker for worker in pool.workers.values() if worker.is_awake]
    roused.step = lambda: None
    pool.settle()
    assert task.outcome == "result"


def test_a_task_that_was_posted_can_be_cancelled_until_it_is_taken():
    pool = warmed_up(1)
    running, behind = pool.submit(), pool.submit()
    begin(pool, running)
    assert behind in pool.ring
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
