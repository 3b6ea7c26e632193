"""Names the place in a batch where something happened, and raises a worker's exception."""

from __future__ import annotations

from typing import Any

from unstuck._ipc.failure import Failure
from unstuck._loader import messages as words
from unstuck._loader import private
from unstuck._loader.config import IN_BATCH, IN_COLLATE, IN_PICKLING, IN_SETUP, Recipe, index_at
from unstuck._loader.request import Ticket
from unstuck._report.output import Reporter
from unstuck._report.text import harmless
from unstuck.errors import RemoteError

IN_ITS_SETUP = "in its set-up (worker_init_fn or __iter__)"


def shown(index: Any) -> str:
    if getattr(index, "ndim", None) == 0:
        index = index.item()
    return harmless(f"{index!r:.80}")


def index_text(recipe: Recipe, ticket: Ticket, place: int | None) -> str | None:
    if place is None or place < 0 or recipe.iterable:
        return None
    try:
        return shown(index_at(ticket.order, recipe.batched, place))
    except (IndexError, TypeError):  # the sampler has reused its list
        return None


def describe(recipe: Recipe, ticket: Ticket, place: int) -> str:
    """Such as "on item 237"."""
    if place == IN_SETUP:
        return IN_ITS_SETUP
    if index := index_text(recipe, ticket, place):
        return f"on item {index}"
    batch = f"batch {ticket.number}"
    if recipe.iterable and place >= 0:
        return f"on item {place} of {batch} of the stream"
    if not recipe.iterable:
        indices = list(ticket.order.indices) if recipe.batched else [ticket.order.indices]
        listed = ", ".join(map(shown, indices[:64])) + ", ..." * (len(indices) > 64)
        batch += f" (item{'s' * (len(indices) != 1)} {listed})"
    verb = {IN_BATCH: "on", IN_COLLATE: "collating", IN_PICKLING: "sending"}.get(place, "on")
    return f"{verb} {batch}"


def warn_if_ending(error: BaseException, doing: str, where: Any, reporter: Reporter) -> None:
    if isinstance(error, StopIteration):
        reporter.warn_once("stop_iteration", words.stop_iteration(doing, where))


def rebuilt(failure: Failure, recipe: Recipe, ticket: Ticket, reporter: Reporter) -> BaseException:
    """The type and the text that torch gives, and the item."""
    doing = describe(recipe, ticket, ticket.place)
    text = (
        f"Caught {failure.name} in DataLoader worker process {ticket.lane}.\n"
        f"It was raised {doing}.\nOriginal {failure.trace}"
    )
    kind: Any = failure.error_type()
    error: BaseException
    try:
        if kind is KeyError:
            error = kind(private.key_error_text(text))
        else:
            error = kind(message=text) if getattr(kind, "message", None) else kind(text)
        if text.partition("\n")[0] not in str(error):  # its constructor took it for something else
            error.__cause__ = RemoteError(text)
    except Exception:
        error = failure.blend(RemoteError, text)
    warn_if_ending(error, doing, failure.where, reporter)
    return error
