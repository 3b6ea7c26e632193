"""When to look, tell and end: a simulated job, with no process and no clock."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unstuck._core.stalls import Stall

# Whether glances see it move, whether they see it stir, and what a look finds.
MOVES = True, False, "advances"
WAITS = False, False, "stuck"
DEAD = False, False, "dead"
COMPUTES = False, True, "open"
UNKNOWN = False, False, "open"
RESTS = False, False, "rests"
WORKS_UNSEEN = False, False, "advances"
STIRS = False, True, "stuck"
LOOK_SECONDS = 3


class Run:
    """Takes a glance each second. `log` has the time, kind and seconds of each decision."""

    def __init__(self, *phases, notice_after=None, exit_after=None, wakes_at=()):
        self.wakes_at = wakes_at
        self.stall, self.log = Stall(notice_after, exit_after, is_exact=False), []
        self.now, self._mark, self._look_ends = 0, 0, None
        for state, seconds in phases:
            self.spend(state, seconds)

    def spend(self, state, seconds):
        moves, stirs, fate = state
        for _ in range(seconds):
            self.now += 1
            self._mark += moves
            self.stall.see(self.now, None if fate == "rests" else self._mark, stirs)
            if self.now == self._look_ends:
                self._look_ends, stood = None, self.stall.seconds
                timers = [time - self.now for time in self.wakes_at if time > self.now]
                self.log.append((self.now, self.stall.decide(fate, 1.0, timers[:1]), stood))
            elif self._look_ends is None and self.stall.wants_look():
                self.stall.look()
                self._look_ends = self.now + LOOK_SECONDS
                self.log.append((self.now, "look", self.stall.seconds))

    def times(self, kind):
        return [now for now, done, _ in self.log if done == kind]


@pytest.mark.parametrize("state", [MOVES, RESTS])
def test_a_job_that_is_seen_to_move_or_to_rest_is_never_looked_at(state):
    assert Run((state, 3600), notice_after=3, exit_after=3).log == []


def test_it_tells_after_five_minutes_and_then_at_doubling_times():
    run = Run((MOVES, 10), (WAITS, 2600))
    told = [seconds for _, kind, seconds in run.log if kind == "tell"]
    assert len(told) == 4 and 300 <= told[0] <= 310
    assert all(2 * a <= b <= 2 * a + 10 for a, b in itertools.pairwise(told))


def test_the_limit_stays_well_above_the_longest_pause():
    run = Run((WAITS, 250), (MOVES, 1), (WAITS, 700))
    assert run.times("tell") == []
    run.spend(WAITS, 100)
    assert len(run.times("tell")) == 1


def test_the_users_limit_is_not_learned():
    run = Run((WAITS, 50), (MOVES, 1), (WAITS, 70), notice_after=60)
    assert len(run.times("tell")) == 1


def test_a_dead_end_is_told_at_once_and_not_again_before_the_limit():
    first, second = Run((MOVES, 100), (DEAD, 400)).times("tell")
    assert first <= 108 and second >= 400


def test_work_that_only_looks_can_see_is_no_stall_and_costs_little():
    run = Run((WORKS_UNSEEN, 36000), exit_after=900)
    assert run.times("tell") == run.times("end") == []
    assert len(run.times("look")) < 0.011 * 36000


def test_a_stall_that_follows_a_rest_is_timed_from_its_start():
    run = Run((RESTS, 1000), (WAITS, 280))
    assert run.times("tell") == []
    run.spend(WAITS, 30)
    assert run.times("tell")


@pytest.mark.parametrize("state", [WAITS, DEAD])
def test_a_wait_is_ended_at_the_users_limit(state):
    assert 160 <= Run((MOVES, 100), (state, 100), exit_after=60).times("end")[0] <= 166


@pytest.mark.parametrize("state", [COMPUTES, UNKNOWN])
def test_a_job_that_may_be_at_work_is_told_of_but_never_ended(state):
    run = Run((state, 3600), exit_after=60)
    assert run.times("tell") and not run.times("end")


def test_a_sleeper_that_wakes_soon_gets_its_turn_in_each_stall():
    steps = [(WAITS, 149), (MOVES, 1)] * 9
    assert Run(*steps, exit_after=60).times("end")
    assert not Run(*steps, exit_after=60, wakes_at=range(150, 1500, 150)).times("end")


@pytest.mark.parametrize(
    ("state", "wakes_at", "earliest"),
    [(WAITS, range(150, 1500, 150), 150), (WAITS, [3600], 60), (DEAD, [150], 60)],
)
def test_a_sleeper_gets_only_one_turn_and_none_that_is_far_off(state, wakes_at, earliest):
    ended = Run((state, 900), exit_after=60, wakes_at=wakes_at).times("end")[0]
    assert earliest <= ended <= earliest + 8


def test_a_job_that_stirs_between_its_waits_is_not_ended():
    assert Run(*[(WAITS, 40), (STIRS, 2)] * 50, exit_after=60).times("end") == []


def test_usual_pauses_are_seldom_looked_at():
    run = Run(*[(WAITS, 25), (MOVES, 1)] * 400)
    assert len(run.times("look")) < 0.005 * run.now


def test_the_time_in_which_the_machine_slept_is_no_stall():
    run = Run((WAITS, 30))
    run.now += 86400
    run.spend(WAITS, 30)
    assert run.times("tell") == []


def test_an_exact_mark_needs_one_look_just_ahead_of_the_limit():
    stall = Stall(10)
    wanted = [(stall.see(now, "item"), stall.wants_look())[1] for now in range(11)]
    assert wanted.index(True) == 9 and stall.decide("open") == "tell" and stall.due == 20


STATES = [MOVES, WAITS, DEAD, COMPUTES, UNKNOWN, RESTS, WORKS_UNSEEN, STIRS]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(STATES), st.integers(1, 90)), max_size=12))
def test_any_history(phases):
    run = Run(*phases, notice_after=20, exit_after=40)
    history = [state for state, seconds in phases for _ in range(seconds)]
    for now in run.times("end"):
        assert history[now - 1] in (WAITS, DEAD)
        assert not {MOVES, COMPUTES, STIRS, RESTS} & set(history[now - 40 : now])
    for now in run.times("tell"):
        assert history[now - 1] is DEAD or MOVES not in history[now - 20 : now]
    # Whatever came before, a wait that lasts is ended.
    start = run.now
    run.spend(WAITS, 400)
    assert any(now > start for now in run.times("end"))
