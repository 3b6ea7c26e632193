"""Seeds the global generators: for a lane as torch does, or for one item."""

from __future__ import annotations

import random
import sys

import torch


def seed_lane(base: int, number: int) -> None:
    random.seed(base + number)
    _seed_torch(base + number)
    if numpy := sys.modules.get("numpy"):
        entropy = [number, base & 0xFFFFFFFF, base >> 32, 0]
        numpy.random.seed(numpy.random.SeedSequence(entropy).generate_state(4))


def _seed_torch(seed: int) -> None:
    """Seeding a device formats the stack, for an error that may come later. That reads every
    source file on it, which costs a new worker 6 ms and more than a megabyte."""
    limit = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    try:
        torch.manual_seed(seed)
    finally:
        if limit is None:
            del sys.tracebacklimit
        else:
            sys.tracebacklimit = limit


def seed_item(base_seed: int, position: int) -> None:
    # The finalizer of SplitMix64: neighbouring places get unrelated seeds.
    mask = (1 << 64) - 1
    seed = base_seed + (position + 1) * 0x9E3779B97F4A7C15 & mask
    seed = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9 & mask
    seed = (seed ^ seed >> 27) * 0x94D049BB133111EB & mask
    seed ^= seed >> 31
    # The three are all Mersenne Twisters, so each gets other bits, or they would draw alike.
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed >> 32)
