"""Names a worker whose memory climbs towards the limit, before the kernel kills it."""

from __future__ import annotations

import time
from collections.abc import Sequence

from unstuck._core import sizing
from unstuck._os import limits
from unstuck._report.output import Reporter
from unstuck._supervisor import messages
from unstuck._supervisor.worker import Worker


class MemoryWatch:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._readings: dict[int, list[sizing.Reading]] = {}
        self._next = time.monotonic() + 0.5
        self._told = False

    def look(self, now: float, group: Sequence[Worker]) -> None:
        if now < self._next or self._told:
            return
        room, readings = limits.memory_room(), {}
        if sizing.is_low(room.available, room.limit):
            for worker in group:
                private = worker.ready and limits.private_memory(worker.pid)
                if private:
                    reading = sizing.Reading(now, private, limits.resident_memory(worker.pid) or 0)
                    readings[worker.pid] = [*self._readings.get(worker.pid, [])[-20:], reading]
        self._readings = readings
        if found := sizing.find_climb(readings, room.available):
            pid, climb = found
            name = next(worker.name for worker in group if worker.pid == pid)
            lines = messages.climbing(name, pid, climb, room)
            self._reporter.say("memory", lines, pid=pid, available=room.available, **vars(climb))
            self._told = True
        # Reading a large process's pages is slow; keep it to a few hundredths of the time.
        self._next = now + max(0.25 if readings else 0.5, 30 * (time.monotonic() - now))
