"""How time and memory grow with the work, and whether a long run stays flat."""

import json
import sys
import time

import psutil
import torch
from harness import cpu_seconds

import unstuck

SIZES = {
    "usual": (20_000, 16, 2),
    "10x items": (200_000, 16, 2),
    "10x items and batch size": (200_000, 160, 2),
    "10x items and workers": (200_000, 16, 20),
}


class Rows:
    def __init__(self, length):
        self.length, self.row = length, torch.ones(1000)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.row


def state():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {
        "memory": sum(process.memory_full_info().pss for process in family),
        "mappings": sum(len(process.memory_maps(grouped=False)) for process in family),
        "descriptors": sum(process.num_fds() for process in family),
    }


def epoch(items, batch_size, workers):
    started = time.perf_counter()
    batches = iter(unstuck.DataLoader(Rows(items), batch_size, num_workers=workers))
    for _ in range(items // batch_size):
        next(batches).sum()
    return {"wall": time.perf_counter() - started, "memory": state()["memory"]}


def long_run():
    figures = {}
    for step, _ in enumerate(unstuck.DataLoader(Rows(8_000_000), 8, num_workers=2), 1):
        if step in (100_000, 1_000_000):
            figures[f"batch {step:,}"] = state()
    return figures


def pools():
    started = time.perf_counter()
    with unstuck.ProcessPoolExecutor(2) as pool:
        futures = [pool.submit(abs, number) for number in range(1_000_000)]
        assert sum(future.result() for future in futures) == 999_999 * 500_000
        figures = {"a million submits": time.perf_counter() - started}
        del futures
        family = psutil.Process().children(recursive=True)

        def used():
            return cpu_seconds() + sum(sum(process.cpu_times()[:2]) for process in family)

        before = used()
        time.sleep(5)
        return figures | {"CPU in 5 idle seconds": used() - before}


if __name__ == "__main__":
    torch.set_num_threads(1)
    part = sys.argv[1]
    print(json.dumps(epoch(*SIZES[part]) if part in SIZES else globals()[part]()))
