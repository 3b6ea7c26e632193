"""The keeper: a frozen snapshot that forks workers and their replacements, and reaps them.

It tells the parent nothing directly. It writes a worker's exit code into that worker's slot, and
then hangs up that worker's pipe.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import errno
import gc
import io
import os
import select
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable
from typing import NoReturn

from unstuck._ipc import slot
from unstuck._ipc.link import Link
from unstuck._ipc.protocol import ForkWorker, Record, SetIdle
from unstuck._ipc.slot import Slot
from unstuck._os.native import pipes, processes
from unstuck._os.stacks import origin
from unstuck._worker.faults import real_exit
from unstuck._worker.worker import IDLE_LIFE, ParentLink, flush_streams

assert sys.platform != "win32"

# Globals of these types are not cleared at exit: finalizers may need them, and they have no
# finalizers of their own.
_KEPT = (types.ModuleType, types.FunctionType, type, str, bytes, int, float)


class Keeper:
    """Forks and reaps workers on request.

    Each worker runs `work`, which takes its link to the parent and a function that unblocks
    signals, and returns the exit code. Workers exit as those of the start method `method` do.
    """

    def __init__(
        self,
        control: Link,
        parent: int,
        method: str,
        work: Callable[[ParentLink, Callable[[], object]], int],
    ) -> None:
        self._control, self._parent, self._method, self._work = control, parent, method, work
        self._workers: dict[int, tuple[int, Slot]] = {}
        self._unstarted: list[int] = []
        self._leave_at: float | None = None

    def run(self, mask: set[int]) -> NoReturn:
        """Serve until the parent hangs up, then exit.

        Call this with all signals blocked, since they are meant for the user's program. Workers get
        `mask` back.
        """
        code = 1
        try:
            self._mask = mask
            gc.freeze()  # A collection would finalize the parent's garbage and copy its pages.
            self._wakeup_read, self._wakeup_write = os.pipe()
            os.set_blocking(self._wakeup_write, False)
            signal.set_wakeup_fd(self._wakeup_write, warn_on_full_buffer=False)
            self._on_child = signal.signal(signal.SIGCHLD, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
            self._serve()
            code = 0
        except BaseException as error:
            if isinstance(error, OSError) and error.errno == errno.EMFILE:
                code = errno.EMFILE  # The parent puts this into words.
            else:
                traceback.print_exc()
        finally:
            with contextlib.suppress(BaseException):
                self._end_workers()
            real_exit(code)

    def _serve(self) -> None:
        poll = select.poll()
        poll.register(self._control.pipe.handle, select.POLLIN)
        poll.register(self._wakeup_read, select.POLLIN)
        # A native fork can keep the parent's end open after its death, so look at the parent too.
        while os.getppid() == self._parent:
            ready = dict(poll.poll(1000))
            if self._wakeup_read in ready:
                os.read(self._wakeup_read, 4096)
                self._reap()
            if self._control.pipe.handle in ready:
                messages = self._control.read()
                if messages is None:
                    return
                records = [message for message in messages if isinstance(message, Record)]
                self._unstarted = [handle for record in records for handle in record.handles]
                for record in records:
                    is_idle = isinstance(record, SetIdle) and record.is_idle
                    self._leave_at = time.monotonic() + IDLE_LIFE if is_idle else None
                    if isinstance(record, ForkWorker):
                        self._fork(self._unstarted.pop(0), self._unstarted.pop(0))
            elif self._leave_at and time.monotonic() > self._leave_at and not self._workers:
                return

    def _fork(self, pipe: int, slot_handle: int) -> None:
        worker_slot, keeper = Slot(slot_handle), os.getpid()
        try:
            pid = processes.fork()
        except OSError as error:
            log_refusal(slot_handle, error)
            self._report_exit(pipe, worker_slot, 1)
        else:
            if pid == 0:
                run_and_exit(self._method, lambda: self._work_in_child(keeper, pipe, slot_handle))
            worker_slot.fields.pid = pid
            self._workers[pid] = pipe, worker_slot
        os.close(slot_handle)

    def _work_in_child(self, keeper: int, pipe: int, slot_handle: int) -> int:
        processes.die_with_keeper(keeper)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self._on_child or signal.SIG_DFL)
        others = [other for other, _ in self._workers.values()]
        for handle in (self._wakeup_read, self._wakeup_write, *self._unstarted, *others):
            os.close(handle)
        self._workers.clear()
        parent_link = ParentLink(Link(pipes.Pipe(pipe, blocking=True)), slot_handle)
        return self._work(parent_link, lambda: processes.set_signal_mask(self._mask))

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if worker := self._workers.pop(ended[0], None):
                    self._report_exit(*worker, os.waitstatus_to_exitcode(ended[1]))

    def _report_exit(self, pipe: int, worker_slot: Slot, code: int) -> None:
        worker_slot.fields.note_exit(code)
        pipes.Pipe(pipe, blocking=False).hang_up()
        # Signal the parent, which may be waiting for a lock that this worker held.
        had_work = worker_slot.fields.phase not in (slot.IDLE, slot.STARTING)
        if (code or had_work) and os.getppid() == self._parent:
            with contextlib.suppress(OSError):
                os.kill(self._parent, signal.SIGCHLD)

    def _end_workers(self) -> None:
        for pid in self._workers:
            processes.kill_tree(pid)
        for pid, worker in self._workers.items():
            self._report_exit(*worker, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def log_refusal(slot_handle: int, error: OSError) -> None:
    """Leave the error of a failed fork where the parent looks for a worker's last words."""
    os.write(slot_handle, f"{type(error).__name__}: {error}\n".encode())


def run_and_exit(method: str, work: Callable[[], int]) -> NoReturn:
    """In a forked worker: exit with the code of `work`, as a child of that start method does."""
    code, is_spawned = 1, method == "spawn"
    try:
        if not is_spawned and sys.version_info >= (3, 13):
            # From 3.13 on, stock runs only the handlers that the child registers.
            atexit._clear()
        code = work()
        if is_spawned or sys.version_info >= (3, 13):
            atexit._run_exitfuncs()
        if is_spawned:
            _finalize()
    except SystemExit:  # It could not import, and has told the parent.
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        flush_streams()
        real_exit(code)


def _finalize() -> None:
    """What a spawned interpreter's shutdown does for the user's objects, without its cost."""
    # A real shutdown would have stopped the daemon threads, so their errors are not shown.
    threading.excepthook = lambda _: None
    # The keeper's objects are frozen, so these are the worker's own.
    for names in [thing for thing in gc.get_objects() if type(thing) is dict]:
        file = "__builtins__" in names and names.get("__file__")
        if isinstance(file, str) and origin(file) == "user":
            for name in reversed(list(names)):
                if not name.startswith("__") and not issubclass(type(names.get(name)), _KEPT):
                    names[name] = None
    gc.collect()
    for thing in gc.get_objects():
        if issubclass(type(thing), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with contextlib.suppress(Exception):
                thing.flush()
    ctypes.CDLL(None).fflush(None)
