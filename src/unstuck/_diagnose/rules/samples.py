"""What the operating system shows of a process at one instant."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

WaitKind = Literal[
    "lock",  # private: only a thread of the same process can release it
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
    caller: int = 0  # the address of the native code that made the call
    library: str = ""  # the file which that code is from
    peers: tuple[int, ...] = ()  # the other processes that have this pipe open
    guessed: bool = False  # read from the source line, not from the system


@dataclass(frozen=True)
class ThreadSample:
    id: int
    state: ThreadState
    cpu: float = 0.0  # seconds so far
    wakeups: int | None = None  # voluntary context switches so far
    preemptions: int | None = None  # the others; samples are equal only if it has not run between
    wait: Wait | None = None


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
