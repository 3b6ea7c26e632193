"""Data and work for the jobs of benchmarks/time_left.py. None of them knows of unstuck."""

import random
import re
import zlib
from collections import Counter

_WORDS = [f"{random.Random(n).getrandbits(24):x}" for n in range(5000)]


def document(seed, words=400):
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def features(text):
    grams = Counter(word[i : i + 3] for word in re.findall(r"\w+", text) for i in range(4))
    return len(grams), len(zlib.compress(text.encode(), 9))


def points(count, width=64):
    import torch

    x = torch.randn(count, width)
    return torch.utils.data.TensorDataset(x, (x[:, 0] > x[:, 1]).long())


def network(hidden=512):
    from torch import nn

    layers = nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(hidden, 2))
