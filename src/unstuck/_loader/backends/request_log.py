"""The requests that a lane has answered, with their digests. The older ones go to disk."""

from __future__ import annotations

import marshal
import tempfile
from collections.abc import Iterator
from typing import IO

from unstuck._core.replay import Entry

_IN_MEMORY = 1 << 18
_ON_DISK = 1 << 28
_ENTRY_COST = 150


class RequestLog:
    def __init__(self, oldest: int = 0) -> None:
        self.oldest = self.length = oldest  # What came before `oldest` is gone.
        self._recent: list[Entry] = []
        self._weight = 0
        self._file: IO[bytes] | None = None
        self._chunks: list[tuple[int, int, int]] = []  # first position, offset, size

    def add(self, entry: Entry) -> None:
        self._recent.append(entry)
        self.length += 1
        self._weight += len(entry[2]) + _ENTRY_COST
        if self._weight > _IN_MEMORY:
            self._spill()

    def _spill(self) -> None:
        first = self.length - len(self._recent)
        data = marshal.dumps(self._recent)
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="unstuck-")  # noqa: SIM115
            offset = sum(self._chunks[-1][1:]) if self._chunks else 0
            # An endless run overwrites its oldest entries.
            self._file.seek(offset if offset < _ON_DISK else 0)
            offset = self._file.tell()
            self._file.write(data)
            self._file.flush()
        except OSError:  # With no room on disk, only a recent checkpoint can restore this lane.
            self.close()
            self._recent = self._recent[len(self._recent) // 2 :]
            self._weight //= 2
            self.oldest = self.length - len(self._recent)
            return
        self._chunks.append((first, offset, len(data)))
        while offset <= self._chunks[0][1] < offset + len(data) and self._chunks[0][0] != first:
            del self._chunks[0]
            self.oldest = self._chunks[0][0]
        self._recent, self._weight = [], 0

    def since(self, position: int) -> Iterator[Entry]:
        """Nothing may be added until it has been read to its end."""
        in_memory = self.length - len(self._recent)
        ends = [first for first, _, _ in self._chunks[1:]] + [in_memory]
        for (first, offset, size), end in zip(self._chunks, ends, strict=False):
            if end > position and self._file:
                self._file.seek(offset)
                yield from marshal.loads(self._file.read(size))[max(0, position - first) :]
        yield from self._recent[max(0, position - in_memory) :]

    def close(self) -> None:
        file, self._file, self._chunks = self._file, None, []
        if file:
            try:
                file.close()
            except OSError:  # Closing tries once more to write what the disk has refused.
                return
