"""Runs unstuck beside its peers, interleaved, and writes the tables and the chart in docs/.

    pip install -e ".[benchmarks]"; apt-get install dataset-fashion-mnist debian-handbook
    python benchmarks/run.py

With --only, the other tables keep their last figures, which are in benchmarks/results.json.
"""

import argparse
import fnmatch
import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import harness
import page
import watched

HERE = Path(__file__).resolve().parent
LOADERS = ["fashion", "nine", "frames", "jpeg", "uneven"]
WORKS = {
    **dict.fromkeys(["fashion", "nine", "nine-long", "frames", "in-place"], "loaders"),
    **dict.fromkeys(["jpeg", "jpeg-resized", "uneven", "short-epochs", "threads"], "loaders"),
    **dict.fromkeys(["train-fashion", "train-jpeg", "train-text"], "trainings"),
    **dict.fromkeys([f"auto-{name}" for name in LOADERS], "loaders"),
    **dict.fromkeys(["submit", "arrays", "arrays-small-pages", "arrays-in-place"], "pools"),
    **dict.fromkeys(["short-pools", "pool-map", "map-tiny", "map-corpus"], "pools"),
}
UNDER_RUN = ("-m", "unstuck", "run")


def script(*arguments, python=sys.executable, prefix=()):
    command = [python, *prefix, HERE / arguments[0], *arguments[1:]]
    return json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL).splitlines()[-1])


def interleaved(peers, rounds, run):
    figures = {peer: {} for peer in peers}
    for _ in range(rounds):
        for peer in peers:
            for name, value in run(peer).items():
                figures[peer].setdefault(name, []).append(value)
    return figures


def import_time(module):
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return {"wall": float(subprocess.check_output([sys.executable, "-c", code]))}


def under_run(job, rounds):
    prefixes = {"python": (), "unstuck run": UNDER_RUN}
    peers = interleaved(
        prefixes, rounds, lambda peer: script("watched.py", job, prefix=prefixes[peer])
    )
    if len({digest for figures in peers.values() for digest in figures.pop("digest")}) > 1:
        raise SystemExit(f"{job}: the results differ")
    return peers


def measure(name, arguments):
    rounds = arguments.rounds
    if name in WORKS:  # in a process of its own, which holds only this work's data and imports
        return script("run.py", "--work", name, "--rounds", str(rounds), prefix=UNDER_RUN)
    if name == "consumer":
        return interleaved(["torch", "unstuck"], rounds, lambda peer: script("consumer.py", peer))
    if name.startswith("start"):
        _, program, paths = page.STARTS[name]
        python = arguments.wine if name == "start-wine" else sys.executable
        peers = ["torch", "unstuck", *["unstuck, reuse_workers=True"] * (name == "start-wine")]
        return interleaved(peers, rounds, lambda peer: script(program, peer, paths, python=python))
    if name == "import":
        return interleaved(["concurrent.futures.process", "unstuck"], 5 * rounds, import_time)
    if name == "watched":
        return {job: under_run(job, rounds) for job in watched.JOBS}
    if name == "shared":
        return {peer: script("shared_rows.py", peer) for peer in ("list", "SharedList")}
    parts = ["usual", "10x items", "10x items and batch size", "10x items and workers"]
    return {part: script("scale.py", part) for part in (*parts, "long_run", "pools")}


def leave_peers_to_stock():
    """Of `unstuck run`, only the watchdog stays."""
    import unstuck

    unstuck.uninstall()
    os.environ.pop("_UNSTUCK_RUN", None)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", nargs="*", default=["*"], metavar="GLOB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--wine", metavar="PYTHON", help="from tools/wine, to measure there too")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        leave_peers_to_stock()
        work = importlib.import_module(WORKS[arguments.work]).WORKS[arguments.work]
        weigh = not arguments.work.startswith("auto")
        print(
            json.dumps(
                {"title": work.title, "peers": harness.measure(work, arguments.rounds, weigh)}
            )
        )
        return
    stored = HERE / "results.json"
    results = json.loads(stored.read_text()) if stored.exists() else {}
    names = [*WORKS, "consumer", *page.STARTS, "watched", "import", "shared", "scale"]
    for name in names:
        is_possible = name != "start-wine" or arguments.wine
        if is_possible and any(fnmatch.fnmatch(name, glob) for glob in arguments.only):
            started = time.monotonic()
            results[name] = measure(name, arguments)
            results = {key: results[key] for key in names if key in results}
            results["machine"] = page.machine()
            lines = [
                f"{json.dumps(key)}: {json.dumps(page.rounded(value))}"
                for key, value in results.items()
            ]
            stored.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            print(
                f"{page.section(name, results[name])}\n({time.monotonic() - started:.0f} s)\n",
                flush=True,
            )
    page.write(results, HERE.parent / "docs")


if __name__ == "__main__":
    main()
