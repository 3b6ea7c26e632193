"""Cuts a stream of bytes into messages. No I/O."""

from __future__ import annotations

import struct
from collections.abc import Sequence

_HEADER = struct.Struct("<BBHqqQ")  # kind, form, handles, tag, extra, length of the body
_SIZE = _HEADER.size
_LONGEST = 1 << 40

# Kind 0 is never sent, 1 is a pickled record, and the rest are the frequent messages.
_KINDS = frozenset(range(1, 7))

# A frame's form says how its body is read. Neither value is ASCII, so stray text is refused.
BYTES, PARCEL = _FORMS = 0xA0, 0xA1

Frame = tuple[int, int, int, int, bytes, Sequence[int]]  # kind, form, tag, extra, body, handles
header, _unpack_header = _HEADER.pack, _HEADER.unpack_from


class Damaged(ValueError):
    """Bytes that no peer of ours would send."""


def encode(
    kind: int, form: int, tag: int, extra: int, body: bytes, handle_ids: Sequence[int]
) -> bytes:
    start = header(kind, form, len(handle_ids), tag, extra, len(body))
    return start + struct.pack(f"<{len(handle_ids)}q", *handle_ids) + body


class Decoder:
    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._missing = 0  # the bytes still needed to complete the next frame

    def feed(self, data: bytes) -> list[Frame]:
        if self._parts:
            self._parts.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return []
            data = b"".join(self._parts)
            self._parts = []
        frames: list[Frame] = []
        position, available = 0, len(data)
        while position < available:
            start = position + _SIZE
            if start > available:
                self._parts, self._missing = [data[position:]], start - available
                break
            kind, form, count, tag, extra, length = _unpack_header(data, position)
            if form not in _FORMS or kind not in _KINDS or length > _LONGEST:
                raise Damaged(f"not a message: {data[position:start].hex()}")
            end = start + 8 * count + length
            if end > available:
                self._parts, self._missing = [data[position:]], end - available
                break
            handle_ids = struct.unpack_from(f"<{count}q", data, start) if count else ()
            frames.append((kind, form, tag, extra, data[end - length : end], handle_ids))
            position = end
        return frames
