"""Reads a process's rank, and the exception that it is handling, out of its memory."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass

from unstuck._diagnose.probes.cpython import LAYOUTS, Interpreter, LiveFrame
from unstuck._diagnose.probes.objects import Objects
from unstuck._diagnose.probes.remote_memory import Memory
from unstuck._diagnose.rules.collectives import RENDEZVOUS, error_text

_EXCEPTION_ARGS = 24
_MOST_MODULES = 40


@dataclass
class Insides:
    number: int | None = None  # Torch has it only from init_process_group on.
    size: int | None = None
    has_left: bool = False
    spawned_as: int | None = None  # the first argument that mp.spawn gave it
    peer: int | None = None
    error: str = ""


def read(pid: int, interpreter: Interpreter | None, ident: int) -> Insides:
    """`ident` is the thread whose call and exception are of interest."""
    found = Insides()
    if interpreter is None or interpreter.version not in LAYOUTS:
        return found
    with contextlib.suppress(OSError, StopIteration), Memory(pid) as memory:
        heap = Objects(memory, interpreter.version)
        thread = next(t for t in heap.threads(interpreter.address) if t.ident == ident)
        if error := heap.handled_exception(thread):
            first = next(iter(heap.items(memory.word(error + _EXCEPTION_ARGS))), 0)
            found.error = error_text(heap.type_name(error).rpartition(".")[2], heap.text(first))
        _read_frames(heap, thread.frames, found)
        if found.number is None:
            _read_group(heap, _sys(heap, thread.frames), found)
    return found


def _read_frames(heap: Objects, frames: list[LiveFrame], found: Insides) -> None:
    is_joining = False
    for frame in (frame for frame in frames if "/torch/" in frame.file.replace("\\", "/")):
        values = {name: heap.integer(value) for name, value in heap.variables(frame).items()}
        is_joining = is_joining or frame.function == RENDEZVOUS
        if frame.function == "_wrap" and frame.file.endswith("spawn.py"):
            found.spawned_as = values.get("i")
        elif frame.function.startswith(("send", "recv")):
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
        closure = heap.memory.word(hook + (72 if heap.version >= (3, 10) else 48))
        for cell in heap.items(closure):
            if prefix := re.fullmatch(r"\[rank(\d+)\]", heap.text(heap.memory.word(cell + 16))):
                found.number, found.has_left = int(prefix[1]), not groups
