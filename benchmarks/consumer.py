"""What a small batch costs the consumer's thread, which is the ceiling on a large machine."""

import itertools
import json
import sys
import time
import warnings

import bare
import torch
import workloads

import unstuck

COUNTS = (2, 16, 64)
_BATCH, _WARM_UP, _MEASURED = 4, 300, 1500
# Batches a second that the workers' sleeps allow. At the first the consumer sleeps before each
# batch, and at the second it finds batches waiting, as it does when it is the ceiling.
PACES = {"waits": 2000, "behind": 100_000}


def cost(peer, workers, pace):
    """CPU seconds for a batch, of all the process's threads."""
    seconds = workers / (_BATCH * PACES[pace])
    dataset = workloads.Reads(_BATCH * (_WARM_UP + _MEASURED + 2 * workers), seconds)
    kind = {"torch": torch.utils.data.DataLoader, "bare": bare.shuffled}.get(peer)
    kind = kind or unstuck.DataLoader
    batches = iter(kind(dataset, _BATCH, num_workers=workers))
    assert sum(1 for _ in itertools.islice(batches, _WARM_UP)) == _WARM_UP
    began = time.process_time()
    count = sum(1 for _ in itertools.islice(batches, _MEASURED))
    seconds = (time.process_time() - began) / count
    list(batches)
    return seconds


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    cases = itertools.product(PACES, COUNTS)
    print(json.dumps({f"{pace} {count}": cost(sys.argv[1], count, pace) for pace, count in cases}))
