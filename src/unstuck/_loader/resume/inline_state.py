"""Saves and restores a dataset that runs in the user's own process (`num_workers=0`)."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

from unstuck._core.replay import EVIDENCE, Checkpoint, Checkpoints
from unstuck._inspect import generators
from unstuck._ipc.packer import Packer, Peer
from unstuck._loader import messages
from unstuck._loader.backends.replays import ReplayProgress, say_unchecked
from unstuck._loader.config import Order
from unstuck._loader.resume.epoch_position import checkpoint_from_data, checkpoint_to_data
from unstuck._loader.worker.checkpoints import Checkpointer, walk_lane
from unstuck._loader.worker.lane import Lane
from unstuck._report.output import Reporter, paragraph
from unstuck.errors import NotRepeatable


class InlineState:
    """One for each loader: here the dataset's state carries over from one epoch to the next."""

    def __init__(self, lane: Lane, reporter: Reporter) -> None:
        lane.is_inline = True
        self._checkpointer, self._reporter = Checkpointer(lane, walk_lane(lane)), reporter
        self._packer = Packer(Peer(), copy_tensors=True)
        self._digests: deque[int] = deque(maxlen=EVIDENCE)
        self._has_read = False

    def begin(self, lane: Lane) -> None:
        """Call before the lane begins its epoch."""
        lane.is_inline, self._checkpointer.lane = True, lane
        self._checkpoints, self._count, self._saved_at = Checkpoints(), 0, 0
        start = self._checkpointer.take(boundary=True)
        if not self._has_read:  # A new dataset is in this very state, whatever it hides.
            start.unchecked = ""
        self._checkpoints.add(start)
        self._digests.clear()

    def note(self, batch: Any) -> None:
        self._count, self._has_read = self._count + 1, True
        if self._checkpointer.lane.config.iterable:
            self._digests.append(self._digest(batch))
            if self._checkpointer.is_due():
                self._checkpoints.add(self._now())

    def _now(self, boundary: bool = False) -> Checkpoint:
        # accelerate asks for the state at every batch.
        checkpoint = self._checkpointer.take(
            boundary, is_frequent=self._count == self._saved_at + 1 > 1
        )
        self._saved_at = self._count
        checkpoint.position = self._count
        return checkpoint

    def _digest(self, batch: Any) -> int:
        with contextlib.suppress(Exception):
            # With no workers, a batch does not have to be picklable.
            return hash(tuple(self._packer.pack(batch).digests()))
        return 0

    def to_data(self, finished: bool) -> dict[str, Any]:
        usable = [
            m for m in self._checkpoints.recent if m.saved and self._count - m.position >= EVIDENCE
        ]
        return {
            "start": checkpoint_to_data(self._checkpoints.boundary),
            "recent": checkpoint_to_data(usable[-1]) if usable and usable[-1].position else None,
            "now": checkpoint_to_data(self._now(boundary=finished)),
            "digests": tuple(self._digests),
        }

    def restore_between_epochs(self, data: dict[str, Any]) -> None:
        now, self._has_read = checkpoint_from_data(data["now"]), True
        self._restore(now)
        self._check(now, 0, now.unchecked)

    def _restore(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.saved
        self._checkpointer.restore(checkpoint.saved)

    def _check(self, checkpoint: Checkpoint, count: int, unchecked: str) -> None:
        if self._checkpointer.take().whole != checkpoint.whole:
            self._reporter.say(
                "not_repeatable", messages.dataset_differs(0, count, only_state=True)
            )
        else:
            say_unchecked("the dataset", unchecked, self._reporter)

    def restore(
        self, lane: Lane, data: dict[str, Any], count: int, order_at: Callable[[int], Order]
    ) -> None:
        """Bring the lane to just after its batch `count`."""
        self.begin(lane)
        start, now = checkpoint_from_data(data["start"]), checkpoint_from_data(data["now"])
        self._checkpoints.add(start)
        self._count, self._has_read = count, True
        self._digests += data["digests"]
        if lane.config.iterable:
            recent = [checkpoint_from_data(data["recent"])] if data["recent"] else []
            self._restore_stream([*recent, start], now, order_at)
            return
        assert now.saved and start.saved
        unchecked = now.unchecked
        if not now.saved["complete"] or (unchecked and not start.unchecked):
            self._replay(start, order_at, unchecked)
            # Training drew from the global generators too, so what uses those does not repeat.
            if not start.unchecked and generators.get_global_state() == start.saved["random"]:
                unchecked = ""
        self._restore(now)
        self._check(now, count, unchecked)

    def _replay(
        self, checkpoint: Checkpoint, order_at: Callable[[int], Order], why: str = ""
    ) -> deque[int]:
        lane = self._checkpointer.lane
        self._restore(checkpoint)
        if checkpoint.boundary:
            lane.begin_epoch()
        digests: deque[int] = deque(maxlen=EVIDENCE)
        progress = ReplayProgress(
            "the dataset", self._count - checkpoint.position, why, self._reporter
        )
        for position in range(checkpoint.position, self._count):
            progress.count_batch()
            try:
                digests.append(self._digest(lane.fetch(order_at(position))))
            except Exception:
                digests.append(self._digest(None))
        lane.notes = None
        return digests

    def _restore_stream(
        self, starts: list[Checkpoint], now: Checkpoint, order_at: Callable[[int], Order]
    ) -> None:
        for checkpoint in starts:
            if self._replay(checkpoint, order_at) == self._digests:
                say_unchecked("the dataset", checkpoint.unchecked, self._reporter)
                return
        assert starts[-1].saved
        if generators.get_global_state() == starts[-1].saved["random"]:
            raise NotRepeatable(paragraph(messages.stream_differs(0, self._count)))
        # It draws from the generators that training draws from, so no replay can match.
        if now.saved:
            self._restore(now)
        else:
            self._reporter.say("not_repeatable", messages.stream_unverified())
