"""unstuck.map on a Dask cluster, against Dask's own map and against local workers.

    python benchmarks/cluster.py [--rounds 5] [--only tiny]

The cluster is a scheduler and two one-thread workers on 127.0.0.1. Its start is not timed; that of
the local workers is. Peers run in turn, after one round that is not counted.
"""

import argparse
import functools
import operator
import statistics
import sys
import time
from pathlib import Path

import corpus
import psutil

import unstuck

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from loopback_cluster import Cluster

WORKERS = 2
TINY_ITEMS = 5000


def cpu_seconds(cluster):
    """Of this program, its local workers and the whole cluster."""
    members = [psutil.Process(), *cluster.members()]
    return sum(sum(member.cpu_times()[:4]) for member in members)


def compare(title, peers, expected, rounds, cluster):
    """The first peer's median time over the second's."""
    walls, cpus = {name: [] for name in peers}, {name: [] for name in peers}
    count_tasks = cluster.client.run_on_scheduler
    for _ in range(rounds + 1):
        for name, run in peers.items():
            cpu, started = cpu_seconds(cluster), time.perf_counter()
            results = run()
            walls[name].append(time.perf_counter() - started)
            cpus[name].append(cpu_seconds(cluster) - cpu)
            if results != expected:
                raise SystemExit(f"{name} gave wrong results")
            del results
            while count_tasks(lambda dask_scheduler: len(dask_scheduler.tasks)):
                time.sleep(0.1)  # or the next peer would pay for this one's clean-up
    print(title)
    for name, (_, *runs) in walls.items():
        spread, cpu = f"{min(runs):.2f} to {max(runs):.2f}", statistics.median(cpus[name][1:])
        print(f"  {name:24} {statistics.median(runs):6.2f} s ({spread}), {cpu:.2f} s of CPU")
    first, second = (statistics.median(runs[1:]) for runs in walls.values())
    return first / second


def tiny(cluster, rounds):
    client, numbers, negate = cluster.client, range(TINY_ITEMS), operator.neg
    peers = {
        "client.map": lambda: client.gather(client.map(negate, numbers, pure=False)),
        "unstuck.map(client=)": lambda: list(unstuck.map(negate, numbers, client=client)),
    }
    ratio = compare(f"{TINY_ITEMS:,} tiny items", peers, [-n for n in numbers], rounds, cluster)
    print(f"  {ratio:.1f} times as fast as client.map", flush=True)


def tokenizing(cluster, rounds):
    paragraphs, encode = corpus.paragraphs(), corpus.encoder()
    run = functools.partial(unstuck.map, encode, paragraphs)
    peers = {
        "unstuck.map(client=)": lambda: list(run(client=cluster.client)),
        f"unstuck.map(workers={WORKERS})": lambda: list(run(workers=WORKERS)),
    }
    expected = list(map(encode, paragraphs))
    ratio = compare(f"{len(paragraphs):,} paragraphs", peers, expected, rounds, cluster)
    print(f"  {ratio:.2f} times the time of local workers", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["tiny", "tokenizing"])
    arguments = parser.parse_args()
    with Cluster() as cluster:
        cluster.add_workers(WORKERS)
        for work in (tokenizing, tiny):
            if arguments.only in (None, work.__name__):
                work(cluster, arguments.rounds)


if __name__ == "__main__":
    main()
