"""Starts and ends processes, and ties their lives to ours."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import fcntl
import itertools
import operator
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial

from unstuck._os.child import Child
from unstuck._os.posix import pipes

assert sys.platform != "win32"

CAN_SHARE_IMPORTS = sys.platform == "linux"  # The system libraries of macOS are not fork-safe.
CAN_PROVE_DEADLOCK = sys.platform == "linux"
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_INHERITED = (b"Umask", b"Uid", b"Gid", b"Groups", b"SigIgn", b"Cpus_allowed")
_FAULTS = signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL
# Unlike signal.getsignal(), this sees the handlers of native code. It gives None for the default.
_handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_dumping: set[int] = set()
_lifelines: set[int] = set()


def _drop_inherited_lifelines() -> None:
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_drop_inherited_lifelines)


class Lifeline:
    """A pipe that nobody writes to: its far end reads as closed once this process is gone."""

    def __init__(self) -> None:
        self.far_end, self._near_end = os.pipe()
        _lifelines.add(self._near_end)

    def close(self) -> None:
        if self._near_end in _lifelines:
            _lifelines.remove(self._near_end)
            os.close(self._near_end)


class _Popen(subprocess.Popen[bytes]):
    _owner = 0

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        """Only the owner may warn that the process still runs; a forked copy must not."""
        if self._owner == getpid():
            super().__del__()


class Interpreter(Child):
    """A fresh Python that runs `code`, and finds its end of `pipe` with attach()."""

    def __init__(self, command: list[str], code: str, environment: dict[str, str]) -> None:
        from multiprocessing import resource_tracker

        tracker = resource_tracker.getfd() or 0
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.pipe, far_end = pipes.pair()
            ours.callback(self.pipe.close)
            theirs.callback(os.close, far_end)
            self._lifeline = Lifeline()
            ours.callback(self._lifeline.close)
            theirs.callback(os.close, self._lifeline.far_end)
            handles = [far_end, self._lifeline.far_end, tracker]
            process = _Popen(
                [*command, "-c", code, *map(str, handles)], pass_fds=handles, env=environment
            )
            process._owner = os.getpid()
            ours.pop_all()
        super().__init__(process)

    def release(self) -> None:
        """Call once the process has ended."""
        self._lifeline.close()


def attach(arguments: list[str]) -> tuple[pipes.Pipe, int]:
    """In an Interpreter: the pipe to the parent, and a sentinel for the parent's death."""
    from multiprocessing import resource_tracker

    handle, lifeline, tracker = map(int, arguments)
    resource_tracker._resource_tracker._fd = tracker  # type: ignore[attr-defined]
    os.set_inheritable(lifeline, False)
    return pipes.Pipe(handle, blocking=True), lifeline


def exec_program(command: list[str], on_start: Callable[[int], None] | None = None) -> int:
    """Replace this process with another program. Only Windows has a new pid for `on_start`."""
    # Python ignores these signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], command)


def fork() -> int:
    """Fork, and keep the resource tracker in the child as multiprocessing does.

    Newer Pythons detach it from any other child. That child would start its own, which would unlink
    the parent's shared memory when it ends.
    """
    intent = getattr(sys.modules.get("multiprocessing.resource_tracker"), "_fork_intent", None)
    if intent is None:
        return os.fork()
    intent.preserve_fd = True
    try:
        return os.fork()
    finally:
        intent.preserve_fd = False


def set_signal_mask(mask: Iterable[int]) -> set[int]:
    """Returns the old mask. The public function makes an enum of each signal, in 0.1 ms."""
    return set(signal._signal.pthread_sigmask(signal.SIG_SETMASK, mask))  # type: ignore[attr-defined]


def die_with(lifeline: int) -> None:
    """End this process when the lifeline closes, whatever it is doing."""
    if sys.platform == "linux":
        # PR_SET_PDEATHSIG would fire when the thread that started us ends. Here the kernel sends
        # SIGKILL, in the place of SIGIO, when the pipe loses its writer.
        with contextlib.suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
            try:
                os.read(lifeline, 1)
            except BlockingIOError:
                return
            os._exit(1)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=watch, name="unstuck-lifeline", daemon=True).start()


def outlive(lifeline: int) -> None:
    """Undo die_with() on Linux, since a keeper has to end its workers before it exits."""
    fcntl.fcntl(lifeline, fcntl.F_SETFL, 0)


def environment() -> dict[str, str]:
    """The real environment. Unlike os.environ, it has what os.putenv and native code have set."""
    kind, libc = ctypes.POINTER(ctypes.c_char_p), ctypes.CDLL(None)
    if sys.platform == "darwin":
        libc._NSGetEnviron.restype = ctypes.c_void_p
        table = kind.from_address(libc._NSGetEnviron())
    else:
        table = kind.in_dll(libc, "environ")
    # This reads it all in one native call, so no thread of Python's can change it meanwhile.
    is_entry = partial(operator.is_not, None)
    entries = list(itertools.takewhile(is_entry, iter(table))) if table else []
    parts = (os.fsdecode(entry).partition("=") for entry in reversed(entries))
    return {name: value for name, sign, value in parts if name and sign}


def inherited() -> object:
    """What a new process would inherit from this thread, besides directory and environment."""
    found: list[object] = [os.getpriority(os.PRIO_PROCESS, 0)]
    found += [resource.getrlimit(kind) for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_AS)]
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            found.append(os.fstat(stream)[1:3])  # the inode and the device
    with contextlib.suppress(OSError), open("/proc/thread-self/status", "rb") as status:
        found += [line for line in status if line.startswith(_INHERITED)]
    return found


def die_with_keeper(keeper: int) -> None:
    if _prctl:
        _prctl(1, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)  # PR_SET_PDEATHSIG
    if os.getppid() != keeper:
        os._exit(1)


def allow_stack_reading(owner: int) -> None:
    """Let `owner` and the py-spy that it starts read this process, which Yama would forbid."""
    if _prctl:
        _prctl(0x59616D61, ctypes.c_ulong(owner), 0, 0, 0)  # PR_SET_PTRACER


def handle_interrupt(handler: Callable[[], None], restart_calls: bool) -> None:
    """Set a handler for Ctrl-C. SIG_IGN would be inherited by the programs that a worker runs."""
    signal.signal(signal.SIGINT, lambda *_: handler())
    signal.siginterrupt(signal.SIGINT, not restart_calls)


def dump_stack_on(number: int | None, descriptor: int) -> None:
    """Write the stack before a signal takes its default effect. A handler is left alone."""
    if number and (number in _dumping or not _handler_of(number)):
        faulthandler.register(number, descriptor, chain=True)
        _dumping.add(number)


def has_fault_handler() -> bool:
    """Whether native code handles faults, as a JVM does. Faulthandler above it would break that.

    The handlers of torch's workers do not count, since they only print and die.
    """
    for handler in filter(None, map(_handler_of, _FAULTS)):
        found = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the library's path
        ctypes.CDLL(None).dladdr(ctypes.c_void_p(handler), found)
        if b"libtorch_python" not in (found[0] or b""):
            return True
    return False


def may_lose_exit_codes() -> bool:
    """Whether the program, or the kernel on its behalf, may reap our children."""
    return signal.getsignal(signal.SIGCHLD) != signal.SIG_DFL


def exit_name(code: int) -> str | None:
    """The signal behind an exit code, if there is one."""
    if code >= 0:
        return None
    try:
        return signal.Signals(-code).name
    except ValueError:
        return f"signal {-code}"


def kill(pid: int, gently: bool = False) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM if gently else signal.SIGKILL)


def kill_tree(pid: int) -> None:
    """Kill a process and what it started, except daemons, which left its session on purpose."""
    import psutil

    members = [pid]
    with contextlib.suppress(OSError, psutil.Error):
        session = os.getsid(pid)
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(OSError):
                if os.getsid(child.pid) == session:
                    members.append(child.pid)
    for member in members:
        with contextlib.suppress(PermissionError):
            kill(member)


def descriptor_limit() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def is_stopped(pid: int) -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False
