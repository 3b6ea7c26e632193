"""Saves and restores a dataset that runs in the user's own process (`num_workers=0`)."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

from unstuck._child import generators
from unstuck._core.recovery import EVIDENCE, Mark, Marks
from unstuck._report import loader as words
from unstuck._report.output import Reporter, paragraph
from unstuck._torch.bookmark import mark_from_data, mark_to_data
from unstuck._torch.lane import Lane
from unstuck._torch.marks import Marker, survey_lane
from unstuck._torch.recipe import Order
from unstuck._wire.packer import Packer, Peer
from unstuck.errors import NotRepeatable


class InlineState:
    """One for each loader: here the dataset's state carries over from one epoch to the next."""

    def __init__(self, lane: Lane, reporter: Reporter) -> None:
        lane.is_inline = True
        self._marker, self._reporter = Marker(lane, survey_lane(lane)), reporter
        self._packer = Packer(Peer(), copy_tensors=True)
        self._digests: deque[int] = deque(maxlen=EVIDENCE)

    def begin(self, lane: Lane) -> None:
        """Before the lane begins its epoch."""
        lane.is_inline, self._marker.lane = True, lane
        self._marks, self._count = Marks(), 0
        self._marks.add(self._marker.take(boundary=True))
        self._digests.clear()

    def note(self, batch: Any) -> None:
        self._count += 1
        if self._marker.lane.recipe.iterable:
            self._digests.append(self._digest(batch))
            if self._marker.is_due():
                self._marks.add(self._now())

    def _now(self, boundary: bool = False) -> Mark:
        mark = self._marker.take(boundary)
        mark.position = self._count
        return mark

    def _digest(self, batch: Any) -> int:
        with contextlib.suppress(Exception):  # it need not pickle here
            return hash(tuple(self._packer.pack(batch).digests()))
        return 0

    def to_data(self, finished: bool) -> dict[str, Any]:
        usable = [m for m in self._marks.recent if m.saved and self._count - m.position >= EVIDENCE]
        return {
            "start": mark_to_data(self._marks.boundary),
            "recent": mark_to_data(usable[-1]) if usable and usable[-1].position else None,
            "now": mark_to_data(self._now(boundary=finished)),
            "digests": tuple(self._digests),
        }

    def restore_between_epochs(self, data: dict[str, Any]) -> None:
        self._restore(mark_from_data(data["now"]))
        self._check(mark_from_data(data["now"]), 0)

    def _restore(self, mark: Mark) -> None:
        assert mark.saved
        self._marker.restore(mark.saved)

    def _check(self, mark: Mark, count: int) -> None:
        if self._marker.take().whole != mark.whole:
            self._reporter.say("not_repeatable", words.dataset_differs(0, count, only_state=True))

    def restore(
        self, lane: Lane, data: dict[str, Any], count: int, order_at: Callable[[int], Order]
    ) -> None:
        """Bring the lane to just after its batch `count`."""
        self.begin(lane)
        start, now = mark_from_data(data["start"]), mark_from_data(data["now"])
        self._marks.add(start)
        self._count = count
        self._digests += data["digests"]
        if lane.recipe.iterable:
            recent = [mark_from_data(data["recent"])] if data["recent"] else []
            self._restore_stream([*recent, start], now, order_at)
            return
        if now.saved and now.saved["complete"]:
            self._restore(now)
        else:
            self._replay(start, order_at)
        self._check(now, count)

    def _replay(self, mark: Mark, order_at: Callable[[int], Order]) -> deque[int]:
        lane = self._marker.lane
        self._restore(mark)
        if mark.boundary:
            lane.begin_epoch()
        digests: deque[int] = deque(maxlen=EVIDENCE)
        for position in range(mark.position, self._count):
            try:
                digests.append(self._digest(lane.fetch(order_at(position))))
            except Exception:
                digests.append(self._digest(None))
        lane.notes.clear()
        return digests

    def _restore_stream(
        self, starts: list[Mark], now: Mark, order_at: Callable[[int], Order]
    ) -> None:
        for mark in starts:
            if self._replay(mark, order_at) == self._digests:
                return
        assert starts[-1].saved
        if generators.get_global_state() == starts[-1].saved["random"]:
            raise NotRepeatable(paragraph(words.stream_differs(0, self._count)))
        # It draws from the generators that training draws from, so no replay can match.
        if now.saved:
            self._restore(now)
        else:
            self._reporter.say("not_repeatable", words.stream_unverified())
