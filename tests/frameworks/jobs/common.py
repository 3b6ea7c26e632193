"""What the jobs share. They use stock imports only, and know nothing of unstuck."""

import hashlib
import multiprocessing
import os
import random
import signal

import numpy as np
import torch

SIZE, WIDTH, BATCH, WORKERS = 64, 8, 4, 2
_reads = 0


def seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def hazard():
    """If KILL_MARK is set, the first worker to get as far as its tenth item dies there."""
    global _reads
    if "KILL_MARK" in os.environ and multiprocessing.parent_process():
        _reads += 1
        if _reads == 10:
            try:
                os.mkdir(os.environ["KILL_MARK"] + os.environ.get("RANK", ""))
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)


def point(index):
    """An item with noise from all three random streams, so that any slip changes the result."""
    hazard()
    noise = torch.randn(WIDTH) + random.random() + float(np.random.rand())
    return noise / 10 + index / SIZE, 2 * index // SIZE


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return point(index)


def loader(dataset=None, kind=torch.utils.data.DataLoader, **options):
    options = {"batch_size": BATCH, "shuffle": True, "num_workers": WORKERS, **options}
    return kind(Points() if dataset is None else dataset, **options)


def model():
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))


def step(network, x, y):
    network.zero_grad()
    torch.nn.functional.cross_entropy(network(x), y).backward()
    torch.optim.SGD(network.parameters(), lr=0.1).step()


def train(batches, epochs=2):
    network = model()
    for _ in range(epochs):
        for x, y in batches:
            step(network, x, y)
    return network


def report(network, *more):
    """The weights, and the main process's random state."""
    digest = hashlib.sha256(repr(more).encode())
    for tensor in (*network.parameters(), torch.get_rng_state()):
        digest.update(tensor.detach().numpy().tobytes())
    os.write(1, f"\nresult {os.environ.get('RANK', '')} {digest.hexdigest()}\n".encode())
