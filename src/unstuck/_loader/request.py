"""One batch on its way, and what every way of running lanes must offer."""

from __future__ import annotations

from typing import Any, Protocol

from unstuck._loader.config import Order
from unstuck._supervisor.worker import Worker


class BatchRequest:
    __slots__ = (
        "answer",
        "body",
        "cursor",
        "digest",
        "flags",
        "kind",
        "lane",
        "notes",
        "number",
        "order",
        "outcome",
        "pinned",
        "place",
        "position",
        "size",
    )

    def __init__(self, kind: int, lane: int, number: int, order: Order) -> None:
        self.kind, self.lane, self.number, self.order = kind, lane, number, order
        self.flags, self.body = 0, b""
        self.outcome = 0  # once answered: RESULT, ERROR or END
        self.answer: Any = None
        self.notes: dict[str, Any] | None = None
        self.pinned: Any = None
        self.cursor: Any = None  # the sampler's state after this batch
        self.position = -1  # in its lane's history
        self.place = self.digest = self.size = 0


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

    def close(self, at_once: bool, patient: bool) -> None: ...
