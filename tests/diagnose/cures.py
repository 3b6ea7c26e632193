"""Hangs whose advice is followed by a switch: `python cures.py NAME-hung` or `-cured`."""

import asyncio
import atexit
import contextlib
import importlib
import itertools
import multiprocessing.util
import os
import pathlib
import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

FORK = multiprocessing.get_context("fork")


def begin():
    os.write(1, b"ready\n")


def beside(function, *arguments, daemon=True):
    thread = threading.Thread(target=function, args=arguments, daemon=daemon)
    thread.start()
    return thread


def fail():
    raise ValueError


def skipped_release(cured):
    lock = threading.Lock()

    def update():
        if cured:
            with lock:
                fail()
        lock.acquire()
        fail()

    beside(update).join()
    begin()
    lock.acquire()


def task_raised(cured):
    with ThreadPoolExecutor(1) as pool:
        rows = queue.Queue()
        producer = pool.submit(fail)
        begin()
        with contextlib.suppress(ValueError):
            if cured:
                producer.result()
            rows.get()


def batch_never_fills(cured):
    def serve():
        with changed:
            changed.wait_for(lambda: len(pending) > 1, 0.5 if cured else None)
        pending[0].set_result(None)

    def ask():
        pending[0].result()

    changed, pending = threading.Condition(), [Future()]
    beside(serve), begin()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: ask(), range(2)))


def lock_entered_twice(cured):
    lock = threading.RLock() if cured else threading.Lock()
    begin()
    with lock, lock:
        pass


def lock_order(cured):
    def take(first, second):
        with first:
            with contextlib.suppress(threading.BrokenBarrierError):
                both.wait(1 if cured else None)
            with second:
                pass

    one, two, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
    beside(take, *((one, two) if cured else (two, one)))
    begin()
    take(one, two)


def joins_under_a_lock(cured):
    def update():
        with lock:
            pass

    lock = threading.Lock()
    begin()
    with lock:
        thread = beside(update)
        if not cured:
            thread.join()
    thread.join()


def unset_event(cured):
    def answer():
        try:
            fail()
        finally:
            if cured:
                done.set()

    done = threading.Event()
    beside(answer)
    begin()
    done.wait()


def short_barrier(cured):
    barrier = threading.Barrier(2)
    if cured:
        beside(barrier.wait)
    begin()
    barrier.wait()


def no_end_marker(cured):
    def produce():
        try:
            fail()
        finally:
            if cured:
                rows.put(None)

    rows = queue.Queue()
    beside(produce)
    begin()
    rows.get()


def no_task_done(cured):
    def consume():
        rows.get()
        try:
            fail()
        finally:
            if cured:
                rows.task_done()

    rows = queue.Queue()
    rows.put(1)
    beside(consume)
    begin()
    rows.join()


def nested_tasks(cured):
    pool = ThreadPoolExecutor(1)
    inner = ThreadPoolExecutor(1) if cured else pool
    begin()
    pool.submit(lambda: inner.submit(int).result()).result()


def joins_in_an_import(cured):
    pathlib.Path("plugin.py").write_text(
        "import threading\n"
        "def load():\n"
        "    thread = threading.Thread(target=lambda: __import__('plugin'))\n"
        "    thread.start()\n"
        "    thread.join()\n" + "load()\n" * (not cured)
    )
    sys.path.insert(0, "")
    begin()
    importlib.import_module("plugin").load()


def leaked_semaphore(cured):
    async def main():
        slots = asyncio.Semaphore(1)
        for _ in range(2):
            if cured:
                async with slots:
                    continue
            await slots.acquire()

    begin()
    asyncio.run(main())


def unread_stderr(cured):
    command = ["sh", "-c", "exec head -c 1000000 /dev/zero 3>&1 >&2"]
    tool = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    begin()
    tool.communicate() if cured else tool.stdout.read()


def tool_asks(cured):
    begin()
    subprocess.run(["head", "-n1"], stdin=subprocess.DEVNULL if cured else None)


def silent_server(cured):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname(), timeout=0.1 if cured else None)
        subprocess.Popen(["sleep", "3600"], pass_fds=[listener.fileno()])
    begin()
    with contextlib.suppress(TimeoutError):
        client.recv(1)


def lock_file_left_behind(cured):
    marker = pathlib.Path("build.lock")
    marker.touch()
    if cured:
        subprocess.run(["rm", marker])
    begin()
    while marker.exists():
        time.sleep(0.2)


def endless_poll(cured):
    deadline = time.monotonic() + (0.5 if cured else float("inf"))
    begin()
    while not os.path.exists("done") and time.monotonic() < deadline:
        time.sleep(0.1)


def endless_retries(cured):
    begin()
    for _ in range(3) if cured else itertools.count():
        try:
            os.stat("shard")
            break
        except FileNotFoundError:
            time.sleep(0.1)


def thread_holds_the_exit(cured):
    beside(queue.Queue().get, daemon=cured)
    begin()


def timer_holds_the_exit(cured):
    timer = threading.Timer(3600, print)
    timer.start()
    if cured:
        timer.cancel()
    begin()


def hook_holds_the_exit(cured):
    hook = atexit.register(lambda: threading.Event().wait())
    if cured:
        atexit.unregister(hook)
    begin()


def queue_holds_the_exit(cured):
    global rows
    rows = FORK.Queue()
    rows.put(bytes(1_000_000))
    if cured:
        rows.cancel_join_thread()
    begin()


def joined_before_its_queue_is_read(cured):
    def work():
        rows.put(bytes(1_000_000))
        # This runs once the child's function has returned, just before it waits for its queue.
        multiprocessing.util.Finalize(None, begin, exitpriority=0)

    rows = FORK.Queue()
    (worker := FORK.Process(target=work)).start()
    if cured:
        rows.get()
    worker.join()


def lock_copied_by_fork(cured):
    def hold():
        with lock:
            held.set()
            time.sleep(3600)

    def work():
        own = threading.Lock() if cured else lock
        begin()
        with own:
            pass

    lock, held = threading.Lock(), threading.Event()
    beside(hold), held.wait()
    (worker := FORK.Process(target=work)).start()
    worker.join()


def pool_made_before_the_fork(cured):
    def work():
        own = ThreadPoolExecutor(1) if cured else pool
        begin()
        own.submit(int).result()

    pool = ThreadPoolExecutor(1)
    pool.submit(int).result()
    (worker := FORK.Process(target=work)).start()
    worker.join()


def child_died(cured):
    ours, theirs = FORK.Pipe()
    FORK.Process(target=fail).start()
    if cured:
        theirs.close()
    begin()
    with contextlib.suppress(EOFError):
        ours.recv()


def forgotten_breakpoint(cured):
    os.environ["PYTHONBREAKPOINT"] = "0" if cured else ""
    begin()
    breakpoint()
    begin()


if __name__ == "__main__":
    name, _, state = sys.argv[1].partition("-")
    globals()[name](state == "cured")
