"""The memory of 1.5 million small dicts, alone and after 4 forked workers have read them all."""

import json
import random
import sys
import time

import psutil
import torch

import unstuck

ROWS = 1_500_000


def memory():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.memory_full_info().pss for process in family)


def main(peer):
    source = (
        {"path": f"images/{n:08}.jpg", "label": n % 1000, "box": [n, n + 1]} for n in range(ROWS)
    )
    rows = unstuck.SharedList(source) if peer == "SharedList" else list(source)
    places = random.Random(0).sample(range(ROWS), 100_000)
    started = time.perf_counter()
    for place in places:
        rows[place]
    figures = {"lookup": (time.perf_counter() - started) / len(places), "alone": memory()}
    # Strided rather than shuffled: a shuffle's list of indices would be counted as well.
    order = (n * 7919 % ROWS for n in range(ROWS))
    batches = torch.utils.data.BatchSampler(order, 1000, drop_last=False)
    loader = unstuck.DataLoader(rows, batch_sampler=batches, num_workers=4, collate_fn=len)
    for step, _ in enumerate(loader):
        if step == ROWS // 1000 - 1:
            figures["with workers"] = memory()
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1])
