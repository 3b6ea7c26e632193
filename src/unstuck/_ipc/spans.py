"""The bytes that travel beside a pickle."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from unstuck._ipc.copies import ALIGN
from unstuck._os.views import ALL_MEMORY

# What is copied as one: its bytes, and the parts in it, each as its place and its offset.
Segment = tuple[memoryview, Sequence[tuple[int, int]]]
NO_TENSOR = -1  # the offset of a part that is no tensor
WHOLE = -2  # that of a tensor which fills a storage of its own
_CHEAP_GAPS = 1 << 20  # bytes


class Span:
    """The bytes of an array or a buffer, which the receiver gets for its own."""

    __slots__ = ("identity", "owner", "view", "volatile")
    is_whole = False

    def __init__(self, view: memoryview, owner: object = None, volatile: bool = False) -> None:
        """A `volatile` one differs between runs, so digests leave it out."""
        self.view, self.owner, self.volatile = view, owner, volatile
        self.identity = id(self)

    def values(self) -> memoryview:
        return self.view


class StorageSpan:
    """The bytes that a tensor spans. It holds only the storage, so it shows who else does."""

    __slots__ = ("identity", "is_whole", "length", "offset", "storage", "strided")
    volatile = False

    def __init__(self, storage: Any, offset: int, length: int, strided: Any = None) -> None:
        """`strided` is the width, shape and strides of a tensor with gaps between its values."""
        self.storage, self.offset, self.length, self.strided = storage, offset, length, strided
        self.identity, self.is_whole = storage._cdata, length == storage.nbytes()

    @property
    def view(self) -> memoryview:
        address = self.storage.data_ptr() + self.offset
        return ALL_MEMORY[address : address + self.length]

    def values(self) -> memoryview:
        """Without the gaps, which may hold anything."""
        if self.strided is None:
            return self.view
        torch, (width, shape, strides) = sys.modules["torch"], self.strided
        steps = *[stride * width for stride in strides], 1
        values = torch.empty(0, dtype=torch.uint8, device="cpu")
        values = values.set_(self.storage, self.offset, (*shape, width), steps).contiguous()
        address = values.data_ptr()
        return memoryview(bytes(ALL_MEMORY[address : address + values.numel()]))


def parts_of(views: list[tuple[int, StorageSpan]]) -> list[tuple[int, int]]:
    """The parts in all of one storage."""
    if len(views) == 1 and views[0][1].is_whole:
        return [(views[0][0], WHOLE)]
    return [(place, span.offset) for place, span in views]


def segments_of(views: list[tuple[int, StorageSpan]]) -> list[Segment]:
    """The copy of one storage: all of it, or of a far larger one the stretches that are used."""
    storage = views[0][1].storage
    address, size = storage.data_ptr(), storage.nbytes()
    if size <= _CHEAP_GAPS or size <= 4 * sum([span.length for _, span in views]):
        return [(ALL_MEMORY[address : address + size], parts_of(views))]
    stretches: list[tuple[int, int, list[tuple[int, int]]]] = []
    for place, span in sorted(views, key=lambda view: view[1].offset):
        if stretches and span.offset <= stretches[-1][1]:
            start, end, parts = stretches.pop()
        else:
            start, end, parts = span.offset - span.offset % ALIGN, 0, []
        parts.append((place, span.offset - start))
        stretches.append((start, max(end, span.offset + span.length), parts))
    return [(ALL_MEMORY[address + start : address + end], parts) for start, end, parts in stretches]
