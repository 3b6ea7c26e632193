"""Messages over one pipe, with the arena on both sides of it."""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any

from unstuck._os.native import pipes
from unstuck._wire import frames
from unstuck._wire.arena import Inbox, Outbox
from unstuck._wire.frames import BYTES, PARCEL, header
from unstuck._wire.parcel import INLINE_LIMIT, Packed, Parcel, lay_out

# kind, tag, extra, body. The body is bytes, a Parcel, or (bytes, handles).
Message = tuple[int, int, int, Any]


class Link:
    def __init__(self, pipe: pipes.Pipe) -> None:
        self.pipe = pipe
        self.outbox, self.inbox = Outbox(), Inbox()
        self._decoder = frames.Decoder()
        self._posted: list[bytes] = []

    def post(self, kind: int, tag: int = 0, extra: int = 0, body: bytes = b"") -> None:
        """Queue a message until flush()."""
        self._posted += (header(kind, BYTES, 0, tag, extra, len(body)), body)

    def post_handles(self, kind: int, body: bytes, handles: Sequence[int], tag: int = 0) -> None:
        tickets = self.pipe.export(handles)
        self._posted.append(frames.encode(kind, BYTES, tag, 1, body, tickets))

    def post_packed(self, kind: int, tag: int, extra: int, packed: Packed) -> None:
        stream = packed.stream
        if not packed.spans and len(stream) <= INLINE_LIMIT:
            self._posted += (header(kind, BYTES, 0, tag, extra, len(stream)), stream)
            return
        body, blocks = lay_out(packed, self.outbox)
        new = [block.handle for block in blocks if block.handle is not None]
        try:
            tickets = self.pipe.export(new) if new else []
        except OSError:  # out of descriptors: the pipe still works
            body, tickets = lay_out(packed, None)[0], []
            for block in blocks:
                self.outbox.discard(block)
        else:
            for block in blocks:
                self.outbox.lend(block)
        self._posted.append(frames.encode(kind, PARCEL, tag, extra, body, tickets))

    def flush(self) -> None:
        """Send what was posted. News of blocks goes first, so that they are reused at once."""
        posted = self._posted
        if not posted:
            return
        self._posted = []
        if self.inbox.released or self.outbox.forgotten:
            self._post_block_news()
            posted, self._posted = self._posted + posted, []
        self.pipe.send(b"".join(posted))

    def _post_block_news(self) -> None:
        if released := self.inbox.released:
            self._post_numbers(frames.RELEASE, [released.popleft() for _ in range(len(released))])
        if self.outbox.forgotten:
            self._post_numbers(frames.FORGET, self.outbox.forgotten)
            self.outbox.forgotten = []

    def _post_numbers(self, kind: int, numbers: list[int]) -> None:
        self.post(kind, body=array.array("q", numbers).tobytes())

    def read(self) -> list[Message] | None:
        """The messages that one read completes; None at the end."""
        data = self.pipe.receive()
        if not data:
            return [] if data is None else None
        messages: list[Message] = []
        for kind, form, tag, extra, body, tickets in self._decoder.feed(data):
            if form == PARCEL:
                handles = [self.pipe.claim(ticket) for ticket in tickets] if tickets else None
                messages.append((kind, tag, extra, Parcel(body, self.inbox, handles)))
            elif kind > frames.PROGRAM:
                messages.append((kind, tag, extra, body))
            elif kind > frames.TRIM:
                messages.append((kind, tag, 0, (body, [*map(self.pipe.claim, tickets)])))
            else:
                self._settle(kind, array.array("q", body))
        return messages

    def _settle(self, kind: int, numbers: Sequence[int]) -> None:
        if kind == frames.TRIM:
            self.drop_blocks()
        for number in numbers:
            if kind == frames.RELEASE:
                self.outbox.returned(number)
            else:
                self.inbox.mappings.pop(number, None)

    def holds_blocks(self) -> bool:
        return bool(self.outbox or self.inbox.mappings)

    def trim(self) -> None:
        """Give up the arena on both sides. Only while the peer has nothing to answer."""
        if self.holds_blocks():
            self.drop_blocks()
            self.post(frames.TRIM)
            self.flush()

    def drop_blocks(self) -> None:
        """What is still in use stays mapped until its last view dies."""
        self.outbox.clear()
        self.inbox.mappings.clear()

    def close(self) -> None:
        self.pipe.close()
        self.drop_blocks()
