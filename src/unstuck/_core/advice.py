"""Predicts a loader's epoch under other settings, and picks the next step.

An epoch lasts as long as the slowest of three things: the loop by itself, the busiest worker, and
all the CPU time spread over the cores. Starting and ending workers comes on top.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

SMALLEST_GAIN = 0.1  # of an epoch's time. Less than this is lost in the noise.
_GOOD_ENOUGH = 2 / 3  # of the best gain: a smaller change that comes so near is preferred
_MOST_THREADS = 64
_SMALLEST_COPIES = 100e6  # bytes
_HAND_OVER, _INLINE = 50e-6, 10e-6  # about what a batch costs the loop, with workers and without
_COLD_CACHES = 150e-6  # about the most that a batch costs more in a worker that has just woken
# Work that moves into processes also pays for sending, for copied pages and for shared caches.
_IN_PROCESSES = 1.3

Kind = Literal[
    "persistent_workers", "reuse_workers", "read_ahead", "num_workers", "threads", "processes"
]


@dataclass(frozen=True)
class Epoch:
    """A loader's average epoch. Times are in seconds."""

    batches: float
    step: float  # the loop outside the loader
    flow: float  # its wait for batches, once the workers run
    drawing: float  # of which, in the sampler
    receiving: float  # and unpickling and pinning
    start_up: float  # starting the latest workers and ending them, if each epoch does that
    imports: float  # the part of that which reused workers would skip
    work: float  # reading and collating, summed over the workers, without their queue for a core
    work_cpu: float  # the CPU time of that, and of sending
    blocked: float  # their time off the CPU, other than in the queue for it
    loop_cpu: float  # the CPU time of the main process, apart from such work
    busiest: float
    workers: int
    cores: float
    slowest: float = 0.0  # item
    on_threads: bool = False
    most_workers: int = 0  # the processes that fit
    new_worker: float = 0.0  # a guess at the start of one, for a loader that has none
    needs_workers: bool = False
    can_resize: bool = True
    can_persist: bool = False
    can_reuse: bool = False
    can_read_ahead: bool = False
    can_use_threads: bool = False

    @property
    def seconds(self) -> float:
        return self.step + self.flow + self.start_up


class Step(NamedTuple):
    kind: Kind
    seconds: float  # that an epoch would take
    workers: int = 0


def next_step(epoch: Epoch) -> Step | None:
    """None if no setting would gain enough to be worth a try."""
    steps = [s for s in _steps(epoch) if s.seconds <= epoch.seconds * (1 - SMALLEST_GAIN)]
    best = max((epoch.seconds - step.seconds for step in steps), default=0.0)
    return next((s for s in steps if epoch.seconds - s.seconds >= best * _GOOD_ENOUGH), None)


def _steps(epoch: Epoch) -> Iterator[Step]:
    """The changes that disturb a program least come first."""
    e = epoch
    if e.can_reuse:
        yield Step("reuse_workers", e.seconds - e.imports)
    if e.can_persist:
        yield Step("persistent_workers", e.step + e.flow)
    if e.can_read_ahead:
        yield Step("read_ahead", _running(e, e.busiest, e.workers) + e.start_up)
    if not e.can_resize:
        return
    if not e.on_threads:
        counts = range(e.needs_workers, max(1, e.workers, e.most_workers) + 1)
        yield _best("num_workers", counts, lambda n: _on_processes(e, n))
    # Threads run at once only while they wait, as far as we can know.
    if e.on_threads or (e.can_use_threads and e.blocked > e.work_cpu):
        kind: Kind = "num_workers" if e.on_threads else "threads"
        yield _best(kind, range(1, _MOST_THREADS + 1), lambda n: _on_threads(e, n))
    if e.on_threads:
        counts = range(1, max(1, e.most_workers) + 1)
        yield _best("processes", counts, lambda n: _on_processes(e, n))


def _best(kind: Kind, counts: range, predict: Callable[[int], float]) -> Step:
    """The fewest workers that come within a tenth of the shortest time."""
    times = {count: predict(count) for count in counts}
    limit = min(times.values()) * 1.1
    return next(Step(kind, seconds, count) for count, seconds in times.items() if seconds <= limit)


def _running(e: Epoch, busiest: float, workers: int, cores: float | None = None) -> float:
    """An epoch whose workers have started."""
    loop = e.step + e.drawing + e.receiving + _HAND_OVER * e.batches
    # The loop waits for the first batch, or for the slowest once it has used up those before it.
    lead = min(loop, 2 * workers * loop / e.batches)
    longest_wait = max((e.work_cpu + e.blocked) / e.batches, min(e.slowest, e.flow) - lead)
    cpu = (e.work_cpu + e.loop_cpu) / (cores or e.cores)
    return max(loop + longest_wait, busiest + loop / e.batches * min(workers, e.batches), cpu)


def _busiest(e: Epoch, workers: int, blocked: float) -> float:
    per_batch = (e.work_cpu + blocked) / e.batches
    # Batches come in order, so uneven ones keep workers idle. More workers do not cure that.
    even = _running(e, per_batch * math.ceil(e.batches / max(1, e.workers)), e.workers)
    is_held_up = e.workers > 1 and not e.on_threads and e.flow > e.step * SMALLEST_GAIN
    unevenness = max(1.0, (e.step + e.flow) / even) if is_held_up else 1.0
    return per_batch * math.ceil(e.batches / workers) * unevenness


def _blocked_alone(e: Epoch) -> float:
    """A thread that waits for the GIL looks blocked, and could be so for all the others' work."""
    if not e.on_threads or e.work_cpu < (e.step + e.flow) / 2:
        return e.blocked
    return max(0.0, e.blocked - (e.workers - 1) * e.work_cpu)


def _on_processes(e: Epoch, workers: int) -> float:
    is_measured = e.workers and not e.on_threads
    if workers == e.workers and not e.on_threads:
        return e.seconds
    if not workers:
        cold = min(e.work / 2, _COLD_CACHES * e.batches)
        return e.step + e.drawing + e.work - cold + _INLINE * e.batches
    # Workers start side by side, as far as there are cores.
    rounds = max(1.0, workers / e.cores)
    one = e.start_up / max(1.0, e.workers / e.cores) if is_measured else e.new_worker
    blocked = _blocked_alone(e)
    if not is_measured:
        e = replace(e, work_cpu=e.work_cpu * _IN_PROCESSES, loop_cpu=e.loop_cpu * _IN_PROCESSES)
    running = _running(e, _busiest(e, workers, blocked), workers)
    if is_measured and workers < e.workers:  # Fewer start sooner, and that is all that they gain.
        running = max(running, e.step + e.flow)
    elif is_measured and e.workers >= e.cores and e.blocked < e.work_cpu / 4:
        running = max(running, e.step + e.flow)  # The cores are taken.
    return running + one * rounds


def _on_threads(e: Epoch, workers: int) -> float:
    if e.on_threads and (workers <= e.workers or _blocked_alone(e) < e.work_cpu / 4):
        return e.seconds
    at_once = (e.work_cpu + e.loop_cpu) / e.seconds if e.on_threads else 1.0
    return _running(e, _busiest(e, workers, e.blocked), workers, max(1.0, at_once))


class Usage(NamedTuple):
    work: float  # the workers' working time
    workers_cpu: float  # if they are processes
    blocked_share: float | None  # of `work`
    main_cpu: float
    main_runnable: float  # that, and its time in the queue for a core
    seconds: float  # the epoch's length
    cores: float


def split_usage(usage: Usage, workers: int, on_threads: bool) -> tuple[float, float, float]:
    """An Epoch's `work_cpu`, `blocked` and `loop_cpu`."""
    u = usage
    cpu = u.workers_cpu if workers and not on_threads else min(u.work, u.main_cpu)
    blocked = max(0.0, u.work - cpu) if u.blocked_share is None else u.work * u.blocked_share
    runnable = u.work - blocked
    if not workers:
        return runnable, blocked, max(0.0, u.main_runnable - runnable)
    if on_threads:
        # Threads that take turns at the GIL use one core. What they lack of it went to others.
        slowdown = max(1.0, min(runnable, u.seconds) / u.main_cpu) if u.main_cpu else 1.0
        cpu = min(cpu, runnable)
        return cpu * slowdown, blocked, (u.main_cpu - cpu) * slowdown
    # Where our own processes cannot explain their queueing, other programs make the cores slower.
    crowding = max(1.0, (runnable + u.main_runnable) / u.seconds / u.cores) if u.seconds else 1.0
    slowdown = runnable / crowding / cpu if runnable > 1.5 * crowding * cpu > 0 else 1.0
    return cpu * slowdown, blocked, u.main_cpu * slowdown


def copied_bytes(rows: int, memory: list[int]) -> int:
    """What workers would no longer copy if `rows` bytes of objects were shared; 0 if little."""
    copied = sum(min(rows, own) for own in memory)
    return copied if copied >= _SMALLEST_COPIES else 0


@dataclass(frozen=True)
class PoolRun:
    seconds: float  # from the first task's start to the last one's end
    busy: float  # summed over the workers
    cpu: float
    blocked: float
    longest: float  # task
    tail: float  # the workers' idle time after their last tasks
    tasks: int
    workers: int
    cores: int


class PoolStep(NamedTuple):
    kind: Literal["smaller_chunks", "more_workers"]
    seconds: float
    workers: int = 0


def next_pool_step(run: PoolRun) -> PoolStep | None:
    steps = []
    on_cores = run.cpu / run.cores
    if run.tail > run.seconds * run.workers * SMALLEST_GAIN:
        even = max(run.seconds - run.tail / run.workers, on_cores)
        steps.append(PoolStep("smaller_chunks", even))
    if run.busy > run.seconds * run.workers / 2:
        work = run.cpu + run.blocked
        # So many would keep every core busy.
        wanted = min(run.tasks, 4 * max(run.workers, run.cores), round(work / max(on_cores, 1e-9)))
        if wanted > run.workers:
            rounds = math.ceil(run.tasks / wanted)
            unfed = max(0.0, run.seconds - (run.busy + run.tail) / run.workers)  # That stays.
            seconds = max(work / run.tasks * rounds, on_cores, run.longest) + unfed
            steps.append(PoolStep("more_workers", seconds, wanted))
    gains = [step for step in steps if step.seconds <= run.seconds * (1 - SMALLEST_GAIN)]
    return min(gains, key=lambda step: step.seconds, default=None)
