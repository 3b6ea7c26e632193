"""A pickle with its large buffers beside it, and its layout in a message and in the arena.

A storage that its sender still uses, or that is shared already, goes as a handle. Any other large
storage or array has a block to itself. The rest lie behind the pickle, inline or in one block, and
the receiver copies each out. Either way, keeping one part keeps no other.

A body holds 64-bit integers, the pickled list of shared storages, and then the inline bytes. The
integers are the counts of blocks, of parts, of that list's bytes and of the pickle's, and the
pickle's area; (number, size if new or else 0, bytes used, use) for each block; and (area, start,
length, offset of the tensor) for each part. An area is a block's index, -1 for behind the pickle,
or below that a shared storage. Parts that lie in the same place are views of one storage.
"""

from __future__ import annotations

import operator
import pickle
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from unstuck._ipc import arena, regions, storages
from unstuck._ipc.copies import private_copy, snapshot
from unstuck._ipc.frames import Damaged
from unstuck._ipc.spans import NO_TENSOR, WHOLE, Segment, Span, StorageSpan, parts_of, segments_of
from unstuck._os.native import memory
from unstuck._os.views import ALL_MEMORY

INLINE_LIMIT = 24_000
_LARGEST_COPIED_ARRAY = 1 << 18  # Up to here a copy costs less than a mapping does.
_MOST_BLOCKS = 64  # Each block of a message may need a descriptor.
_WHOLLY_DIGESTED = 4096
_SAMPLED_WORDS = 256
_COUNTS, _ROW = struct.Struct("<4Qq"), struct.Struct("<4q")
_COUNTS_SIZE, _ROW_SIZE = _COUNTS.size, _ROW.size
_INLINE = _SMALL = -1
_identity_of = operator.attrgetter("identity")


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

    def __init__(self, stream: Any, spans: Sequence[Span | StorageSpan]) -> None:
        """The `stream` is bytes, or `Pieces` if the packer was told not to join them."""
        self.stream, self.spans = stream, spans
        self.reuses_blocks = True  # If not, its blocks are freed once the receiver is done.

    def digests(self, *, sampled: bool) -> list[int]:
        """One for each part. A sample costs next to nothing, but proves only a difference."""
        spans = [span for span in self.spans if not span.volatile]
        if sampled:
            return [_sample_digest(self.stream), *[_sample_digest(span.view) for span in spans]]
        return [zlib.crc32(self.stream), *[zlib.crc32(span.values()) for span in spans]]

    def size(self) -> int:
        return len(self.stream) + sum([len(span.view) for span in self.spans])


def _sample_digest(data: bytes | memoryview) -> int:
    size = len(data)
    if size <= _WHOLLY_DIGESTED:
        return zlib.crc32(data)
    words = memoryview(data)[: size & ~7].cast("Q")
    # An odd step does not stay in one column of an image.
    return zlib.crc32(words[:: len(words) // _SAMPLED_WORDS | 1].tobytes(), size & 0xFFFFFFFF)


_Views = list[tuple[int, StorageSpan]]  # those of one storage, each with its place among the parts


class Layout:
    """Where each part of a message goes. With no `outbox`, everything is copied inline.

    Drop the object itself first: a tensor that anything still uses takes the slower way.
    """

    def __init__(self, packed: Packed, outbox: arena.Outbox | None) -> None:
        self.blocks: dict[arena.Block, int] = {}  # The values are their uses.
        self.handles: list[int] = []  # those of the shared storages
        self._outbox, stream, spans = outbox, packed.stream, packed.spans
        self._shared: list[tuple[regions.Key, int, int] | bytes] = []
        self._small = small = [*stream.pieces] if type(stream) is Pieces else [stream]
        self._stream_size = size = len(stream)
        self._rows: list[bytes] = []
        others: list[tuple[int, Any]] = []
        are_apart = len({*map(_identity_of, spans)}) == len(spans)
        span: Any
        for span in spans:
            # Most parts are small tensors, each with a storage that nothing else uses.
            is_small = are_apart and span.is_whole and (length := span.length) <= INLINE_LIMIT
            if is_small and (address := storages.address_if_alone(span.storage)):
                small.append(ALL_MEMORY[address : address + length])
                self._rows.append(_ROW.pack(_SMALL, size, length, WHOLE))
                size += length
            else:
                others.append((len(self._rows), span))
                self._rows.append(b"")
        self._size = size
        if others:
            self._place_others(others)
        self._area = _INLINE
        if self._size > INLINE_LIMIT:
            self._area = self._fill(self._small, self._size, arena.COPIED)

    def _place_others(self, others: list[tuple[int, Span | StorageSpan]]) -> None:
        self._regions: dict[regions.Key, int] = {}  # The values are their sizes.
        by_storage: dict[int, _Views] = {}
        for place, span in others:
            if isinstance(span, StorageSpan):
                by_storage.setdefault(span.identity, []).append((place, span))
            else:
                self._copy([(span.view, ((place, NO_TENSOR),))])
        if kept := [views for views in by_storage.values() if not self._place(views)]:
            self._share_kept(kept)

    def _place(self, views: _Views) -> bool:
        """Returns False for a storage that has to be moved to shared memory first."""
        outbox, storage = self._outbox, views[0][1].storage
        if outbox:
            block = getattr(storages.owner_of(storage), "block", None)
            if block in outbox.local and not storages.is_kept(storage):
                del storage
                self._hand_over(views, block, outbox)
                return True
            if storage.is_shared():
                if self._share(views, storages.locate(storage), storage.nbytes()):
                    return True
            elif outbox.shares_kept and storages.is_kept(storage):
                return False
        self._copy(segments_of(views))
        return True

    def _hand_over(self, views: _Views, block: Any, outbox: arena.Outbox) -> None:
        """Send what was built in the arena without a copy."""
        for _, span in views:
            span.storage = block  # This keeps the memory mapped without being a view.
        parts = parts_of(views)
        if outbox.reclaim(block):
            self._set_rows(self._add(block, arena.TENSOR), 0, block.used, parts)
            return
        location = storages.location_in(block.mapping.share(), arena.HEADER)
        if not self._share(views, location, block.used):
            self._copy([(block.contents(), parts)])

    def _share(self, views: _Views, location: storages.Location | bytes | None, size: int) -> bool:
        if location is None:
            return False
        if isinstance(location, bytes):
            self._shared.append(location)
        else:
            if location.key not in self._regions:
                self._regions[location.key] = location.size
                self.handles.append(location.handle)
            self._shared.append((location.key, location.offset, size))
        parts = [(place, span.offset) for place, span in views]
        self._set_rows(_SMALL - len(self._shared), 0, size, parts)
        return True

    def _share_kept(self, kept: list[_Views]) -> None:
        # A move frees memory that another part may be a view of.
        self._small = [snapshot(p) if type(p) is memoryview else p for p in self._small]
        most = regions.descriptor_limit() // 4  # The receiver gets them all at once.
        for views in kept:
            storage = views[0][1].storage
            is_moved = len(self.handles) < most and storages.move_to_shared(storage)
            if not (is_moved and self._share(views, storages.locate(storage), storage.nbytes())):
                self._copy(segments_of(views))

    def _copy(self, segments: list[Segment]) -> None:
        for view, parts in segments:
            use = arena.ARRAY if parts[0][1] == NO_TENSOR else arena.TENSOR
            is_large = len(view) > (_LARGEST_COPIED_ARRAY if use == arena.ARRAY else INLINE_LIMIT)
            if is_large and len(self.blocks) < _MOST_BLOCKS:
                area = self._fill([view], len(view), use)
                if area != _INLINE:
                    self._set_rows(area, 0, len(view), parts)
                    continue
            self._set_rows(_SMALL, self._size, len(view), parts)
            self._small.append(view)
            self._size += len(view)

    def _fill(self, pieces: list[bytes | memoryview], size: int, use: int) -> int:
        """Returns the area: a block that holds the pieces, or inline if there is none."""
        if self._outbox is None:
            return _INLINE
        try:
            block = self._outbox.take(size, use == arena.TENSOR)
        except OSError:  # Descriptors have run out, or file sizes are limited. The pipe works.
            return _INLINE
        block.fill(pieces)
        return self._add(block, use)

    def _add(self, block: arena.Block, use: int) -> int:
        self.blocks[block] = use
        return len(self.blocks) - 1

    def _set_rows(self, area: int, at: int, length: int, parts: Sequence[tuple[int, int]]) -> None:
        for place, offset in parts:
            self._rows[place] = _ROW.pack(area, at, length, offset)

    def inline_blocks(self) -> None:
        """Put what the blocks hold into the body, since they cannot be sent."""
        starts = {}
        for area, block in enumerate(self.blocks):
            if area != self._area:
                starts[area], self._size = self._size, self._size + block.used
                self._small.append(bytes(block.contents()))
        for place, (area, at, length, offset) in enumerate(map(_ROW.unpack, self._rows)):
            if area >= 0:
                self._rows[place] = _ROW.pack(_SMALL, starts[area] + at, length, offset)
        self.blocks, self._area = {}, _INLINE

    def body(self) -> bytes:
        shared = pickle.dumps((self._regions, self._shared)) if self._shared else b""
        counts = len(self.blocks), len(self._rows), len(shared), self._stream_size
        pieces: list[bytes | memoryview] = [_COUNTS.pack(*counts, self._area)]
        for block, use in self.blocks.items():
            new_size = 0 if block.is_known else block.mapping.size
            pieces.append(_ROW.pack(block.number, new_size, block.used, use))
        inline = self._small if self._area == _INLINE else ()
        return b"".join([*pieces, *self._rows, shared, *inline])


def flatten(packed: Packed) -> bytes:
    """A body that holds everything, for `Parcel` to read without an inbox."""
    return Layout(packed, None).body()


class Source:
    """The memory of one received storage. The first tensor over it makes the storage."""

    __slots__ = ("is_shared", "storage", "view")

    def __init__(self, view: Any, is_shared: bool, storage: Any = None) -> None:
        self.view, self.is_shared, self.storage = view, is_shared, storage


class Parcel:
    """A received object, not yet unpickled. It holds its blocks until it is loaded or dropped."""

    __slots__ = ("_areas", "_copied", "_rows", "_slabs", "_small", "_stream_size", "blocks", "size")

    def __init__(
        self, body: bytes, inbox: arena.Inbox | None = None, handles: Sequence[int] = ()
    ) -> None:
        """Takes over the `handles`. With no `inbox`, even tensors are private."""
        unused = iter(handles)
        try:
            block_count, part_count, shared_size, self._stream_size, area = _COUNTS.unpack_from(
                body
            )
            first_part = _COUNTS_SIZE + _ROW_SIZE * block_count
            shared = first_part + _ROW_SIZE * part_count
            if (inline := shared + shared_size) > len(body):
                raise Damaged("not a parcel: impossible counts")
            view, self.size = memoryview(body), len(body)
            self._rows, self._small = view[first_part:shared], view[inline:]
            self._slabs = inbox.slabs if inbox else None
            self._areas: dict[int, Any] = {}  # the views of blocks, and the shared storages
            self.blocks: list[arena.Received] = []
            self._copied: tuple[int, ...] = (_SMALL,)
            if block_count:
                self._open_blocks(view[_COUNTS_SIZE:first_part], inbox, unused)
            if shared_size:
                self._open_shared(view[shared:inline], unused)
            if area != _INLINE:
                self._small = self._areas.pop(area)
        except (struct.error, LookupError, StopIteration) as error:
            raise Damaged(f"not a parcel: {error!r}") from None
        finally:
            for handle in unused:
                memory.close(handle)

    def _open_blocks(
        self, table: memoryview, inbox: arena.Inbox | None, handles: Iterator[int]
    ) -> None:
        if not inbox:
            raise Damaged("not a parcel: it names memory that cannot have come")
        for area, (number, new_size, used, use) in enumerate(_ROW.iter_unpack(table)):
            if new_size:
                inbox.add(number, new_size, used, next(handles), use)
            block, self._areas[area], must_copy = inbox.lease(number, used, use)
            self.blocks.append(block)
            if must_copy:
                self._copied += (area,)
            self.size += used

    def _open_shared(self, listed: memoryview, handles: Iterator[int]) -> None:
        if not self._slabs:
            raise Damaged("not a parcel: it names memory that cannot have come")
        sizes, shared = pickle.loads(listed)
        opened = {key: regions.receive(next(handles), size, key) for key, size in sizes.items()}
        for count, entry in enumerate(shared, 1):
            if not isinstance(entry, bytes):
                self._areas[_SMALL - count] = opened[entry[0]], *entry[1:]
                continue
            # Torch counts a name as in use until it is loaded, and this parcel may never be.
            try:
                self._areas[_SMALL - count] = pickle.loads(entry)
            except Exception as error:
                self._areas[_SMALL - count] = error

    def note_opened(self) -> None:
        """Tell the sender that this is in use, so that its blocks may come back soon."""
        blocks, self.blocks = self.blocks, []
        for block in blocks:
            block.note_opened()

    def load(self) -> Any:
        if self.blocks:
            self.note_opened()
        stream, parts = self.unwrap()
        return pickle.loads(stream, buffers=parts)

    def unwrap(self) -> tuple[memoryview, list[Any]]:
        """The pickle and its buffers. That of a tensor is an `arrays.Part`."""
        small, areas, slabs = self._small, self._areas, self._slabs
        del self._small, self._areas
        if len(small) < self._stream_size:
            raise Damaged("not a parcel: its pickle is cut short")
        parts: list[Any] = []
        sources: dict[tuple[int, int], Source] = {}
        for area, start, length, offset in _ROW.iter_unpack(self._rows):
            part, end = small if area == _SMALL else areas.get(area), start + length
            if part is None or (area >= _SMALL and len(part := part[start:end]) != length):
                raise Damaged("not a parcel: a part lies outside it")
            if offset == WHOLE and slabs:
                parts.append(slabs.copy(part) if area in self._copied else part)
            elif offset == NO_TENSOR:
                parts.append(private_copy(part) if area in self._copied else part)
            else:
                if (source := sources.get((area, start))) is None:
                    source = sources[area, start] = self._source(area, part)
                parts.append((source, max(0, offset)))
        return small[: self._stream_size], parts

    def _source(self, area: int, part: Any) -> Source:
        if area in self._copied:
            if self._slabs is None:
                return Source(private_copy(part), False)
            return Source(self._slabs.copy(part), True)
        if area >= 0:
            return Source(part, True)
        if isinstance(part, Exception):
            raise part
        return Source(None, True, storages.in_region(*part) if type(part) is tuple else part)


def load(body: bytes | Parcel) -> Any:
    """A small object with no buffers travels as its bare pickle."""
    return body.load() if isinstance(body, Parcel) else pickle.loads(body)
