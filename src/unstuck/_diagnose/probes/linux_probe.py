"""Samples a process through /proc, which neither stops nor signals it."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

from unstuck._diagnose.probes import linux_waits, peers
from unstuck._diagnose.probes.native import AddressSpace
from unstuck._diagnose.rules.activity import ProcessSample, ThreadSample, ThreadState, Wait
from unstuck._diagnose.rules.position import Loop
from unstuck._diagnose.rules.threads import ThreadFacts
from unstuck._os import cgroups
from unstuck._os.thread_state import SAMPLER_NAME

assert sys.platform == "linux"

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_STATES: dict[str, ThreadState] = {"R": "running", "T": "stopped", "t": "stopped"}
_FORKED_WITHOUT_EXEC = 0x40
_SMALLEST_TRACKED_FILE = 1 << 16
# A sleeping process can have arranged for these signals to wake it. Others, such as a scheduler's
# SIGUSR1, come from outside and do not count. Linux does not show whether an alarm is set, so a
# handler for SIGALRM is taken as one.
_OWN_SIGNALS = (signal.SIGALRM, signal.SIGIO, signal.SIGCHLD)


class LinuxProbe:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._root = f"/proc/{pid}"
        self._cpu_groups = cgroups.folders("cpu", pid)
        self._freezers = cgroups.folders("freezer", pid)[:1]
        self._quota = cgroups.cpu_quota(self._cpu_groups)
        self._is_imitated = cgroups.is_imitated()
        self._started: str | None = None
        self._files: list[str] = []
        self._address_space: AddressSpace | None = None
        self._next_file_search = 0.0

    def sample(self) -> ProcessSample | None:
        """None once the process has ended."""
        self._address_space = None
        stat = _stat_fields(self._root)
        ids = self._thread_ids()
        threads = tuple(filter(None, map(self._thread, ids)))
        if not stat or not threads:
            return None
        self._started = self._started or stat[19]
        if stat[19] != self._started:  # The pid has been reused by another process.
            return None
        status = _read(f"{self._root}/status")
        io = _read(f"{self._root}/io")
        # A thread that started or ended while we read may have been missed.
        changing = [thread.id for thread in threads] != self._thread_ids()
        return ProcessSample(
            time=time.monotonic(),
            cpu=(int(stat[11]) + int(stat[12])) * _TICK,
            threads=threads,
            wakers=(*self._wakers(status, ids), *(["another thread"] if changing else [])),
            forked=bool(int(stat[6]) & _FORKED_WITHOUT_EXEC),
            frozen=self._frozen(),
            major_faults=int(stat[9]),
            swapped=_number(status, "VmSwap") * 1024,
            throttled=cgroups.throttled_periods(self._cpu_groups) if self._quota else 0,
            quota=self._quota,
            read=_number(io, "r?char"),  # Older versions of gVisor drop the first letter.
            written=_number(io, "wchar"),
        )

    def explain(self, facts: ThreadFacts) -> ThreadFacts:
        """Adds the details that cost too much to read in every sample."""
        wait, awaited, pid = facts.wait, facts.awaited, self._pid
        if wait is None or (wait.kind == "lock" and awaited):
            semaphores = facts.semaphores and tuple(map(self._memory().inode_at, facts.semaphores))
            return replace(facts, semaphores=semaphores)
        memory = self._memory()
        libraries, function = memory.callers(wait.caller, wait.stack)
        inode = memory.inode_at(wait.address)
        wait = replace(wait, libraries=libraries, function=function, inode=inode)
        # Native code that sleeps is not polling a path that the Python code happens to name.
        if awaited and awaited.kind == "lock file" and (awaited.sure or not libraries):
            polled = peers.polled_lock(pid, wait, awaited.name)
            # A path in the user's own code may be that of a lock which the thread holds.
            if polled and (awaited.sure or (pid not in polled.peers and _only_polls(facts))):
                wait = polled
        elif wait.kind == "sleep" and (libraries or _only_polls(facts)):
            wait = peers.contended_file(pid, wait) or wait
        else:
            wait = peers.with_peers(pid, wait)
        return replace(facts, wait=wait, semaphores=tuple(map(memory.inode_at, facts.semaphores)))

    def _memory(self) -> AddressSpace:
        self._address_space = self._address_space or AddressSpace(self._pid)
        return self._address_space

    def files_being_read(self) -> Iterator[Loop]:
        # A worker of a large pool holds hundreds of pipes, so look for files only now and then.
        if time.monotonic() >= self._next_file_search:
            self._files = [
                n for n, target in peers.descriptors(self._pid) if target.startswith("/")
            ]
            self._next_file_search = time.monotonic() + 2
        for number in self._files:
            info = _read(f"{self._root}/fdinfo/{number}")
            offset = _number(info, "pos")
            if offset and _number(info, "flags", base=8) & os.O_ACCMODE == os.O_RDONLY:
                with contextlib.suppress(OSError):
                    link = f"{self._root}/fd/{number}"
                    path, size = os.readlink(link), os.stat(link).st_size
                    if size >= max(offset, _SMALLEST_TRACKED_FILE):
                        yield Loop(number, path, offset, size - offset, path, unit="byte")

    def _thread_ids(self) -> list[int]:
        tasks = f"{self._root}/task"
        ids = [id for id in _list(tasks) if _read(f"{tasks}/{id}/comm").strip() != SAMPLER_NAME]
        return sorted(map(int, ids), key=lambda id: (id != self._pid, id))

    def _thread(self, id: int) -> ThreadSample | None:
        folder = f"{self._root}/task/{id}"
        stat = _stat_fields(folder)
        if not stat or stat[0] in "ZX":
            return None
        state, wait = _STATES.get(stat[0], "sleeping"), None
        if state == "sleeping":
            syscall, wchan = _read(f"{folder}/syscall"), _read(f"{folder}/wchan")
            wait = linux_waits.decode(self._pid, syscall, wchan)
            if stat[0] == "D" and (wait is None or wait.kind not in ("file", "device")):
                wait = Wait("disk", wchan.strip("0\n"))
        # A sandbox's counts of switches are missing or made up, so they prove no deadlock.
        status = "" if self._is_imitated else _read(f"{folder}/status")
        return ThreadSample(
            id,
            state,
            cpu=(int(stat[11]) + int(stat[12])) * _TICK,
            wakeups=_number(status, "voluntary_ctxt_switches") or None,
            preemptions=_number(status, "nonvoluntary_ctxt_switches"),
            wait=wait,
            written=_number(_read(f"{folder}/io"), "wchar"),
        )

    def _wakers(self, status: str, threads: list[int]) -> Iterator[str]:
        if _read(f"{self._root}/timers"):
            yield "a timer"
        caught = _number(status, "SigCgt", base=16)
        for own in _OWN_SIGNALS:
            if caught >> (own - 1) & 1 and (
                own != signal.SIGCHLD or self._may_have_children(threads)
            ):
                yield f"its handler for {own.name}"

    def _may_have_children(self, threads: list[int]) -> bool:
        if os.path.exists(f"{self._root}/task/{self._pid}/children"):
            return any(_read(f"{self._root}/task/{id}/children") for id in threads)
        parents = (_stat_fields(f"/proc/{pid}")[1:2] for pid in _list("/proc") if pid.isdigit())
        return [str(self._pid)] in parents

    def _frozen(self) -> bool:
        return any(
            cgroups.read(group / "freezer.state").strip() == "FROZEN"
            or cgroups.counters(group / "cgroup.events").get("frozen")
            for group in self._freezers
        )


def _only_polls(facts: ThreadFacts) -> bool:
    return facts.loop is not None and (facts.loop.idles or facts.loop.retries or facts.fails)


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _list(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _stat_fields(folder: str) -> list[str]:
    """The fields of /proc/PID/stat after the command name, which may hold spaces and brackets."""
    return _read(f"{folder}/stat").rpartition(")")[2].split()


def _number(text: str, name: str, base: int = 10) -> int:
    found = re.search(rf"(?m)^{name}:\s+(\w+)", text)
    return int(found[1], base) if found else 0
