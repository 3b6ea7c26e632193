"""Rebuilds, from a position, the logs of the lanes of an epoch that is resumed."""

from __future__ import annotations

from unstuck._loader.backends.processes import ProcessLanes
from unstuck._loader.backends.request_log import RequestLog
from unstuck._loader.config import Order
from unstuck._loader.request import BatchRequest, Lanes
from unstuck._loader.resume.epoch_position import EpochPosition, LanePosition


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
