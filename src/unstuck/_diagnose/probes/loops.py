"""Finds the running loops of another Python process, and how far each has come.

It reads the counters of iterators and of `while` loops, never the items.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import replace

from unstuck._diagnose.probes import source, tasks
from unstuck._diagnose.probes.cpython import Interpreter, LiveFrame, LiveThread
from unstuck._diagnose.probes.objects import Objects, open_heap
from unstuck._diagnose.rules.position import Loop
from unstuck._diagnose.rules.threads import SourceLoop
from unstuck._os.stacks import COMPREHENSIONS, origin

_DEEPEST_WRAPPING = 5
_MOST_TASKS = 32
_INNERMOST = 1 << 20
_DEQUE_CHANGES = 56  # A deque counts its changes at this offset.

Counts = tuple[int | None, int | None]  # items handed out, items still to hand out


def read_loops(pid: int, interpreter: Interpreter) -> list[Loop] | None:
    """None if the process cannot be read."""
    with contextlib.suppress(OSError), open_heap(pid, interpreter) as (heap, threads):
        return [loop for thread in threads for loop in loops_of_thread(heap, thread)]
    return None


def loops_of_thread(heap: Objects, thread: LiveThread) -> Iterator[Loop]:
    yield from _loops_of_frames(heap, thread.ident, 0, thread.frames)
    for task in tasks.tasks_of(heap, thread, _MOST_TASKS):
        yield from _loops_of_frames(heap, thread.ident, task.address, task.frames)


def _loops_of_frames(
    heap: Objects, ident: int, task: int, frames: list[LiveFrame]
) -> Iterator[Loop]:
    seen: set[int] = set()
    function = ""
    # A side thread that runs one program after another is more likely a monitor.
    runs_programs = bool(frames) and frames[0].function in ("<module>", "_run_module_as_main")
    for depth, frame in enumerate(frames):
        function = function if frame.function in COMPREHENSIONS else frame.function
        kind = origin(frame.file)
        # Our own loops, over lanes and messages, say nothing about the user's task.
        if kind == "unstuck" or (kind == "library" and source.is_for_retries(frame.file, function)):
            continue
        around = source.loops_around(heap.place(frame)) if kind == "user" else ()
        if [loop.retries or loop.idles for loop in around if loop.is_for][-1:] == [True]:
            # Counting attempts is no progress.
            seen.update([x for x in frame.stack if heap.type_name(x) == "range_iterator"][-1:])
        here = Loop((), 0, None, None, frame.file, function, ident, depth * 100)
        for slot, value in enumerate(frame.objects):
            counters = _counters(heap, value, seen) + _virtual(heap, frame.stack[slot : slot + 2])
            for part, (address, (taken, left)) in enumerate(counters):
                # The item that was handed out last is still being worked on.
                yield replace(
                    here,
                    site=(ident, task, depth, frame.code, slot, part),
                    run=address,
                    done=None if taken is None else taken - 1,
                    left=None if left is None else left + 1,
                    depth=here.depth + slot,
                )
        here = replace(here, site=(ident, task, depth))
        for loop in around:
            if not (task and loop.idles and loop.endless):  # That task is a heartbeat.
                yield from _of_while(heap, frame, loop, here)
        runs_programs &= not any(loop.retries or loop.idles for loop in around)
        if kind == "stdlib" and (work := _work_at_hand(heap, frame, runs_programs)):
            yield replace(here, run=work, depth=_INNERMOST, unit="step")


def _work_at_hand(heap: Objects, frame: LiveFrame, runs_programs: bool) -> Hashable:
    """A value that changes with each task of a pool's thread, item of a queue or program run."""
    match frame.file.replace("\\", "/").split("/")[-2:], frame.function:
        case (["futures", "thread.py"] | [_, "sched.py"], "run") | ([_, "pool.py"], "worker"):
            return frame.variables
        case ["multiprocessing", "pool.py"], "mapstar" | "starmapstar":
            return tuple(c for value in frame.stack for c in _counters(heap, value, set()))
        case [_, "subprocess.py"], "wait" if runs_programs:
            return heap.integer(heap.attribute(heap.variables(frame).get("self", 0), "pid"))
        case [_, "queue.py"] | ["asyncio", "queues.py"], "get" | "put" | "join":
            queue = heap.attributes(heap.variables(frame).get("self", 0))
            items = queue.get("queue") or queue.get("_queue", 0)
            if heap.type_name(items) == "collections.deque":
                with contextlib.suppress(OSError):
                    return items, heap.memory.word(items + _DEQUE_CHANGES)
    return None


def _of_while(heap: Objects, frame: LiveFrame, loop: SourceLoop, here: Loop) -> Iterator[Loop]:
    variables = heap.variables(frame) if loop.counters or loop.drains else {}
    for name in (*loop.counters, *loop.drains):
        first, *attributes = name.split(".")
        value = heap.attribute(variables.get(first, 0), *attributes)
        found = replace(here, site=(here.site, frame.code, name))
        if name in loop.counters and (count := heap.integer(value)) is not None:
            yield replace(found, done=count, unit="step")
        elif name in loop.drains and (length := heap.length(value)):
            yield replace(found, run=value, left=length)


def _counters(
    heap: Objects, address: int, seen: set[int], level: int = 0
) -> list[tuple[int, Counts]]:
    """The counters of this iterator, and of those that it draws from."""
    if address in seen or level > _DEEPEST_WRAPPING:
        return []
    seen.add(address)
    name = heap.type_name(address)
    found = []
    with contextlib.suppress(OSError):
        for at, inner in enumerate(sources := _sources(heap, name, address)):
            found += _counters(heap, inner, seen, level + 1)
            found += _virtual(heap, sources[at : at + 2])
        counts = _counts(heap, name, address)
        begun = counts is not None and counts[0] != 0
        if counts and begun and all(count is None or count >= 0 for count in counts):
            found.append((address, counts))
    return found


def _virtual(heap: Objects, slots: tuple[int, ...]) -> list[tuple[int, Counts]]:
    """From Python 3.15, `for` keeps a sequence and a tagged index in the place of an iterator."""
    if heap.version >= (3, 15) and len(slots) == 2 and slots[1] & 2:
        with contextlib.suppress(OSError):
            if heap.type_name(slots[0]) in ("list", "tuple"):
                index, length = slots[1] >> 2, heap.memory.word(slots[0] + 16)
                return [(slots[0], (index, length - index))] if 0 < index <= length else []
    return []


def _counts(heap: Objects, name: str, address: int) -> Counts | None:
    memory = heap.memory
    match name:
        case "list_iterator" | "tuple_iterator" | "arrayiterator" | "array.arrayiterator":
            index, sequence = memory.unpack("qq", address + 16)
            return index, memory.word(sequence + 16) - index
        case "list_reverseiterator":
            index, sequence = memory.unpack("qq", address + 16)
            return memory.word(sequence + 16) - index - 1, index + 1
        case "iterator":  # This iterates over anything with __getitem__, such as arrays.
            index, sequence = memory.unpack("qq", address + 16)
            length = _array_length(heap, sequence)
            return index, None if length is None else length - index
        case "range_iterator" if heap.version < (3, 12):
            index, _, _, length = memory.unpack("llll", address + 16)
            return index, length - index
        case "range_iterator":
            # It keeps only the next value and the number left; most ranges start at 0.
            upcoming, step, left = memory.unpack("lll", address + 16)
            return (upcoming // step if step > 0 and upcoming >= 0 else None), left
        case "dict_keyiterator" | "dict_valueiterator" | "dict_itemiterator":
            container, size, _, _, left = memory.unpack("5q", address + 16)
            return (size - left, left) if container else None
        case "set_iterator":
            container, size, _, left = memory.unpack("4q", address + 16)
            return (size - left, left) if container else None
        case "enumerate":
            return memory.word(address + 16), None
    return None


def _sources(heap: Objects, name: str, address: int) -> tuple[int, ...]:
    memory = heap.memory
    match name:
        case "enumerate" | "filter":
            return (memory.word(address + 24),)
        case "itertools.islice":
            return (memory.word(address + 16),)
        case "map" | "zip":
            iterators = memory.word(address + (16 if name == "map" else 24))
            first = iterators + (24 if heap.version < (3, 14) else 32)
            return (memory.word(first),) if memory.word(iterators + 16) else ()
        case "generator":  # For example, tqdm wraps its input in a generator.
            frame = heap.generator_frame(address)
            return frame.objects if frame else ()
        case _ if name.endswith("DataLoaderIter"):  # Torch's iterator draws from its sampler.
            return tuple(x for x in heap.attributes(address).values() if _samples(heap, x))
    return ()


def _samples(heap: Objects, address: int) -> bool:
    frame = heap.generator_frame(address) if heap.type_name(address) == "generator" else None
    return frame is not None and frame.function == "__iter__"


def _array_length(heap: Objects, sequence: int) -> int | None:
    if "numpy.ndarray" in heap.classes(sequence):
        return heap.memory.word(heap.memory.word(sequence + 32))
    return None
