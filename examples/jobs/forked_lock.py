"""Hangs: a worker is forked while a thread holds a lock, so its copy is never released."""

import multiprocessing
import threading

cache_lock = threading.Lock()
saving, forked = threading.Event(), threading.Event()


def save_cache():
    with cache_lock:
        saving.set()
        forked.wait()  # In a real job, this is bad luck.


def load(name):
    with cache_lock:
        return name


if __name__ == "__main__":
    threading.Thread(target=save_cache).start()
    saving.wait()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        forked.set()
        print(pool.map(load, ["a", "b"]))
