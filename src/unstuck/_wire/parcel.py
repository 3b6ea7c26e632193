"""A pickle with its large buffers beside it, and its layout in a message and in the arena.

A body holds 64-bit integers and then the inline bytes. The integers are the count of blocks; the
count of parts; (number, size if new or else 0, bytes used) for each block; and (block or -1 for
inline, offset, length) for each part. The first part is the pickle.
"""

from __future__ import annotations

import pickle
import struct
import zlib
from collections.abc import Sequence
from typing import Any

from unstuck._os.native import memory
from unstuck._os.views import address_of
from unstuck._wire import arena
from unstuck._wire.frames import Damaged

INLINE_LIMIT = 24_000
_ALIGN = 64  # as torch aligns its own; some kernels round differently on other addresses
_PADDING = bytes(_ALIGN)
_WHOLLY_DIGESTED = 4096
_SAMPLED_WORDS = 256
_COUNTS = struct.Struct("<qq")


class Span:
    """Bytes that travel beside the pickle. Spans with the same `storage` stay aliases."""

    __slots__ = ("address", "owner", "storage", "view", "volatile")

    def __init__(
        self,
        view: memoryview,
        owner: object = None,
        address: int = 0,
        storage: int = 0,
        volatile: bool = False,  # differs between runs, so it is left out of digests
    ) -> None:
        self.view, self.owner, self.address, self.storage = view, owner, address, storage
        self.volatile = volatile


class Packed:
    """An object that has been pickled, but not yet placed."""

    __slots__ = ("spans", "stream")

    def __init__(self, stream: bytes, spans: Sequence[Span]) -> None:
        self.stream, self.spans = stream, spans

    def digests(self) -> list[int]:
        """One for each part. A large part is sampled: a full CRC would cost more than sending."""
        return [digest(self.stream), *[digest(s.view) for s in self.spans if not s.volatile]]

    def size(self) -> int:
        return len(self.stream) + sum([len(span.view) for span in self.spans])


def digest(data: bytes | memoryview) -> int:
    size = len(data)
    if size <= _WHOLLY_DIGESTED:
        return zlib.crc32(data)
    words = memoryview(data)[: size & ~7].cast("Q")
    # An odd step does not stay in one column of an image.
    return zlib.crc32(words[:: len(words) // _SAMPLED_WORDS | 1].tobytes(), size & 0xFFFFFFFF)


def lay_out(packed: Packed, outbox: arena.Outbox | None) -> tuple[bytes, list[arena.Block]]:
    """The body, and the blocks that it names. With no `outbox`, everything is inline.

    Drop the object itself first: what was built in the arena is copied if anything still uses it.
    """
    spans = packed.spans
    blocks: list[arena.Block] = []
    used: list[int] = []
    parts = [(-1, 0, len(packed.stream))] * (len(spans) + 1)
    loose = list(enumerate(spans, 1))
    if outbox is not None and outbox.local:
        loose = _find_in_arena(loose, outbox, blocks, used, parts)
    pieces, offsets, size = arrange(packed.stream, loose)
    where, inline = -1, b""
    block = _take(outbox, size) if size > INLINE_LIMIT else None
    if block:
        where = len(blocks)
        blocks.append(block)
        used.append(size)
        block.fill(pieces, size)
    else:
        inline = b"".join(pieces)
    parts[0] = (where, 0, len(packed.stream))
    for place, span in loose:
        parts[place] = (where, offsets[place], len(span.view))
    numbers = [len(blocks), len(parts)]
    for block, length in zip(blocks, used, strict=True):
        numbers += (block.number, 0 if block.handle is None else block.mapping.size, length)
    for part in parts:
        numbers += part
    return struct.pack(f"<{len(numbers)}q", *numbers) + inline, blocks


def _take(outbox: arena.Outbox | None, size: int) -> arena.Block | None:
    try:
        return None if outbox is None else outbox.take(size)
    except OSError:  # out of descriptors, or a limit on file sizes: the pipe still works
        return None


def _find_in_arena(
    spans: list[tuple[int, Span]],
    outbox: arena.Outbox,
    blocks: list[arena.Block],
    used: list[int],
    parts: list[tuple[int, int, int]],
) -> list[tuple[int, Span]]:
    """Fill in the parts that need no copy, and return the rest."""
    loose, inside = [], []
    for place, span in spans:
        for block in outbox.local:
            offset = span.address - block.mapping.address
            if 0 <= offset < block.mapping.size:
                span.owner = None  # the outbox keeps the memory mapped
                inside.append((place, span, block, offset))
                break
        else:
            loose.append((place, span))
    for place, span, block, offset in inside:
        if outbox.local[block]() is not None:
            loose.append((place, span))
            continue
        if block not in blocks:
            blocks.append(block)
            used.append(0)
        where = blocks.index(block)
        used[where] = max(used[where], offset + len(span.view))
        parts[place] = (where, offset, len(span.view))
    return loose


def arrange(
    stream: bytes, spans: list[tuple[int, Span]]
) -> tuple[list[bytes | memoryview], dict[int, int], int]:
    """The pieces to join, each span's offset in them, and their size."""
    pieces: list[bytes | memoryview] = [stream]
    offsets = {}
    size = len(stream)
    storages = [span.storage for _, span in spans if span.storage]
    if aliased := len(set(storages)) < len(storages):
        spans = sorted(spans, key=lambda item: (item[1].storage, item[1].address))
    storage = end = 0
    for place, span in spans:
        view = span.view
        if aliased and span.storage and span.storage == storage and span.address < end:
            offsets[place] = size - (end - span.address)
            view = view[end - span.address :]
            end += len(view)
        else:
            # Keeping an alias's own misalignment keeps those of wider types that follow aligned.
            gap = (span.address % 16 if aliased and span.storage else 0) + -size % _ALIGN
            pieces.append(_PADDING[:gap] if gap <= _ALIGN else bytes(gap))
            offsets[place] = size = size + gap
            storage, end = span.storage, span.address + len(view)
        pieces.append(view)
        size += len(view)
    return pieces, offsets, size


class Parcel:
    """A received object, not yet unpickled. It holds its blocks until it is loaded or dropped."""

    __slots__ = ("_parts", "size")

    def __init__(
        self, body: bytes, inbox: arena.Inbox | None = None, handles: list[int] | None = None
    ) -> None:
        """Closes the `handles` of new blocks."""
        try:
            self._read(body, inbox or arena.Inbox(), iter(handles or ()))
        except (struct.error, LookupError, StopIteration, OverflowError) as error:
            raise Damaged(f"not a parcel: {error!r}") from None
        finally:
            for handle in handles or ():
                memory.close(handle)

    def _read(self, body: bytes, inbox: arena.Inbox, handles: Any) -> None:
        block_count, part_count = _COUNTS.unpack_from(body)
        if block_count < 0 or part_count < 1:
            raise Damaged("not a parcel: impossible counts")
        count = 3 * (block_count + part_count)
        numbers = struct.unpack_from(f"<{count}q", body, 16)
        areas = []
        size = len(body)
        for at in range(0, 3 * block_count, 3):
            number, new_size, used = numbers[at : at + 3]
            if new_size:
                inbox.add(number, new_size, used, next(handles))
            area = inbox.lease(number)
            areas.append(area if arena.Lease.count < arena.MOST_LEASES else own_copy(area[:used]))
            size += used
        inline = memoryview(body)[16 + 8 * count :]
        areas.append(own_copy(inline) if part_count > 1 and inline else inline)
        parts: list[memoryview] = []
        self._parts = parts
        self.size = size
        for at in range(3 * block_count, count, 3):
            where, offset, length = numbers[at : at + 3]
            part = areas[where][offset : offset + length]
            if len(part) != length:
                raise Damaged("not a parcel: a part lies outside it")
            parts.append(part)

    def load(self) -> Any:
        stream, *buffers = self._parts
        self._parts = []
        return pickle.loads(stream, buffers=buffers)


def own_copy(data: memoryview) -> memoryview:
    room = bytearray(len(data) + _ALIGN)
    start = -address_of(room) % _ALIGN
    copy = memoryview(room)[start : start + len(data)]
    copy[:] = data
    return copy


def load(body: bytes | Parcel) -> Any:
    """A small object with no buffers travels as its bare pickle."""
    return pickle.loads(body) if isinstance(body, bytes) else body.load()
