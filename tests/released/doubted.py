"""What the stored states that record a doubt were made from. Never edit what is here."""

import itertools

import torch
from torch.utils import data

import unstuck


class Cycling(data.Dataset):
    """No walk can read its iterator, which is back at its start after every batch."""

    def __init__(self):
        self.signs = {"secret": itertools.cycle([1, -1])}

    def __len__(self):
        return 240

    def __getitem__(self, index):
        return torch.rand(2) * next(self.signs["secret"]), index


# For each state: the loader's options, and the batches delivered before it was saved.
LOADERS = {
    "doubt-persistent": ({"num_workers": 2, "persistent_workers": True}, 105),
    "doubt-no-workers": ({}, 105),
}


def loader(name, **more):
    torch.manual_seed(0)
    return unstuck.StatefulDataLoader(Cycling(), 4, shuffle=True, **LOADERS[name][0], **more)
