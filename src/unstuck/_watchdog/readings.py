"""The few facts about a process that the sampler needs, read as cheaply as the platform allows."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from dataclasses import dataclass

from unstuck._diagnose.probes import linux_waits
from unstuck._diagnose.rules.activity import Wait


@dataclass(frozen=True)
class ThreadReading:
    turns: str = ""  # It changes whenever the thread runs. Empty where the system does not say.
    wait: Wait | None = None
    transferred: int = 0  # bytes read and written
    written: int = 0


def read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


if sys.platform == "linux":
    _EXITING = 4  # Freeing a large process's memory takes seconds.
    _TICK = 1 / os.sysconf("SC_CLK_TCK")

    def stat_fields(pid: int) -> list[str]:
        return read(f"/proc/{pid}/stat").rpartition(")")[2].split()

    def state(pid: int) -> tuple[str, float]:
        """The letter that ps shows, "X" while it exits or "" after, and its CPU seconds."""
        fields = stat_fields(pid)
        if not fields or (fields[0] in "ZX" and fields[17] == "1"):
            return "", 0.0
        return "X" if int(fields[6]) & _EXITING else fields[0], (
            int(fields[11]) + int(fields[12])
        ) * _TICK

    def threads(pid: int) -> list[int]:
        """The main one first."""
        with contextlib.suppress(OSError):
            return sorted(map(int, os.listdir(f"/proc/{pid}/task")), key=lambda id: id != pid)
        return []

    def children(pid: int) -> list[int]:
        """Those of the main thread last, the oldest first."""
        if not os.path.exists("/proc/thread-self/children"):
            return _children_by_psutil(pid)
        lists = (read(f"/proc/{pid}/task/{id}/children") for id in reversed(threads(pid)))
        return [int(child) for text in lists for child in text.split()]

    def turns(pid: int, thread: int) -> str:
        text = read(f"/proc/{pid}/task/{thread}/schedstat")
        return "" if text.startswith("0 ") else text

    def has_timer_signal(pid: int) -> bool:
        """Whether it handles a signal that could be ending its waits again and again."""
        caught = "".join(stat_fields(pid)[31:32]) or "0"
        return bool(int(caught) >> (signal.SIGALRM - 1) & 1)

    def thread_reading(pid: int, thread: int, whole_process: bool = False) -> ThreadReading:
        folder = f"/proc/{pid}/task/{thread}"
        wait = linux_waits.decode(pid, read(f"{folder}/syscall"), read(f"{folder}/wchan"))
        io = read(f"/proc/{pid}/io" if whole_process else f"{folder}/io").split()
        taken, written = (int(io[1]), int(io[3])) if io else (0, 0)
        return ThreadReading(turns(pid, thread), wait, taken + written, written)

else:

    def state(pid: int) -> tuple[str, float]:
        import psutil

        from unstuck._diagnose.probes.probe import threads_tell_cpu_time

        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            letters = {psutil.STATUS_ZOMBIE: "", psutil.STATUS_STOPPED: "T"}
            letter = letters.get(process.status(), "S")
            if threads_tell_cpu_time():
                return letter, sum(t.user_time + t.system_time for t in process.threads())
            return letter, float(sum(process.cpu_times()[:2]))
        return "", 0.0

    def threads(pid: int) -> list[int]:
        return []

    def children(pid: int) -> list[int]:
        return _children_by_psutil(pid)

    def turns(pid: int, thread: int) -> str:
        return ""

    def has_timer_signal(pid: int) -> bool:
        return False

    def thread_reading(pid: int, thread: int, whole_process: bool = False) -> ThreadReading:
        return ThreadReading()


def _children_by_psutil(pid: int) -> list[int]:
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        found = sorted(psutil.Process(pid).children(), key=psutil.Process.create_time)
        return [child.pid for child in found]
    return []
