"""Samples a process through /proc, which neither stops nor signals it."""

from __future__ import annotations

import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

from unstuck._diagnose import known
from unstuck._diagnose.collect import linux_waits, paths, peers, process_tree
from unstuck._diagnose.collect.native import AddressSpace
from unstuck._diagnose.collect.paths import read_proc
from unstuck._diagnose.snapshot import ProcessSample, Strand, ThreadSample, ThreadState, Wait
from unstuck._os import cgroups
from unstuck._os.thread_state import SAMPLER_NAME

assert sys.platform == "linux"

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_STATES: dict[str, ThreadState] = {"R": "running", "T": "stopped", "t": "stopped"}
_SMALLEST_TRACKED_FILE = 1 << 16
_MOST_FILES = 64
_FEW_DESCRIPTORS, _BLOCK = 128, 4096  # More are searched only once so many bytes have been read.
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
        self._files: list[tuple[str, str]] = []
        self._sizes: dict[tuple[str, str], tuple[int, int]] = {}  # and the first offset
        self._threads: dict[int, tuple[str, ThreadSample | None]] = {}
        self._address_space: AddressSpace | None = None
        self._next_file_search = 0.0
        self._first_read, self._may_read_a_file = 0, True

    def sample(self) -> ProcessSample | None:
        """None once the process has ended."""
        self._address_space = None
        stat = process_tree.stat_fields(self._pid)
        ids = self._thread_ids()
        self._threads = {id: self._thread(id) for id in ids}
        threads = tuple(thread for _, thread in self._threads.values() if thread)
        if not stat or not threads:
            return None
        self._started = self._started or stat[19]
        if stat[19] != self._started:  # The pid has been reused by another process.
            return None
        status = read_proc(f"{self._root}/status")
        io = read_proc(f"{self._root}/io")
        read = _number(io, "r?char")  # Older versions of gVisor drop the first letter.
        self._first_read = self._first_read or read
        has_few = _number(status, "FDSize") <= _FEW_DESCRIPTORS
        self._may_read_a_file = has_few or read - self._first_read >= _BLOCK
        # A thread that started or ended while we read may have been missed.
        changing = ids != self._thread_ids()
        children = tuple(process_tree.children(self._pid))
        return ProcessSample(
            time=time.monotonic(),
            cpu=(int(stat[11]) + int(stat[12])) * _TICK,
            threads=threads,
            wakers=(
                *self._wakers(status, bool(children)),
                *(["another thread"] if changing else []),
            ),
            forked=bool(int(stat[6]) & process_tree.FORKED_WITHOUT_EXEC),
            frozen=self._frozen(),
            major_faults=int(stat[9]),
            swapped=_number(status, "VmSwap") * 1024,
            throttled=cgroups.throttled_periods(self._cpu_groups) if self._quota else 0,
            quota=self._quota,
            read=read,
            written=_number(io, "wchar"),
            children=children,
        )

    def explain(self, strand: Strand, lock_file: str, polls: bool) -> Strand:
        """Adds the details that cost too much to read in every sample."""
        wait, pid = strand.wait, self._pid
        semaphores = tuple(self._memory().inode_at(address) for address in strand.semaphores)
        if wait is None or (wait.kind == "lock" and strand.awaited):
            return replace(strand, semaphores=semaphores)
        memory = self._memory()
        libraries, function = memory.callers(wait.caller, wait.stack)
        inode = memory.inode_at(wait.address)
        wait = replace(wait, libraries=libraries, function=function, inode=inode)
        is_sqlite = known.find(known.native(libraries), "database") is not None
        if wait.kind == "sleep":
            polled = peers.polled_lock(pid, wait, lock_file) if lock_file else None
            contended = not polled and (polls or libraries)
            wait = polled or (contended and peers.contended_file(pid, wait, is_sqlite)) or wait
        elif wait.kind == "file":
            wait = replace(wait, mount=paths.resolve(pid, wait.target)[1])
        elif wait.kind == "disk" and (files := memory.remote_files()) and not wait.caller:
            wait = replace(wait, mount=", ".join(dict.fromkeys(map(memory.mount_of, files))))
        else:
            wait = peers.with_peers(pid, wait)
        return replace(strand, wait=wait, semaphores=semaphores)

    def _memory(self) -> AddressSpace:
        self._address_space = self._address_space or AddressSpace(self._pid)
        return self._address_space

    def offsets(self) -> Iterator[tuple[str, str, int, int | None]]:
        """The descriptor and path of each file that it reads, and the bytes done and left."""
        # A worker of a large pool holds hundreds of pipes, so look for files only now and then.
        if self._may_read_a_file and time.monotonic() >= self._next_file_search:
            opened = dict(peers.descriptors(self._pid))
            logs = opened.get("1"), opened.get("2")
            files = ((n, path) for n, path in opened.items() if path not in logs)
            self._files = [f for f in files if re.match("/(?!dev/|proc/|sys/|memfd:)", f[1])]
            self._sizes = {file: size for file, size in self._sizes.items() if file in self._files}
            self._next_file_search = time.monotonic() + 2
        for file in self._files[:_MOST_FILES]:
            number, path = file
            info = read_proc(f"{self._root}/fdinfo/{number}")
            offset = _number(info, "pos")
            if _number(info, "flags", base=8) & os.O_ACCMODE != os.O_RDONLY:
                continue
            size, first = self._sizes.setdefault(file, (-1, offset))
            if size < offset != first:  # Only a file that is being read is worth a call.
                found = paths.examine(self._pid, path)
                self._sizes[file] = size, first = found.size if found else sys.maxsize, first
            if offset and (size < 0 or size >= _SMALLEST_TRACKED_FILE):
                left = size - offset if offset <= size < sys.maxsize else None
                yield number, path, offset, left

    def _thread_ids(self) -> list[int]:
        try:
            return sorted(
                map(int, os.listdir(f"{self._root}/task")), key=lambda i: (i != self._pid, i)
            )
        except OSError:
            return []

    def _thread(self, id: int) -> tuple[str, ThreadSample | None]:
        """Also gives a text that changes whenever the thread runs, or "" if there is none."""
        folder = f"{self._root}/task/{id}"
        turns, text = read_proc(f"{folder}/schedstat"), read_proc(f"{folder}/stat")
        stat = text.rpartition(")")[2].split()
        if not stat or stat[0] in "ZX" or f"({SAMPLER_NAME})" in text:
            return "", None
        turns = turns + stat[0] if stat[0] in "SD" and turns[:2] not in ("", "0 ") else ""
        if turns and (before := self._threads.get(id)) and before[0] == turns:
            return before
        state, wait = _STATES.get(stat[0], "sleeping"), None
        if state == "sleeping":
            syscall, wchan = read_proc(f"{folder}/syscall"), read_proc(f"{folder}/wchan")
            wait = linux_waits.decode(self._pid, syscall, wchan)
            # A thread that sleeps outside any system call waits for a page.
            is_paging = stat[0] == "D" or syscall.startswith("-1 ")
            if is_paging and (wait is None or wait.kind not in ("file", "device")):
                caller = wait.caller if wait else 0
                wait = Wait("disk", wchan.strip("0\n"), timed=False, caller=caller)
        # A sandbox's counts of switches are missing or made up, so they prove no deadlock.
        status = "" if self._is_imitated else read_proc(f"{folder}/status")
        io = read_proc(f"{folder}/io")
        return turns, ThreadSample(
            id,
            state,
            cpu=(int(stat[11]) + int(stat[12])) * _TICK,
            wakeups=_number(status, "voluntary_ctxt_switches") or None,
            preemptions=_number(status, "nonvoluntary_ctxt_switches"),
            wait=wait,
            read=_number(io, "r?char"),
            written=_number(io, "wchar"),
        )

    def _wakers(self, status: str, has_children: bool) -> Iterator[str]:
        if read_proc(f"{self._root}/timers"):
            yield "a timer"
        caught = _number(status, "SigCgt", base=16)
        for own in _OWN_SIGNALS:
            if caught >> (own - 1) & 1 and (own != signal.SIGCHLD or has_children):
                yield f"its handler for {own.name}"

    def _frozen(self) -> bool:
        return any(
            cgroups.read(group / "freezer.state").strip() == "FROZEN"
            or cgroups.counters(group / "cgroup.events").get("frozen")
            for group in self._freezers
        )


def _number(text: str, name: str, base: int = 10) -> int:
    found = re.search(rf"(?m)^{name}:\s+(\w+)", text)
    return int(found[1], base) if found else 0
