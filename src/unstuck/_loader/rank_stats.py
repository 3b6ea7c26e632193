"""Compares the ranks of a distributed job after an epoch, through the job's own store.

It makes no collective. Only rank 0 waits, and briefly, since it may be the host of the store.
"""

from __future__ import annotations

import contextlib
import json
import time
from typing import Any

import torch.distributed as dist

from unstuck._core import stragglers
from unstuck._core.stragglers import RankEpoch
from unstuck._diagnose.collect.flight_recorder import FlightRecorder
from unstuck._loader import private
from unstuck._report.output import Reporter

_PATIENCE = 2.0  # seconds
_GAVE_UP = 1 << 30  # Rank 0 adds this to the count of the ranks that have posted.
_MOST_ARRIVALS = 100_000  # of all ranks together
_last_posted = 0


def collectives_made() -> int:
    """This is the same in all ranks at the same point of the job, so it names that point."""
    with contextlib.suppress(Exception):  # Some back ends do not count.
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            return private.count_of_collectives()
    return 0


def compare(made_before: int, began: float, share: float, line: str, reporter: Reporter) -> None:
    """The first two arguments are collectives_made() and time.time() at the epoch's start."""
    global _last_posted
    # Ranks that made no collective did not wait for each other, and some may have no such epoch.
    if (made := collectives_made()) in (0, made_before, _last_posted):
        return
    _last_posted, size = made, dist.get_world_size()
    entries = (e for e in FlightRecorder().read(stacks=False) if e.made_at >= began)
    arrivals = [(f"{e.call.group} {e.call.number}", e.made_at) for e in entries if e.call.number]
    own = RankEpoch(share, dict(arrivals[-max(16, _MOST_ARRIVALS // size) :]), line)
    try:
        ranks = _exchange(private.job_store(), f"unstuck/stats/1/{made}", own, size)
    except (RuntimeError, OSError, ValueError):  # The store's host has left.
        return
    if not ranks:
        return
    if (found := stragglers.find(ranks)) is None:
        reporter.say("straggler", [f"none of the {size} ranks keeps the others waiting"])
        return
    slow = ranks[found.rank]
    lines = [
        f"the other ranks waited for rank {found.rank} for {found.delay:.0%} of the time:"
        f" the cause is its {found.cause}",
        f"it waited for data {slow.waited_share:.0%} of the time, the others"
        f" {found.others_waited:.0%}",
        slow.line * (found.cause == "data"),
        "help: compare its device, its batches' sizes, and what only it does between batches"
        if found.cause == "step"
        else "help: compare its storage, its share of the data and its node's cores",
    ]
    reporter.say("straggler", lines, straggler=found.rank, cause=found.cause, delay=found.delay)


def _exchange(store: Any, name: str, own: RankEpoch, size: int) -> list[RankEpoch]:
    """All ranks' figures go to rank 0, or to the last one if rank 0 has stopped waiting."""
    rank, keys = dist.get_rank(), [f"{name}/{number}" for number in range(size)]
    store.set(keys[rank], json.dumps(vars(own)))
    count, deadline = store.add(name, 1), time.monotonic() + _PATIENCE
    while rank == 0 and count < size and time.monotonic() < deadline:
        time.sleep(0.01)
        count = store.add(name, 0)
    if rank == 0 and count < size:
        count = store.add(name, _GAVE_UP) - _GAVE_UP
    # Reading a missing key would block.
    if count != size + _GAVE_UP * bool(rank) or not store.check(keys):
        return []
    ranks = [RankEpoch(**json.loads(store.get(key))) for key in keys]
    for key in (name, *keys):
        store.delete_key(key)
    return ranks
