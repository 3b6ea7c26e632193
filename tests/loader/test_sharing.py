"""Lanes that share a process give the batches of separate workers, or refuse by name."""

import functools
import io
import operator
import os
import random
import threading

import numpy as np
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
        (Holds({"a": (n for n in range(3))}), r"dataset\.thing\[\.\.\.\] is a generator"),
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

    with pytest.raises(unstuck.NotRepeatable, match=r"dataset\.thing\[\.\.\.\] is an open LMDB"):
        list(unstuck.DataLoader(Holds({}, read), **OPTIONS))


def bump(table, index):
    table[index] += 1
    return float(table[index])


def bump_row(rows, index):
    rows[index]["reads"] += 1
    return rows[index]["reads"]


def bump_elsewhere(table, index):
    table[index + 1234] += 1
    return float(table[index + 1234])


def bump_through_view(arrays, index):
    arrays[0][0] += 1
    return arrays[1][0]


def with_view():
    array = np.zeros(4)
    return array, array[:2]


def count_calls(thing, index, calls=[0]):  # noqa: B006
    calls[0] += 1
    return calls[0]


def set_variable(worker):
    os.environ["WORKER"] = str(worker)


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
        (lambda: [0] * 30_000, bump_elsewhere, None),
        (lambda: np.zeros(1 << 20), bump_elsewhere, None),
        (with_view, bump_through_view, None),
        (list, count_calls, None),
        (list, lambda *_: os.environ["WORKER"], set_variable),
        (lambda: random.Random(1).random, lambda draw, _: draw(), None),
        (lambda: io.BytesIO(b"0123456789"), lambda file, _: file.read(1)[0], None),
        (lambda: np.random.PCG64(0), lambda bits, _: bits.random_raw() % 100, None),
    ],
)
def test_data_that_is_written_is_each_lanes_own(make, use, init, events):
    options = {"sampler": [7] * 9, "worker_init_fn": init, **OPTIONS}
    expected = samples.epochs(data.DataLoader(Holds(make(), use), **options))
    loader = unstuck.DataLoader(Holds(make(), use), on_event=events.append, **options)
    assert samples.epochs(loader) == expected
    assert {event["kind"] for event in events} - {"repeated_generator"} == {"shared_process"}
    assert "Native state" in events[0]["message"]


def test_a_write_to_large_data_raises_or_with_retries_starts_again_with_copies():
    def make():
        return Holds([0] * 30_000, lambda t, i: operator.setitem(t, i, t[i] + 1) or t[i])

    options = {"sampler": [7] * 9, **OPTIONS}
    with pytest.raises(unstuck.NotRepeatable, match=r"(?s)written to dataset\.thing.*retries=2"):
        list(unstuck.DataLoader(make(), **options))
    expected = samples.epochs(data.DataLoader(make(), **options))
    assert samples.epochs(unstuck.DataLoader(make(), retries=2, **options)) == expected


def hidden_bump(table, index):
    cell = table[123_457:123_458]
    return np.add(cell, 1, cell)[0]


def hidden_row_bump(rows, index):
    return operator.iadd(rows[77_777], [0]) and len(rows[77_777])


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: np.zeros(1 << 21), hidden_bump),
        (lambda: [[n] for n in range(100_000)], hidden_row_bump),
    ],
)
def test_a_write_to_one_cell_that_no_index_names_is_seen(make, use):
    with pytest.raises(unstuck.NotRepeatable, match=r"written to dataset\.thing"):
        list(unstuck.DataLoader(Holds(make(), use), **OPTIONS))


def test_the_argument_overrides_the_variable():
    batches = iter(unstuck.DataLoader(range(9), max_processes=2, quiet=True, **OPTIONS))
    assert len(batches._workers) == 2
    assert torch.cat(list(batches)).tolist() == list(range(9))
    with pytest.raises(unstuck.OptionError, match="max_processes must be"):
        unstuck.DataLoader(range(9), max_processes=0, **OPTIONS)


@support.linux_only
def test_large_data_that_is_only_read_is_not_copied(tmp_path):
    # A worker of this process would also copy pages of whatever earlier tests have left.
    source = f"""
        import numpy as np, psutil, torch, unstuck

        class Boxes(torch.utils.data.Dataset):
            def __init__(self):
                self.rows = [{{"boxes": [n]}} for n in range(200_000)], np.ones(6_000_000)

            def __len__(self):
                return 12

            def __getitem__(self, index):
                sample = {{"box": self.rows[0][index]["boxes"][0]}}
                box = torch.tensor(sample["box"]).float()
                box += self.rows[1][index]
                sample["box"] = box
                return sample["box"]

        batches = iter(unstuck.DataLoader(Boxes(), **{OPTIONS}))
        assert [next(batches).item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
        (worker,) = batches._workers
        print(psutil.Process(worker.pid).memory_full_info().uss)
    """
    assert int(support.run_with_torch(tmp_path, source).stdout) < 45e6


class Balanced(data.IterableDataset):
    def __init__(self):
        self.by_class = [iter(range(9)) for _ in range(60_000)]

    def __iter__(self):
        with torch.set_grad_enabled(data.get_worker_info().id == 1):
            for _ in range(3):
                yield next(self.by_class[1001]), torch.is_grad_enabled()


def test_each_lane_keeps_its_iterators_and_its_grad_mode():
    ours = unstuck.DataLoader(Balanced(), quiet=True, **OPTIONS)
    assert samples.epochs(ours) == samples.epochs(data.DataLoader(Balanced(), **OPTIONS))
