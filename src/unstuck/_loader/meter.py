"""Measures where a loader's time goes."""

from __future__ import annotations

import heapq
import os
import time
from collections import Counter, defaultdict, deque
from typing import Any

from unstuck import _settings as settings
from unstuck._core import account, advice, sizing
from unstuck._ipc import slot
from unstuck._ipc.samples import Table
from unstuck._loader import conditions
from unstuck._loader.options import Options
from unstuck._loader.stats import Stats
from unstuck._loader.worker.lane import SLOWEST_KEPT
from unstuck._os import limits
from unstuck._os.node import cores_of_rank
from unstuck._report.hot_lines import Samples
from unstuck._report.trace import Track

_TIMES = ("read_ns", "collate_ns", "send_ns", "task")
_WORK = ("reading", "collating", "transfer")
_clock = time.perf_counter


def _cpu_times() -> list[float]:
    """This process's, without and with the time that it has queued for a core."""
    return [time.process_time(), limits.cpu_demand(os.getpid())]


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
        self._next_weighing = self._returned = 0.0
        self.epochs = self.whole_epochs = 0
        self.length: int | None = None  # of an epoch, in batches
        self.timed = defaultdict[str, float](float)  # the parts of the wait that the loop sees
        self.wait_began = 0.0
        self.paid_once = 0.0  # the part of the latest start-up that will not come again
        self.tables: dict[int, Table] = {}  # by the id of each sampled worker's fields
        self.track: Track | None = None
        self._outside = 0.0  # the wait that is no part of `waiting`
        self._loop_began = self._overlap = 0.0  # `looping` begins before iter() has returned.
        self._recent: deque[tuple[float, float]] = deque(maxlen=256)  # of `timed`: when, how much
        self._blamed_at = self._restart_before = self._set_up = 0.0
        self._batches_before = self._longest_epoch = 0
        self._samples, self._is_profiled = Samples(), False
        self._cpu = [0.0, 0.0]  # of the main process during epochs, as _cpu_times() gives it
        self._cpu_before: list[float] = []
        self._choices: dict[str, Any] = {}
        self._largest_list = "", 0
        self._for_workers: dict[str, Any] = {}

    def __reduce__(self) -> Any:
        return Meter, ()  # A copy of a loader starts afresh.

    def begin_epoch(
        self, loader: Any, options: Options, context: Any, on_engine: bool = True
    ) -> float:
        """Returns the time."""
        self.end_epoch()
        self._choices = conditions.choices(loader, options, context, not self.epochs)
        if not on_engine:  # The advice may name only arguments that torch's loader has.
            self._choices |= {"can_use_threads": False, "can_reuse": False}
        self._for_workers = conditions.for_workers(loader)
        if options.profile and loader.num_workers and not (self.epochs or options.threads):
            self._largest_list = conditions.largest_list(loader.dataset)
        trace = options.reporter.trace
        if not (trace and self.track and self.track.is_of_this_process()):
            self.track = (
                trace.track(f"loop over {type(loader.dataset).__name__}") if trace else None
            )
        self.epochs += 1
        self._is_profiled, self._batches_before = options.profile, self.batches
        self._restart_before, self.paid_once, self._set_up = self._restarts(), 0.0, 0.0
        return _clock()

    def begin_loop(self, now: float) -> None:
        self._loop_began = now
        self._cpu_before = _cpu_times() if self._is_profiled else []

    def end_epoch(self) -> None:
        self._longest_epoch = max(self._longest_epoch, self.batches - self._batches_before)
        self._cpu, self._cpu_before = self._main_cpu(), []

    def _main_cpu(self) -> list[float]:
        if not (before := self._cpu_before):
            return self._cpu
        return [sum_ + b - a for sum_, a, b in zip(self._cpu, before, _cpu_times(), strict=True)]

    def _restarts(self) -> float:
        return self.timed["start_up"] + self.timed["pause"]

    def add_wait(self, began: float, part: str | None = None) -> None:
        """Count a wait that gave no batch. What is not yet accounted for goes to `part`."""
        self._returned = now = _clock()
        self._outside += now - began
        self._overlap += now - self._loop_began if self._loop_began > began else 0.0
        if part:
            known = sum(seconds for at, seconds in self._recent if at > began)
            self.book(part, max(0.0, now - began - known), began, now)

    def blame(self, part: str) -> None:
        """The current wait has been for this, since it began or was last blamed on something."""
        now, began = _clock(), max(self.wait_began, self._blamed_at)
        self._blamed_at = now
        self._set_up += (now - began) * (part == "start_up")
        self.book(part, now - began, began, now)

    def book(self, part: str, seconds: float, began: float, now: float) -> None:
        """Put so much of the wait between two moments down to `part`."""
        self.timed[part] += seconds
        self._recent.append((now, seconds))
        if self.track:
            self.track.write(self.track.span(part.replace("_", "-"), began, now))

    def add_draw(self, seconds: float) -> None:
        self.timed["sampler"] += seconds
        if seconds > 1e-4:
            self._recent.append((_clock(), seconds))

    def trace_step(self, last: float, began: float, now: float, **facts: int) -> None:
        assert self.track
        wait = self.track.span("wait", began, now, **facts)
        self.track.write(self.track.span("step", max(last, self._returned), began), wait)

    def retire(self, fields: slot.Fields) -> None:
        if (table := self.tables.pop(id(fields), None)) is not None:
            self._samples.add(table)
        self._retired = [
            sum_ + getattr(fields, at) for sum_, at in zip(self._retired, _TIMES, strict=True)
        ]
        self._busy += self._busy_now(fields)
        self.running = {name: run for name, run in self.running.items() if run[1] is not fields}

    def _busy_now(self, only: slot.Fields | None = None) -> Counter[str]:
        runs = [(n, f) for n, (_, f) in list(self.running.items()) if only is None or f is only]
        return Counter({name: f.read_ns + f.collate_ns + f.send_ns for name, f in runs})

    def _totals(self) -> list[int]:
        running = [fields for _, fields in list(self.running.values())]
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
        for name, (pid, _) in list(self.running.items()):  # Any thread may call stats().
            if memory := pid and limits.private_memory(pid):
                self._memory[name] = memory

    def stats(self) -> Stats:
        # Reading the workers' pages takes milliseconds, and a dashboard may ask at every step.
        if (began := _clock()) >= self._next_weighing:
            self.measure_memory()
            self._next_weighing = began + 100 * (_clock() - began) * bool(self._memory)
        *times, requests = self._totals()
        reading, collating, sending = (total / 1e9 for total in times)
        samples, waited = self._samples.plus(list(self.tables.values())), self.waited()
        work = dict(zip(_WORK, (reading, collating, sending), strict=True))
        sampled = {part: samples.seconds[part] for part in _WORK}
        receiving = max(0.0, self.unpacking - self.timed["pinning"])
        # Only the samples see a batch that has not ended.
        weights = sampled if sum(sampled.values()) > 1.5 * sum(work.values()) + 0.1 else work
        parts = account.divide(waited, self.timed | {"transfer": receiving}, weights)
        # Lines explain what the workers did, and not the unpickling or a process's imports.
        explained = parts | {"transfer": max(0.0, parts["transfer"] - receiving)}
        explained["start_up"] = min(parts["start_up"], samples.seconds["start_up"])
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
            elapsed=max(waited, self.looping + self._outside - self._overlap),
            account=parts,
            lines=samples.hottest({part: s / (waited or 1.0) for part, s in explained.items()}),
            is_profiled=self._is_profiled,
            epochs=self.epochs,
            open_epochs=self.epochs - self.whole_epochs,
            largest_list=self._largest_list,
            for_workers=self._for_workers,
            conditions=self._conditions(samples, work, requests) if self.batches else {},
        )

    def waited(self) -> float:
        return self.waiting + self._outside

    def _conditions(
        self, samples: Samples, work: dict[str, float], requests: int
    ) -> dict[str, Any]:
        """What only we know of the advice's `Epoch`."""
        longest = max(self._longest_epoch, self.batches - self._batches_before)
        batches = (self.epochs == 1 and self.length) or longest
        scale, known = batches / self.batches, dict(self._choices)
        # Workers have also read what a break left undelivered, and what a replay repeated.
        per_work = batches / max(self.batches, requests - self.workers * self.epochs)
        restart = max(0.0, self._restarts() - self._restart_before - self.paid_once)
        room, memory = limits.memory_room().available, max(self._memory.values(), default=1)
        cores = cores_of_rank()
        most = min(settings.worker_count(max(8, 4 * int(cores))), 32)
        known |= {
            "batches": batches,
            "cores": cores,
            "most_workers": sizing.processes_that_fit(most, self.workers, room // 2, memory),
            "start_up": restart if known.pop("restarts") else 0.0,
            "imports": max(0.0, restart - self._set_up),
            "receiving": self.unpacking * scale,
            "work": (work["reading"] + work["collating"]) * per_work,
        }
        known["work_cpu"] = seconds = sum(work.values()) * per_work
        if self._is_profiled and seconds and sum(samples.seconds.values()):
            share, (main, demand) = samples.blocked_share(), self._main_cpu()
            usage = advice.Usage(
                *(seconds, samples.cpu * per_work, share),
                *(main * scale, demand * scale, self.looping * scale, cores),
            )
            cpu, blocked, loop_cpu = advice.split_usage(usage, self.workers, known["on_threads"])
            known["work"] = min(known["work"], cpu * known["work"] / seconds + blocked)
            known |= {"work_cpu": cpu, "loop_cpu": loop_cpu, "blocked": blocked}
        return known
