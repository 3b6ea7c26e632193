"""Rebuilds, from a bookmark, the histories of the lanes of an epoch that is resumed."""

from __future__ import annotations

from unstuck._ipc import frames
from unstuck._loader.backends.processes import ProcessLanes
from unstuck._loader.backends.request_log import History
from unstuck._loader.config import Order
from unstuck._loader.request import Lanes, Ticket
from unstuck._loader.resume.epoch_position import Bookmark, LaneBookmark


class Histories:
    """Gives each lane the history that the usual recovery then replays."""

    def __init__(self, lanes: Lanes, bookmark: Bookmark, passed: int) -> None:
        """The first `passed` batches of the epoch will not be added."""
        assert isinstance(lanes, ProcessLanes)
        self._lanes, self._saved = lanes, bookmark.lanes
        for track, lane in zip(lanes.tracks, bookmark.lanes, strict=True):
            skipped = len(range(track.number, passed, len(bookmark.lanes)))
            begins_epoch = bookmark.epoch > 0
            track.history.close()
            track.history = History(lane.first + (skipped and skipped + begins_epoch))
            track.marks = LaneBookmark.from_data(lane.to_data()).marks
            track.ended = lane.ended
            if begins_epoch and not skipped:
                self.add(track.number, Ticket(frames.NEW_EPOCH, 0, 0, Order(bookmark.shared_seed)))

    def add(self, number: int, ticket: Ticket) -> None:
        history, lane = self._lanes.tracks[number].history, self._saved[number]
        self._lanes.pack(ticket)
        from_end = lane.length - history.length
        digest = lane.digests[-from_end] if 0 < from_end <= len(lane.digests) else None
        history.add((ticket.kind, ticket.flags, ticket.body, digest))

    def add_streams(self, order: Order, persistent: bool) -> None:
        for track, lane in zip(self._lanes.tracks, self._saved, strict=True):
            if lane.ended and not persistent:  # it will not be asked again
                track.marks = LaneBookmark().marks
                continue
            while track.history.length < lane.length:
                self.add(track.number, Ticket(frames.FETCH, 0, 0, order))
