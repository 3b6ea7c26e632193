"""The time left, on readings of simulated jobs whose true ends are known."""

import json
import lzma
import random
import statistics
from dataclasses import replace
from pathlib import Path

import pytest

from unstuck._core.frames import Frame
from unstuck._diagnose import codec
from unstuck._diagnose.collect.series import Marks
from unstuck._diagnose.history import counts_alone, with_history
from unstuck._diagnose.judge.graph import Chain, Graph
from unstuck._diagnose.judge.job import Job
from unstuck._diagnose.judge.position import position_of
from unstuck._diagnose.judge.report import judge
from unstuck._diagnose.render import position as words
from unstuck._diagnose.snapshot import Count, Level, Mark, Process, Snapshot, Strand
from unstuck._watchdog import messages

FOLD, EPOCH, BATCH = (
    Level(Frame("/project/train.py", line, "main"), name, is_even=True)
    for line, name in ((10, "fold"), (12, "epoch"), (14, "batch"))
)
LATER = Frame("/project/train.py", 30, "main")


def nested(*levels, step=0.5):
    """The counts at a time since the start, for (level, total) pairs, outermost first."""

    def counts(seconds):
        steps, found = int(seconds / step), []
        for level, total in reversed(levels):
            steps, done = divmod(steps, total or 10**9)
            found.insert(0, Count(level, done, total and total - done))
        return tuple(found)

    return counts


def seen(counts, start, end, gap=0.1):
    marks = Marks()
    for index in range(round((end - start) / gap) + 1):
        marks.see(1 + start + index * gap, counts(start + index * gap))
    strand = Strand(1, marks=marks.kept())
    return Snapshot(
        (Process(7, strands=(strand,), started=1.0, memory=10**8),), 1 + end, end - start
    )


def position(snapshot, verdict="working"):
    graph = Graph(Job(codec.loads(codec.dumps(snapshot))).root.main)
    return position_of(graph, Chain(graph.chain().hops, verdict), None)


def asked(counts, at, verdict="working"):
    return position(seen(counts, at - 2.5, at), verdict)


def holds(found, truth, within=2.0):
    low, high = found.seconds_left
    return low <= truth <= high <= within * low


def test_an_early_answer_has_a_wider_range_that_still_holds():
    job = nested((replace(BATCH, before=True), 100_000), step=0.01)
    low, high = position(seen(job, 97.5, 100)).seconds_left
    early_low, early_high = position(seen(job, 99.3, 100)).seconds_left
    assert early_low < 900 < early_high and early_high / early_low > high / low


def test_the_benchmarks_askings_keep_their_score():
    """`python benchmarks/time_left.py keep` stores them."""
    askings = json.loads(lzma.decompress(Path(__file__).with_name("askings.json.xz").read_bytes()))
    found = [(truth, judge(codec.loads(text)).position) for truth, text in askings]
    ranges = [(truth, *each.seconds_left) for truth, each in found if each and each.seconds_left]
    assert len(ranges) >= 0.85 * len(askings) > 0
    assert sum(low <= truth <= high for truth, low, high in ranges) >= 0.9 * len(ranges)
    assert statistics.median(high / max(low, 1e-9) for _, low, high in ranges) < 2.1
    assert all(each.at_least <= truth for truth, each in found if each and not each.seconds_left)


def test_a_trainers_own_count_of_batches_shows_progress():
    batch = replace(BATCH, unit="batch", kind="flat")
    for step, verdict in ((0.1, "working"), (1000, "unknown")):
        assert judge(seen(nested((EPOCH, 8), (batch, 625), step=step), 5, 7.5)).verdict == verdict


def test_nested_loops_are_multiplied_out():
    job = nested((FOLD, 5), (EPOCH, 10), (BATCH, 1900), step=0.2)
    found = asked(job, at := (12 * 1900 + 411.5) * 0.2)
    assert words.headline(found).startswith("fold 2 of 5, epoch 3 of 10, batch 412 of 1,900; ")
    assert holds(found, 95_000 * 0.2 - at)
    data = words.as_data(found)
    assert [(level["done"], level["total"]) for level in data["levels"]] == [
        (1, 5),
        (2, 10),
        (411, 1900),
    ]
    assert data["levels"][2]["seconds_left"][1] < 600 < data["seconds_left"][0]


def test_the_age_gives_a_time_for_steps_too_slow_to_see():
    found = asked(nested((EPOCH, 50), step=600), 20.5 * 600)
    assert found.moving.rate == 0 and holds(found, 29.5 * 600, within=2.5)


def test_a_long_phase_before_the_loop_does_not_count_as_its_time():
    job = nested((replace(EPOCH, before=True), 20), (BATCH, 10), step=0.2)
    assert holds(asked(lambda seconds: job(seconds - 7200), 7211), 29, within=2.5)


def test_a_slow_first_step_has_no_time():
    found = asked(nested((EPOCH, 50), step=600), 300)
    assert (words.reached(found), found.seconds_left) == ("epoch 1 of 50", None)


def test_steps_that_an_earlier_run_had_done_are_not_taken_for_fast_ones():
    job = nested((BATCH, 100_000), step=0.1)
    assert holds(asked(lambda seconds: job(seconds + 9000), 100), 900)


@pytest.mark.parametrize(
    ("job", "headline", "why"),
    [
        (
            nested((EPOCH, None), (BATCH, 1000), step=0.1),
            " s left in the loop at train.py:14",
            "the loop at train.py:12 has no known end",
        ),
        (
            nested((replace(BATCH, after=LATER), 1000), step=0.1),
            " s left in the loop at train.py:14, then more",
            "more work follows at train.py:30",
        ),
        (
            nested((EPOCH, 100), (replace(BATCH, after=LATER), 1000), step=0.1),
            "; at least ",
            "once the first epoch has ended",
        ),
    ],
)
def test_an_inner_loops_time_is_never_the_jobs(job, headline, why):
    found = asked(job, 30)
    assert found.seconds_left is None and words.as_data(found)["seconds_left"] is None
    assert headline in words.headline(found) and why in words.covers(found)


def test_a_validation_is_counted_once_an_epoch_has_shown_it():
    def job(seconds):
        epoch, within = divmod(seconds, 150)
        if within < 100:
            level, done, total = replace(BATCH, after=LATER), int(within * 10), 1000
        else:
            level, done, total = replace(BATCH, before=True), int(within * 10) - 1000, 500
        return Count(EPOCH, int(epoch), 20 - int(epoch)), Count(level, done, total - done)

    for at in (800, 870):
        assert holds(asked(job, at), 3000 - at, within=3)


def test_a_rare_validation_is_not_multiplied_by_all_steps():
    rare = replace(BATCH, is_occasional=True)

    def job(seconds):
        done = int((seconds - 1000) * 10)
        return Count(EPOCH, 10_000, 30_000), Count(rare, done, 500 - done)

    assert holds(asked(job, 1010), 3100, within=2.5)


def test_a_loop_that_may_end_early_gives_only_the_most():
    found = asked(nested((replace(EPOCH, early=20), 1000), step=0.1), 10)
    assert found.seconds_left[0] == 0 and "; at most " in words.headline(found)


def test_numbers_that_were_read_wrongly_are_left_out():
    job, chance = nested((BATCH, 100_000), step=0.01), random.Random(0)
    for wrong in range(26):
        snapshot = seen(job, 97.5, 100)
        marks = list(snapshot.processes[0].strands[0].marks)
        marks[wrong] = Mark(marks[wrong].time, job(chance.choice([1, 900])))
        process = Process(7, strands=(Strand(1, marks=tuple(marks)),), started=1.0)
        assert holds(position(replace(snapshot, processes=(process,))), 900)


def test_a_loop_that_keeps_starting_over_has_no_time():
    job, chance = nested((BATCH, 1000)), random.Random(0)
    assert all(asked(lambda _: job(chance.uniform(0, 500)), 100) is None for _ in range(100))


def test_loops_that_start_over_in_an_endless_one_are_told_as_they_are_now():
    job = nested((FOLD, None), (EPOCH, 3), (BATCH, 100), step=1)
    for at in range(310, 1000, 50):
        found = position(seen(lambda t: (Count(FOLD), *job(t)[1:]), 0, at, gap=2))
        assert [stage.done for stage in found.stages] == [at // 100 % 3, at % 100]
        assert found.seconds_left is None


def test_a_job_that_stands_says_where_and_for_how_long():
    job = nested((EPOCH, 10), (BATCH, 1000), step=0.1)
    found = position(seen(lambda seconds: job(min(seconds, 241.15)), 0, 542, gap=2), "waiting")
    told = "it had got to epoch 3 of 10, batch 412 of 1,000, and has stood there for 5 min"
    assert (words.of_a_slow_job(found), found.seconds_left) == (told, None)


def test_a_long_wait_after_one_quick_step_is_not_taken_for_the_pace():
    job = nested((BATCH, 1000), step=2)
    found = position(seen(lambda seconds: job(min(seconds, 3)), 0, 180, gap=2), "waiting")
    assert "has stood there for 3 min" in words.of_a_slow_job(found)


def test_a_watchdogs_history_narrows_the_range_and_stays_small():
    job, at = nested((replace(EPOCH, before=True), 100), step=70), 5000
    history, look = counts_alone(seen(job, 0, at - 2, gap=2)), seen(job, at - 0.4, at)
    alone, helped = position(look), position(with_history(look, history))
    assert holds(helped, 2000, within=1.5) and not holds(alone, 2000, within=1.5)
    assert len(history.processes[0].strands[0].marks) < 100


def test_a_job_that_has_slowed_down_is_not_timed_by_its_past_alone():
    job = nested((BATCH, 10_000), step=0.1)
    snapshot = seen(lambda seconds: job(min(seconds, 300 + (seconds - 300) / 3)), 0, 420, gap=2)
    assert position(snapshot).seconds_left[1] > 2 * 660


def test_a_bar_that_is_updated_by_hand_shows_progress():
    bar = replace(BATCH, kind="flat")
    for rate, verdict in ((10, "working"), (0, "unknown")):
        done = lambda seconds, rate=rate: int(rate * seconds)  # noqa: E731
        snapshot = seen(lambda t, done=done: (Count(bar, done(t), 900 - done(t), 0, 1.0),), 5, 7.5)
        assert judge(snapshot).verdict == verdict


def test_the_last_words_give_the_next_time_limit():
    found = position(seen(nested((EPOCH, 100), step=72), 0, 3600, gap=2))
    first, advice = messages.cut_short("got SIGTERM", found, 3600)
    assert "the job got SIGTERM after 60 min: epoch 51 of 100; " in first
    assert "(--time=2:" in advice
