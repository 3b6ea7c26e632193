"""torch's DataLoader and its subclasses, after install()."""

import itertools
import multiprocessing
import pickle
import random

import pytest
import support

import unstuck

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader
pytestmark = [
    pytest.mark.usefixtures("installed", "leaves_nothing"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]
METHOD = support.METHODS[0]


class Noise:
    def __init__(self, fuse=None):
        self.fuse, self.shift = fuse, 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 7 and self.fuse and self.fuse.blow():
            support.kill()
        return torch.rand(2) + random.random() + index + self.shift


class Endless(DataLoader):
    """As in ultralytics and timm: one iterator for all epochs, whose workers it ends itself."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        sampler = self.batch_sampler
        repeating = type("Repeating", (), {"__iter__": lambda _: _for_ever(sampler)})
        object.__setattr__(self, "batch_sampler", repeating())
        self.count, self.iterator = len(sampler), super().__iter__()

    def __iter__(self):
        return itertools.islice(self.iterator, self.count)

    def reset(self):
        self.iterator._shutdown_workers()
        self.iterator = self._get_iterator()


class Unhashable(DataLoader):
    __hash__ = None


def _for_ever(sampler):
    while True:
        yield from sampler


def epochs(kind, dataset, **options):
    torch.manual_seed(0)
    loader = kind(dataset, 3, True, num_workers=2, multiprocessing_context=METHOD, **options)
    seen = [batch.tolist() for _ in range(2) for batch in loader]
    if kind is Endless:
        dataset.shift = 100
        loader.reset()
        seen += [batch.tolist() for batch in loader]
        assert min(seen[-1][0]) > 100
    return seen, torch.rand(1).item()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (DataLoader, {}),
        (DataLoader, {"persistent_workers": True, "prefetch_factor": 1}),
        (Endless, {}),
        (Unhashable, {}),
    ],
)
def test_a_killed_worker_leaves_stocks_batches(tmp_path, monkeypatch, kind, options):
    monkeypatch.setenv("UNSTUCK_RETRIES", "2")
    fuse = support.Fuse(tmp_path)
    ours = epochs(kind, Noise(fuse), **options)
    assert fuse.blown
    unstuck.uninstall()
    assert ours == epochs(kind, Noise(), **options)


def test_a_loader_from_before_install_is_reached_and_stays_plain():
    unstuck.uninstall()
    loader = DataLoader(range(4), num_workers=1, multiprocessing_context=METHOD)
    attributes = set(vars(loader))
    unstuck.install()
    batches = iter(loader)
    assert type(batches).__module__.startswith("unstuck.")
    assert torch.cat(list(batches)).tolist() == [0, 1, 2, 3]
    assert set(vars(loader)) == attributes and b"unstuck" not in pickle.dumps(loader)


def test_no_workers_is_stock_unless_a_setting_asks(monkeypatch):
    loader = DataLoader({0: 5, 2: 7, 3: 9}, batch_size=3)
    assert type(iter(loader)).__module__.startswith("torch.")
    monkeypatch.setenv("UNSTUCK_ON_ERROR", "skip")
    assert [batch.tolist() for batch in loader] == [[5, 7]]


@support.needs_fork
def test_a_context_with_its_own_processes_is_left_to_stock():
    fork = multiprocessing.get_context("fork")

    class Marking(fork.Process):
        def run(self):
            dataset.append(9)
            super().run()

    dataset, context = [], type("Context", (type(fork),), {"Process": Marking})()
    loader = DataLoader(dataset, sampler=[0], num_workers=1, multiprocessing_context=context)
    assert [batch.item() for batch in loader] == [9]
