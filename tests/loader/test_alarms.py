"""A signal's handler that raises inside next() never loses a batch in silence."""

import os
import signal

import pytest
import support

import unstuck

pytestmark = support.needs_fork


class Late(Exception):
    pass


def late(*_):
    raise Late


@pytest.fixture
def handlers():
    numbers = signal.SIGALRM, signal.SIGUSR1
    before = [signal.signal(number, late) for number in numbers]
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


def arrive(index, number):
    if index == 1:
        os.kill(os.getpid(), number)
    return index


class Ringing:
    """The second one sends a signal as it is unpickled."""

    def __init__(self, index, number):
        self.arguments = index, number

    def __reduce__(self):
        return arrive, self.arguments


def ringing(number):
    items = [Ringing(index, number) for index in range(4)]
    return iter(unstuck.DataLoader(items, None, num_workers=1, multiprocessing_context="fork"))


def test_an_alarm_waits_until_the_batch_is_handed_over(handlers, monkeypatch):
    monkeypatch.setattr("unstuck._os.alarms._STEP", 1000)
    batches = ringing(signal.SIGALRM)
    assert [next(batches), next(batches)] == [0, 1]
    assert signal.getsignal(signal.SIGALRM) is late
    assert signal.getitimer(signal.ITIMER_REAL)[0] > 0
    assert list(batches) == [2, 3]


def test_any_other_handler_that_costs_a_batch_ends_the_epoch(handlers):
    batches = ringing(signal.SIGUSR1)
    assert next(batches) == 0
    with pytest.raises(Late):
        next(batches)
    with pytest.raises(unstuck.WorkerError, match="Late ended this epoch"):
        next(batches)


def test_an_alarm_still_ends_a_wait_in_the_sampler(handlers):
    def indices():
        yield from range(2)
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        support.wait_until(bool)  # Python misses a signal that comes just as a sleep begins.

    batches = iter(unstuck.DataLoader(range(4), sampler=indices(), num_workers=1))
    with pytest.raises(Late):
        next(batches)
