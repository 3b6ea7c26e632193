"""What the watchdog costs: the time that it adds to a start, and its CPU and memory. Linux.

python benchmarks/watchdog.py [SECONDS]
"""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

RUN = [sys.executable, "-m", "unstuck", "run"]
JOB = """
import multiprocessing, os, random, sys, time

def steps(seconds):
    time.sleep(random.uniform(0, seconds))
    for _ in range(10**9):
        time.sleep(seconds)

if __name__ == "__main__":
    kind, seconds = sys.argv[1], float(sys.argv[2])
    fork = multiprocessing.get_context("fork")
    if kind == "pool":
        pool = fork.Pool(62)  # with its keeper and this process, 64
        print(os.environ["_UNSTUCK_WATCHDOG"].split()[0], flush=True)
        pool.map(time.sleep, [seconds] * 10**5, chunksize=100)
    children = [fork.Process(target=steps, args=(seconds,)) for _ in range(63)]
    for child in children:
        child.start()
    print(os.environ["_UNSTUCK_WATCHDOG"].split()[0], flush=True)
    multiprocessing.connection.wait([child.sentinel for child in children])
"""
JOBS = {
    "63 children, steps of 0.1 s": ("children", 0.1),
    "63 children, steps of 15 s": ("children", 15),
    "a pool of 62, tasks of 1 s": ("pool", 1),
}


def start_up(rounds=40):
    """The time until the program's first line, and until its caller has its output."""
    code = "import time; print(time.monotonic())"
    flags = {"--no-watchdog": ["--no-watchdog"], "default": [], "parent": ["--exit-if-stuck=60"]}
    times = {name: [] for name in flags}
    for _ in range(rounds):
        for name, words in flags.items():
            started = time.monotonic()
            first_line = float(subprocess.check_output([*RUN, *words, "-c", code]))
            times[name].append((first_line - started, time.monotonic() - started))
    for name, pairs in times.items():
        for label, values in zip(("first line", "end"), zip(*pairs, strict=True), strict=True):
            least, median = 1000 * min(values), 1000 * statistics.median(values)
            print(f"{name:14} {label:11} least {least:4.0f} ms, median {median:4.0f} ms")


def watching(seconds):
    """The watchdog's CPU time, with its own start and its looks, and its largest size."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        script = Path(folder, "job.py")
        script.write_text("import multiprocessing.connection" + JOB)
        watchdogs = {}
        for name, arguments in JOBS.items():
            command = [*RUN, "--quiet", script, *map(str, arguments)]
            job = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
            stack.callback(os.killpg, job.pid, signal.SIGKILL)
            watchdogs[name] = psutil.Process(int(job.stdout.readline()))
        time.sleep(seconds)
        for name, watchdog in watchdogs.items():
            cpu = sum(watchdog.cpu_times()[:4])
            status = Path(f"/proc/{watchdog.pid}/status").read_text()
            peak = int(status.partition("VmHWM:")[2].split()[0]) / 1000
            print(f"{name:30} {100 * cpu / seconds:.2f}% of a core, {peak:.0f} MB")


if __name__ == "__main__":
    watching(float(sys.argv[1]) if len(sys.argv) > 1 else 300)
    start_up()
