"""Reads what the helper in a rank has noted. There is one only under `unstuck run`."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from unstuck._diagnose.rules.collectives import Rank, rank_from
from unstuck._ipc import notes
from unstuck._os import cgroups

# The helper renews its note twice a second, unless another thread keeps the GIL.
_STALE_SECONDS = 5.0

Note = dict[str, Any]


def read(pid: int) -> Note | None:
    return notes.read(pid).get("rank")


def rank_now(note: Note) -> Rank:
    """The rank as it is now, though the note may be old and its process gone."""
    rank = rank_from(note["rank"])
    stat = cgroups.read(cgroups.PROC / str(rank.pid) / "stat")
    letter = stat.rpartition(") ")[2][:1]
    if letter in ("", "Z", "X"):
        return replace(rank, call=None, state="dead" if rank.state == "running" else "finished")
    if letter in ("T", "t"):
        return replace(rank, call=None, state="stopped")
    if rank.state != "running":
        return replace(rank, state="left")
    age = time.time() - (note["standing_at"] or 0)
    if age > _STALE_SECONDS:
        return replace(rank, call=None, where=None, counts=None)
    call = rank.call and replace(rank.call, waited=(rank.call.waited or 0) + age)
    return replace(rank, call=call)
