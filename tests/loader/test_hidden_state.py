"""A lane that comes back within its epoch is exact, wherever its state lies."""

import collections
import ctypes
import functools
import itertools
import random
import time

import numpy as np
import pytest
import samples
import support
import torch
from torch.utils import data

import unstuck
from unstuck._loader.backends import replays

pytestmark = support.needs_fork
LENGTH = 600
GLOBAL = random.Random()


class Rare(data.Dataset):
    """Draws from `source` so seldom that the batches before a stop seldom show it."""

    def __init__(self, source, pause=0.0):
        self.source, self.pause = source, pause

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        time.sleep(self.pause)
        return float(self.source() % 1000) if index % 290 == 5 else 0.0


def in_one_of_many_parts(count):
    parts = [samples.Noisy() for _ in range(count)]
    parts[31].rng = random.Random(0)
    return lambda: parts[31].rng.random()


def in_the_c_library():
    library = ctypes.CDLL(None)
    library.srand(0)
    return lambda: library.rand()


def in_a_global():
    GLOBAL.seed(0)
    return lambda: GLOBAL.random()


def in_a_long_table():
    table = [0] * 5000

    def bump():
        table[4321] += 1
        return table[4321]

    return bump


def in_an_order():
    order = collections.OrderedDict.fromkeys([1, 2, 3])
    return lambda: order.move_to_end(next(iter(order))) or next(iter(order))


SOURCES = {
    "an order": in_an_order,
    "one of 60 parts": lambda: in_one_of_many_parts(60),
    "one of 20,000 parts": lambda: in_one_of_many_parts(20_000),
    "a bit generator": lambda: np.random.PCG64(0).random_raw,
    "the C library": in_the_c_library,
    "an iterator": lambda: itertools.cycle([1, 2, 3]).__next__,
    "a global": in_a_global,
    "a long table": in_a_long_table,
}


def resume(make, stop, events):
    """The whole run of two epochs, and the rest of one that was saved after `stop` batches."""
    first = make()
    batches = (batch for _ in range(2) for batch in first)
    begun = list(itertools.islice(batches, stop))
    state = first.state_dict()
    whole, resumed = torch.cat([*begun, *batches]), make()
    resumed.on_event = events.append
    resumed.load_state_dict(state)
    epochs = range(2 - 2 * stop // LENGTH)
    return whole[2 * stop :], torch.cat([batch for _ in epochs for batch in resumed])


@pytest.mark.parametrize(
    ("source", "workers"),
    # One walk looks at a dataset wherever it runs. Without workers, three kinds stand for all.
    [(source, 1) for source in SOURCES]
    + [(s, 0) for s in ("a global", "the C library", "an order")],
)
def test_a_resumed_epoch_is_exact(source, workers, events):
    def make():
        return unstuck.StatefulDataLoader(Rare(SOURCES[source]()), 2, num_workers=workers)

    expected, got = resume(make, 280, events)
    assert got.any()
    assert torch.equal(got, expected)
    assert [event for event in events if event["kind"] not in ("replay", "not_resumable")] == []


def test_a_large_dataset_of_plain_rows_resumes_from_a_mark(tmp_path, events, free_checkpoints):
    tally = support.Tally(tmp_path)

    def make():
        dataset = samples.Tallied(samples.Noisy(LENGTH), tally)
        dataset.rows, dataset.pixels = [(str(n), n) for n in range(6000)], torch.ones(600_000)
        return unstuck.StatefulDataLoader(dataset, 2, num_workers=1, on_event=events.append)

    first = make()
    list(itertools.islice(first, 290))
    resumed = make()
    resumed.load_state_dict(first.state_dict())
    assert len(list(resumed)) == 10
    assert tally.lines().count("0") == 1
    assert events == []


def test_a_recovered_lane_is_exact_and_a_long_replay_says_how_far_it_is(
    tmp_path, events, monkeypatch
):
    # Well over this much of the replay is ordered only after its first batch has been counted.
    monkeypatch.setattr(replays, "_FIRST_NOTICE", 0.5)
    fuse = support.Fuse(tmp_path)
    dataset = samples.Faulty(Rare(np.random.PCG64(0).random_raw, 0.003), 580, support.kill, fuse)
    got = torch.cat(
        list(unstuck.DataLoader(dataset, 2, num_workers=1, retries=2, on_event=events.append))
    )
    assert fuse.blown
    assert got.tolist() == list(itertools.islice(Rare(np.random.PCG64(0).random_raw), LENGTH))
    assert [event["kind"] for event in events[:2]] == ["death", "replay"]
    assert 0 < events[1]["done"] < events[1]["total"] == 290
    assert "dataset.inner.source" in events[1]["message"]


def start_slowly_again(folder, _):
    if support.Fuse(folder).blown:
        time.sleep(replays._FIRST_NOTICE)


def test_a_slow_start_does_not_count_as_a_long_replay(tmp_path, events, monkeypatch):
    monkeypatch.setattr(replays, "_FIRST_NOTICE", 1.0)
    fuse = support.Fuse(tmp_path)
    # Two batches are replayed. The last gets no notice, so only the start could cause one.
    dataset = samples.Faulty(Rare(np.random.PCG64(0).random_raw), 4, support.kill, fuse)
    init = functools.partial(start_slowly_again, tmp_path)
    list(
        unstuck.DataLoader(
            dataset, 2, num_workers=1, retries=2, worker_init_fn=init, on_event=events.append
        )
    )
    assert fuse.blown
    assert [event["kind"] for event in events] == ["death"]
