"""Reads from a worker's slot where in its work it is, and words what becomes of it there."""

from __future__ import annotations

from dataclasses import dataclass

from unstuck._core.events import Death
from unstuck._core.loader_scheduler import LoaderProcess
from unstuck._core.replay import Step
from unstuck._ipc import slot
from unstuck._loader import messages, raising
from unstuck._loader.config import IN_BATCH, IN_COLLATE, IN_PICKLING, LaneConfig
from unstuck._loader.protocol import Notes
from unstuck._loader.request import BatchRequest
from unstuck._report.output import lines_of, paragraph
from unstuck._supervisor import messages as worker_messages
from unstuck._supervisor.start_errors import memory_cause, start_error
from unstuck._supervisor.watcher import diagnose_now
from unstuck._supervisor.worker import Worker
from unstuck.errors import StartError, Timeout, WorkerDied


def failed_start(worker: Worker, death: Death, could_shrink: bool) -> BaseException:
    error = start_error(worker, death)
    if type(error) is StartError:
        is_short = could_shrink and memory_cause(worker, death)
        lines = [*lines_of(error), messages.FEWER_PROCESSES if is_short else ""]
        error.args = (paragraph(messages.in_torchs_words(death, lines)),)
    return error


class WorkerPosition:
    """Where a worker is at the moment that this is made. If it `is_ahead`, answers are unread."""

    def __init__(
        self, worker: Worker, process: LoaderProcess, config: LaneConfig, is_ahead: bool = False
    ) -> None:
        self.worker, self._process, self.config = worker, process, config
        unread = max(0, worker.fields.task - process.answered - 1) if is_ahead else 0
        self.work = process.expected[unread] if process.expected else None
        is_fetch = isinstance(self.work, BatchRequest) and self.work.kind == "fetch"
        self.request = self.work if is_fetch and isinstance(self.work, BatchRequest) else None
        self.place: int | None = None  # None until it has begun its oldest work
        fields = worker.fields
        self._has_started = worker.has_started() if is_ahead else worker.ready
        if self._has_started and process.expected and fields.task > process.answered:
            later = IN_PICKLING if fields.phase == slot.SENDING else IN_COLLATE
            is_reading = fields.phase == slot.WORKING or (is_ahead and fields.phase == slot.IDLE)
            self.place = max(IN_BATCH, fields.offset_in_task()) if is_reading else later

    def describe(self) -> str:
        if not self._has_started:
            return "in its start-up"
        if isinstance(self.work, Step):
            return f"repeating its batch {self.work.position}"
        if self.request is None:
            return raising.IN_ITS_SETUP
        place = IN_BATCH if self.place is None else self.place
        return raising.describe(self.config, self.request, place)

    def can_skip(self) -> bool:
        """Whether a death here can be pinned on one item, at once or by reading them singly."""
        if self.request is None or self.place is None:
            return False
        return self.place > IN_BATCH or (self.place == IN_BATCH and not self.request.order.singly)

    def overdue(self, limit: float) -> list[str] | None:
        """A batch that is being repeated counts too: what it reads may have gone stale since."""
        worker = self.worker
        is_reading = self.place is not None and self.place >= IN_BATCH and not worker.killed_by_us
        if not (is_reading and self.work and self.work.kind == "fetch"):
            return None
        is_in_getitems = self.place == IN_BATCH and self.config.batched
        if worker.stall.seconds <= limit * (self._batch_size() if is_in_getitems else 1):
            return None
        progress, finding = worker.progress(), diagnose_now(worker)
        if worker.progress() != progress:
            return None
        what = f"{worker.name}, {self.describe()},"
        return worker_messages.timed_out(what, limit, "item_timeout", finding)

    def _batch_size(self) -> int:
        """A step's indices are packed, so the batches that wait behind it speak for it."""
        waiting = [request for lane in self._process.lanes for request in lane.waiting]
        requests = [self.request] if self.request else waiting
        fetches = [r for r in requests if isinstance(r, BatchRequest) and r.kind == "fetch"]
        return max((len(request.order.indices) for request in fetches), default=1)


@dataclass
class Loss:
    """A worker that has died, or that is killed at the user's limit."""

    at: WorkerPosition
    death: Death
    overdue: list[str] | None = None  # why it is killed

    def doing(self) -> str:
        is_idle = self.at.worker.ready and self.at.place is None
        return "while idle" if is_idle else self.at.describe()

    def error(self, times: int, could_shrink: bool) -> BaseException:
        worker, request, death = self.at.worker, self.at.request, self.death
        if self.overdue:
            return Timeout(paragraph(self.overdue))
        if worker.kill_error or not worker.ready:
            return failed_start(worker, death, could_shrink)
        index = raising.index_text(self.at.config, request, self.at.place) if request else None
        lines = [
            worker_messages.died(worker.name, death, self.doing(), times),
            worker_messages.place_of(death),
            *messages.after_death(death, index, could_shrink, bool(self.at.config.retries)),
        ]
        error = WorkerDied(paragraph(messages.in_torchs_words(death, lines)))
        error.exitcode, error.where = death.code, death.where
        if death.call == KeyboardInterrupt.__name__:
            error.__cause__ = KeyboardInterrupt()
        return error

    def leave_item_out(self, timeout: float | None) -> None:
        request, place = self.at.request, self.at.place
        assert request and place is not None
        if place == IN_BATCH:
            request.order = request.order._replace(singly=True)
            return
        request.order = request.order._replace(dropped=request.order.dropped | {place})
        cause = messages.crash_cause(self.death, timeout if self.overdue else None)
        request.notes = request.notes or Notes()
        request.notes.skipped.append((place, cause, self.death.where))
