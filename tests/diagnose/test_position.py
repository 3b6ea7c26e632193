import random

import pytest

from unstuck._diagnose.rules.position import Loop, LoopTracker, time_left


def loop(done: int, total: int = 1000, site: str = "a", **facts) -> Loop:
    return Loop(site, 1, done, total - done, "train.py", site, **facts)


def tracked(readings, step: float = 0.1) -> LoopTracker:
    tracker = LoopTracker()
    for index, loops in enumerate(readings):
        tracker.see(index * step, loops)
    return tracker


def test_the_true_time_left_lies_in_the_range():
    position = tracked([loop(100 + 5 * i)] for i in range(21)).moving([None])
    assert (position.done, position.total, position.rate) == (200, 1000, pytest.approx(50))
    low, high = position.seconds_left
    assert 16 / 2 < low < 16 < high < 16 * 2


def test_the_range_narrows_as_more_is_seen():
    (low, high), (later_low, later_high) = time_left(10**6, 10**3, 1), time_left(10**6, 10**6, 1e3)
    assert low < later_low < 1000 < later_high < high


def test_the_outermost_loop_that_moves_is_chosen_and_the_one_around_it_stands():
    tracker = tracked(
        [loop(3, 10, "epochs"), loop(i, 50, "batches", depth=1), loop(9 * i, 999, "rows", depth=2)]
        for i in range(10)
    )
    assert tracker.moving([None]).function == "batches"
    assert [position.function for position in tracker.standing([None])] == ["epochs"]


def test_the_inner_loop_of_an_endless_loop_is_not_progress():
    chance = random.Random(0)
    for _ in range(500):
        assert tracked([loop(chance.randrange(1000))] for _ in range(25)).moving([None]) is None
    slow_rounds = ([loop(i % 15)] for i in range(29))
    assert tracked(slow_rounds).moving([None]) is None


def test_a_few_items_about_to_end_are_not_progress_but_a_few_long_ones_are():
    assert tracked([loop(1 + i // 20, total=3)] for i in range(25)).moving([None]) is None
    assert tracked(([loop(1 + i // 20, total=3)] for i in range(25)), step=10).moving([None])


def test_a_new_run_of_a_loop_counts_once_it_has_lasted():
    assert tracked([loop(i)] for i in [500, *range(60)]).moving([None]).done == 59


def test_a_loop_that_stops_moving_or_ends_is_no_longer_progress():
    assert tracked([loop(min(i, 20))] for i in range(60)).moving([None])
    assert tracked([loop(min(i, 20))] for i in range(80)).moving([None]) is None
    assert tracked([loop(i)] if i < 20 else [] for i in range(23)).moving([None]) is None


def test_slow_steps_stay_progress_between_steps():
    assert tracked(([loop(i // 20)] for i in range(59)), step=1).moving([None])


def test_only_the_threads_asked_for_count():
    assert tracked([loop(i, thread=2)] for i in range(10)).moving([1]) is None
