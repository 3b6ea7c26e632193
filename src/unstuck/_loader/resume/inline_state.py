"""Saves and restores a dataset that runs in the user's own process (`num_workers=0`)."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from unstuck._core.replay import DIFFERS, EVIDENCE, Checkpoint, Checkpoints
from unstuck._inspect import generators
from unstuck._ipc.packer import Packer, Peer
from unstuck._loader import restore_messages as messages
from unstuck._loader.backends.replays import ReplayProgress
from unstuck._loader.config import Order
from unstuck._loader.resume import doubts
from unstuck._loader.resume.epoch_position import REACH, checkpoint_from_data, checkpoint_to_data
from unstuck._loader.resume.random_log import WINDOW, RandomLog
from unstuck._loader.worker.checkpoints import Checkpointer
from unstuck._loader.worker.lane import Lane
from unstuck._loader.worker.looks import walk_lane
from unstuck._report.output import paragraph
from unstuck.errors import NotRepeatable

Orders = Callable[[int], Order]  # by the number of the batch


class _DigestPacker(Packer):
    def reducer_override(self, thing: Any) -> Any:
        # torch would share a device's memory, under a handle that differs in each run.
        if issubclass(type(thing), torch.Tensor) and not thing.is_cpu:
            return tuple, ((thing.detach().cpu(),),)
        return super().reducer_override(thing)


class InlineState:
    """One for each loader: here the dataset's state carries over from one epoch to the next.

    A saved epoch holds the checkpoint of the moment, and earlier ones to replay from.
    """

    def __init__(self, lane: Lane, judge: doubts.Judge) -> None:
        lane.is_inline = True
        self.checkpointer, self.judge = Checkpointer(lane, walk_lane(lane)), judge
        self._packer = _DigestPacker(Peer(), copy_tensors=True)
        self._digests: deque[int] = deque(maxlen=EVIDENCE)
        self._has_read = self._is_first_epoch = False
        self._why = ""  # what makes a replay long
        self._latest: Checkpoint | None = None
        self._reset(0)

    def _reset(self, count: int) -> None:
        self._checkpoints, self.random_log = Checkpoints(), RandomLog()
        self._count = self._saved_at = count
        self._digests.clear()

    def begin(self, lane: Lane) -> None:
        """Call before the lane begins its epoch."""
        lane.is_inline, self.checkpointer.lane = True, lane
        self._reset(0)
        self._is_first_epoch, first = not self._has_read, self._take(boundary=True)
        # A new dataset is in this very state, whatever it hides.
        self._checkpoints.add(replace(first, unchecked="") if self._is_first_epoch else first)

    def before_batch(self, lane: Lane, count: int) -> None:
        if lane is not self.checkpointer.lane:  # Another iterator has begun an epoch since.
            self.checkpointer.lane = lane
            self._reset(count)
            self._checkpoints.add(replace(self._take(True), position=0, unchecked=messages.PEEKED))
        self.random_log.before(self._count)

    def note(self, batch: Any) -> None:
        self.random_log.after()
        self._count, self._has_read = self._count + 1, True
        self._digests.append(self.digest(batch))
        is_old = self._count - self._checkpoints.recent[-1].position >= WINDOW // 2
        if self.checkpointer.is_due() or (is_old and self.random_log.is_shared):
            self._checkpoints.add(self._take())

    def _take(self, boundary: bool = False) -> Checkpoint:
        self._latest = self.checkpointer.take(boundary)
        self._latest.position = self._count
        return self._latest

    def digest(self, batch: Any) -> int:
        with contextlib.suppress(Exception):
            # With no workers, a batch does not have to be picklable.
            return hash(tuple(self._packer.pack(batch).digests(sampled=False)))
        return 0

    def outlook(self, length: int | None) -> str:
        """What may keep a state of this run from being loaded."""
        latest = self._latest
        if latest and not latest.saved and self.random_log.is_shared:
            return messages.SHARED_GENERATOR
        share = latest.position / length if latest and length and self._is_first_epoch else 1
        return doubts.between_epochs(latest, share)

    def to_data(self, is_over: bool) -> dict[str, Any]:
        if is_over:
            end = self._take(boundary=True)
            doubt = "" if end.stands_alone else end.unchecked or end.unsaved
            return {"end": self._to_compare(end), "doubt": doubt}
        # accelerate asks for the state at every batch, and a look at a large dataset takes long.
        is_frequent, self._saved_at = self._count == self._saved_at + 1 > 1, self._count
        first, recent = self._checkpoints.boundary, self._recent(self._count)
        assert first
        can_wait = recent or first.unchecked or (first.stands_alone and self.random_log.reaches(0))
        now = None if is_frequent and can_wait and self.checkpointer.is_resting else self._take()
        recent = self._recent(self._count - EVIDENCE) if now else recent
        # Where a later one will do, the first is not worth a long record of random states.
        is_cheap = not (recent and self.random_log.is_shared and self._count > REACH)
        uses_first = not first.unchecked and self.random_log.reaches(0) and is_cheap
        is_proven = recent or uses_first or (now and now.stands_alone)
        since = 0 if uses_first else recent.position if recent else self._count
        return {
            "first": checkpoint_to_data(first),
            "uses_first": uses_first,
            "recent": checkpoint_to_data(recent),
            "now": now and self._to_compare(now),
            "random": self.random_log.to_data(since),
            "digests": tuple(self._digests),
            "doubt": "" if is_proven else first.unchecked or messages.SHARED_GENERATOR,
        }

    def _recent(self, latest: int) -> Checkpoint | None:
        usable = [
            m for m in self._checkpoints.recent if m.stands_alone and 0 < m.position <= latest
        ]
        return usable[-1] if usable and self.random_log.reaches(usable[-1].position) else None

    def _to_compare(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return {"checkpoint": checkpoint_to_data(checkpoint), "moved": self.checkpointer.moved}

    def _is_like(self, data: dict[str, Any]) -> bool:
        whole: int = data["checkpoint"]["whole"]
        return self.checkpointer.take(also=set(data["moved"])).whole == whole

    def restore_checked(self, data: dict[str, Any]) -> None:
        """Bring the dataset to the moment of the save."""
        checkpoint, self._has_read = checkpoint_from_data(data["checkpoint"]), True
        self.restore_to(checkpoint)
        if not (checkpoint.has_own_state or self._is_like(data)):
            self.judge.accept(checkpoint.unsaved or messages.STATE_DIFFERS)

    def restore_to(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.saved
        try:
            self.checkpointer.restore(checkpoint.saved)
        except Exception:
            if checkpoint.has_own_state:  # The error may be that of the user's own method.
                raise
            self.judge.accept(messages.BUILT_OTHERWISE)

    def adopt(self, lane: Lane, first: Checkpoint, count: int) -> None:
        """Take over a saved epoch, so that it can be saved again."""
        lane.is_inline, self.checkpointer.lane = True, lane
        self._reset(count)
        self._checkpoints.add(first)
        self._has_read, self._is_first_epoch = True, False

    def restore(self, lane: Lane, data: dict[str, Any], count: int, order_at: Orders) -> None:
        """Bring the lane to just after its batch `count`."""
        first, now = checkpoint_from_data(data["first"]), data["now"]
        self.adopt(lane, first, count)
        self._digests += data["digests"]
        self.random_log.load(data["random"])
        starts = [first] if data["uses_first"] else []
        if data["recent"]:
            starts.insert(0, checkpoint_from_data(data["recent"]))
            self._checkpoints.add(starts[0])
        if lane.config.iterable:
            self._restore_stream(starts, now, order_at)
            return
        last = now and checkpoint_from_data(now["checkpoint"])
        self._why = last.unchecked or last.unsaved if last else ""
        if starts and not self._repeats(starts[0], order_at):
            # A program that changes its dataset in mid-epoch leaves it in another state.
            is_explained = last and last.stands_alone and not (last.unsaved or self._is_like(now))
            self.judge.accept("" if is_explained else DIFFERS)
        if now:
            self.restore_checked(now)
        elif not starts:
            self.restore_to(first)

    def _restore_stream(self, starts: list[Checkpoint], now: Any, order_at: Orders) -> None:
        for start in starts:
            if self._repeats(start, order_at):
                if start.unsaved and not (start.stands_alone or self._is_like(now)):
                    self.judge.accept(start.unsaved)
                return
        if starts:
            raise NotRepeatable(paragraph(messages.batch_differs("the stream", self._count, True)))
        if now and now["checkpoint"]["saved"]:
            self.restore_checked(now)
        else:
            assert self._checkpoints.boundary
            self.replay(self._checkpoints.boundary, order_at, self.digest)

    def _repeats(self, start: Checkpoint, order_at: Orders) -> bool:
        found = self.replay(start, order_at, self.digest)
        return all(a == b for a, b in zip(reversed(found), reversed(self._digests), strict=False))

    def replay(
        self, start: Checkpoint, order_at: Orders, digest: Callable[[Any], int]
    ) -> list[int]:
        """Read again from there. Returns the digests of the last few batches."""
        lane, random_states, digests = self.checkpointer.lane, self.random_log.states(), []
        self.restore_to(start)
        if start.boundary:
            lane.begin_epoch()
        progress = ReplayProgress(
            "the dataset", self._count - start.position, self._why, self.judge.reporter
        )
        for position in range(start.position, self._count):
            progress.count_batch()
            generators.set_global_state(random_states.get(position, {}))
            try:
                batch = lane.fetch(order_at(position))
            except Exception:
                batch = None
            if position >= self._count - EVIDENCE:
                digests.append(digest(batch))
        lane.notes = None
        self.checkpointer.note_reading()
        return digests
