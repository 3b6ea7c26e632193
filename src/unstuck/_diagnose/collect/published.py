"""Reads what the processes of a job say about themselves. That needs no right to ptrace them."""

from __future__ import annotations

import ctypes
import re
import time
from dataclasses import replace
from typing import Any

from unstuck._core.frames import Frame
from unstuck._diagnose import codec
from unstuck._diagnose.collect import process_tree
from unstuck._diagnose.collect.paths import read_proc
from unstuck._diagnose.snapshot import DeadThread, Rank, WorkerStatus
from unstuck._ipc import notes, slot
from unstuck._os.native import memory

# A rank's helper renews its note twice a second, unless another thread keeps the GIL.
_STALE_SECONDS = 5.0

Note = dict[str, Any]


def read_status(pid: int) -> WorkerStatus | None:
    """None for a process that is no worker of ours."""
    # Each worker of a large pool holds the pipes of those before it, but its mappings are few.
    is_large = re.search(r"FDSize:\s+(256|512|\d{4})", read_proc(f"/proc/{pid}/status"))
    if is_large and "unstuck-slot" not in read_proc(f"/proc/{pid}/maps"):
        return None
    size = ctypes.sizeof(slot.Fields)
    for data in memory.read_slots_of(pid, size):
        fields = slot.Fields.from_buffer_copy(data.ljust(size, b"\0"))
        # A process that a worker forked holds that worker's slot too.
        if fields.version == slot.VERSION and fields.pid == pid:
            in_item = fields.phase == slot.WORKING
            first = fields.first_item
            return WorkerStatus(
                job=slot.JOBS[fields.job],
                owner=fields.owner,
                phase=slot.PHASES[fields.phase],
                item=first + max(0, fields.offset_in_task()) if in_item and first >= 0 else None,
                items_done=max(0, fields.ticks - in_item),
                job_done=fields.job_done,
                job_total=fields.job_total or None,
            )
    return None


def dead_threads(pid: int) -> tuple[DeadThread, ...]:
    return tuple(
        DeadThread(dead["name"], dead["error"], Frame(dead["file"], dead["line"], dead["function"]))
        for dead in notes.read(pid).get("dead threads", ())
    )


def rank_note(pid: int) -> Note | None:
    return notes.read(pid).get("rank")


def rank_now(note: Note) -> Rank:
    """The rank as it is now, though the note may be old and its process gone."""
    rank = codec.build(Rank, note["rank"])
    letter = "".join(process_tree.stat_fields(rank.pid)[:1])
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
