"""Measures how long a worker has made no progress, and when that deserves a notice."""

from __future__ import annotations

_LONGEST_GAP = 1800.0
# A longer gap between two calls means that this process was busy or suspended, so the excess is not
# counted against the worker.
_LONGEST_STEP = 2.0


class Stall:
    def __init__(self, notice_after: float) -> None:
        self._notice_after = notice_after
        self._mark: object = None
        self._seen = 0.0
        self.seconds = 0.0
        self.due = notice_after

    def see(self, now: float, mark: object) -> bool:
        """Return whether there was progress: `mark` has changed, or is None as no work is due."""
        moved = mark is None or mark != self._mark
        if moved:
            self.seconds, self.due = 0.0, self._notice_after
        else:
            self.seconds += min(now - self._seen, _LONGEST_STEP)
        self._mark, self._seen = mark, now
        return moved

    def noticed(self) -> None:
        """Put off the next notice. The gaps double, up to a limit."""
        self.due = self.seconds + max(self._notice_after, min(self.seconds, _LONGEST_GAP))
