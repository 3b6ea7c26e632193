"""Judges real dumps of NCCL's recorder: `python tests/outside/nccl_dumps.py CHECKOUT`.

CHECKOUT is one of github.com/NVIDIA/nvidia-resiliency-ext, whose tests have four hangs of 16 ranks,
each with the ranks that a fault was injected into. A dump has no threads, so a rank that has
unfinished work is taken to stand in a GPU synchronisation.
"""

import json
import pickle
import sys
from pathlib import Path

from unstuck._diagnose import known, recorded
from unstuck._diagnose.collectives import UNNAMED
from unstuck._diagnose.judge.ranks import judge
from unstuck._diagnose.render import ranks as render
from unstuck._diagnose.snapshot import Call, Rank


class PlainData(pickle.Unpickler):
    def find_class(self, module, name):
        raise pickle.UnpicklingError(f"a dump has no {module}.{name}")


def rank_from(path, size):
    with path.open("rb") as file:
        dump = PlainData(file).load()
    groups = {
        name: {rank: within for within, rank in enumerate(json.loads(group["ranks"]))}
        for name, group in dump["pg_config"].items()
    }
    made = recorded.entries([dump], known.recorder_of("2.8"), groups)
    calls = recorded.waits(made, Call(UNNAMED, certainty="possible"), since=0)
    return Rank(
        int(path.name.rpartition("_")[2]),
        size,
        host="node",
        call=next(iter(calls), None),
        queued=calls[1:],
        counts=recorded.counts(made),
    )


if __name__ == "__main__":
    tests, results = Path(sys.argv[1], "tests", "attribution", "unit"), []
    for folder in sorted((tests / "fr_traces").iterdir()):
        paths = list(folder.glob("_dump_*"))
        wait = judge([rank_from(path, len(paths)) for path in paths])
        first = (folder / "fault_injection.log").read_text().splitlines()[0]
        expected = json.loads(first.partition(":")[2])
        results.append(sorted(wait.culprits) == expected)
        print(f"{folder.name}: expected {expected}, found {sorted(wait.culprits)}")
        print(*(f"  {line}" for line in render.lines(wait)), sep="\n")
    print(f"{sum(results)} of {len(results)} agree")
    sys.exit(not results or not all(results))
