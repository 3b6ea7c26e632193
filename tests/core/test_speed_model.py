"""The arithmetic of the account, the advice and the slow rank."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unstuck._core import account, advice, stragglers
from unstuck._core.stragglers import RankEpoch

seconds = st.floats(0, 1e4).map(lambda number: round(number, 6))
parts = st.dictionaries(st.sampled_from(account.PARTS), seconds)


@given(seconds, parts, parts)
def test_the_parts_add_up_to_the_wait(waited, timed, work):
    divided = account.divide(waited, timed, work)
    assert sum(divided.values()) == pytest.approx(waited)
    assert min(divided.values()) >= 0


def test_a_lines_rows_are_merged_and_share_their_parts_share():
    def row(line, call, part, seconds):
        return account.HotLine("a.py", line, "f", call, "", part, seconds, 0.0)

    rows = [row(1, "open", "reading", 2), row(1, "read", "reading", 4), row(9, "", "start_up", 50)]
    sampled, shares = {"reading": 8, "start_up": 50}, {"reading": 0.8, "start_up": 0.2}
    found = [(each.line, each.call, each.share) for each in account.hottest(rows, sampled, shares)]
    assert found == [(1, "read", pytest.approx(0.6)), (9, "", 0.2)]


# Two workers keep a loop waiting on a machine with eight cores.
EPOCH = advice.Epoch(
    batches=1000,
    step=10,
    flow=30,
    drawing=0,
    receiving=0,
    start_up=0.1,
    imports=0.1,
    work=80,
    work_cpu=80,
    blocked=0,
    loop_cpu=1,
    busiest=40,
    workers=2,
    cores=8,
    most_workers=32,
    can_persist=True,
    can_read_ahead=True,
)
WAITING = {"work_cpu": 1, "blocked": 79, "can_use_threads": True}
TINY = {"work": 0.02, "work_cpu": 0.05, "busiest": 0.1, "step": 0.01, "flow": 0.2, "start_up": 0.01}


@pytest.mark.parametrize(
    ("changes", "kind", "workers", "expected"),
    [
        ({}, "num_workers", 8, 10.3),
        ({"cores": 2}, None, 0, 0),
        ({"slowest": 29}, None, 0, 0),
        ({"can_resize": False}, None, 0, 0),
        ({"step": 40, "flow": 0.1}, None, 0, 0),
        ({"most_workers": 4}, "num_workers", 4, 20.1),
        ({"start_up": 100}, "persistent_workers", 0, 40),
        ({"start_up": 100, "imports": 90, "can_reuse": True}, "reuse_workers", 0, 50),
        ({"work": 20, "work_cpu": 20, "busiest": 11}, "read_ahead", 0, 11.1),
        (WAITING | {"cores": 2}, "num_workers", 8, 10.5),
        (WAITING | {"most_workers": 2}, "threads", 8, 10.1),
        ({"on_threads": True, "work_cpu": 40, "blocked": 40, "start_up": 0}, "processes", 5, 10.5),
        (TINY | {"loop_cpu": 0.1, "can_read_ahead": False}, "num_workers", 0, 0.03),
    ],
)
def test_the_next_step(changes, kind, workers, expected):
    step = advice.next_step(replace(EPOCH, **changes)) or advice.Step(None, 0)
    assert step == (kind, pytest.approx(expected, rel=0.02), workers)


@pytest.mark.parametrize(("workers", "cpu"), [(8, 20), (2, 10)])
def test_queueing_slows_the_cores_only_if_others_cause_it(workers, cpu):
    """Workers ran or queued for the whole of 10 s, on 2 cores."""
    usage = advice.Usage(10 * workers, cpu, 0.0, 0.0, 0.0, 10, 2)
    assert advice.split_usage(usage, workers, False) == (20, 0, 0)


@pytest.mark.parametrize("cpu", [10, 2.5])
def test_threads_on_a_busy_machine_are_not_taken_for_idle(cpu):
    usage = advice.Usage(20, 0, 0.25, cpu, cpu, 10, 2)
    assert advice.split_usage(usage, 2, True) == (10, 5, 0)


def test_a_pool_is_told_of_uneven_work_or_of_waiting():
    run = advice.PoolRun(10, 13, 13, 0, 10, 27, 4, 4, 4)
    assert advice.next_pool_step(run) == ("smaller_chunks", 3.25, 0)
    busy = replace(run, busy=40, cpu=40, longest=0.1, tail=0, tasks=400)
    assert advice.next_pool_step(busy) is None
    assert advice.next_pool_step(replace(busy, cpu=1, blocked=39)) == ("more_workers", 2.5, 16)
    unfed = replace(busy, busy=28, cpu=1, blocked=27)
    assert advice.next_pool_step(unfed) == ("more_workers", pytest.approx(4.75), 16)


def ranks(lateness, shares=(0, 0, 0), buckets=1):
    """A step takes a second, and `lateness(rank, step)` says how late a rank enters it."""
    calls = [(step, bucket) for step in range(21) for bucket in range(buckets)]
    return [
        RankEpoch(share, {f"{s} {b}": 100 + s + b / 1000 + lateness(rank, s) for s, b in calls})
        for rank, share in enumerate(shares)
    ]


@pytest.mark.parametrize("buckets", [1, 10])
@pytest.mark.parametrize(("share", "cause"), [(0.7, "data"), (0.25, "step")])
def test_the_late_rank_is_found(buckets, share, cause):
    found = stragglers.find(ranks(lambda rank, _: 0.5 * (rank == 2), (0.2, 0.2, share), buckets))
    assert (found.rank, found.cause, found.delay) == (2, cause, pytest.approx(0.5, abs=0.03))


def test_ranks_that_take_turns_are_not_blamed():
    assert stragglers.find(ranks(lambda rank, step: 0.9 * (rank == step % 3))) is None


def test_without_a_recorder_only_data_is_blamed():
    assert stragglers.find([RankEpoch(0.1, {}), RankEpoch(0.6, {})]).cause == "data"
    assert stragglers.find([RankEpoch(0.6, {}), RankEpoch(0.6, {})]) is None
