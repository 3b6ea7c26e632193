"""Healthy programs that know nothing of unstuck. Python 3.7 and later.

Run one by name. Each prints "ready" once it is in the state that it is named for, and "# here"
marks the lines that a report may point to.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import os
import queue
import subprocess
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
        pool.map(step, range(50_000), chunksize=1)  # here


def pool_chunks_as_they_come():
    with multiprocessing.Pool(2) as pool:
        for _ in pool.imap(step, range(ITEMS), 10):  # here
            pass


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


def counted_while():
    count = 0
    while count < ITEMS:
        step()
        count += 1


def drains_a_list():
    todo = [None] * ITEMS
    while todo:
        step(todo.pop())


def endless_work():
    while True:
        step()


def retries_now_and_then():
    for _number in range(ITEMS):
        while True:
            try:
                step(1 / next(FLAKY))
                break
            except ZeroDivisionError:
                time.sleep(0.02)  # here


FLAKY = itertools.cycle([0, 1])


def fed_by_a_thread():
    def produce():
        for item in itertools.repeat(None):
            items.put(step(item))

    items = queue.Queue(2)
    threading.Thread(target=produce, daemon=True).start()
    for _ in iter(lambda: items.get(timeout=600), "end"):  # here
        pass


def polls_a_thread():
    worker = threading.Thread(target=for_over_list)
    worker.start()
    while worker.is_alive():
        time.sleep(0.5)


def behind_a_lock():
    def hold():
        with lock:
            taken.set()
            for_over_list()

    lock, taken = threading.Lock(), threading.Event()
    threading.Thread(target=hold).start()
    taken.wait()
    lock.acquire()


def threads_outlive_the_script():
    threading.Thread(target=for_over_list).start()


def asyncio_tasks():
    async def produce(items):
        for item in itertools.count(1000):
            await asyncio.sleep(0.01)
            await items.put(step(item))

    async def consume(items, last=None):
        while True:
            last = [last and None, await items.get()]

    async def main():
        items = asyncio.Queue()
        await asyncio.gather(produce(items), consume(items))

    asyncio.run(main())


def executor_is_left():
    with ThreadPoolExecutor(2) as pool:
        for _ in range(5000):
            pool.submit(lambda: (step(), time.sleep(0.1)))


def thread_pool_chunks():
    from multiprocessing.pool import ThreadPool

    ThreadPool(2).map(lambda item: (step(), time.sleep(0.1)), range(5000), chunksize=5)


def joins_a_queue():
    def work():
        while True:
            step(items.get())
            items.task_done()

    items = queue.Queue()
    for number in range(100_000):
        items.put(number)
    threading.Thread(target=work).start()
    items.join()


def one_child_after_another(timeout=None):
    step()
    while True:
        subprocess.run(["sleep", "0.1"], check=True, timeout=timeout)


def children_with_a_timeout():
    one_child_after_another(600)


def thread_pool_runs_tools():
    from multiprocessing.pool import ThreadPool

    ThreadPool(1).map(one_child_after_another, [None])


def pool_beside_a_thread_that_runs_tools():
    with multiprocessing.Pool(1) as pool:
        threading.Thread(target=one_child_after_another, daemon=True).start()
        pool.map(time.sleep, [3600])


def paced_by_an_event():
    stop = threading.Event()
    while not stop.wait(0.1):
        step()


def asyncio_while():
    async def main():
        while True:
            step()
            await asyncio.sleep(0.1)

    asyncio.run(main())


def counts_in_a_method():
    class Trainer:
        steps = 0

        def train_step(self):
            self.steps += 1
            sum(range(100_000))

        def fit(self):
            while self.steps < ITEMS:
                self.train_step()

    step()
    Trainer().fit()


def paced(item=None):
    step()
    time.sleep(0.2)
    return item


def paced_rows():
    for pair in itertools.product(range(1000), repeat=2):
        paced(pair)


def paced_by_a_library():
    sorted(itertools.product(range(1000), repeat=2), key=paced)


def paced_in_a_retry_helper():
    def get(page):
        for _attempt in range(3):
            try:
                return paced(page) + "."
            except OSError:
                time.sleep(1)
        return None

    page = ""
    while page is not None:
        page = get(page)


def paced_after_a_cache_miss():
    try:
        os.stat("no cache")
    except FileNotFoundError:
        while True:
            paced()


def paced_while_running():
    job = argparse.Namespace(running=True)
    while job.running:
        paced(os.path.join("a", "b"))


def paced_drain_of_a_queue():
    todo = queue.Queue()
    for item in range(10_000):
        todo.put(item)
    while not todo.empty():
        paced(todo.get())


class Slow:
    def __len__(self):
        return ITEMS

    __getitem__ = staticmethod(step)


def torch_loader(workers=2):
    from torch.utils.data import DataLoader

    # With 2 batches in hand, the workers would leave their line in any pause of this process.
    options = {"num_workers": workers, "shuffle": True, "prefetch_factor": 200} if workers else {}
    for _batch in DataLoader(Slow(), batch_size=4, **options):
        pass


def torch_loader_alone():
    torch_loader(workers=0)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
