"""Finds processes: a job's descendants, and the Python programs on this machine."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from unstuck._diagnose.probes.probe import threads_tell_cpu_time
from unstuck._diagnose.probes.remote_memory import Memory
from unstuck._os import cgroups

_PYTHON = re.compile(r"(?i)(lib)?python[\d.]*[a-z]?(\.exe|\.dll|\.dylib|\.so[\d.]*)?")
_WORKER_COMMAND = re.compile(r"multiprocessing[.-]|loky|unstuck\._child")
_QUERY_LIMITED_INFORMATION = 0x1000

Refusal = Literal["gone", "not ours", "not python"]


@dataclass(frozen=True)
class Entry:
    pid: int
    parent: int
    dead: bool = False  # ended, and not yet reaped
    exit_code: int | None = None


@dataclass(frozen=True)
class Candidate:
    pid: int
    user: str
    age: float  # seconds
    cores: float  # with its descendants
    descendants: int
    command: str


class ExitCodeReader:
    """Holds a handle on a process, since Windows gives the exit code only to those who hold one."""

    def __init__(self, pid: int) -> None:
        self._handle = 0
        if sys.platform == "win32":
            import _winapi

            with contextlib.suppress(OSError):
                self._handle = _winapi.OpenProcess(_QUERY_LIMITED_INFORMATION, False, pid)

    def exit_code(self) -> int | None:
        """Ask once, after the process has ended."""
        if sys.platform == "win32" and self._handle:
            import _winapi

            try:
                return _winapi.GetExitCodeProcess(self._handle)
            finally:
                _winapi.CloseHandle(self._handle)
        return None


def refusal(pid: int) -> Refusal | None:
    """Why this process cannot be examined, or None if it can."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return "gone"
        if not _readable(pid) and process.username() != psutil.Process().username():
            return "not ours"
    except psutil.AccessDenied:
        return "not ours"
    except (psutil.NoSuchProcess, OverflowError, ValueError):
        return "gone"
    return None if is_python(pid) else "not python"


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, OSError):
        return False


def started_before(pid: int, moment: float) -> bool:
    """Whether the process lives, and is not a later one that was given the same pid."""
    with contextlib.suppress(psutil.Error, OSError):
        return is_alive(pid) and psutil.Process(pid).create_time() <= moment + 2
    return False


def is_observer(pid: int) -> bool:
    """Whether it is this process or a watchdog, neither of which is part of a job."""
    words = cgroups.read(Path(f"/proc/{pid}/cmdline")).split("\0")
    return pid == os.getpid() or "unstuck._watchdog" in words or "unstuck._watchdog.look" in words


def _readable(pid: int) -> bool:
    try:
        with Memory(pid):
            return True
    except OSError:
        return False


def is_python(pid: int) -> bool:
    """Whether the process's name, executable or loaded libraries show it to be Python."""
    # Any one of these may be unreadable, or may have been changed by the program.
    for ask in (_program_path, psutil.Process.name, psutil.Process.exe):
        with contextlib.suppress(psutil.Error, OSError):
            name = os.path.basename(ask(psutil.Process(pid)))
            if _PYTHON.fullmatch(name.removesuffix(" (deleted)")):
                return True
    with contextlib.suppress(OSError):
        return sys.platform == "linux" and b"/libpython" in Path(f"/proc/{pid}/maps").read_bytes()
    return False


def _program_path(process: psutil.Process) -> str:
    return next(iter(process.cmdline()), "")


def entries(pid: int) -> list[Entry]:
    """The process, then its descendants, parents first. Never ourselves or our children."""
    found: dict[int, Entry] = {}
    with contextlib.suppress(psutil.Error, OSError):
        root = psutil.Process(pid)
        for process in [root, *_descendants(root)]:
            with contextlib.suppress(psutil.Error, OSError):
                parent = process.ppid()
                if process is root or (parent in found and not is_observer(process.pid)):
                    dead = process.status() == psutil.STATUS_ZOMBIE
                    code = _exit_code(process.pid) if dead else None
                    found[process.pid] = Entry(process.pid, parent, dead, code)
    return list(found.values())


def _descendants(root: psutil.Process) -> list[psutil.Process]:
    # To find children, psutil reads every process, which on a large machine is too slow to do ten
    # times a second. But gVisor lists each thread of a child as one more child.
    has_lists = sys.platform == "linux" and os.path.exists("/proc/thread-self/children")
    if not has_lists or cgroups.is_imitated():
        return root.children(recursive=True)
    found = [root]
    for process in found:
        with contextlib.suppress(OSError):
            for thread in os.listdir(tasks := f"/proc/{process.pid}/task"):
                for child in cgroups.read(Path(f"{tasks}/{thread}/children")).split():
                    with contextlib.suppress(psutil.Error, OSError):
                        found.append(psutil.Process(int(child)))
    return found[1:]


def past_launcher(pid: int) -> int:
    """In a Windows virtual environment, python.exe only starts the real one and waits."""
    with contextlib.suppress(psutil.Error, OSError, OverflowError, ValueError):
        if sys.platform == "win32":
            launcher = psutil.Process(pid)
            for child in launcher.children():
                if is_python(child.pid) and child.cmdline()[1:] == launcher.cmdline()[1:]:
                    return child.pid
    return pid


def _exit_code(pid: int) -> int | None:
    if sys.platform != "linux" or cgroups.is_imitated():  # gVisor always says 0.
        return None
    try:
        status = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[49])
        return os.waitstatus_to_exitcode(status)
    except (OSError, IndexError, ValueError):
        return None


def short_command(pid: int) -> str:
    """The program and its script or module. Arguments are left out, as they may be secret."""
    try:
        process = psutil.Process(pid)
        program, *arguments = process.cmdline() or [process.name()]
    except (psutil.Error, OSError):
        return "?"
    name = os.path.basename(program)
    if _PYTHON.fullmatch(name):
        rest = iter(arguments)
        for argument in rest:
            if argument in ("-X", "-W"):
                next(rest, None)
            elif argument.startswith("-c"):
                return f"{name} -c ..."
            elif argument == "-m":
                return f"{name} -m {next(rest, '')}"
            elif not argument.startswith("-"):
                return f"{name} {os.path.basename(argument)}"
    return name


def candidates(seconds: float) -> list[Candidate]:
    """Python programs without their workers, the busiest first."""
    programs = [p for p in psutil.process_iter() if p.pid != os.getpid() and _is_program(p)]
    trees = {program: [r.pid for r in entries(program.pid)] for program in programs}
    all_pids = {pid for tree in trees.values() for pid in tree}
    before, start = {pid: _cpu_seconds(pid) for pid in all_pids}, time.monotonic()
    time.sleep(seconds)
    used = {pid: max(0.0, _cpu_seconds(pid) - before[pid]) for pid in all_pids}
    elapsed = time.monotonic() - start
    found = []
    for program, tree in trees.items():
        with contextlib.suppress(psutil.Error, OSError):
            age = max(0.0, time.time() - program.create_time())
            cores = sum(used[pid] for pid in tree) / elapsed
            command = short_command(program.pid)
            found.append(
                Candidate(program.pid, program.username(), age, cores, len(tree) - 1, command)
            )
    return sorted(found, key=lambda candidate: (-candidate.cores, candidate.age))


def _is_program(process: psutil.Process) -> bool:
    try:
        if not is_python(process.pid) or process.status() == psutil.STATUS_ZOMBIE:
            return False
        parent, command = process.parent(), process.cmdline()
        if any(word.startswith("unstuck._watchdog") for word in command[:4]):
            return False
        if parent is None or not is_python(parent.pid):
            return True
        # A notebook's kernel or a launcher's child is a program too; a copy or a worker is not.
        is_copy = parent.cmdline()[1:] == command[1:]
        return not is_copy and not _WORKER_COMMAND.search(" ".join(command))
    except (psutil.Error, OSError):
        return False


def _cpu_seconds(pid: int) -> float:
    try:
        process = psutil.Process(pid)
        if threads_tell_cpu_time():
            return sum(thread.user_time + thread.system_time for thread in process.threads())
        return float(sum(process.cpu_times()[:2]))
    except (psutil.Error, OSError):
        return 0.0
