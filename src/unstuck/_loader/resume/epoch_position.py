"""How far an epoch has been delivered, kept so that it can be written out at any batch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from unstuck._core.replay import NOT_RECORDED, Mark, Marks
from unstuck._ipc import frames
from unstuck._loader.request import Ticket
from unstuck._loader.resume.stored_form import Own

REACH = 24  # batches of a lane that a shortcut may have to recompute


def mark_to_data(mark: Mark | None, with_state: bool = True) -> dict[str, Any] | None:
    if mark is None:
        return None
    saved = mark.saved if with_state else None
    if saved:
        saved = {**saved, "own": {name: Own(state) for name, state in saved["own"].items()}}
        if mark.unchecked != NOT_RECORDED:
            saved["unchecked"] = mark.unchecked
    kept = {name: getattr(mark, name) for name in ("whole", "core", "boundary", "position")}
    return {**kept, "saved": saved}


def mark_from_data(data: dict[str, Any]) -> Mark:
    saved, unchecked = data["saved"], ""
    if saved:
        saved = {**saved, "own": {name: own.state for name, own in saved["own"].items()}}
        unchecked = saved.pop("unchecked", "" if saved["own"] else NOT_RECORDED)
    return Mark(**{**data, "saved": saved}, unchecked=unchecked, unchecked_core=unchecked)


@dataclass
class LaneBookmark:
    first: int = 0  # the position in the lane's history at which this epoch begins
    length: int = 0
    ended: bool = False
    digests: deque[int] = field(default_factory=lambda: deque(maxlen=REACH))
    marks: Marks = field(default_factory=Marks)

    def note(self, ticket: Ticket) -> None:
        if ticket.position < 0 or (self.ended and ticket.kind == frames.FETCH):
            return
        if ticket.kind == frames.NEW_EPOCH:
            self.first, self.marks = ticket.position, Marks()
            self.digests.clear()
        self.length, self.ended = ticket.position + 1, ticket.outcome == frames.END
        self.digests.append(ticket.digest)
        if ticket.notes and "mark" in ticket.notes:
            self.marks.add(ticket.notes["mark"])

    def needs_only_recent_history(self) -> bool:
        start = self.marks.shortcut(self.length)
        is_proven = bool(start and start.saved and start.saved["complete"] and not start.unchecked)
        return is_proven and start is not None and self.length - start.position <= REACH

    def to_data(self) -> dict[str, Any]:
        kept = {}
        for last in list(self.marks.recent)[-1:]:
            kept[last.position] = mark_to_data(last, with_state=False)
            for mark in filter(None, [self.marks.boundary, self.marks.shortcut(self.length)]):
                unchecked = mark.unchecked or last.unchecked  # the last is stored without it
                kept[mark.position] = mark_to_data(replace(mark, unchecked=unchecked))
        marks = [kept[position] for position in sorted(kept)]
        return {**vars(self), "digests": tuple(self.digests), "marks": marks}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> LaneBookmark:
        bookmark = cls(data["first"], data["length"], data["ended"])
        bookmark.digests += data["digests"]
        for mark in data["marks"]:
            bookmark.marks.add(mark_from_data(mark))
        return bookmark


@dataclass
class Bookmark:
    """It outlives its iterator, so that a state can be taken after a `break`."""

    base_seed: int
    shared_seed: int | None
    epoch: int  # of these workers
    start: dict[str, Any]  # what makes the sampler yield this epoch's indices
    lanes: list[LaneBookmark]
    count: int = 0  # batches delivered
    next_lane: int = 0
    finished: bool = False
    skips: int = 0
    dropped: dict[int, tuple[tuple[int, ...], bool]] = field(default_factory=dict)
    # For each recent batch: the sampler's position after it, and a checksum of all indices so far.
    cursors: deque[dict[str, Any]] = field(default_factory=deque)
    drawn: tuple[int, int] = (0, 0)  # the same count and checksum, for what has been ordered
    inline: Callable[[], dict[str, Any]] | None = None  # the dataset's state, if it runs here

    def note(self, ticket: Ticket) -> None:
        if self.lanes:
            self.lanes[ticket.lane].note(ticket)
            self.next_lane = (ticket.lane + 1) % len(self.lanes)
        if ticket.kind == frames.FETCH and ticket.outcome != frames.END:
            self.count += 1
            if ticket.order.dropped or ticket.order.singly:
                self.dropped[ticket.number] = tuple(ticket.order.dropped), ticket.order.singly
            if ticket.cursor:
                self.cursors.append(ticket.cursor)
                if len(self.cursors) > REACH * len(self.lanes) + 2:
                    self.cursors.popleft()

    def to_data(self) -> dict[str, Any]:
        return {
            **vars(self),
            "lanes": [lane.to_data() for lane in self.lanes],
            "cursors": [self.cursors[0], self.cursors[-1]] if self.cursors else [],
            "inline": self.inline and self.inline(),
        }
