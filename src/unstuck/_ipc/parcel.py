"""A pickle with its large buffers beside it, and its layout in a message and in the arena.

A body holds 64-bit integers and then the inline bytes. The integers are the count of blocks; the
count of parts; (number, size if new or else 0, bytes used, whether it is private) for each block;
and (block or -1 for inline, offset, length) for each part. The first part is the pickle.

A large tensor or array has a block to itself. The rest lie behind the pickle, inline or in one
block, and the receiver copies each out. Either way, keeping one part keeps no other.
"""

from __future__ import annotations

import pickle
import struct
import zlib
from collections.abc import Sequence
from typing import Any

from unstuck._ipc import arena
from unstuck._ipc.frames import Damaged
from unstuck._os.native import memory
from unstuck._os.views import address_of

INLINE_LIMIT = 24_000
_LARGEST_COPIED_ARRAY = 1 << 18  # up to here a copy costs less than a mapping does
_MOST_BLOCKS = 64  # in one message; each may need a descriptor
_ALIGN = 64  # as torch aligns its own; some kernels round differently on other addresses
_PADDING = bytes(_ALIGN)
_WHOLLY_DIGESTED = 4096
_SAMPLED_WORDS = 256
_COUNTS = struct.Struct("<qq")


class Span:
    """Bytes that travel beside the pickle. Only a tensor's have a `storage`.

    Spans with the same `storage` stay aliases.
    """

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


_Spans = list[tuple[int, Span]]  # each with its place among the parts


class _Layout:
    def __init__(self, part_count: int) -> None:
        self.blocks: list[arena.Block] = []
        self.table: list[int] = []
        self.parts = [(-1, 0, 0)] * part_count

    def add(self, block: arena.Block, private: bool) -> int:
        new_size = 0 if block.handle is None else block.mapping.size
        self.table += (block.number, new_size, block.used, private)
        self.blocks.append(block)
        return len(self.blocks) - 1

    def find_built(self, spans: _Spans, outbox: arena.Outbox) -> _Spans:
        """Place what was built in the arena and needs no copy. Returns the rest."""
        rest = []
        inside: dict[arena.Block, _Spans] = {}
        for place, span in spans:
            for block in outbox.local:
                if 0 <= span.address - block.mapping.address < block.mapping.size:
                    inside.setdefault(block, []).append((place, span))
                    break
            else:
                rest.append((place, span))
        for block, found in inside.items():
            is_array = not all(span.storage for _, span in found)
            # An array is the receiver's own, so it shares its block with nothing.
            if not is_array or [len(span.view) for _, span in found] == [block.used]:
                for _, span in found:
                    span.owner = block  # which keeps the memory mapped, but is no view of it
                if outbox.reclaim(block):
                    where, start = self.add(block, is_array), block.mapping.address + arena.HEADER
                    self.place(where, found, {at: span.address - start for at, span in found})
                    continue
            rest += found
        return rest

    def place_large(self, spans: _Spans, outbox: arena.Outbox) -> _Spans:
        """Give each large storage or array a block. Returns the rest."""
        large: dict[int, _Spans] = {
            span.storage or -place: []
            for place, span in spans
            if len(span.view) > (INLINE_LIMIT if span.storage else _LARGEST_COPIED_ARRAY)
        }
        if not large:
            return spans
        rest: _Spans = []
        for place, span in spans:
            large.get(span.storage or -place, rest).append((place, span))
        for key, group in large.items():
            pieces, offsets, size = arrange(b"", group)
            block = _filled(outbox, pieces, size) if len(self.blocks) < _MOST_BLOCKS else None
            if block:
                self.place(self.add(block, private=key < 0), group, offsets)
            else:
                rest += group
        return rest

    def place(self, where: int, spans: _Spans, offsets: dict[int, int]) -> None:
        for place, span in spans:
            self.parts[place] = (where, offsets[place], len(span.view))


def lay_out(packed: Packed, outbox: arena.Outbox | None) -> tuple[bytes, list[arena.Block]]:
    """The body, and the blocks that it names. With no `outbox`, everything is inline.

    Drop the object itself first: what was built in the arena is copied if anything still uses it.
    """
    layout, rest = _Layout(len(packed.spans) + 1), list(enumerate(packed.spans, 1))
    if outbox is not None:
        if outbox.local:
            rest = layout.find_built(rest, outbox)
        rest = layout.place_large(rest, outbox)
    pieces, offsets, size = arrange(packed.stream, rest)
    block = _filled(outbox, pieces, size) if outbox and size > INLINE_LIMIT else None
    where = layout.add(block, private=False) if block else -1
    layout.parts[0] = (where, 0, len(packed.stream))
    layout.place(where, rest, offsets)
    numbers = [len(layout.blocks), len(layout.parts), *layout.table]
    for part in layout.parts:
        numbers += part
    table = struct.pack(f"<{len(numbers)}q", *numbers)
    return table if block else b"".join([table, *pieces]), layout.blocks


def _filled(
    outbox: arena.Outbox, pieces: list[bytes | memoryview], size: int
) -> arena.Block | None:
    try:
        block = outbox.take(size)
    except OSError:  # out of descriptors, or a limit on file sizes: the pipe still works
        return None
    block.fill(pieces)
    return block


def arrange(stream: bytes, spans: _Spans) -> tuple[list[bytes | memoryview], dict[int, int], int]:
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

    __slots__ = ("_copied", "_parts", "size")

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
        first_part, count = 4 * block_count, 4 * block_count + 3 * part_count
        numbers = struct.unpack_from(f"<{count}q", body, 16)
        areas = {-1: memoryview(body)[16 + 8 * count :]}
        copied = {-1, numbers[first_part]}
        self.size = len(body)
        for where in range(block_count):
            number, new_size, used, private = numbers[4 * where : 4 * where + 4]
            if new_size:
                inbox.add(number, new_size, used, next(handles))
            areas[where], must_copy = inbox.lease(number, used, bool(private))
            if must_copy:
                copied.add(where)
            self.size += used
        self._parts: list[memoryview] = []
        self._copied: list[tuple[int, int, int, int, memoryview]] = []
        for place, at in enumerate(range(first_part, count, 3)):
            where, offset, length = numbers[at : at + 3]
            part = areas[where][offset : offset + length]
            if len(part) != length or offset < 0:
                raise Damaged("not a parcel: a part lies outside it")
            self._parts.append(part)
            if place and where in copied:
                self._copied.append((where, offset, offset + length, place, areas[where]))

    def load(self) -> Any:
        parts, copied = self._parts, self._copied
        self._parts, self._copied = [], []
        copied.sort()
        at = 0
        while at < len(copied):
            where, start, end, place, area = copied[at]
            first, at = at, at + 1
            while at < len(copied) and copied[at][1] < end and copied[at][0] == where:
                end, at = max(end, copied[at][2]), at + 1  # aliases share a copy
            if at == first + 1:
                parts[place] = own_copy(parts[place])
                continue
            start -= start % _ALIGN
            copy = own_copy(area[start:end])
            for _, low, high, place, _ in copied[first:at]:
                parts[place] = copy[low - start : high - start]
        return pickle.loads(parts[0], buffers=parts[1:])


def own_copy(data: memoryview) -> memoryview:
    room = bytearray(len(data) + _ALIGN)
    start = -address_of(room) % _ALIGN
    copy = memoryview(room)[start : start + len(data)]
    copy[:] = data
    return copy


def load(body: bytes | Parcel) -> Any:
    """A small object with no buffers travels as its bare pickle."""
    return pickle.loads(body) if isinstance(body, bytes) else body.load()
