"""Threads and tasks that stand for ever, each in a wait whose cause takes a closer look."""

import asyncio
import contextlib
import multiprocessing
import threading


class Guard:
    def __init__(self):
        self.lock = threading.Lock()

    def __enter__(self):
        self.lock.acquire()

    def __exit__(self, *error):
        self.lock.release()


@contextlib.contextmanager
def holding(lock):
    with lock:
        yield


def start(name, function, *arguments):
    threading.Thread(target=function, args=arguments, name=name, daemon=True).start()


def enter(make):
    with make():
        pass


def keep(make, waiter):
    with make():
        start(waiter, enter, make)
        threading.Event().wait()


def retake(condition):
    with condition:
        enter(lambda: condition)


async def stubborn():
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.Event().wait()
    await asyncio.Event().wait()


async def supervise():
    task = asyncio.create_task(stubborn())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.sleep(0)
    print("ready", flush=True)
    await task


guard, lock = Guard(), threading.Lock()
start("in a wrapper", keep, lambda: guard, "behind a wrapper")
start("in a generator", keep, lambda: holding(lock), "behind a generator")
start("retakes", retake, multiprocessing.Condition(multiprocessing.Lock()))
asyncio.run(supervise())
