"""What the two ways of running lanes inside the user's process have in common."""

from __future__ import annotations

from typing import Any

from unstuck._ipc import frames, slot
from unstuck._ipc.failure import Failure
from unstuck._ipc.packer import Packer, Peer
from unstuck._loader import raising
from unstuck._loader.config import Recipe
from unstuck._loader.meter import Meter
from unstuck._loader.options import Options
from unstuck._loader.request import Ticket
from unstuck._loader.worker.lane import Exhausted, Lane
from unstuck._supervisor import messages as worker_words
from unstuck._supervisor.worker import Worker


def answer(lane: Lane, fields: memoryview, ticket: Ticket) -> int:
    """Returns the outcome, which is to be set last: another thread may be looking."""
    fields[slot.TASK] += 1
    try:
        if ticket.kind == frames.NEW_EPOCH:
            lane.begin_epoch(ticket.order.indices)
        else:
            ticket.answer = lane.fetch(ticket.order)
    except Exhausted:
        return frames.END
    except Exception as error:
        ticket.answer, ticket.place = error, lane.place_of_error()
        return frames.ERROR
    finally:
        if lane.notes:
            ticket.notes = lane.take_notes(lambda error: Failure.of(error, Packer(Peer(), True)))
    return frames.RESULT


class LocalLanes:
    def __init__(self, recipe: Recipe, options: Options, meter: Meter, count: int) -> None:
        self._recipe, self._options, self._meter = recipe, options, meter
        self._fields = [slot.blank_fields() for _ in range(count)]
        self.lanes = [Lane(number, recipe, fields) for number, fields in enumerate(self._fields)]
        self.is_waiting = False

    def flush(self) -> None:
        pass

    def batch_of(self, ticket: Ticket) -> Any:
        outcome, ticket.answer = ticket.answer, None
        if ticket.outcome == frames.RESULT:
            return outcome
        doing = raising.describe(self._recipe, ticket, ticket.place)
        raising.warn_if_ending(outcome, doing, None, self._options.reporter)
        outcome.__notes__ = [*getattr(outcome, "__notes__", []), f"It was raised {doing}."]
        raise outcome

    def explain_wait(self, ticket: Ticket, limit: float) -> list[str]:
        return worker_words.timed_out("DataLoader", limit, "timeout", None)

    def workers(self) -> list[Worker]:
        return []

    def report(self, done: int, total: int | None) -> None:
        self._meter.running |= {f"thread {n}": (0, fields) for n, fields in enumerate(self._fields)}

    def close(self, at_once: bool, patient: bool) -> None:
        while self._fields:
            self._meter.retire(self._fields.pop())
