"""Follows the advice of `loader.stats()` on unlike workloads, and compares each gain with its word.

python benchmarks/advice.py [NAME ...]

It also plants a slow line in a JPEG pipeline and looks at which line is named, and measures what
sampling costs.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, quantiles

import torch
import workloads
from harness import cpu_seconds

import unstuck

ROUNDS, PAIRS = 3, 16
WAYS = {"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "worker_method": "thread"}


def small_model():
    layers = [torch.nn.Conv2d(3, 8, 7, 8), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(4)]
    model = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(128, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch[0]), batch[1] % 2).backward()
        optimizer.step()

    return step


def device(seconds):
    """Stands for a step on a GPU, during which the loop's process rests."""
    return lambda: lambda batch: time.sleep(seconds)


def jpegs(length=1280):
    return torch.utils.data.Subset(workloads.Jpegs(), range(length))


class Parsing:
    """Plain Python, which holds the GIL."""

    def __len__(self):
        return 800

    def __getitem__(self, index):
        return sum(len(str(number)) for number in range(index, index + 10_000))


class Rows:
    def __init__(self, container=list):
        self.rows = container(
            {"path": f"images/{n:09}.jpg", "box": [n, 0.5 * n]} for n in range(500_000)
        )

    def __len__(self):
        return 25_000

    def __getitem__(self, index):
        return sum(
            len(row["path"]) + row["box"][1]
            for row in map(self.rows.__getitem__, range(index, 500_000, 25_000))
        )


@dataclass
class Case:
    title: str
    dataset: Callable
    step: Callable
    options: dict = field(default_factory=dict)
    is_remade: bool = False  # whether each epoch makes a new loader


SPAWN = {"multiprocessing_context": "spawn", "num_workers": 2}
CASES = {
    "jpeg": Case("JPEGs and a small CNN, no workers", jpegs, small_model),
    "remote": Case(
        "Reads of 5 ms, 2 workers",
        lambda: workloads.Reads(640, 0.005),
        device(0.01),
        {"num_workers": 2},
    ),
    "far": Case(
        "Reads of 40 ms, 8 workers",
        lambda: workloads.Reads(384, 0.04),
        device(0.001),
        {"num_workers": 8, "batch_size": 4},
    ),
    "uneven": Case(
        "One read in 50 takes 150 ms, 8 workers",
        lambda: workloads.Reads(1600, 0.001, 0.02),
        device(0.001),
        {"num_workers": 8, "batch_size": 4},
    ),
    "gil": Case(
        "Plain Python on 2 threads",
        Parsing,
        device(0.001),
        {"num_workers": 2, "worker_method": "thread"},
    ),
    "tiny": Case(
        "Rows of a tensor, 4 workers",
        lambda: torch.utils.data.TensorDataset(torch.rand(16_000, 8), torch.rand(16_000)),
        lambda: len,
        {"num_workers": 4, "batch_size": 4},
    ),
    "spawn": Case(
        "Short epochs, spawned workers", lambda: workloads.Reads(320, 0.001), device(0.01), SPAWN
    ),
    "remade": Case(
        "The same, with a new loader for each epoch",
        lambda: workloads.Reads(320, 0.001),
        device(0.01),
        SPAWN,
        True,
    ),
    "fast": Case(
        "Reads of 1 ms and a step of 30 ms, 2 workers",
        lambda: workloads.Reads(640, 0.001),
        device(0.03),
        {"num_workers": 2},
    ),
}


def epoch(loader, step):
    began = time.perf_counter()
    for batch in loader:
        step(batch)
    return time.perf_counter() - began


def follow(case):
    """The advice comes from two profiled epochs. The gain is timed on later, unprofiled ones."""
    dataset, step = case.dataset(), case.step()

    def loaders(**changes):
        loader = None
        while True:
            if case.is_remade or loader is None:
                loader = unstuck.DataLoader(dataset, **{"batch_size": 16} | case.options | changes)
            yield loader

    profiled = loaders(profile=True)
    for _ in range(2):
        epoch(loader := next(profiled), step)
    stats = loader.stats()
    print(stats, file=sys.stderr)
    # Where no change is advised, more workers must indeed not help.
    changes = stats.suggested or {"num_workers": 2 * stats.workers}
    both = loaders(), loaders(**changes)
    rounds = [[epoch(next(each), step) for each in both] for _ in range(1 + ROUNDS)][1:]
    before, after = map(median, zip(*rounds, strict=True))
    advised = ", ".join(f"`{name}={value!r}`" for name, value in changes.items())
    if not stats.suggested:
        advised = f"{stats.advice.partition(':')[0]}; tried {advised}"
    return row(case.title, advised, before, after, stats.expected_gain)


def row(title, advised, before, after, said):
    gained = 1 - after / before
    is_true = abs(gained - said) <= said / 3 if said else gained < 0.1
    cells = f"{before:.2f} s", f"{after:.2f} s", f"{said:.0%}", f"{gained:.0%}"
    print("  before, after, said, measured:", *cells, file=sys.stderr)
    return [title, advised, *cells, is_true]


def follow_shared_list():
    def memory(dataset):
        loader = unstuck.DataLoader(dataset, 500, num_workers=2, profile=True)
        epoch(loader, device(0.1)())
        return loader.stats(), sum(loader.stats().memory.values()) / 1e6

    after = memory(Rows(unstuck.SharedList))[1]
    stats, before = memory(Rows())
    print(stats, file=sys.stderr)
    said = re.search(r"SharedList.* (\d+) MB", stats.advice)
    said, gained = int(said[1]) if said else 0, before - after
    sizes = [f"{each:.0f} MB" for each in (before, after, said, gained)]
    return [
        "500,000 dicts in a list, 2 workers",
        "`SharedList`" if said else "`SharedList` was not advised",
        *sizes,
        abs(gained - said) <= said / 3,
    ]


def follow_smaller_chunks():
    def run(chunksize):
        with unstuck.Pool(4, on_event=events.append) as pool:
            pool.map(time.sleep, [0.0002 * number for number in range(160)], chunksize)
        return events[-1]["seconds"]

    events, os.environ["UNSTUCK_STATS"] = [], "1"
    before, said, after = run(40), events[-1]["expected_gain"], run(1)
    return row("`Pool.map` of growing items, a chunk each", "Smaller chunks", before, after, said)


class Planted:
    """The JPEG workload, with a millisecond or two of plain Python for each item in one place."""

    def __init__(self, place):
        self.photos, self.place = jpegs(640), place

    def __len__(self):
        return len(self.photos)

    def __getitem__(self, index):
        if self.place == "reading":
            sum(range(100_000))  # planted in reading
        return self.transform(self.photos[index])

    def transform(self, item):
        if self.place == "a transform":
            sum(n * n for n in range(40_000))  # planted in a transform
        return item[0] - 0.5, item[1]

    def collate(self, items):
        if self.place == "collate_fn":
            sum(n * n for n in range(40_000 * len(items)))  # planted in collate_fn
        return torch.utils.data.default_collate(items)


def find_planted():
    rows, step = [], small_model()
    for place in ("reading", "a transform", "collate_fn"):
        rows.append([place])
        for way in WAYS:
            dataset = Planted(place)
            loader = unstuck.DataLoader(
                dataset, 16, collate_fn=dataset.collate, profile=True, **way
            )
            epoch(loader, step)
            first = loader.stats().lines[0]
            source = Path(first.file).read_text().splitlines()[first.line - 1]
            is_found = source.endswith(f"planted in {place}")
            rows[-1].append(
                f"first, {first.share:.0%}" if is_found else f"**missed**: line {first.line}"
            )
    return rows


def sampling_cost():
    """Profiled epochs over unprofiled ones, in CPU time, as the median of pairs."""
    dataset, costs = jpegs(640), []
    for way in WAYS:
        ratios = []
        for pair in range(PAIRS):
            times = {}
            for profile in (False, True) if pair % 2 else (True, False):
                before = cpu_seconds()
                epoch(unstuck.DataLoader(dataset, 16, profile=profile, **way), len)
                times[profile] = cpu_seconds() - before
            ratios.append(times[True] / times[False] - 1)
        low, middle, high = quantiles(ratios)
        costs.append(f"{middle:+.1%} ({low:+.1%} to {high:+.1%})")
    # The machine's changing speed blurs those, but not the share of one thread in one epoch.
    whole, own = time.process_time(), time.thread_time()
    epoch(unstuck.DataLoader(jpegs(2560), 16, profile=True), len)
    return [*costs, f"{1 - (time.thread_time() - own) / (time.process_time() - whole):.1%}"]


OTHERS = {
    "rows": follow_shared_list,
    "chunks": follow_smaller_chunks,
    "planted": find_planted,
    "cost": sampling_cost,
}


def table(head, rows):
    words = {True: "yes", False: "**no**"}
    rows = [head.split("|"), ["---"] * (head.count("|") + 1), *rows]
    return "\n".join(f"| {' | '.join(words.get(cell, cell) for cell in row)} |" for row in rows)


def page(results):
    planted, cost = results.pop("planted", None), results.pop("cost", None)
    head = "Workload|Advice|Before|After|Gain said|Gain measured|Within a third"
    parts = [
        f"Measured on {len(os.sched_getaffinity(0))} cores, with Python {sys.version.split()[0]}"
        f" and torch {torch.__version__}. The load average was {os.getloadavg()[1]:.1f}.",
        table(head, results.values()),
        planted and table("Slow line planted in|No workers|2 processes|2 threads", planted),
        cost
        and f"Sampling changed the CPU time of the JPEG workload by {cost[0]} with no workers,"
        f" by {cost[1]} with 2 processes and by {cost[2]} with 2 threads. Those are the medians and"
        f" quartiles of {PAIRS} pairs of epochs. With no workers, the sampling thread itself took"
        f" {cost[3]} of the CPU time.",
    ]
    return "\n\n".join(filter(None, parts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join([*CASES, *OTHERS]))
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if name := options.one:
        torch.set_num_threads(1)
        print(json.dumps(follow(CASES[name]) if name in CASES else OTHERS[name]()))
        return
    if unknown := {*options.names} - {*CASES, *OTHERS}:
        parser.error(f"no such workload: {', '.join(unknown)}")
    text = page(
        {
            name: json.loads(subprocess.check_output([sys.executable, __file__, "--one", name]))
            for name in options.names or [*CASES, *OTHERS]
        }
    )
    print(text)


if __name__ == "__main__":
    main()
