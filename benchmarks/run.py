"""Runs unstuck beside its peers, interleaved, and writes the tables and the chart in docs/.

    pip install -e ".[benchmarks]"; apt-get install dataset-fashion-mnist debian-handbook
    python benchmarks/run.py

Every figure goes to benchmarks/results.json. With --only, the other works keep their last ones.
"""

import argparse
import compileall
import fnmatch
import importlib
import json
import os
import subprocess
import sys
import tempfile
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


def script(*arguments, python=sys.executable, prefix=(), variables=None):
    command = [python, *prefix, HERE / arguments[0], *arguments[1:]]
    environment = os.environ | (variables or {})
    printed = subprocess.check_output(command, stdin=subprocess.DEVNULL, env=environment)
    return json.loads(printed.splitlines()[-1])


def source_at(commit, folder):
    """Unpacks that commit's source, and returns the folder to import it from."""
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=HERE.parent)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    compileall.compile_dir(folder, quiet=1)
    return str(Path(folder, "src"))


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


def measure(name, arguments, older):
    rounds = arguments.rounds
    variants = {"unstuck, older": {"PYTHONPATH": older}}
    if name in WORKS:  # in a process of its own, which holds only this work's data and imports
        return script("run.py", "--work", name, older, "--rounds", str(rounds))
    if name == "consumer":
        variants["unstuck, retries=2"] = {"UNSTUCK_RETRIES": "2"}
        return interleaved(
            ["torch", "unstuck", *variants, "bare"],
            rounds,
            lambda peer: script("consumer.py", peer, variables=variants.get(peer)),
        )
    if name.startswith("start"):
        _, program, paths = page.STARTS[name]
        python = arguments.wine if name == "start-wine" else sys.executable
        other = "unstuck, reuse_workers=True" if name == "start-wine" else "unstuck, older"
        return interleaved(
            ["torch", "unstuck", other],
            rounds,
            lambda peer: script(program, peer, paths, python=python, variables=variants.get(peer)),
        )
    if name == "import":
        return interleaved(["concurrent.futures.process", "unstuck"], 5 * rounds, import_time)
    if name == "watched":
        return {job: under_run(job, rounds) for job in watched.JOBS}
    if name == "shared":
        return {peer: script("shared_rows.py", peer) for peer in ("list", "SharedList")}
    parts = ["usual", "10x items", "10x items and batch size", "10x items and workers"]
    return {part: script("scale.py", part) for part in (*parts, "long_run", "pools")}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", nargs="*", default=["*"], metavar="GLOB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--wine", metavar="PYTHON", help="from tools/wine, to measure there too")
    parser.add_argument("--against", default="7a13949", metavar="COMMIT", help="the older unstuck")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        name, older = arguments.work
        work = importlib.import_module(WORKS[name]).WORKS[name]
        peers = harness.measure(work, arguments.rounds, older)
        print(json.dumps({"title": work.title, "rows": work.rows, "peers": peers}))
        return
    with tempfile.TemporaryDirectory() as folder:
        measure_all(arguments, source_at(arguments.against, folder))


def measure_all(arguments, older):
    machine = f"{page.machine()} The older unstuck is commit {arguments.against}."
    stored = HERE / "results.json"
    results = json.loads(stored.read_text()) if stored.exists() else {}
    names = [*WORKS, "consumer", *page.STARTS, "watched", "import", "shared", "scale"]
    for name in names:
        is_possible = name != "start-wine" or arguments.wine
        if is_possible and any(fnmatch.fnmatch(name, glob) for glob in arguments.only):
            started = time.monotonic()
            results[name] = measure(name, arguments, older)
            results = {key: results[key] for key in names if key in results}
            results["machine"] = machine
            lines = [
                f"{json.dumps(key)}: {json.dumps(page.rounded(value))}"
                for key, value in results.items()
            ]
            stored.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            print(f"{name}: {time.monotonic() - started:.0f} s", flush=True)
    page.write(results, HERE.parent / "docs")


if __name__ == "__main__":
    main()
