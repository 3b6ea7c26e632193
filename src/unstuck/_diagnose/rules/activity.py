"""Samples of a process, and what a series of them shows: CPU use, waits and proof of deadlock."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

PROOF_SECONDS = 2.0
_BUSY_CORES = 0.25
_QUIET_CORES = 0.06  # Under Wine, being read costs a process a few percent.
_CROWDED_SHARE = 0.2  # five runnable threads to a core
_THROTTLED_SHARE = 0.5
_SWAP_FAULTS_PER_SECOND = 20

Starvation = Literal["stopped", "frozen", "throttled", "swapping", "crowded"]
WaitKind = Literal[
    "lock",  # a lock that only a thread of the same process can release
    "shared lock",
    "file lock",
    "sleep",
    "signal",
    "child",
    "pipe",
    "socket",
    "listener",
    "terminal",
    "file",
    "device",
    "disk",
    "events",  # several descriptors at once
]
ThreadState = Literal["running", "sleeping", "stopped", "unknown"]


@dataclass(frozen=True)
class Wait:
    kind: WaitKind
    target: str = ""  # a path, an address, a pid or "pipe:[inode]"
    writing: bool = False
    timed: bool | None = None  # None where the system does not say
    resumes: bool = False  # a signal with a handler does not cut it short
    timeout: float | None = field(default=None, compare=False)  # seconds, at least
    descriptor: int = -1
    ends: tuple[tuple[int, bool], ...] = ()  # each polled descriptor, and whether for writing
    address: int = 0  # of a lock
    inode: int = 0  # of the memory that holds a shared lock
    caller: int = 0  # the address of the native code that made the call
    stack: int = 0  # the top of the native stack
    libraries: tuple[str, ...] = ()  # the native ones between Python and the call, innermost first
    function: str = ""  # in the first of those
    peers: tuple[int, ...] = ()  # the processes at the other end, or that hold the file's lock
    unowned: bool = False  # a connection that was never accepted, or a lock file with no holder
    guessed: bool = False  # read from the source line, not from the system


@dataclass(frozen=True)
class ThreadSample:
    id: int
    state: ThreadState
    cpu: float = 0.0  # seconds so far
    wakeups: int | None = None  # voluntary context switches so far
    preemptions: int | None = None  # involuntary ones, so that any run makes samples differ
    wait: Wait | None = None
    written: int = 0  # bytes so far


@dataclass(frozen=True)
class ProcessSample:
    time: float
    cpu: float
    threads: tuple[ThreadSample, ...]  # the main thread first
    wakers: tuple[str, ...] = ()  # timers and handled signals that could end an untimed wait
    forked: bool = False  # a copy of its parent that has started no new program
    frozen: bool = False
    major_faults: int = 0
    swapped: int = 0  # bytes
    throttled: int = 0  # periods in which its cgroups ran out of quota
    quota: float | None = None  # cores
    read: int = 0  # bytes
    written: int = 0

    def slept_since(self, earlier: ProcessSample | None) -> bool:
        """Whether no thread has run in between, so that its memory cannot have changed."""
        asleep = all(t.state == "sleeping" and t.wakeups is not None for t in self.threads)
        return asleep and earlier is not None and earlier.threads == self.threads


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
    waits: Mapping[int, Wait] = field(default_factory=dict)  # each thread's usual wait
    running: Mapping[int, float] = field(default_factory=dict)  # the share of the samples
    waking: frozenset[int] = frozenset()  # the threads that woke in both halves of the time
    writing: frozenset[int] = frozenset()  # those that wrote in both halves
    totals: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # wake-ups, bytes written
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
        waits={i: wait for i, seen in living.items() if (wait := _usual_wait(seen))},
        running={
            i: sum(t.state == "running" for t in seen) / len(seen) for i, seen in living.items()
        },
        waking=frozenset(i for i, seen in living.items() if _rises([t.wakeups or 0 for t in seen])),
        writing=frozenset(i for i, seen in living.items() if _rises([t.written for t in seen])),
        totals={thread.id: (thread.wakeups or 0, thread.written) for thread in last.threads},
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
    mains = [sample.threads[0] for sample in samples]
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


def _rises(counts: Sequence[int]) -> bool:
    return counts[0] < counts[len(counts) // 2] < counts[-1]


def _usual_wait(seen: Sequence[ThreadSample]) -> Wait | None:
    waits = [thread.wait for thread in seen if thread.wait]
    if not waits:
        return None
    usual, _ = Counter(wait.kind for wait in reversed(waits)).most_common(1)[0]
    return next(wait for wait in reversed(waits) if wait.kind == usual)


def _starvation(samples: Sequence[ProcessSample], cores: float, demand: float) -> Starvation | None:
    first, last = samples[0], samples[-1]
    if last.frozen:
        return "frozen"
    # Two samples are needed, because a profiler stops its target for an instant.
    if all(sample.threads[0].state == "stopped" for sample in samples[-2:]):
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
