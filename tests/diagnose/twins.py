"""Programs that are healthy or hung by one switch: `python twins.py NAME-healthy` or `NAME-hung`.

Each prints "ready" when it begins. They use the standard library alone.
"""

import asyncio
import collections
import ctypes
import datetime
import functools
import hashlib
import itertools
import json
import logging
import multiprocessing
import os
import queue
import random
import select
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from multiprocessing.pool import ThreadPool

MANY = 1_000_000


def begin():
    os.write(1, b"ready\n")


def beside(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def connected(serve):
    """A socket whose other end is with a process that is no descendant."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if not (child := os.fork()):
            if not os.fork():
                serve(listener.accept()[0])
            os._exit(0)
        os.waitpid(child, 0)
        return socket.create_connection(listener.getsockname())


def descends(fine):
    error, turns = 1.0 if fine else float("nan"), 0
    begin()
    while not error < 1e-300:
        error *= 0.999
        turns += 1
        print(turns, file=sys.stderr)
        time.sleep(0.05)


def copies(fine):
    copied = 0
    with open("/dev/zero" if fine else os.devnull, "rb") as source:
        begin()
        while copied < 10**12:
            block = source.read(64)
            copied += len(block)
            time.sleep(0.02)


def polls_a_server(fine):
    def serve(client):
        for number in itertools.count():
            client.recv(1)
            reply = {"state": "RUNNING", "files": 7 * number * fine, "now": time.time()}
            client.sendall(json.dumps(reply).encode())

    def ask():
        link.send(b"?")
        return json.loads(link.recv(999))

    link = connected(serve)
    begin()
    for _ in range(MANY):
        status = ask()
        if status["state"] == "DONE":
            break
        time.sleep(0.3)


def asks_an_object(fine):
    class Export:
        def __init__(self):
            self.pending, self.visits = list(range(MANY)), 0

        @property
        def unfinished(self):
            return len(self.pending) > 0

        def advance(self):
            self.visits += 1
            if fine:
                self.pending.pop()

    export = Export()
    begin()
    while export.unfinished:
        export.advance()
        time.sleep(0.1)


def has_a_deadline(fine):
    class Batch:
        filled = 0

    def fill(batch):
        batch.filled += 3 * fine

    start, current = time.monotonic(), Batch()
    begin()
    while current.filled < MANY:
        spent = time.monotonic() - start
        if spent > 86400:
            raise TimeoutError
        fill(current)
        time.sleep(0.1)


def retries(fine):
    def fetch(key):
        tries = 0
        while True:
            try:
                return os.stat("." if fine and tries else "absent"), key
            except OSError:
                tries += 1
                logging.warning("try %d", tries)
                time.sleep(0.1)

    begin()
    for row in range(MANY):
        fetch(row)


def swallows_errors(fine):
    def load(index):
        while True:
            try:
                return os.stat("." if fine else f"absent/{index}")
            except Exception:
                index = random.randrange(MANY)

    os.nice(10)
    begin()
    for row in range(MANY):
        load(row)
        time.sleep(0.01)


def draws(fine):
    taken = range(MANY // 2 if fine else MANY)
    begin()
    for _ in range(MANY):
        pick = random.randrange(MANY)
        while pick in taken:
            pick = random.randrange(MANY)
            time.sleep(0.01)


def filters(fine):
    def again(rows):
        while True:
            yield from rows

    def slowly(rows):
        for row in rows:
            time.sleep(0.01)
            yield row

    begin()
    for row in (x for x in slowly(again(list(range(MANY)))) if (x >= 0) == fine):
        print(row, file=sys.stderr)


def searches(fine):
    frontier = collections.deque([0])
    begin()
    while frontier:
        frontier.append((frontier.popleft() + 1) % (MANY if fine else 2))
        time.sleep(0.05)


def streams(fine):
    def serve(client):
        while fine:
            client.sendall(b"x")
            time.sleep(0.3)
        time.sleep(MANY)

    link = connected(serve)
    begin()
    while select.select([link], [], [], 3600)[0] and link.recv(9):
        pass


def times_out(fine):
    def serve(client):
        while fine:
            client.sendall(b"x")
            time.sleep(0.01)
        time.sleep(MANY)

    link = connected(serve)
    link.settimeout(0.4)
    begin()
    while True:
        try:
            link.recv(1)
        except TimeoutError:
            continue


def requeues(fine):
    def work():
        while True:
            task = todo.get()
            time.sleep(0.1)
            if not fine:
                todo.put(task)
            todo.task_done()

    todo = queue.Queue()
    for number in range(9999 if fine else 1):
        todo.put(number)
    beside(work), begin()
    todo.join()


def is_notified(fine):
    def receive():
        while True:
            time.sleep(0.1)
            with changed:
                state["rows"] += 2 * fine
                changed.notify_all()

    changed, state = threading.Condition(), {"rows": 0}
    beside(receive), begin()
    with changed:
        while state["rows"] < MANY:
            changed.wait()


def leaks_a_lock(fine):
    def fetch():
        guard.acquire()
        time.sleep(0.05)
        if fine:
            guard.release()

    guard, pool = threading.Lock(), ThreadPoolExecutor(2)
    futures = [pool.submit(fetch) for _ in range(999)]
    begin()
    for future in as_completed(futures):
        future.result()


def beats(fine):
    def pulse():
        for number in range(MANY):
            print(number, file=sys.stderr)
            time.sleep(0.05)

    def produce():
        while fine:
            rows.put(0)
            time.sleep(0.05)
        os.read(os.pipe()[0], 1)

    rows = queue.Queue()
    beside(pulse), beside(produce), begin()
    while True:
        rows.get()


def shares_a_counter(fine):
    def work():
        for _ in range(MANY * fine):
            time.sleep(0.05)
            done.value += 1

    done = multiprocessing.Value("i", 0)
    multiprocessing.get_context("fork").Process(target=work).start()
    begin()
    while done.value < MANY:
        time.sleep(0.2)


def awaits(fine):
    async def consume(rows):
        while True:
            await rows.get()
            await asyncio.sleep(0.05)
            if fine:
                rows.task_done()

    async def pulse():
        while True:
            await asyncio.sleep(0.05)

    async def supervise():
        rows = asyncio.Queue()
        for number in range(9999 if fine else 1):
            rows.put_nowait(number)
        helpers = asyncio.gather(consume(rows), pulse())
        begin()
        await rows.join()
        helpers.cancel()

    asyncio.run(supervise())


def runs_a_tool(fine):
    command = "head -c 100000 /dev/zero; sleep 0.1" if fine else "exec sleep 9999"
    begin()
    subprocess.run(f"while :; do {command}; done | cat > copy", shell=True)


def orders_work(fine):
    """A helper waits for its next order, and its own child does the work."""

    def work():
        for _ in range(MANY):
            time.sleep(0.05 if fine else MANY)

    def take_orders():
        multiprocessing.get_context("fork").Process(target=work).start()
        os.read(orders, 1)

    orders, _ = os.pipe()
    helper = multiprocessing.get_context("fork").Process(target=take_orders)
    helper.start(), begin()
    helper.join()


def compares_with_nan(fine):
    def error(size):
        time.sleep(0.05)
        return size

    target, size = 0.0 if fine else float("nan"), 1.0
    begin()
    while not error(size) <= target:
        size *= 0.999


def takes_slow_turns(fine):
    low, high = 0, 2**60
    begin()
    while low < high:
        time.sleep(2)
        high //= 1 + fine


def fills_a_buffer(fine):
    def fill():
        while True:
            rows.append(random.random())
            time.sleep(0.1)

    rows = collections.deque([0.0] * 4, None if fine else 4)
    beside(fill), begin()
    while len(rows) < MANY:
        time.sleep(0.1)


def walks_through_days(fine):
    day, end = datetime.datetime(1970, 1, 1), datetime.datetime.max
    begin()
    while day < end:
        day = max(day, day + datetime.timedelta(fine))
        time.sleep(0.1)


def hears_only_pings(fine):
    def serve(client):
        for number in itertools.count():
            client.sendall(b"row %d\n" % number if fine else b"ping\n")
            time.sleep(0.2)

    link = connected(serve)
    begin()
    for line in link.makefile():
        if line.startswith("row"):
            print(line, file=sys.stderr)


def pauses_in_each_try(fine):
    def load(index):
        while True:
            try:
                time.sleep(0.1)
                return os.stat("." if fine else f"absent/{index}")
            except OSError:
                index = random.randrange(MANY)

    begin()
    for row in range(MANY):
        load(row)


def has_lost_its_consumer(fine):
    async def consume(rows):
        while True:
            await asyncio.sleep({True: 0.05}[fine] + await rows.get())
            rows.task_done()

    async def supervise():
        rows = asyncio.Queue()
        for _ in range(9999):
            rows.put_nowait(0)
        consumers = [asyncio.create_task(consume(rows))]
        begin()
        await rows.join()
        return consumers

    asyncio.run(supervise())


def joins_a_thread_pool(fine):
    pool = ThreadPool(2)
    for _ in range(5000):
        pool.apply_async(select.select, ([], [], [], 0.1 if fine else None))
    pool.close(), begin()
    pool.join()


# These are healthy either way, and nothing that can be read shows it.


def works_unseen(_):
    begin()
    while not os.path.exists("stop"):
        os.utime(".")
        time.sleep(0.1)


def deletes_in_batches(_):
    def delete():
        return os.write(sink, b"x" * 100)

    sink = os.open(os.devnull, os.O_WRONLY)
    begin()
    while True:
        count = delete()
        if not count:
            break
        time.sleep(0.1)


def keeps_results(_):
    kept = []
    begin()
    while True:
        kept.append(0)
        time.sleep(0.1)


def runs_elsewhere(_):
    with open("srun", "w") as script:
        script.write(f"#!{sys.executable}\nimport time\ntime.sleep(9999)\n")
    os.mkdir("bin"), os.rename("srun", "bin/srun"), os.chmod("bin/srun", 0o700), begin()
    subprocess.run([os.path.abspath("bin/srun")])


def relays(_):
    def serve(client):
        while True:
            client.sendall(b"x")
            time.sleep(0.3)

    def relay():
        while True:
            os.write(2, link.recv(9))

    link = connected(serve)
    beside(relay), begin()
    threading.Event().wait()


def chains_timers(_):
    def step():
        threading.Timer(0.7, step).start()
        return done

    done = threading.Event()
    step(), begin()
    done.wait()


def chains_callbacks(_):
    def step():
        asyncio.get_running_loop().call_later(0.5, step)

    async def supervise():
        step(), begin()
        await asyncio.Event().wait()

    asyncio.run(supervise())


def hashes():
    """One long call that leaves no frame of this file on a stack."""
    return functools.partial(hashlib.pbkdf2_hmac, "sha256", b"", b"", 2_000_000_000)


def sends_a_large_task(_):
    class Large:
        def __reduce__(self):
            return list, (), None, iter(hashes(), None)

    future = ProcessPoolExecutor(1).submit(len, Large())
    begin()
    future.result()


def sends_a_slow_task(_):
    class Remote:
        def __reduce__(self):
            for _ in range(MANY):
                time.sleep(0.05)

    future = ProcessPoolExecutor(1).submit(len, Remote())
    begin()
    future.result()


def computes_beside(_):
    silent, _ = os.pipe()
    beside(hashes()), begin()
    os.read(silent, 1)


def computes_natively(_):
    """A thread that runs no Python spins on a lock, and this one waits to be called back."""
    library, taken, thread = ctypes.CDLL(None), ctypes.c_int(), ctypes.c_ulong()
    library.pthread_spin_init(ctypes.byref(taken), 0)
    library.pthread_spin_lock(ctypes.byref(taken))
    library.pthread_create(
        ctypes.byref(thread), None, library.pthread_spin_lock, ctypes.byref(taken)
    )
    begin()
    threading.Event().wait()


def waits_for_a_quota(_):
    left, renewed = 0, time.monotonic()
    begin()
    while left < 1:
        if time.monotonic() - renewed > 9999:
            left = 100
        time.sleep(0.1)


def bides_its_time(_):
    end = time.time() + 9999
    begin()
    while time.time() < end:
        time.sleep(0.1)


if __name__ == "__main__":
    name, _, state = sys.argv[1].partition("-")
    globals()[name](state == "healthy")
