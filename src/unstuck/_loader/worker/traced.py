"""A lane that writes each of its batches to the timeline."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from unstuck._ipc import slot
from unstuck._loader import raising
from unstuck._loader.config import LaneConfig, Order
from unstuck._loader.worker.lane import Lane
from unstuck._report.trace import Track

_MOST_INDICES = 4096


class TracedLane(Lane):
    def __init__(self, number: int, config: LaneConfig, fields: slot.Fields, track: Track) -> None:
        super().__init__(number, config, fields)
        self._track, self._name = track, "batch"

    def fetch(self, order: Order) -> Any:
        track, facts = self._track, {"worker": self.number, **self._indices(order)}
        began, read_before = time.perf_counter(), self._fields.read_ns
        try:
            return super().fetch(order)
        finally:
            self._ended = ended = time.perf_counter()
            spans = [track.span(self._name, began, ended, **facts)]
            if read := (self._fields.read_ns - read_before) / 1e9:
                spans.append(track.span("collating", began + read, ended))
            track.write(*spans)

    @contextlib.contextmanager
    def sending(self, name: str) -> Iterator[None]:
        """Names the batch that is fetched within. The rest of the time is its transfer."""
        self._name, self._ended = name, 0.0
        yield
        if self._ended:
            self._track.write(self._track.span("transfer", self._ended, time.perf_counter()))

    def _indices(self, order: Order) -> dict[str, Any]:
        indices = order.indices if self.config.batched else [order.indices]
        # Anything else may be an iterator, which reading would use up.
        if not self.config.iterable and hasattr(indices, "__getitem__"):
            with contextlib.suppress(Exception):
                return {"indices": [_plain(index) for index in indices[:_MOST_INDICES]]}
        return {}


def _plain(index: Any) -> int | str:
    index = index.item() if getattr(index, "ndim", None) == 0 else index
    return index if type(index) is int else raising.shown(index)
