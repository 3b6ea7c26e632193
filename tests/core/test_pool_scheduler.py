"""Any order of answers, deaths and long tasks: each task ends once, and none waits needlessly."""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from unstuck._core.pool_scheduler import LONG, Assignment, Dispatch

SEAT = st.integers(0, 2)


@dataclass(eq=False)
class Task:
    number: int
    serial: int = 0


class Pool(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.dispatch, self.now = Dispatch(), 0.0
        self.submitted, self.ended = 0, []
        self.dispatch.assignments = [self.new_seat() for _ in range(3)]

    def new_seat(self):
        assignment = Assignment(None)
        assignment.open = True
        return assignment

    def turn(self):
        for assignment in self.dispatch.crowded(self.now):
            self.dispatch.take_back(assignment, assignment.held[0].serial)
        for assignment, count in self.dispatch.offers():
            for _ in range(count):
                self.dispatch.give(assignment, self.dispatch.queue.popleft(), self.now)

    @rule(count=st.integers(1, 50))
    def submit(self, count):
        self.dispatch.queue += (Task(self.submitted + n) for n in range(count))
        self.submitted += count
        self.turn()

    @rule(place=SEAT, count=st.integers(1, 20), each=st.sampled_from([1e-6, 1e-3, 1.0]))
    def answer(self, place, count, each):
        assignment = self.dispatch.assignments[place]
        if count := min(count, len(assignment.held)):
            self.ended += [assignment.held.popleft().number for _ in range(count)]
            self.dispatch.measured(assignment, count, count * each, self.now)
        self.turn()

    @rule(place=SEAT, was_running=st.booleans())
    def die(self, place, was_running):
        assignment = self.dispatch.assignments[place]
        self.dispatch.take_back(
            assignment, assignment.held[0].serial if assignment.held and was_running else 0
        )
        self.ended += [task.number for task in assignment.held]
        self.dispatch.assignments[place] = self.new_seat()
        self.turn()

    @rule()
    def stall(self):
        self.now += 2 * LONG
        self.turn()
        waiting = len(self.dispatch.queue) + sum(
            len(s.held) - 1 for s in self.dispatch.assignments if s.held
        )
        assert not waiting or all(assignment.held for assignment in self.dispatch.assignments)

    @invariant()
    def each_task_is_in_one_place(self):
        held = [task for assignment in self.dispatch.assignments for task in assignment.held]
        numbers = self.ended + [task.number for task in (*held, *self.dispatch.queue)]
        assert sorted(numbers) == list(range(self.submitted))

    @invariant()
    def no_worker_idles_beside_a_queue(self):
        assert not self.dispatch.queue or all(
            assignment.held for assignment in self.dispatch.assignments
        )


TestPool = Pool.TestCase
TestPool.settings = settings(max_examples=100, deadline=None, derandomize=True)
