"""The options that act on single items, and those that leave results as they are."""

import itertools
import os
import random
import threading

import numpy as np
import pytest
import samples
import support
import torch
from samples import Faulty, epochs, stock
from torch.utils import data

import unstuck
from unstuck._core import sizing

OPTIONS = {"batch_size": 4, "num_workers": 2}


def indices_of(loader):
    return [indices.tolist() for _, indices in loader]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (samples.raise_value_error, "bad pixel"),
        (support.crash, support.CRASH),
        (samples.hang, "timed out"),
    ],
)
def test_a_bad_item_is_left_out_and_listed(fault, cause, capfd):
    dataset = Faulty(samples.Noisy(24), {5, 18}, fault)
    timeout = 2 if fault is samples.hang else None
    loader = unstuck.DataLoader(dataset, on_error="skip", item_timeout=timeout, **OPTIONS)
    expected = [[n for n in range(s, s + 4) if n not in (5, 18)] for s in range(0, 24, 4)]
    assert indices_of(loader) == expected
    assert [skip.index for skip in loader.skipped] == [5, 18]
    assert all(cause in skip.cause for skip in loader.skipped)
    assert capfd.readouterr().err.count("skipped item") == 2


class FaultyBatches(Faulty):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("fault", [samples.raise_value_error, support.crash])
def test_the_bad_item_is_found_inside_getitems(fault):
    loader = unstuck.DataLoader(
        FaultyBatches(samples.Noisy(8), 5, fault), on_error="skip", **OPTIONS
    )
    assert indices_of(loader) == [[0, 1, 2, 3], [4, 6, 7]]
    assert [skip.index for skip in loader.skipped] == [5]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_with_no_good_item_borrows_one_from_the_same_sampler(workers):
    dataset = Faulty(samples.Noisy(), {10, 11, 14, 15}, samples.raise_value_error)
    loader = unstuck.DataLoader(
        dataset, 2, sampler=range(10, 18), num_workers=workers, on_error="skip"
    )
    assert indices_of(loader) == [[12], [12, 13], [12], [16, 17]]


def test_past_max_errors_it_raises():
    dataset = Faulty(samples.Noisy(), range(0, 96, 5), samples.raise_value_error)
    loader = unstuck.DataLoader(dataset, on_error="skip", max_errors=3, **OPTIONS)
    with pytest.raises(unstuck.TooManyErrors, match="max_errors=3"):
        list(loader)
    assert len(loader.skipped) == 4


def test_without_skipping_item_timeout_raises_with_the_line():
    loader = unstuck.DataLoader(Faulty(samples.Noisy(), 5, samples.hang), item_timeout=2, **OPTIONS)
    with pytest.raises(unstuck.Timeout, match=r"(?s)item 5.*in hang"):
        list(loader)


def test_item_timeout_also_ends_a_batch_that_is_being_repeated(tmp_path):
    class GoesStale(samples.Noisy):
        def __getitem__(self, index):
            if index == 20:
                (tmp_path / "stale").touch()
            if (tmp_path / "stale").exists():
                samples.hang()
            return index

    loader = unstuck.DataLoader(GoesStale(), 4, num_workers=1, on_error="skip", item_timeout=2)
    with pytest.raises(unstuck.Timeout, match=r"(?s)repeating its batch.*in hang"):
        list(loader)


class FailsByChance(samples.Noisy):
    def __getitem__(self, index):
        if random.random() < 0.05:
            raise ValueError("the crop is empty")
        return index


class BatchesFailByChance(FailsByChance):
    __getitems__ = FaultyBatches.__getitems__


@pytest.mark.parametrize(
    "dataset",
    [data.Subset(FailsByChance(), range(320)), BatchesFailByChance(320)],
    ids=["subset", "getitems"],
)
def test_items_that_fail_by_chance_are_skipped_behind_getitems(dataset):
    samples.seed_all()
    loader = unstuck.DataLoader(dataset, 32, on_error="skip", quiet=True)
    got = torch.cat(list(loader)).tolist()
    assert loader.skipped
    assert sorted(got + [skip.index for skip in loader.skipped]) == list(range(320))


def flaky_mount():
    raise OSError("stale file handle")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_passing_error_is_retried_with_the_same_random_numbers(tmp_path, workers):
    dataset = Faulty(samples.Noisy(), 53, flaky_mount, support.Fuse(tmp_path, times=2))
    got = epochs(unstuck.DataLoader(dataset, 4, num_workers=workers, retry_on=OSError))
    assert dataset.fuse.blown == 2
    assert got == stock(samples.Noisy(), batch_size=4, num_workers=workers)


def test_a_retry_winds_the_datasets_own_generator_back_and_names_a_subsets_item(tmp_path, events):
    flaky = Faulty(samples.OwnGenerator(), 3, flaky_mount, support.Fuse(tmp_path))
    subset = data.Subset(flaky, range(1, 9))
    got = epochs(unstuck.DataLoader(subset, 4, retry_on=OSError, on_event=events.append))
    assert [event["index"] for event in events] == [2]
    assert got == stock(data.Subset(samples.OwnGenerator(), range(1, 9)), batch_size=4)


def test_a_passing_error_that_stays_is_raised():
    with pytest.raises(OSError, match="stale"):
        list(
            unstuck.DataLoader(Faulty(samples.Noisy(), 5, flaky_mount), retry_on=OSError, **OPTIONS)
        )


class Leaks(samples.Noisy):
    def __init__(self, length=60):
        super().__init__(length)
        self.leaked = []

    def __getitem__(self, index):
        self.leaked.append(b"x" * (10 << 20))
        return *super().__getitem__(index), len(self.leaked)


def drop_count(items):
    return data.default_collate([item[:2] for item in items])


@support.needs_fork
def test_a_leaking_worker_is_recycled_with_results_unchanged(events):
    options = {"num_workers": 1, "collate_fn": drop_count, "multiprocessing_context": "fork"}
    loader = unstuck.DataLoader(Leaks(), max_memory="200MB", on_event=events.append, **options)
    assert epochs(loader) == stock(samples.Noisy(60), num_workers=1)
    assert len(events) >= 3
    assert all(event["kind"] == "recycle" and event["memory"] < 260e6 for event in events)


@support.needs_fork
def test_a_leak_that_shows_in_the_results_is_not_recycled_away(capfd):
    loader = unstuck.DataLoader(Leaks(30), num_workers=1, max_memory="150MB")
    assert [count.item() for *_, count in loader] == list(range(1, 31))
    assert "no longer recycled" in capfd.readouterr().err


def train(loader):
    samples.seed_all()
    return [(samples.bits(batch), torch.rand(1).item()) for _ in range(2) for batch in loader]


@pytest.mark.parametrize("kind", [samples.Noisy, samples.Batched])
def test_seed_per_item_gives_the_same_at_any_count(kind):
    runs = [
        train(unstuck.DataLoader(kind(), 4, shuffle=True, num_workers=count, seed_per_item=True))
        for count in (0, 1, 3, "auto")
    ]
    assert runs[1:] == runs[:-1]
    values = {batch[1][0][-1] for batch, _ in runs[0]}
    assert len(values) == len(runs[0]) == 48


class DrawsLate(data.Sampler):
    """Shares its generator with training, so how far ahead it is read shows in its indices."""

    def __iter__(self):
        return (int(torch.randint(96, ())) for _ in range(150))


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 4},
        {"num_workers": 2, "prefetch_factor": 50},
        {"num_workers": 2, "persistent_workers": True},
    ],
    ids=str,
)
def test_seed_per_item_gives_the_same_however_the_workers_are_set_up(tmp_path, options):
    def run(**options):
        dataset = samples.Tallied(samples.Noisy(), support.Tally(tmp_path), pause=0.001)
        return train(
            unstuck.DataLoader(dataset, sampler=DrawsLate(), seed_per_item=True, **options)
        )

    assert run(**options) == run()


def test_seed_per_item_stacks_in_the_main_process_as_a_worker_does():
    mixed = [torch.tensor(0.1), torch.tensor(0.1, dtype=torch.float64)]
    inline, worker = (
        epochs(unstuck.DataLoader(mixed, 2, num_workers=count, seed_per_item=True))
        for count in (0, 1)
    )
    assert inline == worker


@pytest.mark.parametrize("drawn", [0, 1, 2, 700])
def test_reading_in_the_main_process_leaves_numpys_stream_and_its_spare_normal(drawn):
    def rest(read):
        np.random.seed(0)
        np.random.randn(drawn)
        read()
        return np.random.randn(3).tolist()

    loader = unstuck.DataLoader(samples.Noisy(4), seed_per_item=True)
    assert rest(lambda: list(loader)) == rest(lambda: None)


def test_seed_per_item_survives_a_kill_with_no_replay(tmp_path):
    tally, fuse = support.Tally(tmp_path), support.Fuse(tmp_path)
    dataset = Faulty(samples.Tallied(samples.Noisy(), tally), 53, support.kill, fuse)
    got = train(unstuck.DataLoader(dataset, seed_per_item=True, retries=2, **OPTIONS))
    assert fuse.blown
    assert got == train(unstuck.DataLoader(samples.Noisy(), 4, seed_per_item=True))
    assert len(tally.lines()) == 2 * 96 + 2


def test_auto_adds_workers_for_reads_that_wait(tmp_path):
    from unstuck._os.limits import usable_cores

    if support.WINDOWS or usable_cores() >= 16:
        pytest.skip("needs room to grow, and processes that start quickly")
    tally = support.Tally(tmp_path)
    loader = unstuck.DataLoader(samples.Tallied(range(400), tally, pause=0.05), num_workers="auto")
    assert isinstance(loader.num_workers, int)
    assert torch.cat(list(loader)).tolist() == list(range(400))
    assert len(list(tally.folder.iterdir())) > usable_cores()


@pytest.fixture
def restless(monkeypatch):
    """Makes "auto" change between the main process and two workers whenever it may."""
    counts = []

    def see(tuner, spell, most, may_go_inline):
        tuner.count = 0 if tuner.count and may_go_inline else 2
        tuner.spell_seconds = 0.0
        counts.append(tuner.count)

    monkeypatch.setattr(sizing, "_FIRST_SPELL", 0.0)
    monkeypatch.setattr(sizing.Tuner, "see", see)
    return counts


def test_auto_loses_nothing_when_it_moves_in_and_out_of_the_main_process(restless):
    got = train(unstuck.DataLoader(samples.Noisy(1000), num_workers="auto"))
    assert (0, 2) in itertools.pairwise(restless)
    assert got == train(unstuck.DataLoader(samples.Noisy(1000), seed_per_item=True))


class OpensLazily(samples.Noisy):
    def __init__(self, first):
        super().__init__(1000)
        self.first, self.opened_in = first, None

    def __getitem__(self, index):
        if index >= self.first:
            self.opened_in = self.opened_in or os.getpid()
        return self.opened_in in (None, os.getpid())


class AsksWhoItIs(samples.Noisy):
    def __getitem__(self, index):
        return data.get_worker_info() is not None


@pytest.mark.parametrize("dataset", [OpensLazily(0), AsksWhoItIs(1000)], ids=["opens", "asks"])
def test_auto_keeps_a_dataset_that_needs_a_worker_out_of_the_main_process(restless, dataset):
    assert all(unstuck.DataLoader(dataset, num_workers="auto"))
    assert set(restless) == {2}


def test_auto_makes_no_workers_from_a_dataset_that_the_main_process_has_opened(restless):
    dataset = OpensLazily(100)
    loader = unstuck.DataLoader(dataset, num_workers="auto")
    assert all(list(loader))
    assert dataset.opened_in == os.getpid()
    assert all(list(loader))


class Meets(data.Dataset):
    """Can only be read by four workers at once."""

    barrier = threading.Barrier(4)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.barrier.wait(support.PATIENCE)
        return torch.tensor([index, data.get_worker_info().id, os.getpid()])


def test_threads_keep_the_order_and_each_has_its_worker_info():
    rows = torch.cat(list(unstuck.DataLoader(Meets(), num_workers=4, worker_method="thread")))
    assert rows.tolist() == [[n, n % 4, os.getpid()] for n in range(16)]
    assert data.get_worker_info() is None


def test_threads_shard_a_stream_as_processes_do():
    ours = unstuck.DataLoader(samples.Stream(), worker_method="thread", **OPTIONS)
    assert indices_of(ours) == indices_of(unstuck.DataLoader(samples.Stream(), **OPTIONS))


class Range(data.IterableDataset):
    start, step = 0, 1

    def __iter__(self):
        return iter(range(self.start, 20, self.step))


def pick_shard(number):
    info = data.get_worker_info()
    inner = info.dataset.datasets[0]
    inner.start, inner.step = inner.start + number, inner.step * info.num_workers


def test_each_thread_may_set_its_own_dataset_up():
    dataset = data.ChainDataset([Range()])
    loader = unstuck.DataLoader(
        dataset, None, num_workers=2, worker_init_fn=pick_shard, worker_method="thread"
    )
    assert [list(loader), list(loader)] == [list(range(20))] * 2


@pytest.mark.parametrize(
    ("variable", "value", "options"),
    [
        ("UNSTUCK_WORKER_METHOD", "thread", {"num_workers": "auto"}),
        ("UNSTUCK_WORKER_METHOD", "thread", {"num_workers": 1, "item_timeout": 600}),
        ("UNSTUCK_SEED_PER_ITEM", "1", {"num_workers": 1, "worker_method": "thread"}),
    ],
)
def test_a_variable_gives_way_to_an_argument(monkeypatch, variable, value, options):
    monkeypatch.setenv(variable, value)
    assert list(unstuck.DataLoader(range(3), None, **options)) == [0, 1, 2]


def test_threads_name_errors_and_stalls(events):
    noticed = threading.Event()

    def stall_then_raise():
        noticed.wait(support.PATIENCE)
        raise ValueError("bad pixel")

    def hear(event):
        if "in stall_then_raise" in event["message"]:  # A crowded machine may stall it elsewhere.
            events.append(event["message"])
            noticed.set()

    dataset = Faulty(samples.Noisy(), 5, stall_then_raise)
    loader = unstuck.DataLoader(
        dataset, 4, num_workers=1, worker_method="thread", notice_after=1, on_event=hear
    )
    with pytest.raises(ValueError, match="bad pixel") as caught:
        list(loader)
    assert caught.value.__notes__ == ["It was raised on item 5."]
    assert "on item 5" in events[0]


def nap():
    threading.Event().wait(0.5)


def test_stats_show_where_the_time_goes(monkeypatch, capfd):
    monkeypatch.setenv("UNSTUCK_STATS", "1")
    loader = unstuck.DataLoader(Faulty(samples.Noisy(), 53, nap), **OPTIONS)
    list(loader)
    stats = loader.stats()
    assert stats.batches == 24
    assert dict(stats.slowest)["53"] >= 0.5
    assert stats.reading >= 0.5
    assert 0 < stats.waiting <= stats.seconds
    assert sorted(stats.memory) == ["worker 0", "worker 1"]
    assert "slowest items:" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"on_error": "skip"}, "map-style"),
        ({"seed_per_item": True}, "map-style"),
        ({"item_timeout": 1, "num_workers": 0}, "worker processes"),
        ({"retry_on": "OSError"}, "retry_on"),
    ],
)
def test_options_that_cannot_work_are_refused(options, named):
    with pytest.raises(unstuck.OptionError, match=named):
        unstuck.DataLoader(samples.Stream(), **OPTIONS | options)


@pytest.mark.parametrize("workers", [0, 1])
def test_dropping_a_generator_that_yields_from_the_iterator_loses_no_batch(workers):
    batches = iter(unstuck.DataLoader(range(6), num_workers=workers))

    def relay():
        yield from batches

    next(relay())
    assert [batch.item() for batch in batches] == [1, 2, 3, 4, 5]
