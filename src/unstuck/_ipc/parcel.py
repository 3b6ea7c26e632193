"""A pickle with its large buffers beside it, and its layout in a message and in the arena.

A body holds 64-bit integers and then the inline bytes. The integers are the count of blocks; the
count of parts; (number, size if new or else 0, bytes used, whether it is private) for each block;
and (block or -1 for inline, offset, length, whether it is a tensor) for each part. The first part
is the pickle.

A large tensor or array has a block to itself. The rest lie behind the pickle, inline or in one
block, and the receiver copies each out. Either way, keeping one part keeps no other.
"""

from __future__ import annotations

import pickle
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from unstuck._ipc import arena
from unstuck._ipc.copies import ALIGN, private_copy, shared_copy
from unstuck._ipc.frames import Damaged
from unstuck._os.native import memory

INLINE_LIMIT = 24_000
_LARGEST_COPIED_ARRAY = 1 << 18  # Up to here a copy costs less than a mapping does.
_MOST_BLOCKS = 64  # Each block of a message may need a descriptor.
_PADDING = [bytes(gap) for gap in range(ALIGN + 16)]
_WHOLLY_DIGESTED = 4096
_SAMPLED_WORDS = 256
_COUNTS, _ROW = struct.Struct("<2q"), struct.Struct("<4q")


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
        volatile: bool = False,  # It differs between runs, so digests leave it out.
    ) -> None:
        self.view, self.owner, self.address, self.storage = view, owner, address, storage
        self.volatile = volatile


class Pieces:
    """A large pickle as the pickler wrote it. Joining it would hold it in memory twice."""

    def __init__(self, written: list[Any]) -> None:
        self.pieces = [bytes(piece) for piece in written]  # This copies only what is mutable.

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def __contains__(self, name: bytes) -> bool:
        return any(name in piece for piece in self.pieces)


class Packed:
    """An object that has been pickled, but not yet placed."""

    __slots__ = ("reuses_blocks", "spans", "stream")

    def __init__(self, stream: Any, spans: Sequence[Span]) -> None:
        """The `stream` is bytes, or `Pieces` if the packer was told not to join them."""
        self.stream, self.spans = stream, spans
        self.reuses_blocks = True  # If not, its blocks are freed once the receiver is done.

    def digests(self) -> list[int]:
        """One for each part. A large part is sampled, since a full CRC costs more than sending."""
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
        self.table: list[bytes] = []
        self.parts = [b""] * part_count

    def add(self, block: arena.Block, private: bool) -> int:
        new_size = 0 if block.handle is None else block.mapping.size
        self.table.append(_ROW.pack(block.number, new_size, block.used, private))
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
            is_array = False
            for _, span in found:
                is_array = is_array or not span.storage
            # An array is the receiver's own, so it shares its block with nothing.
            if not is_array or [len(span.view) for _, span in found] == [block.used]:
                offsets, start = {}, block.mapping.address + arena.HEADER
                for place, span in found:
                    span.owner = block  # This keeps the memory mapped without being a view.
                    offsets[place] = span.address - start
                if outbox.reclaim(block):
                    self.place(self.add(block, is_array), found, offsets)
                    continue
            rest += found
        return rest

    def place_large(self, spans: _Spans, outbox: arena.Outbox) -> _Spans:
        """Give each large storage or array a block. Returns the rest."""
        large: dict[int, _Spans] = {}
        for place, span in spans:
            if len(span.view) > (INLINE_LIMIT if span.storage else _LARGEST_COPIED_ARRAY):
                large[span.storage or -place] = []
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
        parts = self.parts
        for place, span in spans:
            parts[place] = _ROW.pack(where, offsets[place], len(span.view), span.storage != 0)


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
    layout.parts[0] = _ROW.pack(where, 0, len(packed.stream), False)
    layout.place(where, rest, offsets)
    counts = _COUNTS.pack(len(layout.blocks), len(layout.parts))
    body = b"".join([counts, *layout.table, *layout.parts, *(() if block else pieces)])
    return body, layout.blocks


def _filled(
    outbox: arena.Outbox, pieces: list[bytes | memoryview], size: int
) -> arena.Block | None:
    try:
        block = outbox.take(size)
    except OSError:  # Descriptors have run out, or file sizes are limited. The pipe still works.
        return None
    block.fill(pieces)
    return block


def arrange(stream: Any, spans: _Spans) -> tuple[list[bytes | memoryview], dict[int, int], int]:
    """The pieces to join, each span's offset in them, and their size."""
    pieces: list[bytes | memoryview] = [*stream.pieces] if type(stream) is Pieces else [stream]
    offsets = {}
    size = len(stream)
    if aliased := len(spans) > 1 and len({s.storage or -at for at, s in spans}) < len(spans):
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
            gap = (span.address % 16 if aliased and span.storage else 0) + -size % ALIGN
            pieces.append(_PADDING[gap])
            offsets[place] = size = size + gap
            storage, end = span.storage, span.address + len(view)
        pieces.append(view)
        size += len(view)
    return pieces, offsets, size


class Parcel:
    """A received object, not yet unpickled. It holds its blocks until it is loaded or dropped."""

    __slots__ = ("_blocks", "_copied", "_overlaps", "_parts", "size")

    def __init__(
        self, body: bytes, inbox: arena.Inbox | None = None, handles: Sequence[int] = ()
    ) -> None:
        """Closes the `handles` of new blocks. With no `inbox`, even tensors are private."""
        try:
            self._read(body, inbox, iter(handles))
        except (struct.error, LookupError, StopIteration, OverflowError) as error:
            raise Damaged(f"not a parcel: {error!r}") from None
        finally:
            for handle in handles:
                memory.close(handle)

    def _read(self, body: bytes, inbox: arena.Inbox | None, handles: Iterator[int]) -> None:
        block_count, part_count = _COUNTS.unpack_from(body)
        first_part = 16 + _ROW.size * block_count
        inline = first_part + _ROW.size * part_count
        if block_count < 0 or part_count < 1 or inline > len(body) or (block_count and not inbox):
            raise Damaged("not a parcel: impossible counts")
        view, self.size = memoryview(body), len(body)
        areas = {-1: view[inline:]}
        self._blocks: list[arena.Received] = []
        copied_areas = {-1, _ROW.unpack_from(body, first_part)[0]}
        for where in range(block_count):
            assert inbox
            number, new_size, used, private = _ROW.unpack_from(body, 16 + _ROW.size * where)
            if new_size:
                inbox.add(number, new_size, used, next(handles))
            block, areas[where], must_copy = inbox.lease(number, used, bool(private))
            self._blocks.append(block)
            if must_copy:
                copied_areas.add(where)
            self.size += used
        parts: list[memoryview] = []
        copied: list[tuple[int, int, int, int, Any, memoryview]] = []
        overlaps, end = False, 0
        for where, offset, length, is_tensor in _ROW.iter_unpack(view[first_part:inline]):
            area = areas[where]
            part = area[offset : offset + length]
            if len(part) != length or offset < 0:
                raise Damaged("not a parcel: a part lies outside it")
            if parts and where in copied_areas:
                overlaps, end = overlaps or offset < end, offset + length
                copy = shared_copy if is_tensor and inbox else private_copy
                copied.append((where, offset, end, len(parts), copy, area))
            parts.append(part)
        self._parts, self._copied, self._overlaps = parts, copied, overlaps

    def note_opened(self) -> None:
        """Tell the sender that this is in use, so that its blocks may come back soon."""
        blocks, self._blocks = self._blocks, []
        for block in blocks:
            block.note_opened()

    def load(self) -> Any:
        parts, copied = self._parts, self._copied
        self._parts, self._copied = [], []
        if self._blocks:
            self.note_opened()
        if not self._overlaps:
            for _, _, _, place, copy, _ in copied:
                parts[place] = copy(parts[place])
            return pickle.loads(parts[0], buffers=parts[1:])
        # Parts that overlap are aliases, so they get one copy between them.
        copied.sort()
        at = 0
        while at < len(copied):
            where, start, end, _, copy, area = copied[at]
            first, at = at, at + 1
            while at < len(copied) and copied[at][1] < end and copied[at][0] == where:
                end, at = max(end, copied[at][2]), at + 1
            if at > first + 1:
                start -= start % ALIGN
            whole = copy(area[start:end])
            for _, low, high, place, _, _ in copied[first:at]:
                parts[place] = whole[low - start : high - start]
        return pickle.loads(parts[0], buffers=parts[1:])


def load(body: bytes | Parcel) -> Any:
    """A small object with no buffers travels as its bare pickle."""
    return pickle.loads(body) if isinstance(body, bytes) else body.load()
