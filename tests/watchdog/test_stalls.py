"""When the watchdog looks, tells and ends: a simulated job, with no process and no clock."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unstuck._watchdog.stalls import Answer, Sample, Stalls

MOVES = Sample(moved=True), Answer("working")
WAITS = Sample(), Answer("waiting", place="lock", cost=1.0)
DEAD = Sample(ran=False), Answer("deadlocked", place="cycle", cost=1.0)
COMPUTES = Sample(computing=True), Answer("busy", place="fit", cost=1.0)
SLEEPS = Sample(ran=False), Answer("waiting", at_rest=True, place="sleep", cost=1.0)
SERVES = Sample(), Answer("waiting", at_rest=True, place="accept", cost=1.0)
WORKS_UNSEEN = Sample(), Answer("working", cost=1.0)
STOPPED = Sample(stopped=True), Answer("starved", place="stopped")
LOOK_SECONDS = 3


class Run:
    """Takes a sample each second. `log` has the time, kind and seconds of each command."""

    def __init__(self, *phases, notice_after=None, exit_after=None):
        self.stalls, self.log = Stalls(notice_after, exit_after), []
        self.now, self._look_ends = 0, None
        for state, seconds in phases:
            self.spend(state, seconds)

    def spend(self, state, seconds):
        sample, answer = state
        for _ in range(seconds):
            self.now += 1
            self.carry_out(self.stalls.see(self.now, sample))
            if self.now == self._look_ends:
                self._look_ends = None
                self.carry_out(self.stalls.answered(answer))

    def carry_out(self, commands):
        for command in commands:
            self.log.append((self.now, command.kind, command.seconds))
            if command.kind in ("look", "cancel"):
                assert (self._look_ends is None) == (command.kind == "look")
                self._look_ends = self.now + LOOK_SECONDS if command.kind == "look" else None

    def times(self, kind):
        return [now for now, done, _ in self.log if done == kind]


def test_a_job_that_is_seen_to_move_is_never_looked_at():
    assert Run((MOVES, 3600), notice_after=3, exit_after=3).log == []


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


def test_a_rest_does_not_raise_the_limit():
    assert Run((SLEEPS, 7200), (MOVES, 1), (WAITS, 310)).times("tell")


def test_the_users_limit_is_not_learned():
    run = Run((WAITS, 50), (MOVES, 1), (WAITS, 70), notice_after=60)
    assert len(run.times("tell")) == 1


@pytest.mark.parametrize("polls", [False, True])
def test_a_dead_end_is_told_at_once_and_not_again_before_the_limit(polls):
    first, second = Run((MOVES, 100), ((Sample(ran=polls), DEAD[1]), 400)).times("tell")
    assert first <= 108 and second >= 400


def test_it_says_when_the_job_goes_on_but_only_after_a_notice():
    run = Run((WAITS, 200), (MOVES, 5), (WAITS, 700), (MOVES, 5))
    assert run.times("resume") == [906]


@pytest.mark.parametrize("state", [SLEEPS, SERVES, WORKS_UNSEEN, STOPPED])
def test_these_are_no_stalls_and_cost_little(state):
    run = Run((state, 36000), exit_after=900)
    assert {kind for _, kind, _ in run.log} <= {"look"}
    assert len(run.times("look")) < 0.005 * 36000


def test_a_sleeper_is_looked_at_once():
    assert len(Run((SLEEPS, 36000), notice_after=3).times("look")) == 1


def test_a_rest_goes_on_if_the_job_wakes_during_a_look():
    awake = Sample(), Answer("waiting", place="accept")
    assert Run((SERVES, 100), (awake, 3000), exit_after=60).times("tell") == []


def test_a_stall_that_follows_a_rest_is_timed_from_its_start():
    run = Run((SLEEPS, 1000), (WAITS, 280))
    assert run.times("tell") == []
    run.spend(WAITS, 100)
    assert run.times("tell")


def test_slow_steps_that_only_looks_can_see_are_progress():
    steps = [((Sample(), Answer("waiting", place=str(step))), 20) for step in range(200)]
    run = Run(*steps, notice_after=60, exit_after=60)
    assert run.times("tell") == run.times("end") == []


def test_a_poller_that_is_found_at_a_few_places_is_told():
    steps = [((Sample(), Answer("waiting", place=str(step % 3))), 7) for step in range(100)]
    assert Run(*steps, notice_after=60).times("tell")


@pytest.mark.parametrize("state", [WAITS, DEAD])
def test_a_wait_is_ended_at_the_users_limit(state):
    assert 160 <= Run((MOVES, 100), (state, 100), exit_after=60).times("end")[0] <= 166


def test_a_job_that_computes_is_told_of_but_never_ended():
    run = Run((COMPUTES, 3600), exit_after=60)
    assert run.times("tell") and not run.times("end")


def test_a_job_that_computes_between_its_waits_is_not_ended():
    unseen = Sample(computing=True), WAITS[1]
    assert Run(*[(WAITS, 40), (unseen, 2)] * 50, exit_after=60).times("end") == []


@pytest.mark.parametrize("state", [WAITS, COMPUTES])
def test_the_answer_is_ready_for_a_signal_after_30_seconds(state):
    stalls = Run((MOVES, 10), (state, 30)).stalls
    assert stalls.worth_last_words and stalls.answer == state[1]
    assert not Run((MOVES, 10), (state, 15)).stalls.worth_last_words
    assert not Run((SERVES, 100)).stalls.worth_last_words


def test_the_answer_outlasts_a_short_clean_up():
    run = Run((WAITS, 40), (MOVES, 5))
    assert run.stalls.just_ended == (39, WAITS[1])
    run.spend(MOVES, 10)
    assert run.stalls.just_ended is None


def test_usual_pauses_are_seldom_looked_at():
    run = Run(*[(WAITS, 25), (MOVES, 1)] * 400)
    assert len(run.times("look")) < 0.005 * run.now


def test_one_look_is_enough_if_it_covers_the_limit_and_ends_in_another_job():
    held = Sample(), Answer("waiting", place="lock", is_outside=True)
    run = Run((held, 20), notice_after=3)
    assert run.times("tell")[0] < run.times("look")[1]


def test_a_wake_is_told_although_the_limit_has_not_passed():
    run = Run((MOVES, 10))
    run.carry_out(run.stalls.wake())
    run.spend((MOVES[0], WAITS[1]), 5)
    assert run.times("tell") == [10 + LOOK_SECONDS]


def test_the_time_in_which_the_machine_slept_is_no_stall():
    run = Run((WAITS, 30))
    run.now += 86400
    run.spend(WAITS, 30)
    assert run.times("tell") == []


STATES = [MOVES, WAITS, DEAD, COMPUTES, SLEEPS, SERVES, WORKS_UNSEEN, STOPPED]


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(STATES), st.integers(1, 90)), max_size=12))
def test_any_history(phases):
    run = Run(*phases, notice_after=20, exit_after=40)
    history = [state for state, seconds in phases for _ in range(seconds)]
    for now in run.times("end"):
        assert history[now - 1] in (WAITS, DEAD)
        assert not {id(MOVES), id(COMPUTES)} & set(map(id, history[now - 40 : now]))
    for now in run.times("tell"):
        assert history[now - 1] is DEAD or MOVES not in history[now - 20 : now]
    # Whatever came before, a wait that lasts is ended.
    start = run.now
    run.spend(WAITS, 400)
    assert any(now > start for now in run.times("end"))
