"""How far an epoch has been delivered, to be written out at any batch and resumed from."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from unstuck._core.replay import Checkpoint, Checkpoints
from unstuck._loader import protocol
from unstuck._loader.backends.processes import ProcessLanes
from unstuck._loader.backends.request_log import RequestLog
from unstuck._loader.config import Order
from unstuck._loader.request import BatchRequest, Lanes

REACH = 24  # batches of a lane that a shortcut may have to recompute


# These are keys of the stored form too.
_STORED = ("whole", "core", "boundary", "position", "unchecked", "is_complete", "unsaved")
_EPOCH = (
    *("base_seed", "shared_seed", "epoch", "start", "count"),
    *("next_lane", "finished", "skips", "dropped", "drawn"),
)


@dataclass
class Own:
    """What a user's state_dict() returned. It stays outside our bytes, for torch.load to judge."""

    state: Any


def checkpoint_to_data(
    checkpoint: Checkpoint | None, with_state: bool = True
) -> dict[str, Any] | None:
    if checkpoint is None:
        return None
    saved = checkpoint.saved if with_state else None
    if saved:
        saved = {**saved, "own": {name: Own(state) for name, state in saved["own"].items()}}
    return {name: getattr(checkpoint, name) for name in _STORED} | {"saved": saved}


def checkpoint_from_data(data: dict[str, Any]) -> Checkpoint:
    if saved := data["saved"]:
        saved = {**saved, "own": {name: own.state for name, own in saved["own"].items()}}
    stored = {name: data[name] for name in _STORED}
    return Checkpoint(**stored, saved=saved, unchecked_core=data["unchecked"])


@dataclass
class LanePosition:
    first: int = 0  # the position in the lane's history at which this epoch begins
    length: int = 0
    ended: bool = False
    sampled_until: int = 0  # The digests before this position are those of format 1.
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
        return bool(start and start.stands_alone and self.length - start.position <= REACH)

    def doubt(self) -> str:
        """Why no plan can prove that it has come back. No replay reaches earlier epochs."""
        if self.checkpoints.plans(self.length, self.first):
            return ""
        plans = self.checkpoints.plans(self.length, self.first, exact=False)
        return plans[-1].unchecked if plans else ""

    def to_data(self) -> dict[str, Any]:
        checkpoints = self.checkpoints
        kept = {m.position: checkpoint_to_data(m, False) for m in list(checkpoints.recent)[-1:]}
        for start in filter(None, [checkpoints.boundary, checkpoints.shortcut(self.length)]):
            kept[start.position] = checkpoint_to_data(start)
        return {
            "first": self.first,
            "length": self.length,
            "ended": self.ended,
            "sampled_until": self.sampled_until,
            "digests": tuple(self.digests),
            "marks": [kept[position] for position in sorted(kept)],
            "generators": checkpoints.first_generators,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> LanePosition:
        position = cls(data["first"], data["length"], data["ended"], data["sampled_until"])
        position.digests += data["digests"]
        position.checkpoints.first_generators = data["generators"]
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
            **{name: getattr(self, name) for name in _EPOCH},
            "lanes": [lane.to_data() for lane in self.lanes],
            "cursors": [self.cursors[0], self.cursors[-1]] if self.cursors else [],
            "inline": None,  # The loader adds the dataset's state, if that runs in its process.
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
        flags = request.flags | protocol.SAMPLED * (log.length < lane.sampled_until)
        log.add((request.kind, flags, request.body, digest))

    def add_streams(self, order: Order, persistent: bool) -> None:
        for lane_state, lane in zip(self._lanes.lane_states, self._saved, strict=True):
            # A stream that has ended is not asked again, so it needs no replay.
            if lane.ended and not persistent:
                lane_state.checkpoints = LanePosition().checkpoints
                continue
            while lane_state.log.length < lane.length:
                self.add(lane_state.number, BatchRequest("fetch", 0, 0, order))
