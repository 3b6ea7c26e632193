"""Holds work of many shapes at a known step, each in a thread. Python 3.7 and later.

A function's docstring gives the levels that must be read: the name, the steps done and the steps
left of each, and what else is known of it.
"""

import gzip
import itertools
import os
import queue
import sched
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.pool import ThreadPool

arrived = threading.Semaphore(0)
local = threading.local()
CASES = []


def case(function):
    CASES.append(function)
    return function


def hold():
    arrived.release()
    threading.Event().wait()


def step(_=None, at=8):
    local.count = getattr(local, "count", 0) + 1
    if local.count == at:
        hold()


def run_through(items):
    for row in items:
        step(row)


def stream():
    while True:
        yield os.getpid()


@case
def through_calls():
    """fold 0 5, epoch 2 8, row 1 2"""
    for _fold in range(5):
        for _epoch in range(1, 11):
            run_through([None] * 3)


@case
def through_generators():
    """shard 1 3, item 2 3"""

    def rows():
        for _shard in [None] * 4:
            yield from range(5)

    run_through(row for row in enumerate(rows()))


@case
def over_a_product():
    """row 7 5"""
    run_through(itertools.product(range(3), "abcd"))


@case
def zipped_with_a_shorter_one():
    """row 7 13"""
    run_through(zip(itertools.count(), range(100), range(20)))


@case
def in_an_endless_loop():
    """item ? ?, row 2 3"""
    while True:
        run_through(range(5))


@case
def with_a_validation_to_come():
    """epoch 0 3, row 7 3 after"""
    for _epoch in range(3):
        run_through(range(10))
        run_through(range(2))


@case
def in_the_validation():
    """epoch 0 3, row 1 1 before"""
    for _epoch in range(3):
        run_through(range(6))
        run_through(range(2))


@case
def before_another_phase():
    """row 7 3 after"""
    run_through(range(10))
    for item in range(10):
        time.sleep(item)


@case
def before_a_second_call_in_its_statement():
    """row 7 3 after"""
    return {"a": run_through(range(10)), "b": run_through(range(10))}


@case
def called_back_by_native_code():
    """item ? ?, row 7 3"""
    min([range(10), range(10)], key=run_through)


@case
def called_back_by_the_standard_library():
    """item ? ? before after, row 7 3"""
    scheduler = sched.scheduler()
    scheduler.enter(0, 1, run_through, [range(10)])
    scheduler.run()


@case
def cut_by_an_exit():
    """item 7 13"""
    for i in range(100):
        if i == 20:
            sys.exit()
        step()


@case
def may_be_stopped_by_an_exception():
    """item 7 93 early"""

    def check(loss):
        if loss:
            raise StopIteration

    try:
        for _ in range(100):
            check(step())
    except StopIteration:
        pass


@case
def before_a_report():
    """row 7 3"""
    run_through(range(10))
    with open(os.devnull, "w") as file:
        for item in range(10):
            file.write(str(item))


@case
def within_a_retry():
    """row 7 3"""
    for _attempt in range(3):
        try:
            return run_through(range(10))
        except OSError:
            pass
    return None


@case
def may_stop_early():
    """epoch 7 93 early"""
    for _epoch in range(100):
        loss = step()
        if loss:
            break


@case
def with_a_switch_that_is_off(dry_run=False):
    """item 7 93"""
    for i in range(100):
        step()
        if dry_run and i > 10:
            break


@case
def cut_by_its_index():
    """item 7 13"""
    for i, _ in enumerate(range(100)):
        if i >= 20:
            break
        step()


@case
def counted_at_the_top(total=50):
    """turn 7 43"""
    turn = 0
    while turn < total:
        turn += 1
        step()


@case
def with_a_limit_over_all_epochs():
    """steps 7 33"""
    steps = 0
    for _epoch in range(1000):
        for _ in range(3):
            step()
            steps += 1
            if steps >= 40:
                break


@case
def up_to_a_value_of_the_users():
    """item 350000 650000"""
    t = 0.0
    while t < 10.0:
        step()
        t += 0.5


@case
def until_it_converges():
    """item ? ?"""
    error = 1.0
    while error > 1e-9:
        step()
        error = error / 2


@case
def drains_a_list():
    """item ? 12"""
    todo = [None] * 20
    while todo:
        step(todo.pop())


@case
def draws_by_next():
    """turn 7 3"""

    def source():
        for row in range(100):
            yield step(row)

    rows = source()
    for _turn in range(10):
        next(rows)


@case
def in_a_compressed_file():
    """rows.gz"""
    with gzip.open("rows.gz", "wt") as file:
        file.write("\n".join(os.urandom(50).hex() for _ in range(20_000)))
    with gzip.open("rows.gz", "rt") as file:
        run_through(file)


def task(number):
    if number >= 6:
        arrived.release() if number == 6 else None
        threading.Event().wait()


@case
def takes_what_has_completed():
    """task 6 14"""
    pool = ThreadPoolExecutor(2)
    for future in as_completed([pool.submit(task, number) for number in range(20)]):
        future.result()


@case
def maps_on_an_executor():
    """task 6 14"""
    pool = ThreadPoolExecutor(2)
    list(pool.map(task, range(20)))


@case
def maps_on_a_pool():
    """task 3 7"""
    ThreadPool(2).map(task, range(20), chunksize=2)


@case
def joins_a_queue():
    """item ? 5"""
    items = queue.Queue()
    for number in range(5):
        items.put(number)
    arrived.release()
    items.join()


def with_libraries():
    import joblib
    from torch.utils.data import DataLoader
    from tqdm import tqdm

    nowhere = open(os.devnull, "w")  # noqa: SIM115

    @case
    def a_bar_around_a_stream():
        """row 7 23 timed"""
        run_through(tqdm(stream(), total=30, file=nowhere))

    @case
    def a_bar_that_is_off():
        """row 7 23"""
        run_through(tqdm(range(30), disable=True))

    @case
    def a_bar_by_hand_over_all_epochs():
        """item 14 46 timed"""
        bar = tqdm(total=60, file=nowhere)
        for _epoch in range(2):
            for _ in stream():
                step()
                bar.update(2)

    @case
    def a_bar_for_each_epoch():
        """epoch 0 20, item 7 3 timed"""
        for _epoch in range(20):
            bar = tqdm(total=10, file=nowhere)
            for _ in stream():
                step()
                bar.update()

    @case
    def a_loader():
        """batch 7 18"""
        run_through(DataLoader(range(98), 4, shuffle=True))

    @case
    def a_loader_that_has_prefetched_all():
        """batch 7 3"""
        run_through(DataLoader(range(40), 4, num_workers=1, prefetch_factor=4))

    @case
    def a_loader_that_prefetches():
        """batch 7 18"""
        run_through(DataLoader(range(100), 4, num_workers=1, prefetch_factor=4))

    @case
    def joblib_on_threads():
        """task 6 14 timed"""
        joblib.Parallel(2, "threading")(joblib.delayed(task)(number) for number in range(20))


if __name__ == "__main__":
    if sys.argv[1] == "libraries":
        CASES.clear()
        with_libraries()
    for each in CASES:
        threading.Thread(target=each, name=each.__name__, daemon=True).start()
        arrived.acquire()
        print(each.__name__, each.__doc__)
    print("ready", flush=True)
    sys.stdin.read()
