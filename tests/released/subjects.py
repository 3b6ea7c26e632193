"""What the stored files were made from. The files name this code, so never edit what is here."""

import os
import random

import numpy as np
import torch
from torch.utils import data

import unstuck

EPOCHS = 3


def noise():
    return torch.rand(2) + float(np.random.rand()) + random.random()


class Noisy(data.Dataset):
    def __len__(self):
        return 240

    def __getitem__(self, index):
        return noise(), index


class Large(Noisy):
    """Its batches go through the arena, and hold each kind of part that has a reducer of ours."""

    def __getitem__(self, index):
        return {
            "image": torch.rand(3, 32, 32),
            "half": torch.rand(8).bfloat16(),
            "none": torch.empty(0),
            "name": str(index),
        }


def collate_large(rows):
    return data.default_collate(rows), np.random.rand(4000), torch.eye(3).to_sparse().values()


class Stateful(Noisy):
    def __init__(self):
        self.calls, self.rng, self.paths = 0, np.random.default_rng(0), list(map(str, range(500)))

    def __getitem__(self, index):
        self.calls += 1
        return noise() + self.calls + self.rng.random(), index


class Stream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        mine = range(info.id, 240, info.num_workers) if info else range(240)
        return ((noise(), number) for number in mine)


class Cursor(data.IterableDataset):
    """Follows torchdata's protocol."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        info = data.get_worker_info()
        mine = range(info.id, 240, info.num_workers) if info else range(240)
        while self.position < len(mine):
            self.position += 1
            yield torch.tensor([mine[self.position - 1] / 7])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


# For each state: the dataset, the loader's options, and the batches delivered before it was saved.
LOADERS = {
    "workers": (Noisy, {"num_workers": 2, "shuffle": True}, 45),
    "no-workers": (Stateful, {"shuffle": True}, 105),
    "persistent": (Stateful, {"num_workers": 2, "persistent_workers": True}, 105),
    "persistent-early": (Stateful, {"num_workers": 2, "persistent_workers": True}, 63),
    "stream": (Stream, {"num_workers": 2}, 45),
    "stream-with-state": (Cursor, {"num_workers": 2, "persistent_workers": True}, 105),
    "stream-no-workers": (Cursor, {}, 45),
    "large-batches": (Large, {"num_workers": 2, "collate_fn": collate_large}, 45),
    "own-generator": (Stateful, {"num_workers": 2, "shuffle": True, "generator": 7}, 105),
    "seed-per-item": (Noisy, {"num_workers": 2, "shuffle": True, "seed_per_item": True}, 45),
}


def loader(name, **more):
    dataset, options, _ = LOADERS[name]
    if "generator" in options:
        options = {**options, "generator": torch.Generator().manual_seed(options["generator"])}
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return unstuck.StatefulDataLoader(dataset(), 4, **options, **more)


def batches(loader, epochs=EPOCHS):
    return (batch for _ in range(epochs) for batch in loader)


SCALE = {"by": 3}
ITEMS = ["سلام", 2, (3.0, None), {"four": {4}}, np.arange(3), *range(200)]


class Row:
    def __init__(self, item):
        self.text = repr(item) * SCALE["by"]


def describe(item):
    """A result tells which run computed it, since the environment is no part of the digest."""
    return os.environ["RUN"], Row(item), np.full(8000 if type(item) is str else 2, 1.5)


ROWS = unstuck.SharedList(["a", "b"])


def look_up(index):
    return os.environ["RUN"], ROWS[index]
