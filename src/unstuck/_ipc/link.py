"""Messages over one pipe, with the arena on both sides of it."""

from __future__ import annotations

import os
import pickle
import time
import weakref
from collections.abc import Sequence
from typing import Any

from unstuck._ipc import frames
from unstuck._ipc.arena import Inbox, Outbox
from unstuck._ipc.frames import BYTES, PARCEL, header
from unstuck._ipc.parcel import INLINE_LIMIT, Layout, Packed, Parcel
from unstuck._ipc.protocol import FREQUENT, ForgetBlocks, Frequent, Message, Record, Wake, make
from unstuck._os.native import pipes

_RECORD = 1
_KINDS = {kind: number for number, kind in enumerate(FREQUENT, _RECORD + 1)}
_TYPES = {number: kind for kind, number in _KINDS.items()}

TRIM_EVERY = 0.5  # seconds

_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _drop_inherited() -> None:
    """A forked child must not write to its parent's blocks, nor keep the unused ones alive."""
    for link in list(_links):
        link.outbox.clear()
        link.inbox.blocks.clear()
        link.inbox.slabs.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited)


class Link:
    def __init__(self, pipe: pipes.Pipe) -> None:
        self.pipe = pipe
        self.outbox, self.inbox = Outbox(), Inbox()
        self._decoder = frames.Decoder()
        self._posted: list[bytes] = []
        self._next_trim = 0.0
        _links.add(self)

    def post(self, record: Record) -> None:
        """Queue a message until flush()."""
        handle_ids = self.pipe.export(record.handles) if record.handles else ()
        self._posted.append(frames.encode(_RECORD, BYTES, 0, 0, pickle.dumps(record), handle_ids))

    def send(self, record: Record) -> None:
        self.post(record)
        self.flush()

    def post_bytes(self, kind: type[Frequent], tag: int, extra: int, data: bytes) -> None:
        self._posted += header(_KINDS[kind], BYTES, 0, tag, extra, len(data)), data

    def post_packed(self, kind: type[Frequent], tag: int, extra: int, packed: Packed) -> None:
        number, stream = _KINDS[kind], packed.stream
        if not packed.spans and len(stream) <= INLINE_LIMIT:
            self._posted += header(number, BYTES, 0, tag, extra, len(stream)), stream
            return
        layout = Layout(packed, self.outbox)
        has_handles = bool(layout.handles)
        for block in layout.blocks:
            block.sent = block.uses
            has_handles |= not block.is_known
        if has_handles:
            self._post_with_handles(number, tag, extra, layout, packed.reuses_blocks)
        else:
            body = layout.body()
            self._posted += header(number, PARCEL, 0, tag, extra, len(body)), body

    def _post_with_handles(
        self, kind: int, tag: int, extra: int, layout: Layout, reuses_blocks: bool
    ) -> None:
        def frame(handle_ids: Sequence[int]) -> bytes:
            return frames.encode(kind, PARCEL, tag, extra, layout.body(), handle_ids)

        if posted := self._posted:  # A trim now could forget a block that this message names.
            self._posted = []
            self.pipe.send(b"".join(posted))
        blocks = list(layout.blocks)
        new = [block for block in blocks if not block.is_known]
        handles: list[Any] = [block.mapping.handle for block in new]
        if self.pipe.send_at_once(handles + layout.handles, frame):
            for block in new:
                block.note_known()
            for block in () if reuses_blocks else blocks:
                self.outbox.release(block, is_unused=False)
            return
        # No descriptor can go now. Bytes can stand in for a block, but not for a shared storage.
        layout.inline_blocks()
        for block in blocks:
            self.outbox.release(block, is_unused=True)
        if layout.handles:
            self.pipe.await_reader()
        self._posted.append(frame(self.pipe.export(layout.handles)))

    def flush(self) -> None:
        """Send what was posted."""
        if posted := self._posted:
            self._posted = []
            self.pipe.send(b"".join(posted))
            if time.monotonic() >= self._next_trim:
                self.trim()

    def read(self) -> list[Message] | None:
        """The messages that one read completes; None at the end."""
        data = self.pipe.receive()
        if not data:
            return [] if data is None else None
        messages: list[Message] = []
        for kind, form, tag, extra, body, handle_ids in self._decoder.feed(data):
            if form == PARCEL:
                handles = handle_ids and [*map(self.pipe.claim, handle_ids)]
                content = Parcel(body, self.inbox, handles)
                messages.append(make(_TYPES[kind], (tag, extra, content)))
            elif kind != _RECORD:
                messages.append(make(_TYPES[kind], (tag, extra, body)))
            elif isinstance(record := pickle.loads(body), ForgetBlocks):
                for number in record.numbers:
                    self.inbox.forget(number)
            elif not isinstance(record, Wake):
                record.handles = [*map(self.pipe.claim, handle_ids)]
                messages.append(record)
        return messages

    def holds_blocks(self) -> bool:
        """While it does, trim() should be called every TRIM_EVERY."""
        outbox = self.outbox
        return bool(self.inbox.blocks or outbox.lent or outbox.free or outbox.forgotten)

    def trim(self) -> None:
        """Give the blocks that have lain unused back to the system, in both directions."""
        now = time.monotonic()
        if now >= self._next_trim:
            self._next_trim = now + TRIM_EVERY * 0.9
            self.inbox.trim(now)
            self.outbox.trim(now)
            if forgotten := self.outbox.forgotten:
                self.outbox.forgotten = []
                self.send(ForgetBlocks(forgotten))

    def drop_blocks(self) -> None:
        """Call when the peer sends no more. A block in use stays mapped until its views die."""
        self.outbox.clear()
        self.inbox.slabs.clear()
        for number in list(self.inbox.blocks):
            self.inbox.forget(number)

    def close(self) -> None:
        self.pipe.close()
        self.drop_blocks()
