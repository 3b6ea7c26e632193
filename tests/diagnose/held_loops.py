"""Holds one loop of each kind at item 8 of 100, each in a thread. Python 3.7 and later."""

import array
import os
import sys
import threading

arrived = threading.Semaphore(0)
local = threading.local()


def step(_=None):
    local.count = getattr(local, "count", 0) + 1
    if local.count == 8:
        arrived.release()
        threading.Event().wait()


class ShapedLikeTorchsDataLoaderIter:
    def __init__(self, attributes):
        for number in range(attributes):
            setattr(self, f"setting{number}", number)
        self.indices = iter(Sampler())

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.indices)


class Sampler:
    def __iter__(self):
        yield from range(100)


def loop_over(iterable):
    for item in iterable:
        step(item)


ITEMS = [None] * 100
LOOPS = [
    lambda: loop_over(ITEMS),
    lambda: loop_over(tuple(ITEMS)),
    lambda: loop_over(reversed(ITEMS)),
    lambda: loop_over(range(0, 300, 3)),
    lambda: loop_over(array.array("i", range(100))),
    lambda: loop_over(set(range(100))),
    lambda: loop_over(dict.fromkeys(range(100)).items()),
    lambda: loop_over(filter(None, zip(ITEMS))),
    lambda: loop_over(item for item in ITEMS),
    lambda: loop_over(ShapedLikeTorchsDataLoaderIter(2)),
    lambda: loop_over(type("BigDataLoaderIter", (ShapedLikeTorchsDataLoaderIter,), {})(50)),
    lambda: [step(item) for item in ITEMS],
    lambda: list(map(step, ITEMS)),
]

if __name__ == "__main__":
    threads = [threading.Thread(target=loop, daemon=True) for loop in LOOPS]
    for thread in threads:
        thread.start()
        arrived.acquire()
    print(*(thread.ident for thread in threads))
    print(os.getpid(), "\nready", sep="", flush=True)
    sys.stdin.read()  # here
