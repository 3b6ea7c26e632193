"""One batch on its way, and what every way of running lanes must offer."""

from __future__ import annotations

from typing import Any, Protocol

from unstuck._core.replay import Kind, Outcome, Request
from unstuck._ipc.parcel import Parcel
from unstuck._loader.config import Order
from unstuck._loader.protocol import Notes
from unstuck._supervisor.worker import Worker


class BatchRequest(Request):
    __slots__ = ("answer", "cursor", "notes", "order", "outcome", "pinned", "place", "size")

    def __init__(self, kind: Kind, lane: int, number: int, order: Order) -> None:
        Request.__init__(self, kind, lane, number)
        self.order = order
        self.outcome: Outcome = ""
        self.answer: Any = None
        self.notes: Notes | None = None
        self.pinned: Any = None
        self.cursor: Any = None  # the sampler's state after this batch
        self.place = self.size = 0

    def take(self, batch: bytes | Parcel) -> None:
        """Keep a batch that has come from another process."""
        self.answer, self.size = batch, len(batch) if isinstance(batch, bytes) else batch.size


class Lanes(Protocol):
    @property
    def is_waiting(self) -> bool:
        """True only where an interruption leaves everything in order."""

    @property
    def width(self) -> int:
        """The count of workers; 0 if each batch is read only when it is wanted."""

    def start(self) -> None: ...

    def submit(self, request: BatchRequest) -> None: ...

    def flush(self) -> None:
        """Send what was submitted."""

    def wait(self, wanted: BatchRequest | None, timeout: float) -> None:
        """Take in answers. May return before `wanted` has one."""

    def batch_of(self, request: BatchRequest) -> Any:
        """The answer, or its error raised."""

    def explain_wait(self, request: BatchRequest, limit: float) -> list[str]: ...

    def workers(self) -> list[Worker]: ...

    def report(self, done: int, total: int | None) -> None:
        """Bring the statistics, and the status that `unstuck why` reads, up to date."""

    def close(self, at_once: bool, wait: bool) -> None:
        """Running items get torch's time, unless `at_once`. It may be called again, to `wait`."""
