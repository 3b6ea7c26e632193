"""Tells a worker, cheaply enough to ask after every task, that it has outgrown `max_memory`."""

from __future__ import annotations

import os
import time

from unstuck._os import limits


class MemoryCap:
    """Counts what the process alone costs: not the pages that it shares with its parent."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._resident = 0
        self._next_glance = self._next_count = 0.0

    def excess(self) -> int | None:
        """Its memory, if that is over the limit."""
        now = time.monotonic()
        if now < self._next_glance:
            return None
        self._next_glance = now + 0.001
        resident = limits.resident_memory(os.getpid()) or 0
        grown = resident - self._resident > self._limit / 50
        if resident <= self._limit or not (grown or now >= self._next_count):
            return None
        private = limits.private_memory(os.getpid()) or resident
        self._resident, self._next_count = resident, now + 100 * (time.monotonic() - now)
        return private if private > self._limit else None
