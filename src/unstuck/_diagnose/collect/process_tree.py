"""Finds processes: a job's descendants, and the Python programs on this machine."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Literal, TypeVar

import psutil

from unstuck._diagnose.collect.paths import link, read_proc
from unstuck._diagnose.collect.remote_memory import Memory
from unstuck._os import cgroups

_PYTHON = re.compile(r"(?i)(lib)?python[\d.]*[a-z]?(\.exe|\.dll|\.dylib|\.so[\d.]*)?")
_WORKER_COMMAND = re.compile(r"multiprocessing[.-]|loky|unstuck\._child")
_MODULE = re.compile(r"[\w.]+")
_CLOCK_BOOTTIME = 7  # conda's builds lack the name in `time`.
_SCRIPT = re.compile(r"\.py[wzc]?$|[/\\](bin|Scripts)[/\\][\w.-]+$")
_WATCHDOGS = "unstuck._watchdog", "unstuck._watchdog.span_main"
_QUERY_LIMITED_INFORMATION = 0x1000
_EXITING, FORKED_WITHOUT_EXEC = 0x4, 0x40  # among the flags in /proc/PID/stat

T = TypeVar("T")
U = TypeVar("U")
Refusal = Literal["gone", "not ours", "not python"]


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


def threads_tell_cpu_time() -> bool:
    """Whether to sum the CPU times of threads, rather than ask for the process's.

    Wine reports the caller's times for any process, but the right ones for threads. Elsewhere the
    process's are better, since they include threads that no sample has seen.
    """
    if sys.platform == "win32":
        from unstuck._os.windows.api import under_wine

        return under_wine()
    else:  # noqa: RET505 (mypy follows platforms only through else)
        return False


def ask(pid: int, question: Callable[[psutil.Process], T], otherwise: U) -> T | U:
    """`otherwise` is for a process that is gone, or that we may not read."""
    try:
        return question(psutil.Process(pid))
    except (psutil.Error, OSError, OverflowError, ValueError):
        return otherwise


def stat_fields(pid: int) -> list[str]:
    """The fields of /proc/PID/stat after the command name, which may hold spaces and brackets."""
    text = read_proc(f"/proc/{pid}/stat") if sys.platform == "linux" else ""
    return text.rpartition(")")[2].split()


def refusal(pid: int) -> Refusal | None:
    """Why this process cannot be examined, or None if it can."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return "gone"
        if not is_readable(pid) and process.username() != psutil.Process().username():
            return "not ours"
    except psutil.AccessDenied:
        return "not ours"
    except (psutil.NoSuchProcess, OverflowError, ValueError):
        return "gone"
    return None if is_python(pid) else "not python"


def is_alive(pid: int) -> bool:
    if fields := stat_fields(pid):  # A process lives on after its main thread, if it has others.
        return fields[0] not in "ZX" or fields[17] != "1"
    return ask(pid, lambda process: process.status() != psutil.STATUS_ZOMBIE, False)


def is_stopped(pid: int) -> bool:
    stopped = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP
    return ask(pid, lambda process: process.status() in stopped, False)


def started_at(pid: int) -> float:
    """By time.time(), or infinity if the process is gone."""
    return ask(pid, psutil.Process.create_time, math.inf)


def started_on_our_clock(pid: int) -> float | None:
    """By time.monotonic(), or None if the process is gone."""
    if sys.platform == "linux" and (fields := stat_fields(pid)):  # psutil's is off by up to 1 s.
        age = time.clock_gettime(_CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")
    else:
        age = time.time() - started_at(pid)
    return time.monotonic() - age if age > -1 else None


def resident(pid: int) -> int:
    return ask(pid, lambda process: process.memory_info().rss, 0)


def parent(pid: int) -> int:
    return ask(pid, psutil.Process.ppid, 0)


def environment(pid: int) -> dict[str, str]:
    """As it was at the process's start."""
    return ask(pid, lambda process: process.environ(), {})


def is_observer(pid: int) -> bool:
    """Whether it is this process or a watchdog, neither of which is part of a job."""
    is_linux = sys.platform == "linux"  # There psutil would take five times as long.
    words = read_proc(f"/proc/{pid}/cmdline").split("\0") if is_linux else _words(pid)
    return pid == os.getpid() or any(word in _WATCHDOGS for word in words[:4])


def _words(pid: int) -> list[str]:
    return ask(pid, psutil.Process.cmdline, []) or [""]


def _executable(pid: int) -> str:
    if sys.platform == "linux":  # psutil would look for the file, and guess from the title.
        return os.path.basename(link(f"/proc/{pid}/exe").removesuffix(" (deleted)"))
    return os.path.basename(ask(pid, psutil.Process.exe, ""))


def is_readable(pid: int) -> bool:
    try:
        with Memory(pid):
            return True
    except OSError:
        return False


def is_python(pid: int) -> bool:
    """Whether the process's name, executable or loaded libraries show it to be Python."""
    # Any one of these may be unreadable, or may have been changed by the program.
    if _PYTHON.fullmatch(_executable(pid) or os.path.basename(_words(pid)[0])):
        return True
    return sys.platform == "linux" and "/libpython" in read_proc(f"/proc/{pid}/maps")


def children(pid: int) -> list[int]:
    """The dead ones too, but never this process."""
    found: list[int] = []
    # To find children, psutil reads every process, which on a large machine is too slow to do ten
    # times a second.
    with contextlib.suppress(psutil.Error, OSError):
        if _has_lists_of_children():
            threads = os.listdir(tasks := f"/proc/{pid}/task")
            found = [int(c) for t in threads for c in read_proc(f"{tasks}/{t}/children").split()]
        else:
            found = [child.pid for child in psutil.Process(pid).children()]
    return [child for child in found if child != os.getpid()]


@functools.cache
def _has_lists_of_children() -> bool:
    # gVisor lists each thread of a child as one more child.
    has_lists = sys.platform == "linux" and os.path.exists("/proc/thread-self/children")
    return has_lists and not cgroups.is_imitated()


def family(pid: int) -> list[int]:
    """The process, then its descendants, parents first."""
    found, seen = [pid], {pid}
    for member in found:
        new = [child for child in children(member) if child not in seen]
        seen.update(new)
        found += (child for child in new if not is_observer(child))
    return found


def past_launcher(pid: int) -> int:
    """In a Windows virtual environment, python.exe only starts the real one and waits."""
    below = children(pid) if sys.platform == "win32" else []
    return next((c for c in below if is_python(c) and _words(c)[1:] == _words(pid)[1:]), pid)


def exit_code(pid: int) -> int | None:
    """Of a process that has not been reaped yet."""
    with contextlib.suppress(IndexError, ValueError):
        code = os.waitstatus_to_exitcode(int(stat_fields(pid)[49]))
        return None if cgroups.is_imitated() else code  # gVisor always says 0.
    return None


def ends_as_a_fork(pid: int) -> bool:
    """Whether it is exiting or not yet reaped, and has run no other program than its parent's."""
    flags = sum(map(int, stat_fields(pid)[6:7]))
    return bool(flags & _EXITING and flags & FORKED_WITHOUT_EXEC)


def short_command(pid: int) -> str:
    """The program and its script or module. Arguments and titles may be secret, so not those."""
    words, executable = _words(pid), _executable(pid)
    name = os.path.basename(words[0])
    # A link's name, such as `sh` for dash, tells no more than the executable's does.
    if not (name and name in executable) and not _PYTHON.fullmatch(name):
        return executable or "?"
    rest = iter(words[1:] if _PYTHON.fullmatch(name) else ())
    for argument in rest:
        if argument in ("-X", "-W"):
            next(rest, None)
        elif argument.startswith("-c"):
            return f"{name} -c ..."
        elif argument == "-m":
            module = next(rest, "")
            return f"{name} -m {module}" if _MODULE.fullmatch(module) else name
        elif not argument.startswith("-"):
            return f"{name} {os.path.basename(argument)}" if _SCRIPT.search(argument) else name
    return name


def script(pid: int) -> str:
    """The path of the script that the process was started with, or ""."""
    name = next(filter(_SCRIPT.search, _words(pid)[1:]), "")
    return name and ask(pid, lambda process: os.path.join(process.cwd(), name), "")


def is_program(pid: int) -> bool:
    """Whether it is a Python that somebody has started, and no worker or watchdog."""
    if pid == os.getpid() or not (is_python(pid) and is_alive(pid)):
        return False
    above, words = parent(pid), _words(pid)
    if any(word.startswith("unstuck._watchdog") for word in words[:4]):
        return False
    # A notebook's kernel or a launcher's child is a program too; a copy or a worker is not.
    is_a_helper = _words(above)[1:] == words[1:] or _WORKER_COMMAND.search(" ".join(words))
    return not (is_a_helper and is_python(above))


def cpu_seconds(process: psutil.Process) -> float:
    if threads_tell_cpu_time():
        return sum(thread.user_time + thread.system_time for thread in process.threads())
    return float(sum(process.cpu_times()[:2]))
