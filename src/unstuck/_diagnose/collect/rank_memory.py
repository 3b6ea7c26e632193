"""Reads a process's rank, and the exception that it is handling, out of its memory."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass

from unstuck._diagnose import known
from unstuck._diagnose.collect.cpython import LiveFrame
from unstuck._diagnose.collect.objects import Objects
from unstuck._diagnose.collect.process import Recorder
from unstuck._diagnose.collectives import error_text

_MOST_MODULES = 40


@dataclass
class Insides:
    number: int | None = None  # Torch has it only from init_process_group on.
    size: int | None = None
    has_left: bool = False
    spawned_as: int | None = None  # the first argument that mp.spawn gave it
    peer: int | None = None
    error: str = ""


def read(process: Recorder) -> Insides:
    found = Insides()
    with contextlib.suppress(OSError, StopIteration), process.heap() as (heap, threads):
        thread = next(iter(threads))
        if error := heap.handled_exception(thread):
            found.error = error_text(heap.type_name(error).rpartition(".")[2])
        _read_frames(heap, thread.frames, found)
        if found.number is None:
            _read_group(heap, _sys(heap, thread.frames), found)
    return found


def _read_frames(heap: Objects, frames: list[LiveFrame], found: Insides) -> None:
    is_joining = False
    for frame in frames:
        if not known.plays(frame.place, "collective", "spawned rank"):
            continue
        values = {name: heap.integer(value) for name, value in heap.variables(frame).items()}
        is_joining = is_joining or known.plays(frame.place, "joining")
        if known.plays(frame.place, "spawned rank"):
            found.spawned_as = values.get("i")
        elif frame.place.function.startswith(("send", "recv")):
            found.peer = values.get("src", values.get("dst"))
        elif is_joining and found.number is None:
            number, size = values.get("rank"), values.get("world_size")
            if number is not None and size is not None and 0 <= number < size:
                found.number, found.size = number, size


def _sys(heap: Objects, frames: list[LiveFrame]) -> dict[str, int]:
    """The variables of `sys`, which some module within reach of the frames has imported."""
    tables = [heap.globals(frame) for frame in reversed(frames)]
    for table in tables:
        if heap.type_name(table.get("sys", 0)) == "module":
            return heap.attributes(table["sys"])
        if len(tables) < len(frames) + _MOST_MODULES:
            modules = [value for value in table.values() if heap.type_name(value) == "module"]
            tables += map(heap.attributes, modules[:_MOST_MODULES])
    return {}


def _read_group(heap: Objects, sys: dict[str, int], found: Insides) -> None:
    c10d = heap.by_name(sys.get("modules", 0)).get("torch.distributed.distributed_c10d", 0)
    groups = heap.entries(heap.attribute(c10d, "_pg_group_ranks"))
    if groups:
        found.size = heap.memory.word(groups[0][1] + 16)
    # The rank itself is kept in C++, but torch's excepthook has it as the prefix for its lines.
    hook = sys.get("excepthook", 0)
    if heap.type_name(hook) == "function":
        for value in heap.function(hook)[2]:
            if prefix := re.fullmatch(r"\[rank(\d+)\]", heap.text(value)):
                found.number, found.has_left = int(prefix[1]), not groups
