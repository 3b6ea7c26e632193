"""Measures where the time of a pool or a map goes, and words it."""

from __future__ import annotations

import time
from collections.abc import Sequence

from unstuck._core import advice
from unstuck._ipc.samples import PARTS, Table
from unstuck._os import limits
from unstuck._report import hot_lines
from unstuck._report.output import Reporter
from unstuck._report.text import duration, plural
from unstuck._settings import MOST_WORKERS


class PoolMeter:
    """`unit` names what a worker is given: a task or a chunk."""

    def __init__(self, reporter: Reporter, unit: str, are_threads: bool = False) -> None:
        self._reporter, self._unit, self._are_threads = reporter, unit, are_threads
        self._began, self._cpu_before = time.perf_counter(), time.process_time()
        self._samples = hot_lines.Samples()
        self._tables: dict[object, Table] = {}
        self._last: dict[object, float] = {}  # when each worker last answered
        self._tasks = self._deaths = 0
        self._busy = self._longest = self._start_up = self._ended = 0.0
        self._first = float("inf")

    def add_worker(self, worker: object, table: Table) -> None:
        self._tables[worker] = table

    def note_ready(self, at: float | None = None) -> None:
        self._start_up = self._start_up or (at or time.perf_counter()) - self._began

    def add(
        self,
        worker: object,
        count: int,
        seconds: float,
        longest: float,
        span: tuple[float, float] | None = None,
    ) -> None:
        """`span` is when the first of these tasks began and the last ended, if that was earlier."""
        if len(self._last) > 2 * MOST_WORKERS:  # A pool may replace its workers for ever.
            del self._last[next(iter(self._last))]
        now = time.perf_counter()
        began, self._last[worker] = span or (now - seconds, now)
        self._first, self._ended = min(self._first, began), max(self._ended, self._last[worker])
        self._tasks += count
        self._busy, self._longest = self._busy + seconds, max(self._longest, longest)

    def retire(self, worker: object, has_died: bool) -> None:
        self._samples.add(self._tables.pop(worker))
        self._deaths += has_died

    def report(self, workers: int, is_cut_short: bool, more: Sequence[str] = ()) -> None:
        samples, tasks = self._samples.plus(list(self._tables.values())), self._tasks
        sampled = sum(samples.seconds[part] for part in PARTS[1:])
        if not (tasks or sampled):
            return
        now = time.perf_counter()
        first = min(self._first, self._began + self._start_up) if is_cut_short else self._first
        seconds = max(1e-9, (now if is_cut_short or not tasks else self._ended) - min(first, now))
        # Only the samples see a task that has not ended.
        busy = min(max(self._busy, sampled * is_cut_short), seconds * workers)
        cpu = time.process_time() - self._cpu_before if self._are_threads else samples.cpu
        share, latest = samples.blocked_share(), sorted(self._last.values())[-workers:]
        tail = sum(self._ended - at for at in latest) + (workers - len(latest)) * seconds
        run = advice.PoolRun(
            *(
                seconds,
                busy,
                min(cpu, busy),
                max(0.0, busy - cpu) if share is None else busy * share,
            ),
            *(self._longest, 0.0 if is_cut_short else tail, tasks, workers),
            1 if self._are_threads else limits.usable_cores(),
        )
        total = sum(samples.seconds.values()) or 1.0
        lines = samples.hottest({part: each / total for part, each in samples.seconds.items()})
        step = advice.next_pool_step(run) if tasks else None
        headline, *details = self._account(run)
        help_ = self._advice(run, step), *more
        text = [headline, *hot_lines.shown(lines, "the work"), *details, *help_]
        facts = {
            "expected_gain": 1 - step.seconds / seconds if step else 0.0,
            "start_up": self._start_up,
            "hot_lines": [vars(line) for line in lines],
        }
        self._reporter.say("stats", text, shown=True, **vars(run) | facts)

    def _account(self, run: advice.PoolRun) -> list[str]:
        room, unit, deaths = run.seconds * run.workers, self._unit, self._deaths
        idle = max(0.0, 1 - run.busy / room)
        return [
            f"{self._reporter.job}: {plural(run.tasks, unit)} in {duration(run.seconds)} on"
            f" {plural(run.workers, 'worker')}, idle {idle:.0%} of the time",
            f"idle at the end {min(idle, run.tail / room):.0%}, in between"
            f" {max(0.0, idle - run.tail / room):.0%}"
            + f"; start-up took {duration(self._start_up)}" * bool(self._start_up)
            + f"; {plural(deaths, 'worker')} died" * bool(deaths),
            f"the longest {unit} took {duration(run.longest)}, the average"
            f" {duration(self._busy / max(1, run.tasks))}" * bool(run.tasks),
        ]

    def _advice(self, run: advice.PoolRun, step: advice.PoolStep | None) -> str:
        if not run.tasks:
            return ""
        if step:
            gain = (
                f"it should take {1 - step.seconds / run.seconds:.0%} less time,"
                f" {duration(step.seconds)} instead of {duration(run.seconds)}"
            )
            if step.kind == "more_workers":
                return f"help: try {step.workers} workers: {gain}"
            smaller = "items" if self._unit == "chunk" else "tasks (a lower chunksize)"
            return f"help: the work is uneven. If it can be cut into smaller {smaller}, {gain}"
        if run.busy > run.seconds * run.workers / 2:
            return "help: the workers are busy: make the work itself cheaper"
        if self._busy / run.tasks < 0.001 and self._unit == "task":
            return "help: tasks are too small to keep the workers busy: send them in chunks"
        return "help: the workers mostly wait for work, so they are not your bottleneck"
