"""Records what training has done to the global generators between a dataset's batches."""

from __future__ import annotations

from collections import deque
from typing import Any

from unstuck._inspect import generators

WINDOW = 256  # batches

States = dict[str, bytes]


class RandomLog:
    """With no workers both draw from the same generators, so a replay needs this record."""

    def __init__(self) -> None:
        self._last: States = {}
        self._entries: deque[tuple[int, States]] = deque()  # a batch, and the states before it
        self._first: States = {}
        self._drawn: set[str] = set()  # by the dataset
        self._lost: dict[str, int] = {}  # for each generator, the last batch that has no entry

    def before(self, position: int) -> None:
        changed = self._changes()
        if not position:
            self._first = changed
        elif changed:
            self._entries.append((position, changed))
        if len(self._entries) > WINDOW:
            dropped, states = self._entries.popleft()
            self._lost |= dict.fromkeys(states, dropped)

    def after(self) -> None:
        self._drawn.update(self._changes())

    def _changes(self) -> States:
        last, self._last = self._last, generators.get_global_state()
        return {name: state for name, state in self._last.items() if state != last.get(name)}

    @property
    def is_shared(self) -> bool:
        return any(not self._drawn.isdisjoint(states) for _, states in self._entries)

    def reaches(self, position: int) -> bool:
        return all(self._lost.get(name, -1) < position for name in self._drawn)

    def to_data(self, position: int) -> dict[str, Any]:
        """What a replay from that position needs."""
        lost, entries = dict(self._lost), dict[int, States]()
        for at, states in self._entries:
            needed = self._of_drawn(states) if at >= position else {}
            lost |= dict.fromkeys(states.keys() - needed.keys(), at)
            entries |= {at: needed} if needed else {}
        ends = {"first": self._of_drawn(self._first), "last": self._of_drawn(self._last)}
        return {**ends, "entries": entries, "lost": lost}

    def _of_drawn(self, states: States) -> States:
        return {name: states[name] for name in sorted(self._drawn & states.keys())}

    def load(self, data: dict[str, Any]) -> None:
        self._first, self._last, self._lost = data["first"], data["last"], dict(data["lost"])
        self._entries, self._drawn = deque(data["entries"].items()), set(data["last"])

    def forget(self, position: int) -> None:
        """Nothing is known of the batches before that one."""
        self._lost = dict.fromkeys(generators.global_generators(), position - 1)

    def states(self) -> dict[int, States]:
        """For each batch, what to set before it is read again."""
        return {0: self._first, **dict(self._entries)}
