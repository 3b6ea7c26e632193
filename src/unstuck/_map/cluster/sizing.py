"""Sizes chunks where each costs some ten milliseconds, however little it holds."""

from __future__ import annotations

from unstuck._core.chunks import ChunkSizer

_SECONDS = 0.4
_LEAST_SECONDS = 0.08  # at the end of the input, where chunks shrink so that all finish together
_BYTES = 4 << 20  # Dask warns of a task above 10 MB
_MOST_ITEMS = 65_536
_GROWTH = 32


class ClusterSizer(ChunkSizer):
    _least = 1

    def saw_chunk(self, count: int, seconds: float, size: int) -> None:
        if count:
            rate = count / max(seconds, 1e-9)
            fits = int(min(_SECONDS * rate, _BYTES * count / max(size, 1), _MOST_ITEMS))
            self._size = max(1, min(fits, max(self._size, _GROWTH * count)))
            self._least = int(_LEAST_SECONDS * rate)

    def next_size(self, remaining: int | None, workers: int) -> int:
        least = min(self._least, super().next_size(None, workers))
        return max(least, super().next_size(remaining, workers))
