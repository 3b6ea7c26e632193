"""Healthy programs that know nothing of unstuck. Python 3.7 and later.

Run one by name. Each prints "ready" once it is in the state that it is named for, and "# here"
marks the lines that a report may point to.
"""

import itertools
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

ITEMS = 1_000_000
announced = False


def step(item=None):
    global announced
    if not announced:
        announced = True
        os.write(1, b"ready\n")
    time.sleep(0.005)  # here
    return item


def encode(text):
    pieces = {text[i : i + 3] for _ in range(40) for i in range(len(text))}
    return len(pieces)


def tokenize(texts):
    os.write(1, b"ready\n")
    return [encode(text) for text in texts]


def giant_chunks():
    # One object, repeated: the loop variable says nothing about the position.
    texts = ["the quick brown fox jumps over the lazy dog " * 4] * ITEMS
    with ProcessPoolExecutor(2) as pool:
        return list(pool.map(tokenize, [texts, texts]))


def for_over_list():
    password = "hunter2-" + str(6 * 7)
    for item in [None] * ITEMS:
        step(item)
    return password


def comprehension():
    return [step(item) for item in tuple(range(ITEMS))]


def nested_ranges():
    for _epoch in range(10):
        for number in range(ITEMS):
            step(number)


def wrapped_iterators():
    table = dict.fromkeys(range(ITEMS))
    for _ in enumerate(zip(map(step, (key for key in table)), itertools.count())):
        pass


def for_over_array():
    import numpy

    for row in numpy.zeros((ITEMS, 2)):
        step(row)


def under_tqdm():
    from tqdm import tqdm

    with open(os.devnull, "w") as nowhere:
        for item in tqdm([None] * ITEMS, file=nowhere):
            step(item)


def in_a_thread():
    thread = threading.Thread(target=for_over_list)
    thread.start()
    thread.join()


def reads_a_file():
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(ITEMS * 100)
        with open(file.name, "rb", buffering=0) as reader:
            while reader.read(100):
                step()


def pool_chunks():
    with multiprocessing.Pool(2) as pool:
        pool.map(step, [None] * ITEMS, chunksize=ITEMS // 2)


def pool_small_tasks():
    with multiprocessing.Pool(2) as pool:
        pool.map(step, range(50_000), chunksize=1)


def executor_small_tasks():
    with ProcessPoolExecutor(2) as pool:
        results = pool.map(time.sleep, [0.05] * 5000)
        step(next(results))
        list(results)


def thread_pool():
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(time.sleep, [0.05] * 5000)
        step(next(results))
        list(results)


def recycled_workers():
    with multiprocessing.Pool(2, maxtasksperchild=1) as pool:
        results = pool.imap(time.sleep, [0.2] * 5000)
        step(next(results))
        list(results)


class Slow:
    def __len__(self):
        return ITEMS

    __getitem__ = staticmethod(step)


def torch_loader(workers=2):
    from torch.utils.data import DataLoader

    for _batch in DataLoader(Slow(), batch_size=4, shuffle=bool(workers), num_workers=workers):
        pass


def torch_loader_alone():
    torch_loader(workers=0)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
