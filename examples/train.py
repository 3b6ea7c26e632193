"""Train a small model with 4 workers, kill one on the way, and compare with torch's loader.

By default it uses the handwritten digits that ship with scikit-learn (E. Alpaydin and C. Kaynak).
With --fashion it uses Fashion-MNIST (Zalando Research): `apt-get install dataset-fashion-mnist`.
"""

import argparse
import functools
import gzip
import os
import random
import signal
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

import unstuck

FASHION = Path("/usr/share/datasets/fashion-mnist")


def digits():
    from sklearn.datasets import load_digits

    data = load_digits()
    images, labels = torch.tensor(data.images / 16, dtype=torch.float32), torch.tensor(data.target)
    return (images[:1500], labels[:1500]), (images[1500:], labels[1500:])


def fashion(folder=FASHION):
    def read(name, header):
        data = gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

    return [
        (
            read(f"{part}-images-idx3", 16).view(-1, 28, 28) / 255,
            read(f"{part}-labels-idx1", 8).long(),
        )
        for part in ("train", "t10k")
    ]


class Augmented(torch.utils.data.Dataset):
    """Draws from all three global generators, so a careless restart would change the weights."""

    def __init__(self, images, labels, kill_marker=None):
        self.images, self.labels, self.kill_marker = images, labels, kill_marker

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if index == 1000 and self.kill_marker and not self.kill_marker.exists():
            self.kill_marker.touch()
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        image = self.images[index] * np.random.uniform(0.8, 1.2)
        if random.random() < 0.2:
            image = image.roll(1, dims=1)
        return image + 0.05 * torch.randn_like(image), self.labels[index]


def train(loader_class, dataset, test_set, epochs):
    torch.manual_seed(0)
    pixels = dataset.images[0].numel()
    model = nn.Sequential(nn.Flatten(), nn.Linear(pixels, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    loader = loader_class(dataset, batch_size=32, shuffle=True, num_workers=4)
    started = time.perf_counter()
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    seconds = time.perf_counter() - started
    accuracy = (model(test_set[0]).argmax(1) == test_set[1]).float().mean()
    print(f"  {seconds:.1f} s, accuracy {accuracy:.1%}", flush=True)
    return model.state_dict()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", nargs="?", const=FASHION, type=Path, metavar="FOLDER")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.fashion and not arguments.fashion.is_dir():
        parser.error(f"{arguments.fashion} is missing: install dataset-fashion-mnist")
    train_set, test_set = fashion(arguments.fashion) if arguments.fashion else digits()
    torch.set_num_threads(1)  # so small a model gains nothing from more
    warnings.filterwarnings("ignore", "This DataLoader will create")  # torch's, below 4 cores

    print("torch's DataLoader, undisturbed:", flush=True)
    expected = train(torch.utils.data.DataLoader, Augmented(*train_set), test_set, arguments.epochs)

    print("unstuck.DataLoader(retries=2), with a worker killed on the way:", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        marker = Path(folder) / "killed"
        dataset = Augmented(*train_set, kill_marker=marker)
        recovering = functools.partial(unstuck.DataLoader, retries=2)  # Reading again is harmless.
        weights = train(recovering, dataset, test_set, arguments.epochs)
        if not marker.exists():
            raise SystemExit("no worker was killed")

    if not all(torch.equal(weights[name], expected[name]) for name in expected):
        raise SystemExit("the weights differ")
    print("The weights are equal, bit for bit.")


if __name__ == "__main__":
    main()
