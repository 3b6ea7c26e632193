"""Lanes that share a process give the batches of separate workers, or refuse by name."""

import functools
import random
import threading

import numpy as np
import psutil
import pytest
import samples
import support
import torch
from torch.utils import data

import unstuck

pytestmark = support.needs_fork
OPTIONS = {"num_workers": 3, "multiprocessing_context": "fork"}


@pytest.fixture(autouse=True)
def _capped(monkeypatch):
    monkeypatch.setenv("UNSTUCK_MAX_WORKERS", "1")


class Holds(data.Dataset):
    def __init__(self, thing, use=lambda thing, index: index):
        self.thing, self.use = thing, use

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.use(self.thing, index)


@functools.lru_cache
def own_generator():
    return random.Random(data.get_worker_info().id)


@pytest.mark.parametrize(
    ("dataset", "named"),
    [
        (Holds(None, lambda *_: own_generator().random()), "own_generator has an lru_cache"),
        (Holds(threading.local()), r"dataset\.thing is a threading\.local"),
        (Holds({"a": (n for n in range(3))}), r"dataset\.thing\['a'\] is a generator"),
    ],
)
def test_state_that_cannot_be_kept_apart_is_refused_by_name(dataset, named):
    with pytest.raises(unstuck.NotRepeatable, match=named):
        list(unstuck.DataLoader(dataset, **OPTIONS))


def test_a_database_that_each_worker_opens_for_itself_is_refused_if_it_is_an_lmdb(tmp_path):
    lmdb = pytest.importorskip("lmdb")

    def read(opened, index):
        opened["db"] = opened.get("db") or lmdb.open(str(tmp_path))
        return index

    with pytest.raises(unstuck.NotRepeatable, match=r"dataset\.thing\['db'\] is an open LMDB"):
        list(unstuck.DataLoader(Holds({}, read), **OPTIONS))


def bump(table, index):
    table[index] += 1
    return float(table[index])


def bump_row(rows, index):
    rows[index]["reads"] += 1
    return rows[index]["reads"]


def shuffle_rows(_):
    random.shuffle(data.get_worker_info().dataset.thing)


@pytest.mark.parametrize(
    ("make", "use", "init"),
    [
        (lambda: [0] * 30_000, bump, None),
        (lambda: dict.fromkeys(range(30_000), 0), bump, None),
        (lambda: np.zeros(1 << 20), bump, None),
        (lambda: torch.zeros(1 << 20), bump, None),
        (lambda: [{"reads": 0} for _ in range(11_000)], bump_row, None),
        (lambda: list(range(30_000)), list.__getitem__, shuffle_rows),
        (lambda: np.random.PCG64(0), lambda bits, _: bits.random_raw() % 100, None),
    ],
)
def test_large_data_that_is_written_is_each_lanes_own(make, use, init, events):
    options = {"sampler": [7] * 9, "worker_init_fn": init, **OPTIONS}
    expected = samples.epochs(data.DataLoader(Holds(make(), use), **options))
    loader = unstuck.DataLoader(Holds(make(), use), on_event=events.append, **options)
    assert samples.epochs(loader) == expected
    assert [event["kind"] for event in events] == ["shared_process"]
    assert "Native state" in events[0]["message"]


@support.linux_only
def test_large_data_that_is_only_read_is_not_copied():
    rows = [{"boxes": [n]} for n in range(200_000)], np.ones(6_000_000)
    dataset = Holds(rows, lambda rows, index: rows[0][index]["boxes"][0] + rows[1][index])
    batches = iter(unstuck.DataLoader(dataset, **OPTIONS))
    assert [next(batches).item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    assert psutil.Process(batches._workers[0].pid).memory_full_info().uss < 45e6
