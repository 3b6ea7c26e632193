"""Draws map's items. Each is fixed, and digested for a resume file, before the next is drawn."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from unstuck._ipc.frozen import FLAT, Freezer
from unstuck._map.resume.matching import Resume


class Input:
    def __init__(self, items: Iterable[Any], freezer: Freezer | None) -> None:
        """Without a `freezer` the workers are threads, which get the items themselves."""
        self._iterator = iter(items)
        # Drawing from these runs no code that could change an item.
        self.sequence: Sequence[Any] | None = None
        if isinstance(items, (list, tuple, range)) and type(items) in (list, tuple, range):
            self.sequence = items
        self._freezer = freezer if self.sequence is None else None
        self.resume: Resume | None = None
        self._drawn = 0

    def read(self, count: int, items: list[Any]) -> None:
        """Fills `items`, which keeps what was read if the input raises."""
        drawing, first = itertools.islice(self._iterator, count), self._drawn
        resume, freezer, keep, flat = self.resume, self._freezer, items.append, FLAT
        if type(self.sequence) is range or not (resume or freezer):
            items += drawing
        else:
            for item in drawing:
                if type(item) in flat:
                    keep(item)
                    continue
                if resume:
                    resume.note(first + len(items), item)
                keep(freezer.freeze(item) if freezer else item)
        self._drawn = first + len(items)
