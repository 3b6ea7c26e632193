"""map's decisions against a simulated input, back end and consumer, with no process or clock."""

import random
from collections import Counter

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from unstuck._core import map_scheduler as core
from unstuck._core.events import Cause
from unstuck._core.map_scheduler import Fault, MapScheduler, Outcome, Rules
from unstuck._core.sizing import ChunkSizer

BAD_LUCK = Cause.CRASH, Cause.OUT_OF_MEMORY
KINDS = (*BAD_LUCK, Cause.TIMEOUT, Cause.DEADLOCK, "raised", "unsent", "transfer")


class Failure(Exception):
    def __init__(self, kind, item):
        self.kind, self.item = kind, item

    def __bool__(self):
        return False


class Simulation:
    """Each item is its own position, and so is its result."""

    def __init__(self, seed, scheduler=MapScheduler):
        self.random = rng = random.Random(seed)
        self.length = rng.choice([0, 1, 5, 20, 60])
        self.workers = rng.randint(1, 3)
        total = rng.choice([None, self.length, self.length // 2])
        self.rules = Rules(rng.randint(0, 2), rng.random() < 0.7, rng.random() < 0.5, total)
        self.scheduler = scheduler(self.rules, ChunkSizer())
        # A faulty item fails every time, or only the first time if bad luck is to blame.
        faulty = rng.sample(range(self.length), min(self.length, rng.choice([0, 1, 2, 6])))
        self.faults = {item: rng.choice(KINDS) for item in faulty}
        self.passing = {i for i in faulty if self.faults[i] in BAD_LUCK and rng.random() < 0.5}
        self.input_fails = rng.random() < 0.15
        self.breaks_at = rng.randrange(60) if rng.random() < 0.15 else None
        self.leaves_at = rng.randrange(60) if rng.random() < 0.1 else None
        self.item_size = rng.choice([1, 1, 1, core.HELD_BYTES // 3])
        self.saved, position = [], rng.choice([0, 3, 99, 99])
        while position < self.length + 5:
            self.saved.append(core.SavedRun(position, rng.randint(1, 9)))
            position += self.saved[-1].length + rng.choice([0, 0, 7])
        self.now, self.read, self.is_broken, self.has_died = 0.0, 0, False, False
        self.running, self.answered, self.loaded = [], [], set()
        self.held = {}  # the sizes of results that the consumer has not had, by their start
        self.runs, self.deaths_alone, self.lost = Counter(), Counter(), set()
        self.results, self.skipped, self.end = [], [], None

    def run(self):
        self.send(core.Begin(self.saved_from(0)))
        eagerness = self.random.choice([0.1, 0.5, 0.9])
        for _ in range(5000):
            if self.end is not None or len(self.results) == self.leaves_at:
                return self
            if self.answered and self.random.random() < 0.1:
                self.repeat_an_outcome()
            elif self.running and self.random.random() > eagerness:
                self.answer()
            else:
                self.send(core.Demand(self.workers))
        raise AssertionError("it does not finish")

    def send(self, event):
        self.now += self.random.choice([0.0, 0.001, 0.03])
        for command in self.scheduler.handle(event, self.now):
            assert self.end is None
            getattr(self, f"on_{type(command).__name__.lower()}")(*command)
        assert len(self.running) <= 2 * self.workers + 1

    def saved_from(self, position):
        return next((run for run in self.saved if run.start >= position), None)

    def answer(self):
        chunk = self.running.pop(self.random.randrange(len(self.running)))
        self.answered.append(chunk)
        outcome = self.execute(chunk)
        self.has_died |= bool(outcome.fault and outcome.fault.kind in BAD_LUCK)
        if outcome.results:
            outcome.size = self.held[chunk.start] = self.item_size * len(outcome.results)
        self.send(outcome)

    def execute(self, chunk):
        rng, results = self.random, []
        self.is_broken |= self.breaks_at in chunk.items
        if self.is_broken:
            self.lost.update(chunk.items)
            return Outcome(chunk, fault=Fault("fatal", Failure("fatal", chunk.start)))
        for item in [item for item in chunk.items if self.faults.get(item) == "unsent"]:
            return Outcome(chunk, fault=Fault("unsent", Failure("unsent", item)))
        count = rng.randrange(len(chunk.items)) if rng.random() < 0.15 else None
        for offset, item in enumerate(chunk.items[:count]):
            self.runs[item] += 1
            kind = self.faults.get(item)
            if kind is None or (item in self.passing and self.runs[item] > 1):
                results.append(item)
            elif kind == "raised":
                return Outcome(chunk, results, 1e-4, fault=Fault(kind, Failure(kind, item), offset))
            else:
                self.deaths_alone[item] += len(chunk.items) == 1
                if not self.rules.retries:
                    self.lost.update(chunk.items)
                known = rng.choice([offset, None])
                return Outcome(chunk, fault=Fault(kind, Failure(kind, item), known))
        return Outcome(chunk, results, rng.choice([1e-5, 1e-5, 0.1]))

    def repeat_an_outcome(self):
        chunk = self.random.choice(self.answered)
        fault = self.random.choice([None, Fault(Cause.CRASH, Failure("late", chunk.start))])
        late = Outcome(chunk, [] if fault else chunk.items, fault=fault)
        assert not self.scheduler.handle(late, self.now)

    def on_read(self, start, length, is_saved):
        assert start == self.read and length > 0
        assert sum(self.held.values()) < core.HELD_BYTES
        is_flowing = not self.rules.ordered or len(self.results) in self.held
        limit = 2 if is_flowing and not self.skipped else core.HELD_CHUNKS
        assert len(self.held) <= limit * self.workers, "it reads too far ahead"
        run = self.saved_from(start)
        assert (start, length) == run if is_saved else not run or start + length <= run.start
        items = list(range(start, min(start + length, self.length)))
        self.read += len(items)
        error = Failure("input", self.length) if self.input_fails and len(items) < length else None
        loaded = None
        if is_saved and len(items) == length and self.random.random() < 0.8:
            loaded, self.held[start] = (items, length), length
            self.loaded.update(items)
        following = self.saved_from(self.read) if is_saved else None
        self.send(core.ItemsRead(items, 1e-6, self.workers, error, loaded, following))

    def on_submit(self, chunk):
        assert chunk.items and chunk.items == [*range(chunk.start, chunk.start + len(chunk.items))]
        others = [item for other in self.running for item in other.items]
        assert not {*others, *self.loaded, *self.results, *self.skipped} & {*chunk.items}
        for item in chunk.items:
            assert self.rules.retries or not self.runs[item], "it runs an item twice"
            retries = self.rules.retries if self.faults.get(item) in BAD_LUCK else 0
            assert self.deaths_alone[item] <= retries, "it retries too often"
        self.running.append(chunk)

    def on_notifyretry(self, position, fault):
        assert self.rules.retries and fault.kind in BAD_LUCK

    def on_skipitem(self, position, fault):
        assert self.rules.skips and position not in self.skipped
        self.check_blame(position, fault.error)
        self.skipped.append(position)

    def check_blame(self, position, error):
        assert position == error.item
        # Halving counts as a death of each item in the chunk, so one retry may not be enough.
        assert position not in self.passing or self.rules.retries < 2

    def on_yield(self, start, length, results, size):
        self.held.pop(start, None)
        assert results == [*range(start, start + length)] or (not results and start in self.skipped)
        assert not {*results} & {*self.results}
        self.results += results
        if self.rules.ordered:
            assert self.results == self.all_before(start + length)

    def all_before(self, end):
        return [item for item in range(end) if item not in self.skipped]

    def on_raise(self, error, position):
        self.end = error
        if position is not None:
            assert not self.rules.skips
            self.check_blame(position, error)
        elif error.kind not in ("input", "fatal"):
            assert not self.rules.retries and not self.rules.skips
        if self.rules.ordered and (self.rules.retries or error.kind not in BAD_LUCK):
            missing = {*self.all_before(error.item)} - {*self.results}
            assert missing <= self.lost, "an error overtook results"

    def on_wait(self):
        assert self.running, "it waits for nothing"
        assert not self.has_died or self.rules.retries or self.rules.skips, "a death waits"
        is_ready = len(self.results) in self.held and not self.skipped
        assert not (is_ready if self.rules.ordered else self.held), "it holds a result back"
        self.answer()

    def on_finish(self):
        self.end = "finished"
        assert not self.running and not self.input_fails
        assert sorted(self.results) == self.all_before(self.length)
        assert self.scheduler.done == self.length
        assert self.scheduler.restored == len(self.loaded)


def simulate(scheduler):
    @settings(max_examples=100, derandomize=True, phases=[Phase.generate])
    @given(st.integers(0, 1 << 32))
    def schedules(seed):
        for variant in range(20):
            Simulation(20 * seed + variant, scheduler).run()

    schedules()


def test_any_schedule_keeps_the_promises():
    simulate(MapScheduler)


def test_the_schedules_reach_every_ending():
    ends = {getattr(end := Simulation(seed).run().end, "kind", end) for seed in range(500)}
    assert ends == {*KINDS, "input", "fatal", "finished", None}


class RaisesFatalFaultsAtOnce(MapScheduler):
    """A race that map once had: a broken back end overtook results that were finished."""

    def _on_outcome(self, outcome):
        if outcome.fault and outcome.fault.kind == "fatal":
            return [core.Raise(outcome.fault.error)]
        return super()._on_outcome(outcome)


class IgnoresBackPressure(MapScheduler):
    def _has_room(self):
        return True


@pytest.mark.parametrize("faulty", [RaisesFatalFaultsAtOnce, IgnoresBackPressure])
def test_the_simulation_catches_a_fault(faulty):
    symptom = "overtook" if faulty is RaisesFatalFaultsAtOnce else "too far ahead|HELD_BYTES"
    with pytest.raises(AssertionError, match=symptom):
        simulate(faulty)


def test_a_slow_item_bounds_how_far_an_endless_input_is_read():
    scheduler, submitted = MapScheduler(Rules(2), ChunkSizer()), 0
    commands = []
    for _ in range(1000):
        command = commands.pop(0) if commands else None
        if isinstance(command, core.Read):
            commands += scheduler.handle(core.ItemsRead([0] * command.length, 0.0, 1), 0.0)
        elif isinstance(command, core.Submit):
            submitted += 1
            if command.chunk.start:
                scheduler.handle(Outcome(command.chunk, command.chunk.items, 1.0), 0.0)
        else:
            commands += scheduler.handle(core.Demand(1), 0.0)
    assert core.HELD_CHUNKS < submitted <= core.HELD_CHUNKS + 4
