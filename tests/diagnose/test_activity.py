from dataclasses import replace

import pytest

from unstuck._diagnose.judge.activity import proves_deadlock, signal_is_harmless, summarise
from unstuck._diagnose.snapshot import ProcessSample, ThreadSample, Wait

PARKED = ThreadSample(1, "sleeping", 1.0, 5, 2, Wait("lock", timed=False, resumes=True))
RUNNING = ThreadSample(1, "running", 1.0, 5, 2)


def series(*threads: ThreadSample, seconds: float = 2.5, **facts) -> list[ProcessSample]:
    return [ProcessSample(step / 2, 1.0, threads, **facts) for step in range(int(seconds * 2) + 1)]


def test_proof_needs_two_unchanged_seconds():
    assert proves_deadlock(series(PARKED, seconds=2))
    assert not proves_deadlock(series(PARKED, seconds=1.5))
    assert not proves_deadlock([])


@pytest.mark.parametrize(
    "other",
    [
        RUNNING,
        replace(PARKED, wait=Wait("lock", timed=True)),
        replace(PARKED, wait=Wait("lock", timed=None)),
        replace(PARKED, wait=Wait("shared lock", timed=False)),
        replace(PARKED, wait=Wait("pipe", timed=False)),
        replace(PARKED, wait=None),
        replace(PARKED, state="stopped"),
        replace(PARKED, wakeups=None),
    ],
)
def test_one_thread_that_may_wake_spoils_the_proof(other):
    assert not proves_deadlock(series(PARKED, replace(other, id=2)))


def test_threads_that_are_asleep_at_every_look_but_ran_in_between_are_not_deadlocked():
    samples = series(PARKED)
    samples[-2:] = [replace(s, threads=(replace(PARKED, wakeups=6),)) for s in samples[-2:]]
    assert not proves_deadlock(samples)


@pytest.mark.parametrize("facts", [{"wakers": ("a timer",)}, {"frozen": True}])
def test_a_timer_or_a_freezer_spoils_the_proof(facts):
    assert not proves_deadlock(series(PARKED, **facts))


def test_a_signal_is_harmless_only_if_the_main_thread_was_never_seen_in_io():
    reading = replace(PARKED, wait=Wait("socket"))
    assert signal_is_harmless(series(RUNNING) + series(PARKED, replace(reading, id=2)))
    assert not signal_is_harmless(series(reading) + series(RUNNING))
    assert not signal_is_harmless(series(replace(PARKED, wait=None)))
    assert not signal_is_harmless(series(ThreadSample(1, "unknown")))
    assert not signal_is_harmless([])


@pytest.mark.parametrize(("swapped", "expected"), [(10**9, "swapping"), (0, None)])
def test_page_faults_are_swapping_only_if_memory_is_in_swap(swapped, expected):
    samples = series(replace(PARKED, wait=Wait("disk")), swapped=swapped)
    samples = [replace(sample, major_faults=int(500 * sample.time)) for sample in samples]
    assert summarise(samples).starvation == expected


@pytest.mark.parametrize(
    ("cores", "throttled", "expected"),
    [(0.9, 0, None), (0.9, 10, None), (0.3, 0, None), (0.3, 10, "throttled"), (0.1, 0, "crowded")],
)
def test_starvation_is_getting_little_of_what_was_asked_for(cores, throttled, expected):
    samples = [
        replace(sample, cpu=cores * sample.time, throttled=int(throttled * sample.time))
        for sample in series(RUNNING)
    ]
    assert summarise(samples).starvation == expected
