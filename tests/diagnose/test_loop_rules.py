"""Which counts and values are believed, on readings that are made up."""

import random

import pytest

from unstuck._diagnose.collect.series import Changes, Tallies
from unstuck._diagnose.collect.values import Value
from unstuck._diagnose.judge.loops import is_established, newest
from unstuck._diagnose.judge.paces import stage_of
from unstuck._diagnose.snapshot import Tally


def counted(counts, total=1000, step=0.1):
    tallies = Tallies()
    for index, done in enumerate(counts):
        tallies.begin(now := index * step)
        tallies.see("loop", "run", Tally(now, now, done, total - done))
    return tallies.current()[0]


def test_the_true_time_left_lies_in_the_range():
    position = stage_of(counted(100 + 5 * i for i in range(21)))
    assert (position.done, position.total, position.rate) == (200, 1000, pytest.approx(50))
    low, high = position.seconds_left
    assert 16 / 2 < low < 16 < high < 16 * 2


def test_the_range_narrows_as_more_is_seen():
    looks = (Tally(0, seconds, 0, 10**6, moved=1000 * seconds, readings=25) for seconds in (1, 100))
    (low, high), (later_low, later_high) = (stage_of(tally).seconds_left for tally in looks)
    assert low < later_low < 1000 < later_high < high


def test_the_inner_loop_of_an_endless_loop_is_not_believed():
    chance = random.Random(0)
    for _ in range(500):
        assert not is_established(counted(chance.randrange(1000) for _ in range(25)))
    assert not is_established(counted(i % 15 for i in range(29)))


def test_a_few_items_about_to_end_are_not_believed_but_a_few_long_ones_are():
    counts = [1 + i // 20 for i in range(25)]
    assert not is_established(counted(counts, total=3))
    assert is_established(counted(counts, total=3, step=10))


def test_a_new_run_of_a_loop_counts_once_it_has_lasted():
    assert is_established(counted([500, *range(60)]))


def tracked(numbers):
    changes = Changes("exit")
    for index, number in enumerate(numbers):
        changes.see(1 + index / 10, Value("scalar", 0, (number,), 0, 0))
    return changes.track()


@pytest.mark.parametrize(
    ("numbers", "advances"),
    [
        ([12] * 10 + [24] * 10, True),
        ([0.5**n for n in range(20)], True),
        ([1, 2] * 10, False),
        ([5] * 9 + [7] + [5] * 5 + [8] + [5] * 3, False),  # It was caught in mid-turn, twice.
        ([7] + [5] * 19, False),  # The same, at the first reading.
        ([5] * 19 + [7], False),  # The same, at the last.
        ([1] + [5] * 18 + [9], True),  # Its turns take half of the look.
    ],
)
def test_only_values_that_it_has_not_had_before_are_progress(numbers, advances):
    assert bool(newest(tracked(numbers))) == advances


def test_a_number_that_grows_by_one_a_second_is_a_clock_but_leaves_a_doubt():
    track = tracked([100 + n // 5 / 2 for n in range(25)])
    assert not newest(track) and track.drifted_at
