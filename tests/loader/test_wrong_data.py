"""Where stock is silently wrong, we keep its results and warn; correct code hears nothing."""

import multiprocessing
import os
import random

import numpy as np
import pytest
import samples
import support
import torch
from torch.utils import data

import unstuck


def warnings_of(dataset, **options):
    events = []
    loader = unstuck.DataLoader(dataset, 4, num_workers=2, on_event=events.append, **options)
    for _ in range(2):
        list(loader)
    return [event["kind"] for event in events]


class Yields(data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def my_share(items):
    return items[data.get_worker_info().id :: 2]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: range(64), ["not_sharded"]),
        (lambda: range(3), ["not_sharded"]),
        (lambda: [(torch.rand(2), n) for n in range(64)], ["not_sharded"]),
        (lambda: my_share(range(64)), []),
        (lambda: my_share([0] * 64), []),
        (lambda: [(n, n // 2) for n in my_share(range(64))], []),
        (lambda: [(torch.rand(2), 0) for _ in range(64)], []),
        (list, []),
    ],
)
def test_streams(make, expected):
    assert warnings_of(Yields(make)) == expected


class Draws(samples.Noisy):
    def __init__(self, rng, draw):
        super().__init__()
        self.rng, self.draw = rng, draw

    def __getitem__(self, index):
        return self.draw(self.rng, index)


@pytest.mark.parametrize(
    ("rng", "draw", "expected"),
    [
        (np.random.default_rng(0), lambda rng, _: rng.random(), True),
        (np.random.RandomState(0), lambda rng, index: rng.rand(1 + index % 3).sum(), True),
        (random.Random(0), lambda rng, index: rng.random() if index % 3 == 0 else 0.0, True),
        (torch.Generator(), lambda rng, _: torch.rand(1, generator=rng), True),
        (np.random.default_rng(0), lambda rng, index: index, False),
        (random.Random(0), lambda rng, index: (rng.seed(index % 4), rng.random())[1], False),
    ],
)
def test_generators(rng, draw, expected):
    assert warnings_of(Draws(rng, draw)) == ["repeated_generator"] * expected


def test_seed_per_item_does_not_hide_a_repeated_generator():
    assert warnings_of(samples.OwnGenerator(), seed_per_item=True) == ["repeated_generator"]


def test_a_generator_seeded_for_each_worker_is_sound():
    assert warnings_of(samples.OwnGenerator(), worker_init_fn=samples.seed_own_generator) == []


def test_a_warning_is_printed_once_and_the_results_are_stocks(capfd):
    class Repeats(samples.OwnGenerator):
        pass

    options = {"batch_size": 4, "num_workers": 2}
    for _ in range(2):
        got = samples.epochs(unstuck.DataLoader(Repeats(), **options), 2)
        assert got == samples.stock(samples.OwnGenerator(), 2, **options)
    assert capfd.readouterr().err.count("dataset.rng, a Generator used by Repeats") == 1


class Records(samples.Noisy):
    def __init__(self, file, how):
        super().__init__()
        self.file, self.how = file, how
        self.lock = multiprocessing.Lock() if how == "locked" else None

    def reopen(self, _):
        self.file = open(self.file.name, "rb", buffering=0)  # noqa: SIM115

    def __getitem__(self, index):
        if self.how == "pread":
            return os.pread(self.file.fileno(), 1, index)
        self.file.seek(index)
        return self.file.read(1)


@support.needs_fork
@pytest.mark.parametrize("how", ["shared", "pread", "locked", "reopened"])
def test_file_offsets(tmp_path, how):
    (tmp_path / "records").write_bytes(bytes(range(256)))
    with open(tmp_path / "records", "rb", buffering=0) as file:
        dataset = Records(file, how)
        reopen = dataset.reopen if how == "reopened" else None
        found = warnings_of(dataset, worker_init_fn=reopen, multiprocessing_context="fork")
    assert found == ["shared_offset"] * (how == "shared")


def test_stop_iteration_ends_the_epoch_as_in_stock_and_is_named(events):
    dataset = samples.Faulty(samples.Noisy(), 21, lambda: next(iter(())))
    assert len(list(unstuck.DataLoader(dataset, 4, num_workers=2, on_event=events.append))) == 5
    assert "StopIteration was raised on item 21" in events[0]["message"]
