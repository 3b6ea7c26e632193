"""Times how long a worker stays on one thing, and when that deserves a notice."""

from __future__ import annotations

_LONGEST_GAP = 1800.0
# After a longer step the watcher itself was away or suspended, which is not the worker's doing.
_LONGEST_STEP = 2.0


class Stall:
    def __init__(self, notice_after: float) -> None:
        self._notice_after = notice_after
        self._mark: object = None
        self._seen = 0.0
        self.seconds = 0.0
        self.due = notice_after

    def see(self, now: float, mark: object) -> bool:
        """`mark` changes with any progress, and is None while nothing is expected. True if so."""
        moved = mark is None or mark != self._mark
        if moved:
            self.seconds, self.due = 0.0, self._notice_after
        else:
            self.seconds += min(now - self._seen, _LONGEST_STEP)
        self._mark, self._seen = mark, now
        return moved

    def noticed(self) -> None:
        self.due = self.seconds + max(self._notice_after, min(self.seconds, _LONGEST_GAP))
