"""Maps and filters in several processes. The argument says what goes wrong at row 700."""

import os
import sys
from pathlib import Path

import datasets
import numpy as np
import support

FAULT = sys.argv[1]


def measure(row):
    Path(f"pid-{os.getpid()}").touch()
    if row["number"] == 700 and FAULT in ("map", "filter"):
        support.kill()
    if row["number"] == 700 and FAULT == "stall":
        support.wait_until(lambda: "on row 700" in Path("events").read_text())
    return {"square": row["number"] ** 2}


def measure_all(rows):
    if 700 in rows["number"] and FAULT == "batches":
        support.crash()
    return {"half": [number // 2 for number in rows["number"]]}


def add_noise(row, index):
    Path(f"noisy-{os.getpid()}").touch()
    support.wait_until(lambda: len(list(Path().glob("noisy-*"))) > 1)
    return {"noise": np.random.random()}


def add_seeded_noise(row, index):
    return {"sound": np.random.default_rng(index).random()}


table = datasets.Dataset.from_dict({"number": range(1000)})
if FAULT == "noise":
    np.random.seed(0)
    for function in (add_seeded_noise, add_noise):
        table = table.map(function, with_indices=True, num_proc=2)
    assert (len(set(table["sound"])), len(set(table["noise"]))) == (1000, 500)
if FAULT == "filter":
    table.filter(measure, num_proc=2)
table = table.map(measure, num_proc=2)
print("processes:", len(list(Path().glob("pid-*"))), file=sys.stderr)
table = table.map(measure_all, batched=True, batch_size=50, num_proc=2)
table = table.filter(lambda row: row["half"] % 3, num_proc=2)
print("result", table._fingerprint, sum(table["square"]), sum(table["half"]))
