"""Names a process whose memory grows towards the limit, before the kernel kills it."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from unstuck._core import sizing
from unstuck._os import limits, threads
from unstuck._report.output import Reporter
from unstuck._supervisor import messages
from unstuck._supervisor.worker import Worker

_FASTEST_GROWTH = 8e9  # bytes a second; the next look at the memory comes before that could fill it
_SHORTEST_PAUSE = 0.02
_NEWS_AFTER = 600.0  # seconds
# The time of the latest notice and the room then, over all epochs, loaders and pools.
_told = -math.inf, 0


class MemoryWatch:
    def __init__(self, reporter: Reporter, doing: Callable[[Worker], str]) -> None:
        self._reporter, self._doing = reporter, doing
        self._readings: dict[int, list[sizing.Reading]] = {}
        self._next = time.monotonic() + 0.5
        self._quiet_until = 0.0
        self._thread: threading.Thread | None = None
        # An Event would deadlock if a garbage collection inside its wait() closed the loader.
        self._open = threading.Lock()
        self._open.acquire()

    def start(self, workers: Callable[[], Sequence[Worker]]) -> None:
        """Where the kill would take this process too, watch even while the program is busy."""
        if limits.dies_with_its_workers():
            thread = threading.Thread(None, self._run, "unstuck-memory", (workers,), daemon=True)
            with contextlib.suppress(RuntimeError):
                threads.start(thread)
                self._thread = thread

    def close(self) -> None:
        """Wait for the thread, or the program's next fork could warn of it."""
        with contextlib.suppress(RuntimeError):  # It is closed already, or this is that thread.
            self._open.release()
            if self._thread:
                self._thread.join(1.0)

    def _run(self, workers: Callable[[], Sequence[Worker]]) -> None:
        pause, before = _SHORTEST_PAUSE, 0
        while not self._open.acquire(timeout=pause):
            room = limits.memory_room()
            before = before or room.available
            is_due = time.monotonic() >= self._next and sizing.is_low(room.available, room.limit)
            if is_due or room.available < 0.75 * before:
                before = room.available
                self._read(workers(), room)
            pause = min(max(room.available / _FASTEST_GROWTH, _SHORTEST_PAUSE), 0.5)

    def look(self, now: float, group: Sequence[Worker]) -> None:
        if now < self._next or self._thread:
            return
        room = limits.memory_room()
        self._read(group if sizing.is_low(room.available, room.limit) else (), room)

    def _read(self, group: Sequence[Worker], room: limits.MemoryRoom) -> None:
        now, began, new = time.monotonic(), time.thread_time(), {}
        workers = {worker.pid: worker for worker in group if worker.has_started()}
        for pid in workers:
            if resident := limits.resident_memory(pid):
                # Where private memory is unknown, the growth of the resident shows a leak as well.
                new[pid] = sizing.Reading(now, limits.private_memory(pid) or resident, resident)
        if room.effect is limits.Effect.KILLS_ALL and (own := limits.own_memory()):
            new[os.getpid()] = sizing.Reading(now, own, own)
        self._readings = {p: sizing.with_reading(self._readings.get(p, []), new[p]) for p in new}
        # Reading a large process's pages is slow; keep it to a few hundredths of the time.
        self._next = now + max(0.25 if workers else 0.5, 30 * (time.thread_time() - began))
        # An earlier epoch or another loader may have said as much, and the job has lived.
        is_news = now > _told[0] + _NEWS_AFTER or room.available < _told[1] / 2
        if is_news and now >= self._quiet_until and sizing.is_low(room.available, room.limit):
            self._judge(now, workers, room)

    def _judge(self, now: float, workers: dict[int, Worker], room: limits.MemoryRoom) -> None:
        global _told
        # A program that loads its model or data grows as a leak does, so it is suspected later.
        is_nearly_full = sizing.is_nearly_full(room.available, room.limit)
        readings = {p: r for p, r in self._readings.items() if p in workers or is_nearly_full}
        is_fatal = room.effect is limits.Effect.KILLS_ALL
        has_risen = any(series[-1].time == now for series in readings.values())
        if not (found := has_risen and sizing.find_climb(readings, room.available, is_fatal)):
            return
        (pid, climb), doing = found, ""
        name = workers[pid].name if pid in workers else messages.MAIN_PROCESS
        if pid in workers:
            with contextlib.suppress(Exception):  # The group's thread may be moving on meanwhile.
                doing = self._doing(workers[pid])
        _told = now, room.available
        # If the job outlives this forecast, a later climb is news again.
        self._quiet_until = now + 60 + 2 * climb.seconds_left if is_fatal else math.inf
        facts: Any = vars(climb) | {"worker": name, "pid": pid, "available": room.available}
        lines = messages.climbing(name, pid, doing, climb, room)
        self._reporter.say("memory", lines, doing=doing, **facts)
