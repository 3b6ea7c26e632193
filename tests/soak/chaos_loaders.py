"""One pass of each loader, compared with torch's own. Items depend on their worker's history."""

import functools
import random
import time
import zlib

import numpy
import torch
from torch.utils import data

import unstuck

_ITEMS = 240


def sample(number, width):
    time.sleep(0.0005)
    draws = [number, random.random(), numpy.random.rand(), data.get_worker_info().id]
    return torch.tensor(draws), torch.rand(width)


class Indexed(data.Dataset):
    def __init__(self, width):
        self.width = width

    def __len__(self):
        return _ITEMS

    def __getitem__(self, index):
        return sample(index, self.width)


class Streamed(data.IterableDataset):
    def __init__(self, width):
        self.width = width

    def __iter__(self):
        worker = data.get_worker_info()
        for number in range(worker.id, _ITEMS - 13 * worker.id, worker.num_workers):
            yield sample(number, self.width)


def digests(make_loader, job, workers, width):
    streamed, persistent = job == "iterable loader", job == "persistent loader"
    loader = make_loader(
        Streamed(width) if streamed else Indexed(width),
        batch_size=4,
        shuffle=not streamed,
        num_workers=workers,
        persistent_workers=persistent,
        generator=torch.Generator().manual_seed(5),
    )
    for _ in range(3 if persistent else 1):
        for batch in loader:
            yield [zlib.crc32(part.numpy()) for part in batch]


@functools.cache
def stock_digests(*settings):
    stock = functools.partial(data.DataLoader, multiprocessing_context="fork")
    return list(digests(stock, *settings))


def prepare(job, method, workers, retries, rng, options):
    settings = job, workers, rng.choice([3, 20_000])  # through the pipe, or through the arena
    expected = stock_digests(*settings)
    ours = functools.partial(
        unstuck.DataLoader, multiprocessing_context=method, retries=1000 * retries, **options
    )

    def one_pass():
        count = 0
        for count, batch in enumerate(digests(ours, *settings), 1):
            assert [batch] == expected[count - 1 : count], f"batch {count - 1} is not torch's"
        assert count == len(expected), f"it gave {count} batches of {len(expected)}"

    return one_pass
