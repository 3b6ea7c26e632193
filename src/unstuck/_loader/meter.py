"""Measures where a loader's time goes."""

from __future__ import annotations

import heapq
from collections import Counter
from typing import Any

from unstuck._ipc import slot
from unstuck._loader.stats import Stats
from unstuck._loader.worker.lane import SLOWEST_KEPT
from unstuck._os import limits

_TIMES = ("read_ns", "collate_ns", "send_ns", "task")


class Meter:
    """Each loader has one meter, which adds up all its epochs."""

    def __init__(self) -> None:
        self.batches = 0
        self.looping = self.waiting = self.unpacking = 0.0
        self.workers = 0
        self.could_read_ahead = False
        self.first_waits = 0.0
        self.running: dict[str, tuple[int, slot.Fields]] = {}
        self._retired = [0] * len(_TIMES)
        self._busy: Counter[str] = Counter()  # nanoseconds, by worker, of those that have retired
        self._slowest: dict[str, float] = {}
        self._memory: dict[str, int] = {}

    def __reduce__(self) -> Any:
        return Meter, ()  # A copy of a loader starts afresh.

    def retire(self, fields: slot.Fields) -> None:
        self._retired = [
            sum_ + getattr(fields, at) for sum_, at in zip(self._retired, _TIMES, strict=True)
        ]
        self._busy += self._busy_now(fields)
        self.running = {name: run for name, run in self.running.items() if run[1] is not fields}

    def _busy_now(self, only: slot.Fields | None = None) -> Counter[str]:
        runs = [(name, f) for name, (_, f) in self.running.items() if only is None or f is only]
        return Counter({name: f.read_ns + f.collate_ns + f.send_ns for name, f in runs})

    def _totals(self) -> list[int]:
        running = [fields for _, fields in self.running.values()]
        pairs = zip(self._retired, _TIMES, strict=True)
        return [sum_ + sum(getattr(fields, at) for fields in running) for sum_, at in pairs]

    def work(self) -> tuple[float, int]:
        """The seconds of reading and collating, and the batches that they gave."""
        reading, collating, _, batches = self._totals()
        return (reading + collating) / 1e9, batches

    def seconds_per_batch(self) -> float:
        seconds, batches = self.work()
        return seconds / max(1, batches)

    def note_slow(self, seconds: float, index: str) -> None:
        self._slowest[index] = max(seconds, self._slowest.get(index, 0.0))
        kept = heapq.nlargest(SLOWEST_KEPT, self._slowest.items(), key=lambda pair: pair[1])
        self._slowest = dict(kept)

    def has_measured_memory(self) -> bool:
        return bool(self._memory)

    def measure_memory(self) -> None:
        for name, (pid, _) in self.running.items():
            if memory := pid and limits.private_memory(pid):
                self._memory[name] = memory

    def stats(self) -> Stats:
        self.measure_memory()
        reading, collating, sending, _ = (total / 1e9 for total in self._totals())
        return Stats(
            batches=self.batches,
            seconds=self.looping,
            waiting=self.waiting,
            reading=reading,
            collating=collating,
            transfer=sending + self.unpacking,
            slowest=list(self._slowest.items()),
            memory=dict(self._memory),
            workers=self.workers,
            cores=limits.usable_cores(),
            busiest=max((self._busy + self._busy_now()).values(), default=0) / 1e9,
            first_waits=self.first_waits,
            could_read_ahead=self.could_read_ahead,
        )
