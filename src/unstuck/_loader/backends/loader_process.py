"""The parent's record of one of a loader's processes: what it owes, and what it is on."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from unstuck._core.events import Death
from unstuck._core.replay import DeathCounts
from unstuck._ipc import frames, slot
from unstuck._loader import messages, raising
from unstuck._loader.backends.lane_state import LaneState, Step
from unstuck._loader.backends.replays import ReplayProgress
from unstuck._loader.config import IN_BATCH, IN_COLLATE, IN_PICKLING, LaneConfig
from unstuck._loader.request import BatchRequest
from unstuck._report.output import paragraph
from unstuck._supervisor import messages as worker_messages
from unstuck._supervisor.start_errors import start_error
from unstuck._supervisor.watcher import examine_now
from unstuck._supervisor.worker import Worker
from unstuck.errors import StartError, Timeout, WorkerDied


def failed_start(worker: Worker, death: Death) -> BaseException:
    error = start_error(worker, death)
    if type(error) is StartError:
        error.args = (paragraph([str(error), messages.in_torchs_words(death)]),)
    return error


@dataclass
class Loss:
    """A death, and where it fell."""

    worker: Worker
    death: Death
    doing: str
    spot: object  # the same for two deaths in the same place
    request: BatchRequest | None  # unless it was idle, starting or replaying
    place: int
    overdue: list[str] | None  # why we killed it, if we did

    def error(self, config: LaneConfig, times: int) -> BaseException:
        if self.overdue:
            return Timeout(paragraph(self.overdue))
        if not self.worker.ready:
            return failed_start(self.worker, self.death)
        index = raising.index_text(config, self.request, self.place) if self.request else None
        lines = messages.kept_dying(self.worker.name, self.death, self.doing, times, index)
        error = WorkerDied(paragraph(lines))
        error.exitcode, error.where = self.death.code, self.death.where
        return error

    def leave_item_out(self, timeout: float | None) -> bool:
        """Change the request's order. False if the death cannot be pinned on one item."""
        request, place = self.request, self.place
        if request is None or place < IN_BATCH or (place == IN_BATCH and request.order.singly):
            return False
        if place == IN_BATCH:
            request.order = request.order._replace(singly=True)
        else:
            request.order = request.order._replace(dropped=request.order.dropped | {place})
            cause = messages.crash_cause(self.death, timeout if self.overdue else None)
            notes = request.notes = request.notes or {}
            notes.setdefault("crashes", []).append((place, cause, self.death.where))
        return True


class LoaderProcess:
    """A place for one process, which outlasts each process that fills it."""

    def __init__(self, lane_states: list[LaneState], config: LaneConfig) -> None:
        self.number, self.lane_states, self._config = lane_states[0].number, lane_states, config
        self.worker: Worker | None = None
        self.expected: deque[BatchRequest | Step | None] = deque()  # None stands for the opening
        self.answered = self.delivered = 0  # by this process: any requests, and new batches
        self.notes: dict[str, Any] | None = None
        self.replay: Iterator[Step] | None = None
        self.strikes = DeathCounts(config.retries)
        self.progress: ReplayProgress | None = None
        self._overdue: tuple[list[str], int] | None = None  # why we killed it, and where

    def _has_begun(self, worker: Worker) -> bool:
        return bool(self.expected) and worker.fields[slot.TASK] > self.answered

    def _place(self, worker: Worker) -> int:
        phase = worker.fields[slot.PHASE]
        if self._overdue:  # it may have gone on for an instant before the kill
            return self._overdue[1]
        if not self._has_begun(worker):
            return IN_BATCH
        if phase == slot.WORKING:
            return max(IN_BATCH, slot.offset_in_task(worker.fields))
        return IN_COLLATE if phase == slot.COLLATING else IN_PICKLING

    def describe(self, worker: Worker) -> str:
        expected = self.expected[0] if self.expected else None
        if not worker.ready:
            return "in its start-up"
        if isinstance(expected, Step):
            return f"repeating its batch {expected.position}"
        if expected is None or expected.kind == frames.NEW_EPOCH:
            return raising.IN_ITS_SETUP
        return raising.describe(self._config, expected, self._place(worker))

    def loss(self, worker: Worker, death: Death) -> Loss:
        if worker.ready and not self._has_begun(worker):
            return Loss(worker, death, "while idle", object(), None, IN_BATCH, None)
        expected, place = self.expected[0], self._place(worker)
        spot = (expected[:2] if isinstance(expected, Step) else expected), place
        request = (
            expected
            if isinstance(expected, BatchRequest) and expected.kind == frames.FETCH
            else None
        )
        doing, overdue, self._overdue = self.describe(worker), self._overdue, None
        spot_or_none = spot if worker.ready else object()
        return Loss(worker, death, doing, spot_or_none, request, place, overdue and overdue[0])

    def _batch_size(self, expected: BatchRequest | Step) -> int:
        """A step's indices are packed, so the batches that wait behind it speak for it."""
        waiting = [request for lane_state in self.lane_states for request in lane_state.waiting]
        requests = [expected] if isinstance(expected, BatchRequest) else waiting
        return max((len(t.order.indices) for t in requests if t.kind == frames.FETCH), default=1)

    def end_if_overdue(self, worker: Worker, limit: float) -> None:
        """A batch that is being repeated counts too: what it reads may have gone stale since."""
        expected = self.expected[0] if self._has_begun(worker) else None
        in_item = worker.fields[slot.PHASE] == slot.WORKING and not worker.killed_by_us
        if not (in_item and expected and expected.kind == frames.FETCH):
            return
        if self._place(worker) == IN_BATCH and self._config.batched:  # inside __getitems__
            limit_now = limit * self._batch_size(expected)
        else:
            limit_now = limit
        if worker.stall.seconds > limit_now:
            progress, what = worker.progress(), f"{worker.name}, {self.describe(worker)},"
            place, finding = self._place(worker), examine_now(worker)
            if worker.progress() == progress:
                self._overdue = (
                    worker_messages.timed_out(what, limit, "item_timeout", finding),
                    place,
                )
                worker.kill()
