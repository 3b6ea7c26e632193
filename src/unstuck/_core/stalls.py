"""The one policy for stalls of workers, jobs and ranks: when to look, to tell and to end."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Literal

Fate = Literal[
    "advances",
    "rests",  # It waits on purpose.
    "open",  # It may be at work.
    "stuck",  # It is seen to do nothing but wait.
    "dead",  # It can never go on.
]

LEAST_LIMIT = 300.0
_LIMIT_PER_PAUSE = 3.0
_LONGEST_GAP = 1800.0
_LOOK_SECONDS = 1.0
_EARLY_LOOKS = (4.0, 20.0)  # These find a dead end long before the limit, or ahead of a signal.
_LIMITS_PER_TIMER = 4  # A sleep that ends later than so many limits from now is not waited out.
_REST_PER_LOOK = 300  # Looks that are not needed get one part in so many of the time.


class Stall:
    """How long something has made no progress.

    Without `notice_after`, the limit is learnt from its pauses. `is_exact` says that its mark shows
    all progress, as a worker's slot does; otherwise only looks can tell, and two have to agree.
    """

    def __init__(
        self, notice_after: float | None, exit_after: float | None = None, *, is_exact: bool = True
    ) -> None:
        self._notice_after, self._exit_after = notice_after, exit_after or math.inf
        self._is_exact = is_exact
        # A longer gap between two calls means that this process was busy or suspended, so the
        # excess is not counted.
        self._longest_step = 2.0 if is_exact else 15.0
        self._mark: object = None
        self._now = self._free_at = self.longest_pause = 0.0
        self.start_over()

    def start_over(self) -> None:
        self.seconds = 0.0
        self.waited = 0.0  # without any sign of work either
        self.due = self.limit
        self.is_told = False
        self._spared_until = 0.0
        self._looks: list[float] = []  # when each began

    @property
    def limit(self) -> float:
        return self._notice_after or max(LEAST_LIMIT, _LIMIT_PER_PAUSE * self.longest_pause)

    @property
    def shortest_limit(self) -> float:
        return min(self.limit, self._exit_after)

    @property
    def is_due(self) -> bool:
        return self.seconds >= self.due

    @property
    def _may_end(self) -> bool:
        return self.waited >= self._exit_after and self.seconds >= self._spared_until

    def see(self, now: float, mark: object, stirs: bool = False) -> bool:
        """Return whether there was progress: `mark` has changed, or is None as no work is due."""
        step = min(now - self._now, self._longest_step)
        moved = mark is None or mark != self._mark
        self._mark, self._now = mark, now
        if moved:
            self.longest_pause = max(self.longest_pause, self.seconds)
            self.start_over()
        else:
            self.seconds += step
            self.waited = 0.0 if stirs else self.waited + step
        return moved

    def wants_look_at(self, moments: Iterable[float]) -> bool:
        """Whether one of these times has come since the last look."""
        return any(max(self._looks, default=0.0) < moment <= self.seconds for moment in moments)

    def wants_look(self) -> bool:
        seconds, last = self.seconds, max(self._looks, default=0.0)
        if self._is_exact:
            return seconds >= max(self.due - _LOOK_SECONDS, self.due / 3)
        limit, is_free = self.shortest_limit, self._now >= self._free_at
        if self.is_due or self._may_end:
            # A notice compares two looks that lie well apart. One that did not lead to it waits.
            since = self._looks[:1] if last < self.due <= seconds else self._looks[-1:]
            return all(seconds - began >= limit / 3 for began in since)
        # The look that is due will be compared with this one. A user's limit is kept on time.
        is_users = self._notice_after is not None or limit < self.limit
        if not self._looks and seconds >= limit / 2 and (is_free or is_users):
            return True
        is_early = self.wants_look_at(_EARLY_LOOKS)
        is_unusual = seconds > 1.5 * self.longest_pause
        return (is_early and (is_free or is_unusual)) or (is_free and seconds >= 2 * last > 0)

    def look(self) -> None:
        """Note that a look begins."""
        self._looks = [*self._looks[:1], self.seconds]

    def decide(
        self, fate: Fate, cost: float = 0.0, timers: Iterable[float] = ()
    ) -> Literal["tell", "end"] | None:
        """What to do after a look, which has taken `cost` seconds of CPU time.

        `timers` are the seconds until each sleeping thread of the job wakes by itself.
        """
        self._free_at = self._now + cost * _REST_PER_LOOK
        if fate == "rests":
            self.start_over()
        if fate not in ("stuck", "dead"):
            self.waited = 0.0
        # One look cannot tell a slow step from a stall, unless it proves a dead end.
        is_sure = self._is_exact or fate == "dead" or (len(self._looks) > 1 and fate != "advances")
        if is_sure and self._may_end:
            # A sleeper may be about to release the others, so each gets one turn before the end.
            soon = [left for left in timers if left <= _LIMITS_PER_TIMER * self._exit_after]
            if fate == "dead" or self._spared_until or not soon:
                return "end"
            self._spared_until = self.seconds + max(soon) + _LOOK_SECONDS
        if (is_sure and self.is_due) or (fate == "dead" and not self.is_told):
            self.noticed()
            return "tell"
        return None

    def noticed(self) -> None:
        """Put off the next notice. The gaps double, up to a limit."""
        self.is_told = True
        self.due = self.seconds + max(self.limit, min(self.seconds, _LONGEST_GAP))
