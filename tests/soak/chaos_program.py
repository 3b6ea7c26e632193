"""The program that the chaos command hurts. It repeats a job, and checks every result."""

import faulthandler
import gc
import json
import os
import random
import select
import signal
import sys
import threading
import time
import traceback
import warnings
from multiprocessing import forkserver, resource_tracker

import chaos_pools
import psutil

from unstuck._supervisor import idle

_PATIENCE = 120.0  # seconds; less than the command waits, so that a leak is not called a hang


def tell(kind, detail=None):
    os.write(1, json.dumps([kind, detail]).encode() + b"\n")


def told_enough(timeout=0.0):
    return bool(select.select([0], [], [], timeout)[0])


def tell_error(error):
    trace = "".join(traceback.format_exception(error)) if isinstance(error, Exception) else ""
    if isinstance(error, AssertionError):
        tell("wrong", trace)
    else:
        tell("error", [f"{type(error).__name__}: {error}", trace])


def repeat(one_pass, workers):
    try:
        tell("begun", workers)
        while not told_enough():
            try:
                one_pass()
            except Exception as error:
                try:
                    tell_error(error)
                except MemoryError:
                    os.write(1, b'["error", ["MemoryError", ""]]\n')
                told_enough(0.02)
        time.sleep(0.002)  # an interrupt that was sent just before has to arrive in here
    except KeyboardInterrupt as error:
        tell_error(error)


def holdings():
    children = [child.pid for child in psutil.Process().children(recursive=True)]
    # These wait for the next loader on purpose, each with a pipe and a lifeline.
    waiting = idle.worker_count() + idle.keeper_count()
    servers = int(forkserver._forkserver._forkserver_pid is not None)  # Python keeps its own.
    with open("/proc/self/maps") as maps:
        mappings = maps.read().count("memfd:unstuck")
    return {
        "processes": len(children) - waiting - servers,
        "descriptors": len(os.listdir("/proc/self/fd")) - 2 * waiting - servers,
        "threads": threading.active_count(),
        "mappings": mappings - idle.worker_count(),
    }


def check_nothing_is_left(before):
    deadline = time.monotonic() + _PATIENCE
    while grown := {k: n - before[k] for k, n in holdings().items() if n > before[k]}:
        if time.monotonic() > deadline:
            faulthandler.dump_traceback()
            files = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
            children = psutil.Process().children(recursive=True)
            return tell("wrong", f"it leaks {grown}: it has {files} and {children}")
        gc.collect()
        time.sleep(0.005)
    return tell("clean")


def main(folder):
    faulthandler.register(signal.SIGUSR2)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    resource_tracker.ensure_running()
    before = None
    with open(0, "rb", buffering=0) as orders:
        while line := orders.readline():
            job, method, retries, seed = json.loads(line)
            rng = random.Random(seed)
            workers = rng.choice([2, 2, 3])
            options = {"quiet": True, "notice_after": 1.0, "on_event": tell_of_death}
            if "loader" in job:
                import chaos_loaders

                one_pass = chaos_loaders.prepare(job, method, workers, retries, rng, options)
            else:
                one_pass = chaos_pools.prepare(
                    job, method, workers, retries, rng, options, folder, tell
                )
            if before is None:
                before = holdings()
                gc.freeze()  # or each collection walks all of torch
            repeat(one_pass, workers)
            orders.readline()
            try:
                one_pass()
            except Exception:
                tell("wrong", f"it fails even after the faults: {traceback.format_exc()}")
            check_nothing_is_left(before)


def tell_of_death(event):
    if event["kind"] == "death":
        tell("death")


if __name__ == "__main__":
    main(sys.argv[1])
