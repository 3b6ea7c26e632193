"""Samples the threads of a process, as well as the platform allows."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol

import psutil

from unstuck._diagnose.rules.activity import ProcessSample, ThreadSample, ThreadState, Wait
from unstuck._diagnose.rules.position import Loop
from unstuck._diagnose.rules.threads import ThreadFacts


class Probe(Protocol):
    def sample(self) -> ProcessSample | None: ...
    def explain(self, facts: ThreadFacts) -> ThreadFacts: ...
    def files_being_read(self) -> Iterable[Loop]: ...


def open_probe(pid: int) -> Probe:
    if sys.platform == "linux":
        from unstuck._diagnose.probes.linux_probe import LinuxProbe

        return LinuxProbe(pid)
    else:  # noqa: RET505 (mypy follows platforms only through else)
        return PortableProbe(pid)


def threads_tell_cpu_time() -> bool:
    """Whether to sum the CPU times of threads, rather than ask for the process's.

    Wine reports the caller's times for any process, but the right ones for threads. Elsewhere the
    process's are better, since they include threads that no sample has seen.
    """
    if sys.platform == "win32":
        from unstuck._os.windows.api import under_wine

        return under_wine()
    else:  # noqa: RET505
        return False


class PortableProbe:
    """Windows and macOS show CPU time and whether a process is stopped, but not its waits."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._process: psutil.Process | None = None
        self._thread_cpu: dict[int, float] = {}

    def sample(self) -> ProcessSample | None:
        try:
            process = self._process = self._process or psutil.Process(self._pid)
            status = process.status()
            if status == psutil.STATUS_ZOMBIE or not process.is_running():
                return None
            state: ThreadState = "stopped" if status == psutil.STATUS_STOPPED else "unknown"
            if sys.platform == "win32":
                times = {t.id: t.user_time + t.system_time for t in process.threads()}
            else:
                # On macOS, only root can see the threads of another process.
                times = dict.fromkeys(range(process.num_threads()), 0.0)
            if threads_tell_cpu_time():
                self._thread_cpu.update(times)  # Threads that have ended still count.
                cpu = sum(self._thread_cpu.values())
            else:
                cpu = sum(process.cpu_times()[:2])
        except (psutil.Error, OSError):
            return None
        threads = tuple(ThreadSample(id, state, seconds) for id, seconds in times.items())
        return ProcessSample(time.monotonic(), cpu, threads) if threads else None

    def explain(self, facts: ThreadFacts) -> ThreadFacts:
        if facts.awaited and facts.awaited.kind == "lock file" and facts.awaited.sure:
            return replace(facts, wait=Wait("file lock", facts.awaited.name))
        return facts

    def files_being_read(self) -> Iterable[Loop]:
        return ()  # Neither system shows the file offsets of another process.
