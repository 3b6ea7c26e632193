"""Runs peers on one workload in turn, each run in a process of its own. Linux."""

import contextlib
import json
import os
import re
import resource
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

_LONGEST_TRIAL = 90  # seconds


@dataclass
class Work:
    """The first peer is the baseline. A peer takes the input and returns what is to be timed."""

    title: str
    make_input: Callable
    peers: dict[str, Callable]


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def field(path, name):
    return 1024 * sum(map(int, re.findall(rf"(?m)^{name}: +(\d+) kB", Path(path).read_text())))


def shared_memory():
    return field("/proc/meminfo", "Shmem")


def footprint(shared_before):
    """The PSS of everything below this process, with shared memory counted even while unmapped.

    This process holds a share of the pages that a trial inherited; that share is the trial's too.
    """
    total = shared_memory() - shared_before
    for member in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(OSError):
            rollup = f"/proc/{member.pid}/smaps_rollup"
            total += field(rollup, "(?:Pss_Anon|Pss_File)")
    return total - field("/proc/self/smaps_rollup", "Private_(?:Dirty|Clean)")


def timed(run):
    first = []

    def first_result():
        if not first:
            first.append(time.perf_counter())

    cpu, started = cpu_seconds(), time.perf_counter()
    more = run(first_result) or {}
    wall = time.perf_counter() - started
    return {"wall": wall, "cpu": cpu_seconds() - cpu, "first": first[0] - started, **more}


def trial(prepare, given, weigh):
    """With `weigh`, only the memory is returned: sampling it would disturb the times."""
    reader, writer = os.pipe()
    sys.stdout.flush()
    shared_before = shared_memory()
    if (pid := os.fork()) == 0:
        code = 1
        signal.alarm(_LONGEST_TRIAL)
        try:
            os.write(writer, json.dumps(timed(prepare(given))).encode())
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)
    os.close(writer)
    peak = 0
    while weigh and not select.select([reader], [], [], 0.02)[0]:
        peak = max(peak, footprint(shared_before))
    answer = os.read(reader, 4096)
    os.close(reader)
    if os.waitpid(pid, 0)[1]:
        raise SystemExit("a trial failed")
    return {"pss": peak} if weigh else json.loads(answer)


def measure(work, rounds, weigh):
    """For each peer, a list of values for each figure. Weighing takes a round of its own."""
    given = work.make_input()
    figures = {name: {} for name in work.peers}
    for weighing in [True] * weigh + [False] * rounds:
        for name, prepare in work.peers.items():
            for figure, value in trial(prepare, given, weighing).items():
                figures[name].setdefault(figure, []).append(value)
    return figures
