"""How to bring a lane back to where it was, and when to stop trying.

A lane's history is the list of requests that it has answered. Replaying all of it in a fresh
process is exact whenever the dataset repeats itself. Starting from a checkpoint is a shortcut,
which counts only if the recomputed batches, and then the lane's visible state, equal the recorded
ones. Where some state could not be seen, even that is no proof, so the whole replay comes first.
"""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

EVIDENCE = 4  # batches that a shortcut must recompute
NOT_RECORDED = "?"  # for what an early release's checkpoint left unchecked


@dataclass
class Checkpoint:
    """A lane's state between two requests."""

    whole: int  # a fingerprint of all that has moved since the lane began
    core: int  # the same without the contents of containers, where leaks and caches lie
    saved: dict[str, Any] | None  # enough to start from, if the lane can start here
    boundary: bool = False  # between epochs
    position: int = 0  # requests answered before it
    unchecked: str = ""  # names the first state that `whole` cannot vouch for, if there is any
    unchecked_core: str = ""


@dataclass(frozen=True)
class Plan:
    start: Checkpoint | None  # None for the lane's beginning
    check: Checkpoint | None = None
    exact: bool = True  # False: a last resort, which goes on whatever it finds
    unchecked: str = ""  # why passing its checks would not prove it exact

    @property
    def position(self) -> int:
        return self.start.position if self.start else 0


@dataclass
class Checkpoints:
    recent: deque[Checkpoint] = field(default_factory=lambda: deque(maxlen=2 * EVIDENCE))
    boundary: Checkpoint | None = None

    def add(self, checkpoint: Checkpoint) -> None:
        self.recent.append(checkpoint)
        if checkpoint.boundary:
            self.boundary = checkpoint

    def shortcut(self, length: int, evidence: int = EVIDENCE) -> Checkpoint | None:
        """The latest one that leaves enough to recompute, and a later one to compare with."""
        earlier = list(self.recent)[-2::-1]
        return next((m for m in earlier if m.saved and length - m.position >= evidence), None)

    def plans(
        self, length: int, oldest: int, iterable: bool, lenient: bool = False, urgent: bool = False
    ) -> list[Plan]:
        """Best first. The history from `oldest` to `length` is still to be had.

        With `lenient`, containers may differ. With `urgent`, a whole replay would take too long.
        """
        latest = self.shortcut(length, 2 if lenient else EVIDENCE)
        starts = {m.position: m for m in (self.boundary, latest) if m and m.position >= oldest}
        plans = []
        for _, start in sorted(starts.items(), reverse=True):
            ends = start, self.recent[-1]
            reasons = (
                checkpoint.unchecked_core if lenient else checkpoint.unchecked
                for checkpoint in ends
            )
            plans.append(Plan(*ends, unchecked=next(filter(None, reasons), "")))
        if oldest == 0:
            plans.append(Plan(None))
        if not (urgent or lenient):
            plans.sort(key=lambda plan: bool(plan.unchecked))
        if not iterable:
            latest = next((m for m in reversed(self.recent) if m.saved), None)
            plans.append(Plan(latest, exact=False))
        return plans


class DeathCounts:
    """Bounds the retries: for each place where a worker dies, and for deaths with no progress."""

    _SPREAD = 8  # deaths in different places are bad luck for longer than those in one

    def __init__(self, retries: int) -> None:
        self._retries = retries
        self._counts: Counter[object] = Counter()

    def strike(self, place: object) -> int:
        """How many times a worker has now died there."""
        self._counts[place] += 1
        return self._counts[place]

    def is_out(self, place: object) -> bool:
        most_in_all = self._retries * self._SPREAD
        return self._counts[place] > self._retries or self._counts.total() > most_in_all

    def forgive(self) -> None:
        if self._counts:
            self._counts.clear()
