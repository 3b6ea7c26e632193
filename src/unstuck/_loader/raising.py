"""Names the place in a batch where something happened, and raises a worker's exception."""

from __future__ import annotations

from typing import Any

from unstuck._core.indices import numeric
from unstuck._ipc.failure import Failure
from unstuck._loader import private
from unstuck._loader.config import IN_BATCH, IN_COLLATE, IN_PICKLING, IN_SETUP, LaneConfig, index_at
from unstuck._loader.request import BatchRequest
from unstuck._report.output import Reporter
from unstuck._wrong_data import messages
from unstuck.errors import RemoteError

IN_ITS_SETUP = "in its set-up (worker_init_fn or __iter__)"


def shown(index: Any) -> str:
    """Only numbers are shown: any other index may be a signed URL, or a person's name."""
    numbers = numeric(index)
    return f"<{type(index).__name__}>" if numbers is None else f"{numbers!r:.80}"


def label(index: Any, offset: int, request: BatchRequest) -> str:
    """What follows the word "item": its index, or else its place."""
    return f"{offset} of batch {request.number}" if numeric(index) is None else shown(index)


def index_text(config: LaneConfig, request: BatchRequest, place: int | None) -> str | None:
    if place is None or place < 0 or config.iterable:
        return None
    try:
        index = index_at(request.order, config.batched, place)
    except (IndexError, TypeError):  # The sampler has changed its indices since they were drawn.
        return None
    return None if numeric(index) is None else shown(index)


def describe(config: LaneConfig, request: BatchRequest, place: int) -> str:
    """Say where in a batch something happened, as in "on item 237"."""
    if place == IN_SETUP:
        return IN_ITS_SETUP
    if index := index_text(config, request, place):
        return f"on item {index}"
    batch = f"batch {request.number}"
    if place >= 0:
        return f"on item {place} of {batch}" + " of the stream" * config.iterable
    indices = list(request.order.indices) if config.batched else [request.order.indices]
    if not config.iterable and numeric(indices) is not None:
        listed = ", ".join(map(shown, indices[:64])) + ", ..." * (len(indices) > 64)
        batch += f" (item{'s' * (len(indices) != 1)} {listed})"
    verb = {IN_BATCH: "on", IN_COLLATE: "collating", IN_PICKLING: "sending"}.get(place, "on")
    return f"{verb} {batch}"


def warn_if_ending(error: BaseException, doing: str, where: Any, reporter: Reporter) -> None:
    if isinstance(error, StopIteration):
        reporter.warn_once("stop_iteration", messages.stop_iteration(doing, where))


def rebuilt(
    failure: Failure, config: LaneConfig, request: BatchRequest, reporter: Reporter
) -> BaseException:
    """Build the error that torch would raise, with the item added to its text."""
    doing = describe(config, request, request.place)
    text = (
        f"Caught {failure.name} in DataLoader worker process {request.lane}.\n"
        f"It was raised {doing}.\nOriginal {failure.trace}"
    )
    kind: Any = failure.error_type()
    error: BaseException
    try:
        if kind is KeyError:
            error = kind(private.key_error_text(text))
        else:
            error = kind(message=text) if getattr(kind, "message", None) else kind(text)
        # The constructor took the text for another argument.
        if text.partition("\n")[0] not in str(error):
            error.__cause__ = RemoteError(text)
    except Exception:
        error = failure.blend(RemoteError, text)
    warn_if_ending(error, doing, failure.where, reporter)
    return error
