"""Runs a lane on the consumer's own thread."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator

import torch

from unstuck._inspect import generators
from unstuck._loader.backends.local import LocalLanes, answer
from unstuck._loader.config import LaneConfig
from unstuck._loader.meter import Meter
from unstuck._loader.options import Options
from unstuck._loader.request import BatchRequest
from unstuck._loader.worker.collation import stacking_into


class InlineLanes(LocalLanes):
    """Reads each batch when it is wanted."""

    def __init__(self, config: LaneConfig, options: Options, meter: Meter) -> None:
        super().__init__(config, options, meter, 1)
        self.waiting: deque[BatchRequest] = deque()
        self.width = 0

    def start(self) -> None:
        self.lanes[0].begin_epoch()
        if (error := self.lanes[0].setup_error) is not None:
            raise error

    def submit(self, request: BatchRequest) -> None:
        self.waiting.append(request)

    def wait(self, wanted: BatchRequest | None, timeout: float) -> None:
        if wanted and not wanted.outcome:
            request = self.waiting.popleft()
            with _as_in_a_worker() if self._config.seed_per_item else contextlib.nullcontext():
                request.outcome = answer(self.lanes[0], self._fields[0], request)


@contextlib.contextmanager
def _as_in_a_worker() -> Iterator[None]:
    """The batch must be a worker's, and training must draw as it would beside workers."""
    restore, count = generators.hold_global_state(), torch.get_num_threads()
    torch.set_num_threads(1)  # a sum split over threads rounds differently
    try:
        with stacking_into(None):
            yield
    finally:
        torch.set_num_threads(count)
        restore()
