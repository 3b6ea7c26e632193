"""Sizes map's chunks from what the items have cost so far."""

from __future__ import annotations

_SECONDS = 0.05  # long enough to drown a round trip, short enough that no core idles at the end
_BYTES = 4 << 20
_MOST_ITEMS = 8192


class ChunkSizer:
    def __init__(self) -> None:
        self._size = 1
        self._reading = 0.0

    def saw_input(self, count: int, seconds: float) -> None:
        """A slow input must not be waited on for long while results lie ready."""
        self._reading = seconds / max(1, count)

    def saw_chunk(self, count: int, seconds: float, size: int) -> None:
        if count:
            by_time = _SECONDS * count / max(seconds, 1e-9)
            fits = int(min(by_time, _BYTES * count / max(size, 1), _MOST_ITEMS))
            self._size = max(1, min(fits, max(self._size, 4 * count)))

    def next_size(self, remaining: int | None, workers: int) -> int:
        size = min(self._size, int(_SECONDS / self._reading)) if self._reading else self._size
        if remaining is not None and remaining > 0:
            size = min(size, -(-remaining // (2 * workers)))
        return max(1, size)
