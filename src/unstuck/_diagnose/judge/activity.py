"""What a series of a process's samples shows: CPU use, starvation and proof of deadlock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from unstuck._diagnose.snapshot import ProcessSample, ThreadSample

PROOF_SECONDS = 2.0
_BUSY_CORES = 0.25
_QUIET_CORES = 0.06  # Under Wine, being read costs a process a few percent.
_CROWDED_SHARE = 0.2  # five runnable threads to a core
_THROTTLED_SHARE = 0.5
_SWAP_FAULTS_PER_SECOND = 20

Starvation = Literal["stopped", "frozen", "throttled", "swapping", "crowded"]


@dataclass(frozen=True)
class Activity:
    seconds: float = 0.0
    cores: float = 0.0  # CPU time over wall time
    demand: float = 0.0  # the mean number of threads that wanted a core
    starvation: Starvation | None = None
    quota: float | None = None
    threads: tuple[int, ...] = ()  # the main thread first
    thread_cores: Mapping[int, float] = field(default_factory=dict)
    wakeups: Mapping[int, int] = field(default_factory=dict)  # of threads that slept at the start
    running: Mapping[int, float] = field(default_factory=dict)  # the share of the samples
    wakers: tuple[str, ...] = ()
    forked: bool = False
    read: int = 0
    written: int = 0

    @property
    def busy(self) -> bool:
        return self.cores >= _BUSY_CORES or self.demand >= 0.6

    def computes(self, thread: int) -> bool:
        """Whether the thread has a real part in making the process busy."""
        part = self.thread_cores.get(thread, 0.0) > max(
            self.cores / (4 * len(self.threads) or 1), 0.03
        )
        return self.busy and (part or self.running.get(thread, 0.0) >= 0.5)

    @property
    def quiet(self) -> bool:
        return self.cores < _QUIET_CORES

    @property
    def share(self) -> float:
        """How much it got of the CPU time that it asked for."""
        return min(1.0, self.cores / self.demand) if self.demand else 1.0


def summarise(samples: Sequence[ProcessSample]) -> Activity:
    if not samples:
        return Activity()
    first, last = samples[0], samples[-1]
    seconds = last.time - first.time
    per_second = 1 / seconds if seconds > 0 else 0.0
    history: dict[int, list[ThreadSample]] = defaultdict(list)
    for sample in samples:
        for thread in sample.threads:
            history[thread.id].append(thread)
    living = {thread.id: history[thread.id] for thread in last.threads}
    cores = (last.cpu - first.cpu) * per_second
    demand = sum(t.state == "running" for sample in samples for t in sample.threads) / len(samples)
    return Activity(
        seconds=seconds,
        cores=cores,
        demand=demand,
        starvation=_starvation(samples, cores, demand),
        quota=last.quota,
        threads=tuple(living),
        thread_cores={i: (seen[-1].cpu - seen[0].cpu) * per_second for i, seen in living.items()},
        wakeups={
            i: seen[-1].wakeups - seen[0].wakeups
            for i, seen in living.items()
            if len(seen) == len(samples) and seen[0].wakeups is not None and seen[-1].wakeups
        },
        running={
            i: sum(t.state == "running" for t in seen) / len(seen) for i, seen in living.items()
        },
        wakers=last.wakers,
        forked=last.forked,
        read=last.read - first.read,
        written=last.written - first.written,
    )


def proves_deadlock(samples: Sequence[ProcessSample]) -> bool:
    """Whether nothing but Ctrl-C or a kill can ever wake the process.

    One sample is not proof: threads are read one after another, so healthy ones that hand a
    lock back and forth can each be caught asleep. Unchanged switch counts rule that out.
    """
    if not samples or not _all_on_untimed_locks(last := samples[-1]):
        return False
    for sample in reversed(samples):
        if sample.threads != last.threads or sample.wakers or sample.frozen:
            return False
        if last.time - sample.time >= PROOF_SECONDS:
            return True
    return False


def signal_is_harmless(samples: Sequence[ProcessSample]) -> bool:
    """Whether a handled signal would leave the main thread, which receives it, undisturbed."""
    mains = [thread for sample in samples for thread in sample.threads[:1]]
    if mains and all(thread.state == "unknown" for thread in mains):
        # Without thread states, only a main thread that never leaves the CPU is known not to wait.
        return len(samples[-1].threads) == 1 and summarise(samples).cores > 0.95
    return bool(mains) and all(
        thread.state == "running" or (thread.wait is not None and thread.wait.resumes)
        for thread in mains
    )


def _all_on_untimed_locks(sample: ProcessSample) -> bool:
    return bool(sample.threads) and all(
        thread.state == "sleeping"
        and thread.wakeups is not None
        and thread.wait is not None
        and thread.wait.kind == "lock"
        and thread.wait.timed is False
        for thread in sample.threads
    )


def _starvation(samples: Sequence[ProcessSample], cores: float, demand: float) -> Starvation | None:
    first, last = samples[0], samples[-1]
    if last.frozen:
        return "frozen"
    # Two samples are needed, because a profiler stops its target for an instant.
    if {thread.state for sample in samples[-2:] for thread in sample.threads[:1]} == {"stopped"}:
        return "stopped"
    seconds = last.time - first.time
    if seconds < 0.5:
        return None
    on_disk = sum(any(t.wait and t.wait.kind == "disk" for t in s.threads) for s in samples)
    faults = (last.major_faults - first.major_faults) / seconds
    if last.swapped and faults >= _SWAP_FAULTS_PER_SECOND and on_disk >= len(samples) / 3:
        return "swapping"
    if demand < 0.7:
        return None
    if last.throttled - first.throttled >= 2 * seconds and cores < demand * _THROTTLED_SHARE:
        return "throttled"
    return "crowded" if cores < demand * _CROWDED_SHARE else None
