"""Finds the running loops of another Python process, and how far each has come.

It reads the iterators' counters, never the items.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from unstuck._diagnose.probes.cpython import LAYOUTS, Interpreter, LiveFrame
from unstuck._diagnose.probes.objects import Objects
from unstuck._diagnose.probes.remote_memory import Memory
from unstuck._diagnose.rules.position import Loop
from unstuck._os.stacks import COMPREHENSIONS, origin

_DEEPEST_WRAPPING = 5

Counts = tuple[int | None, int | None]  # items handed out, items still to hand out


def read_loops(pid: int, interpreter: Interpreter) -> list[Loop] | None:
    """None if the process cannot be read."""
    if interpreter.version not in LAYOUTS:
        return None
    try:
        with Memory(pid) as memory:
            heap = Objects(memory, interpreter.version)
            return [
                loop
                for thread in heap.threads(interpreter.address)
                for loop in _loops_of_thread(heap, thread.ident, thread.frames)
            ]
    except OSError:
        return None


def _loops_of_thread(heap: Objects, ident: int, frames: list[LiveFrame]) -> Iterator[Loop]:
    seen: set[int] = set()
    function = ""
    for depth, frame in enumerate(frames):
        function = function if frame.function in COMPREHENSIONS else frame.function
        # Our own loops, over lanes and messages, say nothing about the user's task.
        if origin(frame.file) == "unstuck":
            continue
        for slot, value in enumerate(frame.objects):
            for part, (address, (taken, left)) in enumerate(_counters(heap, value, seen)):
                # The item that was handed out last is still being worked on.
                yield Loop(
                    site=(ident, depth, frame.code, slot, part),
                    run=address,
                    done=None if taken is None else taken - 1,
                    left=None if left is None else left + 1,
                    file=frame.file,
                    function=function,
                    thread=ident,
                    depth=depth * 100 + slot,
                )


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
        for source in _sources(heap, name, address):
            found += _counters(heap, source, seen, level + 1)
        counts = _counts(heap, name, address)
        begun = counts is not None and counts[0] != 0
        if counts and begun and all(count is None or count >= 0 for count in counts):
            found.append((address, counts))
    return found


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
