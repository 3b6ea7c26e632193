"""Runs peers on one workload in turn, each run in a process of its own. Linux."""

import contextlib
import json
import os
import resource
import select
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import psutil


@dataclass
class Work:
    """The first peer is the baseline. A peer takes the input and returns what is to be timed."""

    title: str
    make_input: Callable
    peers: dict[str, Callable]


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def tree_pss(process):
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total


def timed(run):
    first = []

    def first_result():
        if not first:
            first.append(time.perf_counter())

    cpu, started = cpu_seconds(), time.perf_counter()
    run(first_result)
    wall = time.perf_counter() - started
    return {"wall": wall, "cpu": cpu_seconds() - cpu, "first": first[0] - started}


def trial(prepare, given, weigh):
    """With `weigh`, only the memory is returned: sampling it would disturb the times."""
    reader, writer = os.pipe()
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        code = 1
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
        # This process is counted too: it holds a share of the pages that the trial inherited.
        peak = max(peak, tree_pss(psutil.Process()))
    answer = os.read(reader, 4096)
    os.close(reader)
    if os.waitpid(pid, 0)[1]:
        raise SystemExit("a trial failed")
    return {"pss": peak} if weigh else json.loads(answer)


def measure(work, rounds, wanted):
    """For each peer, a list of values for each figure."""
    given = work.make_input()
    peers = {name: peer for name, peer in work.peers.items() if wanted(name)}
    figures = {name: {} for name in peers}
    for round_ in range(rounds + 1):
        for name, prepare in peers.items():
            for figure, value in trial(prepare, given, weigh=round_ == 0).items():
                figures[name].setdefault(figure, []).append(value)
    return figures
