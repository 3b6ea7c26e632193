"""Imports libraries for as long as forks of this process can stand in for fresh ones. Linux."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import tempfile
import time
import types
import warnings
from pathlib import Path
from typing import NoReturn

from unstuck._os.native import processes
from unstuck._worker.libraries import UNLOADED, Import, refusing_users_modules
from unstuck._worker.unseeded import Unseeded
from unstuck._worker.worker import flush_streams

assert sys.platform != "win32"

_STATELESS_FILES = ("/dev/null", "/dev/random", "/dev/urandom")
_FORK_AWARE_THREADS = ("jemalloc_bg_thd",)  # pyarrow's allocator, which works without it


class Importer:
    """Before each import it forks a standby, which takes over if that import cannot be shared."""

    def __init__(self) -> None:
        self.generators = Unseeded()
        self.ran: list[Import] = []  # those that loaded something, or were refused
        self.is_standby = False
        self._values: dict[Import, object] = {}

    def run(self, imports: list[Import]) -> None:
        gc.freeze()  # from here on, gc lists only what the latest import made
        for step in imports:
            if step.peek() is UNLOADED:
                self.ran.append(step)
                if not self._try(step):
                    self.is_standby = True
                    return
            self._values.setdefault(step, step.peek())

    def covered(self) -> set[Import]:
        """The imports that would do nothing more here."""
        return {*self._values, *map(Import, sys.modules)}

    def _try(self, step: Import) -> bool:
        flush_streams()
        listen, tell = os.pipe()
        standby = _fork()
        if standby == 0:
            os.close(tell)
            with contextlib.suppress(KeyboardInterrupt):
                if os.read(listen, 1):
                    os.close(listen)
                    return False
            os._exit(0)
        os.close(listen)
        try:
            is_shared = self._import(step)
        except (Exception, SystemExit):  # each worker will meet it, and handle or report it
            is_shared = False
        if not is_shared:
            os.write(tell, b".")
            _wait_for(standby)
        os.kill(standby, signal.SIGKILL)
        os.close(tell)
        with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored
            os.waitpid(standby, 0)
        return True

    def _import(self, step: Import) -> bool:
        shared_before, modules_before = _shared_by_forks(), set(sys.modules)
        gc.disable()  # one collection afterwards is far quicker than hundreds on the way
        with refusing_users_modules(), self.generators.watching():
            step.run()
        gc.enable()
        gc.collect()
        made = gc.get_objects()
        gc.freeze()
        return (
            self.generators.find_numpys(made)
            and _shared_by_forks() <= shared_before
            # The first worker to exit would delete it for all.
            and tempfile.TemporaryDirectory not in map(type, made)
            and not any(_holds_pid(sys.modules[name]) for name in set(sys.modules) - modules_before)
            and not self._has_rebound()
            and not _has_threads()
        )

    def _has_rebound(self) -> bool:
        """The user's module read these before this import, but would now read them after it."""
        return any(
            now is not before and now is not UNLOADED and before is not UNLOADED
            for step, before in self._values.items()
            if not issubclass(type(before), types.ModuleType)
            for now in [step.peek()]
        )


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about threads, which are what we are looking for
        return processes.fork()


def _wait_for(standby: int) -> NoReturn:
    """The parent watches this pid, so it stays, but without what the import left in it."""
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # as any keeper does
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.execv(sys.executable, [sys.executable, "-ISc", f"import os; os.waitpid({standby}, 0)"])


def _shared_by_forks() -> set[str]:
    """Open files and sockets, and writable shared memory, which is also what locks are."""
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # the listing's own
            if (target := os.readlink(f"/proc/self/fd/{number}")) not in _STATELESS_FILES:
                found.add(f"{number} {target}")
    mappings = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return found | {line for line in mappings if " rw-s " in line}


def _holds_pid(module: object) -> bool:
    names = vars(module) if type(module) is types.ModuleType else {}
    pid = os.getpid()
    return any(type(v) is int and v == pid and "pid" in k.lower() for k, v in names.items())


def _has_threads() -> bool:
    if not _other_threads():
        return False
    if (pid := _fork()) == 0:  # BLAS ends its threads when a process forks
        os._exit(0)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
    for _ in range(20):  # a thread is listed a little longer than it takes to join it
        if not _other_threads():
            return False
        time.sleep(0.005)
    return True


def _other_threads() -> bool:
    for task in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError):
            if Path(f"/proc/self/task/{task}/comm").read_text().strip() not in _FORK_AWARE_THREADS:
                return True
    return False
