"""Datasets for the loader's tests, and ways to compare their batches bit for bit."""

import pickle
import random
import time

import numpy as np
import support
import torch
from torch.utils import data


def noise():
    return torch.rand(2) + float(np.random.rand()) + random.random()


class Noisy(data.Dataset):
    """Draws from all three global generators."""

    def __init__(self, length=96):
        self.length, self.shift = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return noise() + self.shift, index


class Batched(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)][::-1]


class Counting(Noisy):
    """Has state that restoring the global generators would miss."""

    def __init__(self, length=96):
        super().__init__(length)
        self.calls, self.seen = 0, []

    def __getitem__(self, index):
        self.calls += 1
        self.seen.append(index)
        return noise() + self.calls + sum(self.seen), index


class OwnGenerator(Noisy):
    def __init__(self, length=96):
        super().__init__(length)
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return torch.tensor([self.rng.random()]), index


def seed_own_generator(_):
    info = data.get_worker_info()
    dataset = getattr(info.dataset, "inner", info.dataset)
    dataset.rng = np.random.default_rng(info.seed)


class Stream(data.IterableDataset):
    """Sharded unevenly, so that lanes end at different times."""

    def __init__(self, length=96):
        self.length, self.shift, self.epochs = length, 0, 0

    def __iter__(self):
        self.epochs += 1
        info = data.get_worker_info()
        lane, lanes = (info.id, info.num_workers) if info else (0, 1)
        mine = [n for n in range(self.length) if n * n // 7 % lanes == lane]
        return ((noise() + self.shift + self.epochs, n) for n in mine)


class Faulty(data.Dataset):
    """Does `fault` after reading item `at`, as long as the fuse lasts."""

    def __init__(self, inner, at, fault, fuse=None):
        self.inner, self.at, self.fault, self.fuse = inner, at, fault, fuse

    def __len__(self):
        return len(self.inner)

    def strike(self, index):
        hit = index in self.at if isinstance(self.at, (set, range)) else index == self.at
        if hit and (self.fuse is None or self.fuse.blow()):
            self.fault()

    def __getitem__(self, index):
        item = self.inner[index]
        self.strike(index)
        return item


class FaultyStream(data.IterableDataset):
    __init__, strike = Faulty.__init__, Faulty.strike

    def __iter__(self):
        for item in self.inner:
            self.strike(item[1])
            yield item


class Tallied(data.Dataset):
    def __init__(self, inner, tally, pause=0.0):
        self.inner, self.tally, self.pause = inner, tally, pause

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        self.tally.add(index)
        time.sleep(self.pause)
        return self.inner[index]


def bits(thing):
    if isinstance(thing, torch.Tensor):
        plain = thing.detach().contiguous().reshape(-1).view(torch.uint8)
        return type(thing), thing.dtype, thing.shape, thing.stride(), plain.numpy().tobytes()
    if isinstance(thing, np.ndarray):
        return thing.dtype, thing.shape, thing.tobytes()
    if isinstance(thing, dict):
        return type(thing), {key: bits(value) for key, value in thing.items()}
    if isinstance(thing, (list, tuple)):
        return type(thing), [bits(part) for part in thing]
    return thing


def seed_all(seed=0):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def epochs(loader, count=1, seed=0):
    """Every batch, and what the main process would draw next."""
    seed_all(seed)
    return [bits(batch) for _ in range(count) for batch in loader], bits(noise())


def stock(dataset, count=1, **options):
    if options.get("num_workers") and "fork" in support.METHODS:
        options["multiprocessing_context"] = "fork"  # the quickest, with the same results
    if not support.WINDOWS:
        return epochs(data.DataLoader(dataset, **options), count)
    key = pickle.dumps((dataset, count, options))  # there, each run takes a long time to start
    if key not in _known:
        _known[key] = epochs(data.DataLoader(dataset, **options), count)
    return _known[key]


_known = {}


def raise_value_error():
    raise ValueError("bad pixel")


def hang():
    time.sleep(3600)
