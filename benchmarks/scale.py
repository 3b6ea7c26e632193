"""How time and memory grow with the work, and whether a long run stays flat. Linux.

python benchmarks/scale.py PART, for one of SIZES, or long_run, pools, why or watchdog
"""

import json
import os
import statistics
import subprocess
import sys
import time

import psutil
from harness import cpu_seconds
from watchdog import running, watching

import unstuck

SIZES = {
    "usual": (20_000, 16, 2),
    "10x items": (200_000, 16, 2),
    "10x items and batch size": (200_000, 160, 2),
    "10x items and workers": (200_000, 16, 20),
}
# The arguments of sleepers.py. The larger jobs take longer steps, so that two cores carry them.
JOBS = {
    "1 process": ("loop", 0, 0.1),
    "64 processes": ("pool", 63, 0.1),
    "640 processes": ("pool", 639, 1),
    "1,000 threads": ("threads", 999, 1),
}


class Rows:
    def __init__(self, length):
        import torch  # Not at the top, since `why` would count this process's memory as its own.

        torch.set_num_threads(1)
        self.length, self.row = length, torch.ones(1000)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.row


def state():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {
        "memory": sum(process.memory_full_info().pss for process in family),
        "mappings": sum(len(process.memory_maps(grouped=False)) for process in family),
        "descriptors": sum(process.num_fds() for process in family),
    }


def epoch(items, batch_size, workers):
    rows, started = Rows(items), time.perf_counter()
    batches = iter(unstuck.DataLoader(rows, batch_size, num_workers=workers))
    for _ in range(items // batch_size):
        next(batches).sum()
    return {"wall": time.perf_counter() - started, "memory": state()["memory"]}


def long_run():
    figures = {}
    for step, _ in enumerate(unstuck.DataLoader(Rows(8_000_000), 8, num_workers=2), 1):
        if step in (100_000, 1_000_000):
            figures[f"batch {step:,}"] = state()
    return figures


def pools():
    started = time.perf_counter()
    with unstuck.ProcessPoolExecutor(2) as pool:
        futures = [pool.submit(abs, number) for number in range(1_000_000)]
        assert sum(future.result() for future in futures) == 999_999 * 500_000
        figures = {"a million submits": time.perf_counter() - started}
        del futures
        family = psutil.Process().children(recursive=True)

        def used():
            return cpu_seconds() + sum(sum(process.cpu_times()[:2]) for process in family)

        before = used()
        time.sleep(5)
        return figures | {"CPU in 5 idle seconds": used() - before}


def ask(pid):
    """The verdict; the seconds from the command's start to its end; its CPU time; its peak MB."""
    command, start = [sys.executable, "-m", "unstuck", "why", str(pid)], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as asker:
        verdict = asker.stdout.read().partition(":")[0]
        usage = os.wait4(asker.pid, 0)[2]
    return verdict, time.perf_counter() - start, sum(usage[:2]), usage.ru_maxrss / 1000


def why(rounds=3):
    """The medians for each job while it advances, and while all of it waits for a queue."""
    figures = {}
    for name, (kind, workers, step) in JOBS.items():
        for state, seconds in (("advances", step), ("stands", 0)):
            with running([sys.executable], (kind, workers, seconds)) as (pid, _):
                time.sleep(2)
                verdicts, *columns = zip(*(ask(pid) for _ in range(rounds)), strict=True)
            medians = (round(statistics.median(column), 2) for column in columns)
            row = dict(zip(("seconds", "CPU seconds", "MB"), medians, strict=True))
            figures[f"{name}, {state}"] = {"verdicts": sorted(set(verdicts)), **row}
            print(f"{name}, {state}:", figures[f"{name}, {state}"], file=sys.stderr)
    return figures


def watchdog(seconds=120):
    return watching(JOBS, seconds)


if __name__ == "__main__":
    part = sys.argv[1]
    print(json.dumps(epoch(*SIZES[part]) if part in SIZES else globals()[part]()))
