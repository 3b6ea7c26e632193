"""Scores `unstuck why`'s time left against the measured ends of real jobs. Linux.

python benchmarks/time_left.py record FOLDER [JOB ...]   runs the jobs, and stores snapshots
python benchmarks/time_left.py score FOLDER [--all]      judges those, and needs no job
python benchmarks/time_left.py keep FOLDER               stores the scored ones for the tests

A job's length is not known before it ends, so it is looked at again and again, each time by a new
watch that knows nothing of the earlier ones, and that answers as early as `why` does. The looks
that ended nearest to a tenth, a half and four fifths of its run are scored; with --all, every one
is. One more watch glances at the job from its start, as the watchdog does.
"""

import contextlib
import gzip
import json
import lzma
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from unstuck._diagnose import codec
from unstuck._diagnose.history import with_history
from unstuck._diagnose.judge.report import judge
from unstuck._diagnose.render import position as words
from unstuck._diagnose.watch import Watch

JOBS = Path(__file__).with_name("time_left_jobs")
KEPT = Path(__file__).parents[1] / "tests" / "diagnose" / "askings.json.xz"
SHARES = (0.1, 0.5, 0.8)
LOOK = 2.5


def write_inputs(folder):
    sys.path.insert(0, str(JOBS))
    import common

    texts = [common.document(seed) for seed in range(500)] * 100
    with gzip.open(Path(folder, "corpus.jsonl.gz"), "wt", 1) as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    Path(folder, "corpus.csv").write_text("\n".join(["text", *texts]))


def record(name, folder):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    looks = {"asked": [], "watched": []}
    start = time.monotonic()
    with subprocess.Popen(
        [sys.executable, JOBS / f"{name}.py"], cwd=folder, env=environment, **quiet
    ) as job:
        watchdog = Watch(job.pid)
        while (seen := watchdog.glance(LOOK)) and (
            report := Watch(job.pid).look(LOOK, may_hurry=True)
        ):
            snapshot = report.job.snapshot
            looks["asked"].append(codec.dumps(snapshot))
            looks["watched"].append(codec.dumps(with_history(snapshot, seen.job.snapshot)))
            watchdog.glance(LOOK)
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(LOOK / 2)
        end = time.monotonic()
    assert job.returncode == 0, f"{name} has failed"
    return {"start": start, "end": end, **looks}


def without_this_machine(text):
    text = text.replace(str(JOBS), "/project").replace(sys.executable, "/env/bin/python")
    return re.sub(r'"/[^"]*/lib/python', '"/env/lib/python', text)


def askings(run, kind, every):
    """The share of the run, the true seconds left, and the snapshot."""
    length = run["end"] - run["start"]
    snapshots = {(s.time - run["start"]) / length: s for s in map(codec.loads, run[kind])}
    nearest = [min(snapshots, key=lambda at: abs(at - share)) for share in SHARES]
    for share in snapshots if every else nearest:
        yield share, run["end"] - snapshots[share].time, snapshots[share]


def score(runs, kind, every):
    ranges, looks = [], []
    for name, run in runs.items():
        for share, truth, snapshot in askings(run, kind, every):
            looks.append(snapshot.seconds)
            position = judge(snapshot).position
            left = position and position.seconds_left
            holds = left and left.low <= truth <= left.high
            ranges += [(holds, left.high / max(left.low, 1e-9))] if left else []
            mark = "ok" if holds else "MISS" if left else "none"
            mark = "FLOOR" if position and not left and position.at_least > truth else mark
            told = words.headline(position) if position else ""
            print(f"{mark:5} {name:18} {share:4.0%} {truth:5.1f} s  {told}")
    held, count = sum(holds for holds, _ in ranges), len(looks)
    print(
        f"{kind}: a time for {len(ranges)} of {count} askings ({len(ranges) / count:.0%}),"
        f" the truth in {held} of those ({held / len(ranges):.0%}),"
        f" a median range of {statistics.median(ratio for _, ratio in ranges):.2f} times,"
        f" a median look of {statistics.median(looks):.1f} s\n"
    )


def main(verb, folder, *names):
    Path(folder).mkdir(parents=True, exist_ok=True)
    if verb == "record":
        with tempfile.TemporaryDirectory() as inputs:
            write_inputs(inputs)
            for name in names or sorted({path.stem for path in JOBS.glob("*.py")} - {"common"}):
                run = record(name, inputs)
                print(f"{name}: {run['end'] - run['start']:.0f} s", flush=True)
                stored = lzma.compress(without_this_machine(json.dumps(run)).encode(), preset=1)
                Path(folder, f"{name}.xz").write_bytes(stored)
        return
    paths = sorted(Path(folder).glob("*.xz"))
    runs = {path.stem: json.loads(lzma.decompress(path.read_bytes())) for path in paths}
    if verb == "keep":
        found = (each for run in runs.values() for each in askings(run, "asked", False))
        kept = [(truth, codec.dumps(snapshot)) for _, truth, snapshot in found]
        KEPT.write_bytes(lzma.compress(json.dumps(kept).encode()))
        return
    for kind in ("asked", "watched"):
        score(runs, kind, "--all" in names)


if __name__ == "__main__":
    main(*sys.argv[1:])
