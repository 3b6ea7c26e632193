"""Programs that will never finish. See stock_working.py for the conventions."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

if __name__ == "__mp_main__" and os.environ.get("CHILD_IMPORT_FAILS"):
    raise ImportError("the paging file is too small")

LOCK = threading.Lock()


def ready():
    os.write(1, b"ready\n")


def lock_taken_twice():
    with LOCK:
        ready()
        LOCK.acquire()  # here


def locks_in_opposite_order():
    first, second, both_hold_one = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def backwards():
        with second:
            both_hold_one.wait()
            first.acquire()  # here

    threading.Thread(target=backwards, name="backwards").start()
    with first:
        both_hold_one.wait()
        ready()
        second.acquire()  # here


def die(_=None):
    ready()
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def pool_worker_killed():
    with multiprocessing.Pool(2) as pool:
        pool.map(die, [0])  # here


def fail():
    ready()
    time.sleep(0.1)
    raise RuntimeError("no such model")


def pool_respawns():
    with multiprocessing.Pool(2, initializer=fail) as pool:
        pool.map(abs, range(10))  # here


def load_for_ever():
    ready()
    time.sleep(3600)


def pool_loads_for_ever():
    with multiprocessing.Pool(1, initializer=load_for_ever) as pool:
        pool.map(abs, range(10))  # here


def child_dies_importing():
    os.environ["CHILD_IMPORT_FAILS"] = "1"
    child = multiprocessing.get_context("spawn").Process(target=len, args=(bytes(10_000_000),))
    ready()
    child.start()  # here


def sends_to_a_dead_child():
    receiver, sender = multiprocessing.Pipe(duplex=False)
    multiprocessing.Process(target=die, args=(receiver,)).start()
    sender.send(bytes(10_000_000))  # here


def output_never_read():
    child = subprocess.Popen([sys.executable, "-c", "print('x' * 10**7)"], stdout=subprocess.PIPE)
    ready()
    child.wait()  # here


def joins_before_reading():
    queue = multiprocessing.Queue()
    child = multiprocessing.Process(target=queue.put, args=(bytes(10_000_000),))
    child.start()
    ready()
    child.join()  # here


def stop(number):
    ready()
    if number == 0:
        os.kill(os.getpid(), signal.SIGSTOP)  # here
    for _ in range(1_000_000):
        time.sleep(0.005)


def one_worker_stopped():
    with multiprocessing.Pool(2) as pool:
        pool.map(stop, range(2))


class Locking:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        ready()
        with LOCK:  # here
            return index


def loader_inherits_a_lock():
    from torch.utils.data import DataLoader

    with LOCK:  # as a logging or download thread might at that instant
        batches = iter(DataLoader(Locking(), num_workers=2))
    next(batches)


class Parallel(Locking):
    def __getitem__(self, index):
        import torch

        torch.set_num_threads(2)
        ready()
        return torch.ones(1_000_000).exp().sum()  # here


def loader_inherits_openmp():
    import torch

    torch.set_num_threads(2)
    torch.ones(1_000_000).exp().sum()
    next(iter(torch.utils.data.DataLoader(Parallel(), num_workers=2)))


if __name__ == "__main__":
    if sys.platform == "linux":  # the default until 3.14, and what these faults come from
        multiprocessing.set_start_method("fork")
    globals()[sys.argv[1]]()
