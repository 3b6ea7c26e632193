"""Samples the threads of a process, as well as the platform allows."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol

import psutil

from unstuck._diagnose.collect import process_tree
from unstuck._diagnose.snapshot import ProcessSample, Strand, ThreadSample, ThreadState, Wait


class Probe(Protocol):
    def sample(self) -> ProcessSample | None: ...
    def explain(self, strand: Strand, lock_file: str, polls: bool) -> Strand: ...
    def offsets(self) -> Iterable[tuple[str, str, int, int | None]]: ...


def open_probe(pid: int) -> Probe:
    if sys.platform == "linux":
        from unstuck._diagnose.collect.linux_probe import LinuxProbe

        return LinuxProbe(pid)
    else:  # noqa: RET505 (mypy follows platforms only through else)
        return PortableProbe(pid)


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
            if process_tree.threads_tell_cpu_time():
                self._thread_cpu.update(times)  # Threads that have ended still count.
                cpu = sum(self._thread_cpu.values())
            else:
                cpu = sum(process.cpu_times()[:2])
        except (psutil.Error, OSError):
            return None
        threads = tuple(ThreadSample(id, state, seconds) for id, seconds in times.items())
        children = tuple(process_tree.children(self._pid))
        return ProcessSample(time.monotonic(), cpu, threads, children=children) if threads else None

    def explain(self, strand: Strand, lock_file: str, polls: bool) -> Strand:
        return replace(strand, wait=Wait("file lock", lock_file)) if lock_file else strand

    def offsets(self) -> Iterable[tuple[str, str, int, int | None]]:
        return ()  # Neither system shows the file offsets of another process.
