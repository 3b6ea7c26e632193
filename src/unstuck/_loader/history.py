"""What a loader remembers across its iterators."""

from __future__ import annotations

from unstuck._core.indices import numeric
from unstuck._core.sizing import Tuner
from unstuck._loader import messages, raising
from unstuck._loader.config import index_at
from unstuck._loader.meter import Meter
from unstuck._loader.options import Options
from unstuck._loader.protocol import Notes
from unstuck._loader.request import BatchRequest
from unstuck._report.skips import Skip, check_skips, record_skip
from unstuck._report.text import without_text


class LoaderHistory:
    def __init__(self) -> None:
        self.meter = Meter()
        self.skipped: list[Skip] = []
        self.skips_this_epoch = 0
        self.tuner: Tuner | None = None
        self.must_stay_inline = False
        self.warned: set[tuple[str, str]] = set()

    def enter(self, request: BatchRequest, notes: Notes, batched: bool, options: Options) -> None:
        """Take in, and report, what happened to a batch that is being delivered."""
        reporter, order = options.reporter, request.order
        for seconds, index in notes.slow:
            self.meter.note_slow(seconds, raising.shown(index))
        for offset, cause in notes.retried:
            index = index_at(order, batched, offset)
            lines = messages.retried(raising.label(index, offset, request), cause)
            reporter.say("retry", lines, index=numeric(index))
        for offset, cause, where in sorted(notes.skipped, key=lambda skip: skip[0]):
            # A later offset is a stand-in, which is reported with its own batch.
            if offset < (len(order.indices) if batched else 1):
                index = index_at(order, batched, offset)
                label = raising.label(index, offset, request)
                record_skip(self.skipped, Skip(index, cause), label, where, reporter)
                self.skips_this_epoch += 1
                last = f"item {label}, {without_text(cause)}"
                check_skips(self.skips_this_epoch, options.max_errors, last)
        if notes.stand_in is not None:
            index = index_at(order, batched, notes.stand_in)
            lines = messages.stood_in(request.number, raising.shown(index))
            reporter.say("stand_in", lines, index=numeric(index))
