"""Draws map's items. Each is fixed, and digested for a resume file, before the next is drawn."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import psutil

from unstuck._ipc.frozen import FLAT, Freezer, thaw
from unstuck._map.resume.matching import Resume

# An input that cannot be indexed is read this far ahead, for a sample of the saved results.
_AHEAD_SECONDS = 2.0
_AHEAD_BYTES = 64 << 20


class Input:
    def __init__(self, items: Iterable[Any], freezer: Freezer | None) -> None:
        """Without a `freezer` the workers are threads, which get the items themselves."""
        self._iterator = iter(items)
        # Drawing from these runs no code that could change an item.
        self.sequence: Sequence[Any] | None = None
        if isinstance(items, (list, tuple, range)) and type(items) in (list, tuple, range):
            self.sequence = items
        self._freezer, self._is_shared = freezer if self.sequence is None else None, not freezer
        self.resume: Resume | None = None
        self._drawn = 0
        self._ahead: deque[Any] = deque()
        self._error: Exception | None = None  # met while reading ahead

    def read(self, count: int, items: list[Any]) -> None:
        """Fills `items`, which keeps what was read if the input raises."""
        while self._ahead and len(items) < count:
            items.append(self._ahead.popleft())
        if self._error is not None and len(items) < count:
            raise self._error
        self._draw(count - len(items), items)

    def _draw(self, count: int, items: list[Any]) -> None:
        drawing, first = itertools.islice(self._iterator, count), self._drawn - len(items)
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

    def look_ahead(self, runs: list[tuple[int, int]]) -> int:
        """Call it before the first read. Returns how many items `peek` can give."""
        if self.sequence is not None:
            return len(self.sequence)
        process, items = psutil.Process(), list[Any]()
        deadline, most = time.monotonic() + _AHEAD_SECONDS, process.memory_info().rss + _AHEAD_BYTES
        for start, count in runs:
            try:
                self._draw(max(0, start + count - len(items)), items)
            except Exception as error:
                self._error = error
                break
            is_late = time.monotonic() > deadline and len(items) >= 16
            if len(items) < start + count or is_late or process.memory_info().rss > most:
                break
        self._ahead += items
        return len(items)

    def peek(self, start: int, count: int) -> list[Any]:
        if self.sequence is None:
            return list(itertools.islice(self._ahead, start, start + count))
        items = list(self.sequence[start : start + count])
        for position, item in enumerate(items, start):
            if self.resume and type(item) not in FLAT:
                self.resume.note(position, item)
        return items

    def spare(self, item: Any) -> Any:
        """Copies an item for an extra call on a thread, which must not change the original."""
        try:
            return thaw(Freezer(shares_tensors=False).freeze(item)) if self._is_shared else item
        except Exception:
            return item
