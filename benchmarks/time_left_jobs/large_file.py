"""Reads a compressed file of JSON lines, which the benchmark has written."""

import gzip
import json

import common

total = 0
with gzip.open("corpus.jsonl.gz", "rt") as lines:
    for line in lines:
        total += common.features(json.loads(line)["text"])[0]
print(total)
