"""Time to the first batches with 4 spawned workers and a new loader each epoch. Also on Windows.

python start_up.py PEER PATHS
"""

import functools
import json
import sys
import time
import warnings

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
    import psutil  # It only measures, so it stays out of the imports that are being timed.

    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(p.memory_full_info().pss if psutil.LINUX else p.memory_info().rss for p in family)


def main(peer, paths):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    loader_class = torch.utils.data.DataLoader
    if peer != "torch":
        import unstuck

        loader_class = functools.partial(unstuck.DataLoader, reuse_workers="reuse" in peer)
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


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
