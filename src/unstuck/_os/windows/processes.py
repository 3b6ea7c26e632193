"""Starts and ends processes, and ties their lives to ours with a Job."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Callable

assert sys.platform == "win32"

import _winapi

from unstuck._os.child import Child
from unstuck._os.windows import api, pipes

CAN_SHARE_IMPORTS = CAN_PROVE_DEADLOCK = False
_TERMINATED = 0x10000  # the code that multiprocessing's terminate() gives too
_STATUS_NAMES = {
    0x80000003: "a breakpoint",
    0xC0000005: "an access violation",
    0xC0000006: "an error reading a mapped file",
    0xC0000017: "lack of memory",
    0xC000001D: "an illegal instruction",
    0xC0000094: "an integer division by zero",
    0xC00000FD: "a stack overflow",
    0xC000012D: "the commit limit: out of memory",
    0xC0000135: "a DLL that was not found",
    0xC000013A: "Ctrl-C",
    0xC0000142: "a DLL initialization that failed",
    0xC0000374: "heap corruption",
    0xC0000409: "abort() or a failed stack check",
}


@functools.cache
def _job() -> int:
    return api.create_job(api.BREAKAWAY_OK)


class Interpreter(Child):
    """A fresh Python that runs `code`, and finds its end of `pipe` with attach()."""

    def __init__(self, command: list[str], code: str, environment: dict[str, str]) -> None:
        base = getattr(sys, "_base_executable", sys.executable)
        if os.path.normcase(command[0]) == os.path.normcase(sys.executable) != base.lower():
            # A virtual environment's python.exe is a launcher: its pid is not the interpreter's.
            command = [base, *command[1:]]
            environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
        self.pipe, far_end = pipes.pair()
        self.pipe.spare = far_end
        arguments = [*command, "-c", code, str(os.getpid()), str(far_end)]
        try:
            super().__init__(subprocess.Popen(arguments, env=environment))
        except BaseException:
            self.pipe.close()
            raise
        self.pipe.peer = self._process._handle  # type: ignore[attr-defined]
        with contextlib.suppress(PermissionError):  # It has ended already.
            api.AssignProcessToJobObject(_job(), self.pipe.peer)

    def release(self) -> None:
        """Nothing to do: the process's handle is closed when this object is collected."""


def attach(arguments: list[str]) -> tuple[pipes.Pipe, int]:
    """In an Interpreter: the pipe to the parent, and a sentinel for the parent's death."""
    pid, handle = map(int, arguments)
    parent = _winapi.OpenProcess(_winapi.SYNCHRONIZE | _winapi.PROCESS_DUP_HANDLE, False, pid)
    ours = _winapi.DuplicateHandle(
        parent, handle, _winapi.GetCurrentProcess(), 0, False, _winapi.DUPLICATE_SAME_ACCESS
    )
    pipe = pipes.Pipe(ours, blocking=True)
    pipe.peer = parent
    return pipe, parent


def exec_program(command: list[str], on_start: Callable[[int], None] | None = None) -> int:
    """Windows has no exec, so wait for the program, and have it end if this process is killed."""
    for number in (signal.SIGINT, signal.SIGBREAK):  # The console sends them to the program too.
        signal.signal(number, lambda *_: None)
    job = api.create_job(api.SILENT_BREAKAWAY_OK)  # The program's children may outlive it.
    program = subprocess.Popen(command, close_fds=False)
    with contextlib.suppress(PermissionError):  # It has ended already.
        api.AssignProcessToJobObject(job, program._handle)  # type: ignore[attr-defined]
    if on_start:
        on_start(program.pid)
    return ctypes.c_int32(program.wait()).value  # sys.exit() takes an NTSTATUS only as signed.


def die_with(lifeline: int) -> None:
    """Nothing to do: the Job kills this process when its parent ends."""


def environment() -> dict[str, str]:
    """The real environment. Unlike os.environ, it has what os.putenv and native code have set."""
    kernel = ctypes.WinDLL("kernel32")
    kernel.GetEnvironmentStringsW.restype = ctypes.c_void_p
    block = address = kernel.GetEnvironmentStringsW()
    found = {}
    try:
        while entry := ctypes.wstring_at(address):
            address += len(entry.encode("utf-16-le", "surrogatepass")) + 2
            name, _, value = entry.partition("=")
            if name:  # Those without a name hold each drive's directory.
                found[name.upper()] = value
    finally:
        kernel.FreeEnvironmentStringsW(ctypes.c_void_p(block))
    return found


def inherited() -> object:
    """On Windows, only the directory and the environment decide whether a process is reusable."""
    return None


def allow_stack_reading(owner: int) -> None:
    """Nothing to do: a user may always read their own processes."""


def handle_interrupt(handler: Callable[[], None], restart_calls: bool) -> None:
    signal.signal(signal.SIGINT, lambda *_: handler())


def dump_stack_on(number: int | None, descriptor: int) -> None:
    """Windows has no such signals."""


def has_fault_handler() -> bool:
    """Always False, since faulthandler passes an exception on unchanged on Windows."""
    return False


def may_lose_exit_codes() -> bool:
    """Always False, since every holder of a process's handle can read its code."""
    return False


def exit_name(code: int) -> str | None:
    """The NTSTATUS behind an exit code, if there is one."""
    code &= 0xFFFFFFFF
    if code == _TERMINATED:
        return "TerminateProcess"
    if code < 0x80000000:
        return None
    return f"{_STATUS_NAMES.get(code, 'an exception')} (0x{code:08X})"


def kill(pid: int, gently: bool = False) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, _TERMINATED)


def kill_tree(pid: int) -> None:
    """Kill a process and what it started."""
    import psutil

    children = []
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(pid).children(recursive=True)
    for member in [pid, *(child.pid for child in children)]:
        kill(member)


def descriptor_limit() -> int | None:
    return None


def is_stopped(pid: int) -> bool:
    """Always False, since kill() ends even a suspended process on Windows."""
    return False
