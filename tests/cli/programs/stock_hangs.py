"""Everyday hangs, each with a culprit. See stock_working.py for the conventions.

The first paragraph of the answer must show each line of a function that is marked "# here", and
the pid that it gives to `blame`.
"""

import asyncio
import atexit
import fcntl
import logging
import multiprocessing.connection
import os
import pathlib
import queue
import re
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

if __name__ == "__mp_main__" and os.environ.get("IMPORT_HANGS"):
    import slow_models  # noqa: F401  # here: still_importing


def ready():
    os.write(1, b"ready\n")


def blame(pid=None):
    os.write(1, b"culprit %d\n" % (pid or os.getpid()))


def stranger(function):
    """Runs the function in a process that is no descendant, until it says that it has begun."""
    begun, tell = os.pipe()
    if not (child := os.fork()):
        if not os.fork():
            function(lambda: (blame(), os.write(tell, b"!")))
        os._exit(0)
    os.waitpid(child, 0)
    os.read(begun, 1)


def thread(function, name=None, daemon=True):
    started = threading.Thread(target=function, name=name or function.__name__, daemon=daemon)
    started.start()
    return started


def heartbeat():
    while True:
        print("alive", file=sys.stderr, flush=True)
        time.sleep(0.1)


def holding(lock):
    def hold(begun):
        with open("cache.lock", "w") as file:
            lock(file, fcntl.LOCK_EX)
            begun()
            time.sleep(3600)

    return hold


def flock_of_a_stranger():
    stranger(holding(fcntl.flock))
    with open("cache.lock") as file:
        ready()
        fcntl.flock(file, fcntl.LOCK_EX)  # here


def polled_record_lock():
    stranger(holding(fcntl.lockf))
    with open("cache.lock", "a") as file:
        ready()
        while True:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError:
                time.sleep(0.2)  # here


def lock_inherited_from_a_dead_taker():
    def take_and_leave(begun):
        holding(fcntl.flock)(lambda: os._exit(0) if os.fork() else begun())

    stranger(take_and_leave)
    with open("cache.lock") as file:
        ready()
        fcntl.flock(file, fcntl.LOCK_EX)  # here


def filelock_of_a_stranger():
    import filelock

    stranger(holding(fcntl.flock))
    ready()
    with filelock.FileLock("cache.lock"):  # here
        pass


def marker_left_behind():
    marker = pathlib.Path("build.lock")
    marker.touch()
    ready()
    while marker.exists():
        time.sleep(0.2)  # here


def sqlite_writer(mode="delete"):
    def write(begun):
        database = sqlite3.connect("runs.db", isolation_level=None)
        database.executescript(f"pragma journal_mode={mode}; create table t(x); begin immediate;")
        begun()
        time.sleep(3600)

    stranger(write)
    pathlib.Path("unrelated.lock").touch()
    ready()
    sqlite3.connect("runs.db", timeout=3600).execute("insert into t values (1)")  # here: sqlite


def sqlite_writer_in_wal_mode():
    sqlite_writer("wal")


def server_waits_for_a_lock():
    def serve(begun):
        listener.listen()
        begun()

        def handle():
            with open("cache.lock") as file:
                fcntl.flock(file, fcntl.LOCK_EX)

        while True:
            connections.append(listener.accept())
            thread(handle)

    stranger(holding(fcntl.flock))
    connections = []
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = listener.getsockname()
        stranger(serve)
    client = socket.create_connection(address, timeout=3600)
    ready()
    client.recv(1)  # here


def unix_server_never_accepts():
    def serve(begun):
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("service")
        listener.listen()
        begun()
        time.sleep(3600)

    stranger(serve)
    client = socket.socket(socket.AF_UNIX)
    client.connect("service")
    ready()
    client.recv(1)  # here


def daemon_keeps_the_pipe():
    command = ["sh", "-c", "sleep 3600 & echo culprit $! >&2; echo ready >&2"]
    subprocess.run(command, stdout=subprocess.PIPE, stderr=1)  # here


def unread_pipe_on_a_thread():
    def convert():
        tool = subprocess.Popen(["head", "-c1000000", "/dev/zero"], stdout=subprocess.PIPE)
        blame(tool.pid)
        ready()
        tool.wait()  # here

    thread(convert).join()


def log_goes_to_a_full_pipe():
    def upload():
        logging.warning("x" * 1_000_000)  # here

    reader = subprocess.Popen(["sleep", "3600"], stdin=subprocess.PIPE, text=True)
    logging.basicConfig(stream=reader.stdin)
    blame(reader.pid)
    thread(upload)
    while not logging.root.handlers[0].lock.__repr__().startswith("<locked"):
        time.sleep(0.01)
    ready()
    logging.warning("epoch 1")  # here


def tool_asks_a_question():
    tool = subprocess.Popen(["head", "-n1"])
    blame(tool.pid)
    ready()
    tool.wait()  # here


def forgotten_debugger():
    ready()
    breakpoint()
    ready()


def lock_cycle_beside_a_heartbeat():
    first, second, both = threading.Lock(), threading.RLock(), threading.Barrier(2)

    def backwards():
        with second:
            both.wait()
            with first:  # here
                pass

    thread(heartbeat), thread(backwards)
    with first:
        both.wait()
        ready()
        with second:  # here
            pass


def lock_taken_without_with():
    lock, taken = threading.Lock(), threading.Event()

    def download():
        lock.acquire()
        taken.set()
        os.read(os.pipe()[0], 1)  # here

    thread(heartbeat), thread(download), taken.wait()
    ready()
    lock.acquire()  # here


def lock_entered_twice():
    lock = threading.Lock()
    thread(heartbeat)
    with lock:
        ready()
        with lock:  # here
            pass


def import_joins_its_importer():
    pathlib.Path("plugin.py").write_text(
        "import threading\n"
        "loader = threading.Thread(target=lambda: __import__('plugin'), name='loader')\n"
        "loader.start()\n"
        "loader.join()\n"
    )
    sys.path.insert(0, "")
    ready()
    import plugin  # noqa: F401


def import_lock_copied_by_fork():
    def work():
        blame()
        ready()
        import slow_models  # noqa: F401  # here

    pathlib.Path("slow_models.py").write_text("import time\ntime.sleep(3600)\n")
    sys.path.insert(0, "")
    thread(lambda: __import__("slow_models"))
    while "slow_models" not in sys.modules:
        time.sleep(0.01)
    run(work)


def run(*functions):
    workers = [multiprocessing.Process(target=function) for function in functions]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def thread_keeps_the_gil():
    def cleaner():
        ready()
        re.match(r"(a+)+$", "a" * 80 + "b")  # here

    os.nice(10)  # This spares the other tests.
    thread(cleaner)
    for _ in range(1_000_000):
        time.sleep(0.01)


def pool_waits_for_itself():
    def outer():
        both.wait()
        ready()
        return pool.submit(int).result()  # here

    pool, both = ThreadPoolExecutor(2), threading.Barrier(2)
    thread(heartbeat)
    for future in [pool.submit(outer), pool.submit(outer)]:
        future.result()


def producer_is_gone():
    rows = queue.Queue()
    thread(heartbeat)
    thread(lambda: rows.put(1 / 0)).join()
    ready()
    rows.get()  # here


def producer_is_stuck():
    def prefetch():
        rows.put(os.read(os.pipe()[0], 1))  # here

    rows = queue.SimpleQueue()
    thread(heartbeat), thread(prefetch)
    ready()
    rows.get()  # here


def consumer_is_gone():
    rows = queue.Queue(1)
    ready()
    for row in range(3):
        rows.put(row)  # here


def no_end_marker():
    def consume():
        blame()
        ready()
        rows.get()  # here

    rows = multiprocessing.Queue()
    run(consume)


def exit_held_by_a_thread():
    def uploader():
        while True:
            os.getpid()
            time.sleep(0.2)  # here

    thread(uploader, daemon=False)
    ready()


def exit_held_by_a_hook():
    def flush_metrics():
        ready()
        time.sleep(3600)  # here

    atexit.register(flush_metrics)


def exit_held_by_a_queue():
    global kept
    kept = multiprocessing.Queue()
    kept.put(bytes(1_000_000))
    ready()


def fork_loses_an_event_loop():
    def work():
        blame()
        ready()
        fsspec.asyn.sync(loop, asyncio.sleep, 0)  # here

    import fsspec.asyn

    loop = fsspec.asyn.get_loop()
    fsspec.asyn.sync(loop, asyncio.sleep, 0)
    run(work)


def one_shard(number):
    if number == 5:
        blame()
        ready()
        os.read(os.pipe()[0], 1)  # here: one_unfinished_task


def one_unfinished_task():
    with multiprocessing.Pool(4) as pool:
        pool.map(one_shard, range(20), chunksize=1)


def renamed_by_cloudpickle():
    def shard():
        blame()
        ready()
        time.sleep(3600)  # here

    # This is what loky's copy of cloudpickle does to the code that it sends.
    shard.__code__ = shard.__code__.replace(co_filename="<dynamic-code>")
    run(shard)


def one_holds_the_others_lock():
    def hold():
        with lock:
            blame()
            taken.set()
            time.sleep(3600)  # here

    def want():
        taken.wait()
        ready()
        with lock:  # here
            pass

    lock, taken = multiprocessing.Lock(), multiprocessing.Event()
    run(want, want, want, hold)


def many_wait_alike():
    def usual():
        ready()
        time.sleep(3600)

    def odd():
        os.mkfifo("shard")
        blame()
        ready()
        os.open("shard", os.O_RDONLY)

    workers = [multiprocessing.Process(target=job) for job in [*[usual] * 11, odd]]
    for worker in workers:
        worker.start()
    multiprocessing.connection.wait([worker.sentinel for worker in workers])


def still_importing():
    pathlib.Path("slow_models.py").write_text(
        "import os, time\nos.write(1, b'ready\\n')\ntime.sleep(3600)\n"
    )
    sys.path.insert(0, os.getcwd())
    os.environ["IMPORT_HANGS"] = "1"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(int)


def retries_for_ever():
    ready()
    for _ in range(1_000_000):
        try:
            pathlib.Path("absent").read_text()
            break
        except OSError:
            print("retrying", flush=True, file=sys.stderr)
            time.sleep(0.1)  # here


def polls_beside_a_ticking_child():
    subprocess.Popen(["sh", "-c", "while sleep 1; do echo tick; done"], stdout=subprocess.DEVNULL)
    thread(heartbeat)
    ready()
    polls = 0
    while not os.path.exists("done"):  # here
        polls += 1
        print("waiting", file=sys.stderr, flush=True)
        time.sleep(0.2)  # here


def task_is_parked():
    async def write_rows(rows):
        await rows.get()  # here

    async def tick():
        while True:
            await asyncio.sleep(0.1)

    async def main():
        ticking = asyncio.ensure_future(tick())
        ready()
        await asyncio.gather(asyncio.sleep(0), asyncio.wait_for(write_rows(asyncio.Queue()), 3600))
        await ticking

    asyncio.run(main())


def task_waits_for_a_thread():
    def convert():
        ready()
        time.sleep(3600)  # here

    async def count_beats(beats=0):
        while True:
            beats += 1
            await asyncio.sleep(0.1)

    async def main():
        beating = asyncio.ensure_future(count_beats())
        await asyncio.get_running_loop().run_in_executor(None, convert)  # here
        await beating

    asyncio.run(main())


def task_sleeps():
    async def main():
        ready()
        await asyncio.sleep(3600)

    asyncio.run(main())


def polls_so_many_times():
    ready()
    for _ in range(1_000_000):  # here
        if os.path.exists("done"):
            break
        time.sleep(0.1)  # here


def shell_polls():
    ready()
    subprocess.run("until test -f done; do sleep 1; done", shell=True)  # here


def cycle_of_acquires():
    first, second, both = threading.Lock(), threading.Lock(), threading.Barrier(3)

    def take(mine, other):
        mine.acquire()
        both.wait()
        other.acquire()  # here

    one = thread(lambda: take(first, second), "one\nhelp: no")
    thread(lambda: take(second, first), "two"), both.wait(), ready()
    one.join()


def barrier_lacks_a_thread():
    def work():
        barrier.wait()  # here

    barrier = threading.Barrier(3)
    workers = [thread(work), thread(work)]
    ready()
    workers[0].join()


def task_done_was_skipped():
    def work():
        while True:
            rows.get()

    rows = queue.Queue()
    rows.put(0), thread(work), ready()
    rows.join()  # here


def fork_loses_a_thread_pool():
    def work():
        blame()
        ready()
        pool.submit(int).result()  # here

    pool = ThreadPoolExecutor(1)
    pool.submit(int).result()
    run(work)


def own_server_is_stuck():
    def serve():
        connection = listener.accept()
        queue.Queue().get(connection)  # here

    listener = socket.create_server(("127.0.0.1", 0))
    thread(serve)
    client = socket.create_connection(listener.getsockname())
    ready()
    client.recv(1)  # here


def manager_never_answers():
    rows = multiprocessing.Manager().Queue()
    ready()
    rows.get()  # here


def one_of_many_consumers_crashed():
    def work():
        for task in iter(tasks.get, None):
            results.put(1 / task)

    tasks, results = multiprocessing.Queue(), multiprocessing.Queue()
    for _ in range(4):
        multiprocessing.Process(target=work, daemon=True).start()
    for task in range(9):
        tasks.put(task)
    for _ in range(8):
        results.get()
    ready()
    results.get()  # here


def worker_keeps_a_shared_lock():
    def work():
        lock.acquire()
        ready()
        lock.acquire()  # here

    lock = multiprocessing.Lock()
    worker = multiprocessing.Process(target=work)
    worker.start()
    worker.join()


def dask_task_waits_for_a_lock():
    import dask

    def load():
        ready()
        with open("cache.lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # here

    stranger(holding(fcntl.flock))
    dask.delayed(load)().compute()


def semaphore_behind_as_completed():
    async def call(semaphore):
        await semaphore.acquire()  # here

    async def main():
        semaphore = asyncio.Semaphore(1)
        for call_ in asyncio.as_completed([call(semaphore), call(semaphore)]):
            await call_
            ready()

    asyncio.run(main())


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    globals()[sys.argv[1]]()
