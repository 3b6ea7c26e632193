"""Runs peers on one workload in turn, each run in a process of its own. Linux."""

import contextlib
import dataclasses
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
from pathlib import Path

import psutil

_LONGEST_TRIAL = 90  # seconds


@dataclasses.dataclass
class Work:
    """A peer takes the input, and returns what is to be timed.

    `rows` gives each of our peers the stock ones, of which it is compared with the fastest.
    """

    title: str
    make_input: Callable
    peers: dict[str, Callable]
    rows: dict[str, list[str]] = dataclasses.field(default_factory=dict)


def is_rival(name):
    return not name.startswith(("unstuck", "bound"))


def with_variable(name, value, prepare):
    def changed(given):
        os.environ[name] = value
        return prepare(given)

    return changed


def from_source(folder, prepare):
    """The same peer, on another copy of unstuck."""

    def changed(given):
        sys.path.insert(0, folder)
        for name in [name for name in sys.modules if name.partition(".")[0] == "unstuck"]:
            del sys.modules[name]  # The making of the input may have imported it.
        run = prepare(given)
        assert sys.modules["unstuck"].__file__.startswith(folder)
        return run

    return changed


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
    while weigh and not select.select([reader], [], [], 0.01)[0]:
        peak = max(peak, footprint(shared_before))
    answer = os.read(reader, 4096)
    os.close(reader)
    if os.waitpid(pid, 0)[1]:
        raise SystemExit("a trial failed")
    return {"pss": peak} if weigh else json.loads(answer)


def measure(work, rounds, older=None):
    """For each peer, a list of values for each figure. `older` is a folder with another unstuck."""
    given, peers = work.make_input(), dict(work.peers)
    for ours in work.rows:
        peers[f"{ours}, retries=2"] = with_variable("UNSTUCK_RETRIES", "2", peers[ours])
        if older:
            peers[f"{ours}, older"] = from_source(older, peers[ours])
    figures = {name: {} for name in peers}
    weighed = dict.fromkeys(name for ours, stock in work.rows.items() for name in (ours, *stock))
    for name in weighed:
        figures[name]["pss"] = [trial(peers[name], given, weigh=True)["pss"]]
    rivals = [name for name in peers if work.rows and is_rival(name) and name not in weighed]
    for _ in range(rounds):
        for name in list(peers):
            for figure, value in trial(peers[name], given, weigh=False).items():
                figures[name].setdefault(figure, []).append(value)
        # A rival that is far behind the others needs no second run to show it.
        best = {name: min(figures[name]["wall"]) for name in rivals}
        peers = {n: peers[n] for n in peers if n not in best or best[n] < 1.3 * min(best.values())}
    return figures
