"""The share of CPU time that the checks for wrong data take, in jobs of next to no work. Linux."""

import multiprocessing
import resource
import time

import numpy as np
import torch

import unstuck
from unstuck._loader import epochs, persistent, wrong_data
from unstuck._wrong_data import pools, probe

CHECKS = {
    pools.TaskProbes: ["_new_probe"],
    pools.PoolJudge: ["hear"],
    probe.Probe: ["_look"],
    wrong_data.LaneProbe: ["__init__", "begin"],
    epochs: ["begin", "check_sampler"],
    persistent: ["count_in"],
    persistent.DatasetWatch: ["__init__", "compare"],
}
spent = multiprocessing.Value("d")


def timed(function):
    def timing(*arguments):
        began = time.thread_time()
        result = function(*arguments)
        seconds = time.thread_time() - began
        with spent:
            spent.value += seconds
        return result

    return timing


def cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def same(value):
    return value


def negated(value):
    return -value


def submits():
    with unstuck.ProcessPoolExecutor(2) as pool:
        for future in [pool.submit(same, number) for number in range(20_000)]:
            future.result()


def short_pools():
    for _ in range(30):
        with unstuck.Pool(2) as pool:
            pool.map(negated, range(10))


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.names = torch.arange(4096.0), [str(number) for number in range(4096)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + np.random.random()


def load(count, **options):
    loader = unstuck.DataLoader(Noisy(), 8, num_workers=2, **options)
    for _ in range(count):
        for _ in loader:
            pass


JOBS = {
    "20,000 submits that do nothing": submits,
    "30 pools of 10 such items": short_pools,
    "1 epoch of 512 batches of 8 numbers": lambda: load(1),
    "10 such epochs": lambda: load(10),
    "10 such epochs, persistent": lambda: load(10, persistent_workers=True),
}

if __name__ == "__main__":
    multiprocessing.set_start_method("fork", force=True)
    for owner, names in CHECKS.items():
        for name in names:
            setattr(owner, name, timed(getattr(owner, name)))
    load(1)
    for name, job in JOBS.items():
        spent.value, before = 0.0, cpu_seconds()
        job()
        print(f"| {name} | {spent.value / (cpu_seconds() - before):.1%} |")
