"""What the watchdog costs: the time that it adds to a start, and its CPU and memory. Linux.

python benchmarks/watchdog.py [SECONDS]
"""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

RUN = [sys.executable, "-m", "unstuck", "run"]
JOB = Path(__file__).with_name("sleepers.py")
JOBS = {
    "63 children, steps of 0.1 s": ("children", 63, 0.1),
    "63 children, steps of 15 s": ("children", 63, 15),
    "a pool of 63, tasks of 1 s": ("pool", 63, 1),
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


@contextlib.contextmanager
def running(launcher, arguments):
    """The pid of a job of sleepers.py, and that of its watchdog or 0, once all have begun."""
    command = [*launcher, JOB, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as job:
        try:
            yield job.pid, int(job.stdout.readline())
        finally:
            os.killpg(job.pid, signal.SIGKILL)


def watching(jobs, seconds):
    """Each watchdog's share of a core, with its own start and its looks, and its largest size."""
    figures = {}
    with contextlib.ExitStack() as stack:
        watchdogs = {
            name: psutil.Process(stack.enter_context(running([*RUN, "--quiet"], arguments))[1])
            for name, arguments in jobs.items()
        }
        time.sleep(seconds)
        for name, watchdog in watchdogs.items():
            status = Path(f"/proc/{watchdog.pid}/status").read_text()
            figures[name] = {
                "% of a core": round(100 * sum(watchdog.cpu_times()[:4]) / seconds, 2),
                "MB": round(int(status.partition("VmHWM:")[2].split()[0]) / 1000),
            }
    return figures


if __name__ == "__main__":
    for name, figures in watching(JOBS, float(sys.argv[1]) if sys.argv[1:] else 300).items():
        print(f"{name:30} {figures['% of a core']:.2f}% of a core, {figures['MB']} MB")
    start_up()
