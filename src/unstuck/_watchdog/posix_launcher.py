"""Forks the watchdog, so that it is no child of the job's that `wait()` could see."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from unstuck import _settings as settings
from unstuck._ipc import watchdog
from unstuck._os.posix import processes
from unstuck._report.output import Reporter, paragraph
from unstuck._watchdog import invocation

assert sys.platform != "win32"

_PIDFD_OPEN = 434  # on every architecture; conda's builds lack os.pidfd_open
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_NO_WATCHDOG = [
    "the watchdog could not be started, so --exit-if-stuck will not end this job",
    "help: raise `ulimit -u` or `ulimit -n`, or mount the /proc of the job's pid namespace",
]


def launch(start_program: Callable[[], int]) -> int:
    if settings.setting("exit_if_stuck") or _adopts_orphans():
        _stay_as_parent()
    else:
        _join(*_start_watchdog(os.getpid(), as_child=False))
    return start_program()


def _stay_as_parent() -> None:
    """Returns in the process that is to become the job."""
    from unstuck._watchdog import parent

    us, strangers = os.getpid(), parent.descendants()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, parent.CAUGHT)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    reader, writer = os.pipe()
    try:
        job = os.fork()
    except OSError:  # There may be room for one process only.
        job = 0
    if job:
        _become_parent(job, writer, strangers)
    if os.getpid() != us:
        processes.die_with_keeper(us)
    os.close(writer)
    pid, _, address = os.read(reader, 256).decode().partition(":")
    os.close(reader)
    if dog := int(pid or 0):
        _join(dog, address)
    elif settings.setting("exit_if_stuck") and not settings.setting("quiet"):
        Reporter("watchdog").show(paragraph(_NO_WATCHDOG))
    signal.signal(signal.SIGCHLD, on_child)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _become_parent(job: int, to_job: int, strangers: set[int]) -> NoReturn:
    if sys.platform == "linux" and settings.setting("exit_if_stuck"):
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans must end too.
    dog, address = _start_watchdog(job, as_child=True)
    with contextlib.suppress(OSError):
        os.write(to_job, f"{dog}:{address}".encode())
        os.close(to_job)
        _close_all_but()
    words = [sys.executable, "-S", "-m", "unstuck._watchdog.parent", job, dog, address, *strangers]
    _exec(list(map(str, words)))


def _join(pid: int, address: str) -> None:
    """In the process that is about to become the job."""
    if address:
        os.environ[watchdog.VARIABLE] = address
        processes.allow_stack_reading(pid)  # This outlasts exec, so it covers a shell too.


def _adopts_orphans() -> bool:
    """Then the watchdog would come back to the job as its child. PID 1 also takes it along."""
    is_subreaper = ctypes.c_int()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper), 0, 0, 0)
    return os.getpid() == 1 or bool(is_subreaper.value)


def _start_watchdog(root: int, as_child: bool) -> tuple[int, str]:
    """Its pid and its address. They are 0 and "" if it could not be started."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as descriptors:

        def kept(descriptor: int) -> int:
            """Move it clear of the standard streams, any of which may be closed."""
            try:
                moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD, 3)
            finally:
                os.close(descriptor)
            descriptors.callback(os.close, moved)
            return moved

        pidfd = inbox = -1
        if sys.platform == "linux":
            if os.readlink("/proc/self") != str(os.getpid()):
                return 0, ""  # This /proc shows the processes of another namespace.
            inbox, _ = map(kept, os.pipe())
            if (opened := ctypes.CDLL(None).syscall(_PIDFD_OPEN, root, 0)) >= 0:
                pidfd = kept(opened)
        reader, writer = map(kept, os.pipe())
        if not (pid := os.fork()):
            try:
                os.setsid()  # It must outlive a signal to the job's group, and Ctrl-Z.
                if not as_child and (orphan := os.fork()):
                    os.write(writer, b"%d" % orphan)
                else:
                    _become_watchdog(root, pidfd, inbox)
            finally:
                os._exit(0)
        if not as_child:
            with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored.
                os.waitpid(pid, 0)
            os.set_blocking(reader, False)
            pid = int(os.read(reader, 32))
        return pid, f"{pid} {inbox} {os.fstat(inbox).st_ino}" if inbox >= 0 else ""
    return 0, ""


def _close_all_but(*kept: int) -> None:
    """Let go of the job's files, so that their other ends see the job close them."""
    null = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1):
        os.dup2(null, stream)
    if null <= 2:  # It has taken the place of a closed stream.
        os.set_inheritable(null, True)
    folder = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
    for descriptor in map(int, os.listdir(folder)):
        if descriptor > 2 and descriptor not in kept:
            with contextlib.suppress(OSError):
                os.close(descriptor)


def _become_watchdog(root: int, pidfd: int, inbox: int) -> NoReturn:
    _close_all_but(pidfd, inbox)
    if pidfd >= 0 and select.select([pidfd], [], [], invocation.HEAD_START)[0]:
        os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    _exec(invocation.command(root, pidfd, inbox))


def _exec(command: list[str]) -> NoReturn:
    environment = invocation.environment()
    os.chdir("/")
    os.execve(command[0], command, environment)
