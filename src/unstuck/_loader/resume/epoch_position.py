"""How far an epoch has been delivered, to be written out at any batch and resumed from."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from unstuck._core.replay import NOT_RECORDED, Checkpoint, Checkpoints
from unstuck._loader.backends.processes import ProcessLanes
from unstuck._loader.backends.request_log import RequestLog
from unstuck._loader.config import Order
from unstuck._loader.request import BatchRequest, Lanes
from unstuck._loader.resume.stored_form import Own

REACH = 24  # batches of a lane that a shortcut may have to recompute


def checkpoint_to_data(
    checkpoint: Checkpoint | None, with_state: bool = True
) -> dict[str, Any] | None:
    if checkpoint is None:
        return None
    saved = checkpoint.saved if with_state else None
    if saved:
        saved = {**saved, "own": {name: Own(state) for name, state in saved["own"].items()}}
        if checkpoint.unchecked != NOT_RECORDED:
            saved["unchecked"] = checkpoint.unchecked
    kept = {name: getattr(checkpoint, name) for name in ("whole", "core", "boundary", "position")}
    return {**kept, "saved": saved}


def checkpoint_from_data(data: dict[str, Any]) -> Checkpoint:
    saved, unchecked = data["saved"], ""
    if saved:
        saved = {**saved, "own": {name: own.state for name, own in saved["own"].items()}}
        unchecked = saved.pop("unchecked", "" if saved["own"] else NOT_RECORDED)
    return Checkpoint(**{**data, "saved": saved}, unchecked=unchecked, unchecked_core=unchecked)


@dataclass
class LanePosition:
    first: int = 0  # the position in the lane's history at which this epoch begins
    length: int = 0
    ended: bool = False
    digests: deque[int] = field(default_factory=lambda: deque(maxlen=REACH))
    checkpoints: Checkpoints = field(default_factory=Checkpoints)

    def note(self, request: BatchRequest) -> None:
        if request.position < 0 or (self.ended and request.kind == "fetch"):
            return
        if request.kind == "new_epoch":
            self.first, self.checkpoints = request.position, Checkpoints()
            self.digests.clear()
        self.length, self.ended = request.position + 1, request.outcome == "end"
        self.digests.append(request.digest)
        if request.notes and request.notes.checkpoint:
            self.checkpoints.add(request.notes.checkpoint)

    def needs_only_recent_history(self) -> bool:
        start = self.checkpoints.shortcut(self.length)
        is_proven = bool(start and start.saved and start.saved["complete"] and not start.unchecked)
        return is_proven and start is not None and self.length - start.position <= REACH

    def to_data(self) -> dict[str, Any]:
        kept = {}
        for last in list(self.checkpoints.recent)[-1:]:
            kept[last.position] = checkpoint_to_data(last, with_state=False)
            for checkpoint in filter(
                None, [self.checkpoints.boundary, self.checkpoints.shortcut(self.length)]
            ):
                # The last checkpoint is stored without this fact, so the others carry it.
                unchecked = checkpoint.unchecked or last.unchecked
                kept[checkpoint.position] = checkpoint_to_data(
                    replace(checkpoint, unchecked=unchecked)
                )
        checkpoints = [kept[position] for position in sorted(kept)]
        counts = {"first": self.first, "length": self.length, "ended": self.ended}
        return {**counts, "digests": tuple(self.digests), "marks": checkpoints}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> LanePosition:
        position = cls(data["first"], data["length"], data["ended"])
        position.digests += data["digests"]
        for checkpoint in data["marks"]:
            position.checkpoints.add(checkpoint_from_data(checkpoint))
        return position


@dataclass
class EpochPosition:
    """An epoch's progress. It outlives its iterator, so a state can be taken after a `break`."""

    base_seed: int
    shared_seed: int | None
    epoch: int  # how many epochs these workers have run before
    start: dict[str, Any]  # what makes the sampler yield this epoch's indices
    lanes: list[LanePosition]
    count: int = 0  # batches delivered
    next_lane: int = 0
    finished: bool = False
    skips: int = 0
    dropped: dict[int, tuple[tuple[int, ...], bool]] = field(default_factory=dict)
    # For each recent batch: the sampler's position after it, and a checksum of all indices so far.
    cursors: deque[dict[str, Any]] = field(default_factory=deque)
    drawn: tuple[int, int] = (0, 0)  # the same count and checksum, for what has been ordered
    inline: Callable[[], dict[str, Any]] | None = None  # the dataset's state, if it runs here

    def note(self, request: BatchRequest) -> None:
        if self.lanes:
            self.lanes[request.lane].note(request)
            self.next_lane = (request.lane + 1) % len(self.lanes)
        if request.kind == "fetch" and request.outcome != "end":
            self.count += 1
            if request.order.dropped or request.order.singly:
                self.dropped[request.number] = tuple(request.order.dropped), request.order.singly
            if request.cursor:
                self.cursors.append(request.cursor)
                if len(self.cursors) > REACH * len(self.lanes) + 2:
                    self.cursors.popleft()

    def to_data(self) -> dict[str, Any]:
        return {
            **vars(self),
            "lanes": [lane.to_data() for lane in self.lanes],
            "cursors": [self.cursors[0], self.cursors[-1]] if self.cursors else [],
            "inline": self.inline and self.inline(),
        }


class RequestLogs:
    """Gives each lane the log that the usual recovery then replays."""

    def __init__(self, lanes: Lanes, position: EpochPosition, passed: int) -> None:
        """The first `passed` batches of the epoch will not be added."""
        assert isinstance(lanes, ProcessLanes)
        self._lanes, self._saved = lanes, position.lanes
        for lane_state, lane in zip(lanes.lane_states, position.lanes, strict=True):
            skipped = len(range(lane_state.number, passed, len(position.lanes)))
            begins_epoch = position.epoch > 0
            lane_state.log.close()
            lane_state.log = RequestLog(lane.first + (skipped and skipped + begins_epoch))
            lane_state.checkpoints = LanePosition.from_data(lane.to_data()).checkpoints
            lane_state.ended = lane.ended
            if begins_epoch and not skipped:
                self.add(
                    lane_state.number,
                    BatchRequest("new_epoch", 0, 0, Order(position.shared_seed)),
                )

    def add(self, number: int, request: BatchRequest) -> None:
        log, lane = self._lanes.lane_states[number].log, self._saved[number]
        self._lanes.pack(request)
        from_end = lane.length - log.length
        digest = lane.digests[-from_end] if 0 < from_end <= len(lane.digests) else None
        log.add((request.kind, request.flags, request.body, digest))

    def add_streams(self, order: Order, persistent: bool) -> None:
        for lane_state, lane in zip(self._lanes.lane_states, self._saved, strict=True):
            # A stream that has ended is not asked again, so it needs no replay.
            if lane.ended and not persistent:
                lane_state.checkpoints = LanePosition().checkpoints
                continue
            while lane_state.log.length < lane.length:
                self.add(lane_state.number, BatchRequest("fetch", 0, 0, order))
