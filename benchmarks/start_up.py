"""Time to the first batches with 4 spawned workers and a new loader each epoch. Also on Windows.

python start_up.py [ROUNDS [PATHS]]  stock against ours, for a script that imports transformers
python start_up.py PEER PATHS        the figures of one peer, for a script that imports only torch
"""

import json
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import psutil
import torch


class Noise(torch.utils.data.Dataset):
    def __init__(self, paths):
        # As any real dataset does, it outgrows a pipe's buffer, so stock starts workers in turn.
        self.paths = [f"images/{number:08}.jpg" for number in range(paths)]

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.rand(8)


def memory():
    """PSS where there is such a thing."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(p.memory_full_info().pss if psutil.LINUX else p.memory_info().rss for p in family)


def main(peer, paths):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    loader_class = (
        __import__("unstuck").DataLoader if peer == "unstuck" else torch.utils.data.DataLoader
    )
    figures = {}
    for epoch in ("first epoch", "later epoch"):
        started = time.perf_counter()
        dataset = Noise(paths)
        batches = iter(loader_class(dataset, 4, num_workers=4, multiprocessing_context="spawn"))
        next(batches)
        figures[epoch] = time.perf_counter() - started
        for _ in range(3):  # one from each worker, so that all have done their imports
            next(batches)
        figures[f"{epoch}, all workers"] = time.perf_counter() - started
        figures["memory"] = max(figures.get("memory", 0), memory())
        list(batches)
    print(json.dumps(figures))


def compare(rounds=3, paths=5000):
    runs = {"torch": [], "unstuck": []}
    for _ in range(rounds):
        for peer, figures in runs.items():
            command = [sys.executable, Path(__file__).with_name("start_up_trainer.py"), peer]
            figures.append(json.loads(subprocess.check_output([*command, str(paths)])))
    for name in runs["torch"][0]:
        stock, ours = (statistics.median(run[name] for run in peer) for peer in runs.values())
        scale, unit = (1e6, "MB") if name == "memory" else (1, "s")
        both = f"stock {stock / scale:7.2f} {unit:2}  ours {ours / scale:7.2f} {unit:2}"
        print(f"{name:26} {both}  {stock / ours:5.1f}x")


if __name__ == "__main__":
    if len(sys.argv) > 2 and not sys.argv[1].isdigit():
        main(sys.argv[1], int(sys.argv[2]))
    else:
        compare(*map(int, sys.argv[1:]))
