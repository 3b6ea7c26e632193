"""The loader's scheduler against simulated workers, under faults in any order."""

import random
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unstuck._core import loader_scheduler as core
from unstuck._core.events import Cause, Kill, Start, Stop, WorkerId
from unstuck._core.replay import Checkpoint, LaneState, Request, Step

STREAM_LENGTH = 5


class Log:
    oldest = 0

    def __init__(self):
        self.entries = []

    @property
    def length(self):
        return len(self.entries)

    def add(self, entry):
        self.entries.append(entry)

    def since(self, position):
        return iter(self.entries[position:])


class Lane:
    """A checkpoint holds its generator. It misses the counter, which shows in one batch of 7."""

    def __init__(self, number, rules, is_stream, has_counter):
        self.generator, self.counter, self.read = number + 1, 0, 0
        self.rules, self.is_stream, self.has_counter = rules, is_stream, has_counter

    def answer(self, kind, body):
        if kind == "new_epoch":
            self.read = 0
            return "batch", 0
        if self.rules.any_lane:
            return "batch", body[0]
        if self.is_stream and self.read == STREAM_LENGTH:
            return "end", 0
        self.generator = self.generator * 48271 % 2147483647
        self.counter, self.read = self.counter + self.has_counter, self.read + 1
        return "batch", self.generator + body[0] + self.counter * (self.counter % 7 == 0)

    def checkpoint(self):
        unchecked = "the counter" * self.has_counter
        saved = {"generator": self.generator, "read": self.read}
        return Checkpoint(self.generator, self.generator, saved, False, 0, unchecked, unchecked)


class Worker:
    def __init__(self):
        self.inbox, self.outbox, self.lanes = deque(), deque(), {}
        self.may_recycle = self.is_running = True


class Simulation:
    """What a worker has sent stays in its pipe, and may be heard after it has been let go."""

    def __init__(self, seed, scheduler_class=core.LoaderScheduler):
        self.rng = rng = random.Random(seed)
        any_lane = rng.random() < 0.2
        self.is_stream = not any_lane and rng.random() < 0.3
        retries, skips = rng.choice([0, 2, 2, 2]), rng.random() < 0.5
        replays = bool(retries or skips or rng.random() < 0.3)
        self.rules = core.Rules(retries, skips, any_lane, replays, shrinks=rng.random() < 0.5)
        self.count, self.has_counter = rng.randint(1, 4), rng.random() < 0.3
        lanes = [LaneState(number, Log()) for number in range(self.count)]
        self.scheduler = scheduler_class(lanes, self.rules)
        self.undisturbed = [self.new_lane(number) for number in range(self.count)]
        self.workers, self.expected = {}, {}
        self.number = self.faults = 0
        self.has_failed = self.said_inexact = False
        self.most = rng.randint(1, self.count)
        self.handle(core.Begin(self.most))

    def new_lane(self, number):
        return Lane(number, self.rules, self.is_stream, self.has_counter)

    def commands_for(self, event):
        """As the back end does, this tries the short ways first."""
        match event:
            case core.Submit(request) if request.kind == "fetch":
                if worker := self.scheduler.send_at_once(request):
                    return [core.Send(worker, request)]
            case core.Answer(worker, "batch", digest, "fetched"):
                if request := self.scheduler.deliver_at_once(worker):
                    request.digest = digest
                    return [core.Deliver(request, "batch")]
        return self.scheduler.handle(event, 0.0)

    def handle(self, event):
        for command in self.commands_for(event):
            match command:
                case Start(worker):
                    assert worker not in self.workers
                    assert self.rules.replays or worker.generation == 1, "it reads again unasked"
                    self.workers[worker] = Worker()
                case core.Open(worker) | core.Send(worker):
                    assert self.workers[worker].is_running
                    self.workers[worker].inbox.append(command)
                case Stop(worker) | Kill(worker):
                    self.workers[worker].is_running = False
                case core.Deliver(request, outcome):
                    self.check_delivery(request, outcome)
                case core.Unchecked():
                    assert self.has_counter, "a lane that repeats itself was said not to"
                    self.said_inexact = True
                case core.GiveUp() | core.CannotRestore():
                    # A lane that was recycled inexactly may be found to differ at the next replay.
                    has_differed = self.said_inexact and isinstance(command, core.CannotRestore)
                    assert self.faults or has_differed, "it gave up with no fault"
                    self.has_failed = True
        self.check_state()

    def check_delivery(self, request, outcome):
        assert request in self.expected, "a request was answered twice"
        if not self.rules.any_lane:
            first = next(other for other in self.expected if other.lane == request.lane)
            assert request is first or outcome == "end", "a lane answered out of order"
        expected = self.expected.pop(request)
        assert (outcome, request.digest) == expected or self.said_inexact, "a silent difference"

    def check_state(self):
        scheduler = self.scheduler
        running = {id_ for id_, worker in self.workers.items() if worker.is_running}
        assert running == set(scheduler.lifecycle.workers)
        assert len(running) <= len(scheduler.processes) == scheduler.lifecycle.size <= self.most
        assert self.rules.shrinks or len(scheduler.processes) == self.most
        assert self.rules.replays or not any(lane.log.length for lane in scheduler.lanes)
        held = [*scheduler.backlog, *(r for lane in scheduler.lanes for r in lane.waiting)]
        assert self.has_failed or sorted(map(id, held)) == sorted(map(id, self.expected))

    def submit(self, kind="fetch", lane=None):
        lane = self.number % self.count if lane is None else lane
        request = Request(kind, lane, self.number)
        request.body, self.number = bytes([self.number % 256]), self.number + 1
        self.expected[request] = self.undisturbed[lane].answer(kind, request.body)
        self.handle(core.Submit(request))

    def break_and_begin_an_epoch(self):
        """As the iterator does, this waits for all that is on order before it orders more."""
        for lane in range(self.count):
            self.submit("new_epoch", lane)
        while self.expected and not self.has_failed:
            self.step(may_submit=False)

    def work(self, id_):
        worker, rng = self.workers[id_], self.rng
        command = worker.inbox.popleft()
        if isinstance(command, core.Open):
            worker.may_recycle = command.may_recycle and self.rules.replays
            for number, start in command.starts.items():
                worker.lanes[number] = lane = self.new_lane(number)
                vars(lane).update(start.saved if start else {})
            worker.outbox.append(core.Answer(id_))
            return
        work, lane = command.work, worker.lanes[command.work.lane]
        if work.kind == "check":
            answer = core.Answer(id_, digest=lane.generator, core_digest=lane.generator)
        else:
            answer = core.Answer(id_, *lane.answer(work.kind, work.body))
        if not isinstance(work, Step) and work.kind == "fetch":
            checkpoint = lane.checkpoint() if rng.random() < 0.4 else None
            is_outgrown = worker.may_recycle and rng.random() < 0.02
            answer = answer._replace(
                detail="fetched", checkpoint=checkpoint, is_outgrown=is_outgrown
            )
        worker.outbox.append(answer)

    def fault(self, id_):
        worker, rng = self.workers[id_], self.rng
        self.faults += 1
        cause = rng.choice([Cause.CRASH] * 4 + [Cause.OUT_OF_MEMORY, Cause.TIMEOUT, None])
        if cause is None and not self.rules.replays:
            return
        if cause is None:
            worker.inbox.clear()
            worker.outbox.append(core.NeedsCopies(id_))
            return
        # A death is heard after all that came before it. A kill at a time limit does not wait.
        while worker.outbox and cause is not Cause.TIMEOUT and not self.has_failed:
            self.handle(worker.outbox.popleft())
        # A worker that has only asked for copies, unheard so far, is in no request.
        unheard = [event for event in worker.outbox if isinstance(event, core.Answer)]
        is_busy = worker.lanes and (worker.inbox or unheard)
        if self.has_failed or (cause is Cause.TIMEOUT and not is_busy):
            return
        worker.is_running &= cause is Cause.TIMEOUT
        place = rng.randrange(2) if is_busy else None
        self.handle(core.WorkerDied(id_, cause, place, True, False))

    def step(self, may_submit=True, may_fail=True):
        rng, roll = self.rng, self.rng.random()
        self.handle(core.ShareOut(2))
        running = [id_ for id_, worker in self.workers.items() if worker.is_running]
        busy = [id_ for id_ in running if self.workers[id_].inbox]
        busy = [i for i in busy if core.NeedsCopies(i) not in self.workers[i].outbox]
        heard = [worker for worker in self.workers.values() if worker.outbox]
        assert busy or heard or not self.expected, "it hangs"
        if may_fail and running and roll < 0.03:
            self.fault(rng.choice(running))
        elif may_submit and roll < 0.04:
            self.break_and_begin_an_epoch()
        elif may_submit and roll < 0.4 and len(self.expected) < 3 * self.count:
            self.submit()
        elif heard and (roll < 0.7 or not busy):
            self.handle(rng.choice(heard).outbox.popleft())
        elif busy:
            self.work(rng.choice(busy))

    def run(self):
        for _ in range(80):
            if not self.has_failed:
                self.step()
        for _ in range(20_000):
            if self.has_failed or not self.expected:
                return
            self.step(may_submit=False, may_fail=False)
        raise AssertionError("it never finishes")


@settings(max_examples=200, derandomize=True)
@given(st.integers(0, 1 << 32))
def test_each_batch_comes_once_and_is_exact_unless_it_says_so(seed):
    for offset in range(10):
        Simulation(10 * seed + offset).run()


def test_a_lane_that_was_recycled_inexactly_stops_when_a_later_replay_differs():
    simulation = Simulation(1099511647892)
    simulation.run()
    assert (simulation.faults, simulation.said_inexact, simulation.has_failed) == (0, True, True)


class CreditsLateAnswers(core.LoaderScheduler):
    """It knows a worker by its number alone, as the loader once did."""

    def handle(self, event, now):
        process = isinstance(event, core.Answer) and self.processes.get(event.worker.number)
        if process and process.worker and process.expected:
            event = event._replace(worker=process.worker)
        return super().handle(event, now)


def test_the_simulation_catches_a_late_answer_that_is_credited_to_a_replacement():
    with pytest.raises(AssertionError, match=r"silent difference|repeats itself|with no fault"):
        for seed in range(500):
            Simulation(seed, CreditsLateAnswers).run()


def running(lanes=1, processes=1, **rules):
    """A scheduler whose workers are open, with one batch on order from the first."""
    states = [LaneState(number, Log()) for number in range(lanes)]
    scheduler = core.LoaderScheduler(states, core.Rules(**rules))
    for command in scheduler.handle(core.Begin(processes), 0):
        if isinstance(command, Start):
            scheduler.handle(core.Answer(command.worker), 0)
    scheduler.handle(core.Submit(Request("fetch", 0, 0)), 0)
    return scheduler


def die(scheduler, cause=Cause.CRASH, place=0, number=0):
    worker = scheduler.processes[number].worker
    commands = scheduler.handle(core.WorkerDied(worker, cause, place, can_skip=True), 0)
    for start in [command for command in commands if isinstance(command, Start)]:
        scheduler.handle(core.Answer(start.worker), 0)
    return [type(command) for command in commands]


def test_an_answer_after_a_kill_at_the_time_limit_is_ignored():
    scheduler = running(retries=2, skips=True)
    assert die(scheduler, Cause.TIMEOUT) == [Kill, core.LeaveOut, Start, core.Open, core.Send]
    assert scheduler.handle(core.Answer(WorkerId(0, 1), "batch", 5), 0) == []


def test_deaths_are_bounded_in_one_place_and_in_all():
    scheduler = running(retries=2)
    assert [core.GiveUp in die(scheduler) for _ in range(3)] == [False, False, True]
    scheduler = running(retries=2)
    assert [core.GiveUp in die(scheduler, place=n) for n in range(17)] == [False] * 16 + [True]


def test_batches_that_were_taken_over_survive_further_deaths():
    scheduler = running(lanes=2, processes=2, retries=2, any_lane=True, shrinks=True)
    scheduler.handle(core.Submit(Request("fetch", 0, 1)), 0)
    scheduler.handle(core.ShareOut(2), 0)
    die(scheduler, Cause.OUT_OF_MEMORY)
    die(scheduler, Cause.OUT_OF_MEMORY)
    scheduler.handle(core.ShareOut(2), 0)
    [process] = scheduler.processes.values()
    assert [request.number for request in process.expected] == [1, 0]
    delivered = []
    for _ in range(2):
        die(scheduler, number=1)
        [delivery] = scheduler.handle(core.Answer(process.worker), 0)
        delivered.append(delivery.request.number)
    assert sorted(delivered) == [0, 1]


def test_the_death_of_a_worker_whose_stream_has_ended_costs_nothing():
    scheduler = running(retries=0, replays=False, persistent=False)
    scheduler.handle(core.Answer(WorkerId(0, 1), "end"), 0)
    assert die(scheduler, place=None) == []


def test_a_deadlock_is_neither_retried_nor_skipped():
    assert die(running(retries=2, skips=True), Cause.DEADLOCK) == [core.GiveUp]


def test_the_second_kill_for_memory_moves_the_lanes_to_another_process():
    scheduler = running(lanes=2, processes=2, retries=2, shrinks=True)
    die(scheduler, Cause.OUT_OF_MEMORY)
    assert len(scheduler.processes) == 2
    die(scheduler, Cause.OUT_OF_MEMORY)
    assert [[lane.number for lane in p.lanes] for p in scheduler.processes.values()] == [[1, 0]]
