"""A job of any size that uses next to no CPU, for `why` and the watchdog to look at.

python benchmarks/sleepers.py (loop | children | pool | threads) WORKERS SECONDS

A step takes so many seconds. With 0, each waits for an item that never comes.
"""

import multiprocessing
import multiprocessing.connection
import os
import queue
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

kind, workers, seconds = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
fork = multiprocessing.get_context("fork")
empty = queue.Queue() if kind == "threads" else fork.Queue()


def step(_):
    return time.sleep(seconds) if seconds else empty.get()


def steps():
    time.sleep(random.uniform(0, seconds))
    for number in range(10**6):
        step(number)


def begun():
    print(os.environ.get("_UNSTUCK_WATCHDOG", "0").split()[0], flush=True)


if kind == "pool":
    pool = fork.Pool(workers)
    begun()
    pool.map(step, range(100 * 40 * workers), chunksize=100)
elif kind == "children":
    children = [fork.Process(target=steps) for _ in range(workers)]
    for child in children:
        child.start()
    begun()
    multiprocessing.connection.wait([child.sentinel for child in children])
elif kind == "threads":
    threads = ThreadPoolExecutor(workers)
    futures = [threads.submit(steps) for _ in range(workers)]
    begun()
    for future in futures:
        future.result()
else:
    begun()
    steps()
