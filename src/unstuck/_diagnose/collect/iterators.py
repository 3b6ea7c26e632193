"""Reads how far an iterator of another process has come. It never reads the items."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from unstuck._diagnose.collect.cpython import LiveFrame
from unstuck._diagnose.collect.objects import Objects

ENDLESS = ("itertools.count", "itertools.cycle")
_IN_STEP = ("map", "zip")  # The first of their sources shows whether they move.
_DEEPEST_WRAPPING = 6
Counts = tuple[int | None, int | None]  # items handed out, items still to hand out


class Counter(NamedTuple):
    address: int
    taken: int | None
    left: int | None
    endless: bool = False  # It lies behind a generator whose source never runs out.


class Iterators:
    """For one reading of one thread, in which each iterator is counted once."""

    def __init__(self, heap: Objects, loops_for_ever: Callable[[LiveFrame], bool]) -> None:
        self._heap, self._loops_for_ever = heap, loops_for_ever
        self._seen: set[int] = set()

    def of_loops(self, frame: LiveFrame) -> list[int]:
        """The slots of its stack that hold what its `for` loops draw from, outermost first."""
        return self._among(frame.stack)

    def held_by(self, frame: LiveFrame) -> list[int]:
        """The same, and those of its variables that are iterators."""
        return self._among(frame.objects)

    def _among(self, slots: tuple[int, ...]) -> list[int]:
        found = []
        for index, value in enumerate(slots):
            with contextlib.suppress(OSError):
                if self._heap.is_iterator(value) or self.virtual(slots[index : index + 2]):
                    found.append(index)
        return found

    def counters(
        self, slots: tuple[int, ...], level: int = 0, endless: bool = False
    ) -> list[Counter]:
        """The counters of the iterator in the first slot, and of those that it draws from."""
        address, found = slots[0], self.virtual(slots)
        if address in self._seen or level > _DEEPEST_WRAPPING:
            return found
        self._seen.add(address)
        with contextlib.suppress(OSError):
            if not self._heap.is_iterator(address):
                return found
            name = self._heap.type_name(address)
            behind = endless or (name == "generator" and self.is_endless(address))
            sources = self.sources(name, address)
            for at in range(len(sources))[: 1 if name in _IN_STEP else None]:
                found += self.counters(sources[at : at + 2], level + 1, behind)
            counts = self.counts(name, address)
            if counts and counts[0] != 0 and all(n is None or n >= 0 for n in counts):
                found.append(Counter(address, *counts, endless))
        return found

    def is_endless(self, address: int) -> bool:
        """Whether it draws from a source that never runs out."""
        with contextlib.suppress(OSError):
            return any(self._endless_parts(address, 0))
        return False

    def _endless_parts(self, address: int, level: int) -> Iterator[bool]:
        heap, name = self._heap, self._heap.type_name(address)
        frame = heap.generator_frame(address) if name == "generator" else None
        yield name in ENDLESS or bool(frame and self._loops_for_ever(frame))
        sources = self.sources(name, address) if level < _DEEPEST_WRAPPING else ()
        sources = sources[:1] if name in _IN_STEP else sources
        for source in frame.stack if frame and sources else sources:
            yield from self._endless_parts(source, level + 1)

    def virtual(self, slots: tuple[int, ...]) -> list[Counter]:
        """From Python 3.15, `for` keeps a sequence and a tagged index in place of an iterator."""
        if self._heap.version >= (3, 15) and len(slots) == 2 and slots[1] & 2:
            with contextlib.suppress(OSError):
                if self._heap.type_name(slots[0]) in ("list", "tuple"):
                    index, length = slots[1] >> 2, self._heap.memory.word(slots[0] + 16)
                    return [Counter(slots[0], index, length - index)] * (0 < index <= length)
        return []

    def counts(self, name: str, address: int) -> Counts | None:
        heap, memory = self._heap, self._heap.memory
        match name:
            case "list_iterator" | "tuple_iterator" | "arrayiterator" | "array.arrayiterator":
                index, sequence = memory.unpack("qq", address + 16)
                return index, memory.word(sequence + 16) - index
            case "list_reverseiterator":
                index, sequence = memory.unpack("qq", address + 16)
                return memory.word(sequence + 16) - index - 1, index + 1
            case "iterator":  # This iterates over anything with __getitem__, such as arrays.
                index, sequence = memory.unpack("qq", address + 16)
                is_array = "numpy.ndarray" in heap.classes(sequence)
                return index, memory.word(memory.word(sequence + 32)) - index if is_array else None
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
            case "_collections._deque_iterator" | "collections._deque_iterator":
                container, _, left = memory.unpack("3q", address + 32)
                return memory.word(container + 16) - left, left
            case "itertools.product":
                pools, indices, result = memory.unpack("3q", address + 16)
                taken, total = 0, 1
                for place, pool in enumerate(heap.items(pools)):
                    length = memory.word(pool + 16)
                    taken, total = taken * length + memory.word(indices + 8 * place), total * length
                return (taken + 1, total - taken - 1) if result else (0, total)
            case "enumerate":
                return memory.word(address + 16), None
            case "itertools.islice":
                stop, _, taken = memory.unpack("qqq", address + 32)
                return taken, stop - taken if stop >= 0 else None
        return None

    def sources(self, name: str, address: int) -> tuple[int, ...]:
        heap, word = self._heap, self._heap.memory.word
        match name:
            case "enumerate" | "filter" | "itertools.starmap" | "itertools.filterfalse":
                return (word(address + 24),)
            case "itertools.islice":
                return (word(address + 16),)
            case "map" | "zip":
                return heap.items(word(address + (16 if name == "map" else 24)))
            case "generator":  # For example, tqdm wraps its input in a generator.
                frame = heap.generator_frame(address)
                return frame.objects if frame else ()
        # An iterator that is written in Python, such as torch's, may draw from a sampler.
        if name and heap.is_written_iterator(address):
            return tuple(
                x for x in heap.attributes(address).values() if heap.type_name(x) == "generator"
            )
        return ()
