"""What the two ways of running lanes inside the user's process have in common."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from unstuck._core.replay import Outcome
from unstuck._inspect import generators
from unstuck._ipc import slot
from unstuck._ipc.samples import Table
from unstuck._loader import raising
from unstuck._loader.config import LaneConfig
from unstuck._loader.meter import Meter
from unstuck._loader.options import Options
from unstuck._loader.request import BatchRequest
from unstuck._loader.worker.collation import stacking_into
from unstuck._loader.worker.lane import Exhausted, Lane
from unstuck._loader.worker.traced import TracedLane
from unstuck._report.trace import Track
from unstuck._supervisor import messages as worker_messages
from unstuck._supervisor.worker import Worker
from unstuck._worker import sampler


def answer(lane: Lane, fields: slot.Fields, request: BatchRequest) -> Outcome:
    """Returns the outcome, which is to be set last: another thread may be looking."""
    fields.task += 1
    try:
        if request.kind == "new_epoch":
            lane.begin_epoch(request.order.indices)
        else:
            request.answer = lane.fetch(request.order)
    except Exhausted:
        return "end"
    except BaseException as error:  # On a thread, SystemExit would leave the loop waiting for ever.
        request.answer, request.place = error, lane.place_of_error()
        return "error"
    finally:
        request.notes, lane.notes = lane.notes, None
    return "batch"


class LocalLanes:
    def __init__(self, config: LaneConfig, options: Options, meter: Meter, count: int) -> None:
        self._config, self._options, self._meter = config, options, meter
        self._fields = [slot.Fields() for _ in range(count)]
        self.lanes = [self._new_lane(number, fields) for number, fields in enumerate(self._fields)]
        self.is_waiting = False
        if config.profile:
            meter.tables |= {id(fields): Table() for fields in self._fields}

    def _new_lane(self, number: int, fields: slot.Fields) -> Lane:
        if track := self._track_for(number):
            return TracedLane(number, self._config, fields, track)
        return Lane(number, self._config, fields)

    def _track_for(self, number: int) -> Track | None:
        return self._meter.track

    def _sampled(self, fields: slot.Fields) -> contextlib.AbstractContextManager[Any]:
        """Has the calling thread sampled, if that is wanted."""
        table = self._meter.tables.get(id(fields))
        return contextlib.nullcontext() if table is None else sampler.sampling(fields, table)

    def flush(self) -> None:
        pass

    def batch_of(self, request: BatchRequest) -> Any:
        outcome, request.answer = request.answer, None
        if request.outcome == "batch":
            return outcome
        doing = raising.describe(self._config, request, request.place)
        raising.warn_if_ending(outcome, doing, None, self._options.reporter)
        outcome.__notes__ = [*getattr(outcome, "__notes__", []), f"It was raised {doing}."]
        raise outcome

    def explain_wait(self, request: BatchRequest, limit: float) -> list[str]:
        return worker_messages.timed_out("DataLoader", limit, "timeout", None)

    def workers(self) -> list[Worker]:
        return []

    def report(self, done: int, total: int | None) -> None:
        self._meter.running |= {f"thread {n}": (0, fields) for n, fields in enumerate(self._fields)}

    def close(self, at_once: bool, wait: bool) -> None:
        while self._fields:
            self._meter.retire(self._fields.pop())


class InlineLanes(LocalLanes):
    """Reads each batch when it is wanted."""

    def __init__(self, config: LaneConfig, options: Options, meter: Meter) -> None:
        super().__init__(config, options, meter, 1)
        self.waiting: deque[BatchRequest] = deque()
        self.width = 0
        self._sampling = contextlib.ExitStack()
        self._target = self._sampling.enter_context(self._sampled(self._fields[0]))

    def start(self) -> None:
        self.lanes[0].begin_epoch()
        if (error := self.lanes[0].setup_error) is not None:
            raise error

    def submit(self, request: BatchRequest) -> None:
        self.waiting.append(request)

    def wait(self, wanted: BatchRequest | None, timeout: float) -> None:
        if wanted and not wanted.outcome:
            request = self.waiting.popleft()
            if self._target and self._target.ident != threading.get_ident():
                self._target.follow()
            if self._config.seed_per_item:
                with _as_in_a_worker():
                    request.outcome = answer(self.lanes[0], self._fields[0], request)
            else:
                request.outcome = answer(self.lanes[0], self._fields[0], request)
            if self._target:  # Another loader may be read on this thread next.
                self._fields[0].phase = slot.IDLE

    def close(self, at_once: bool, wait: bool) -> None:
        self._sampling.close()
        super().close(at_once, wait)


@contextlib.contextmanager
def _as_in_a_worker() -> Iterator[None]:
    """The batch must be a worker's, and training must draw as it would beside workers."""
    restore, count = generators.hold_global_state(), torch.get_num_threads()
    torch.set_num_threads(1)  # A sum that is split over threads rounds differently.
    try:
        with stacking_into(None):
            yield
    finally:
        torch.set_num_threads(count)
        restore()
