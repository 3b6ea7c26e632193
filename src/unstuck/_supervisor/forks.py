"""Forks this process: into a keeper, or straight into a worker."""

from __future__ import annotations

import contextlib
import errno
import functools
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

from unstuck._ipc.link import Link
from unstuck._ipc.protocol import Identity
from unstuck._ipc.slot import Slot
from unstuck._os.native import memory, pipes, processes
from unstuck._supervisor.keepers import KeeperHandle
from unstuck._supervisor.worker import Forked, Worker
from unstuck._worker.keeper import Keeper, log_refusal, run_and_exit
from unstuck._worker.worker import ParentLink, Program, flush_streams, run_as_child

assert sys.platform != "win32"

Mask = set[int]
_ALL_SIGNALS = [*map(int, signal.valid_signals())]


class _Child:
    def __init__(self, pid: int, lifeline: processes.Lifeline) -> None:
        self.pid, self._lifeline = pid, lifeline
        self._code: int | None = None
        self._reaping = threading.RLock()  # The program may ask from any thread.

    def exit_code(self) -> int | None:
        with self._reaping:
            if self._code is None:
                try:
                    pid, status = os.waitpid(self.pid, os.WNOHANG)
                except ChildProcessError:
                    # The program ignores SIGCHLD, or has reaped the child itself.
                    self._code = 0
                else:
                    self._code = os.waitstatus_to_exitcode(status) if pid else None
        return self._code

    def wait(self, timeout: float | None) -> int | None:
        started = time.monotonic()
        while self.exit_code() is None:
            waited = time.monotonic() - started
            if timeout is not None and waited > timeout:
                break
            time.sleep(max(0.00005, waited / 10))
        return self._code

    def release(self) -> None:
        self._lifeline.close()


def _fork(run: Callable[[Link, int, Mask], object]) -> tuple[Link, _Child]:
    """The child calls `run` with its link, its lifeline, and the signal mask to restore."""
    flush_streams()
    with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
        pipe, far_end = pipes.pair()
        ours.callback(pipe.close)
        theirs.callback(os.close, far_end)
        lifeline = processes.Lifeline()
        ours.callback(lifeline.close)
        theirs.callback(os.close, lifeline.far_end)
        # A signal that reached the child before it was ready would run the user's program there.
        mask = processes.set_signal_mask(_ALL_SIGNALS)
        theirs.callback(processes.set_signal_mask, mask)
        pid = processes.fork()
        if pid == 0:
            try:
                run(Link(pipes.Pipe(far_end, blocking=True)), lifeline.far_end, mask)
            finally:
                os._exit(1)
        ours.pop_all()
    return Link(pipe), _Child(pid, lifeline)


def _serve(
    program: Program, parent_link: ParentLink, lifeline: int, unblock: Callable[[], object]
) -> int:
    def work() -> None:
        unblock()
        program.serve(parent_link)

    return run_as_child(parent_link, lifeline, work)


def fork_keeper(program: Program) -> KeeperHandle:
    """Fork a keeper, which is a snapshot of this process as it is now."""
    parent = os.getpid()

    def keep(control: Link, lifeline: int, mask: Mask) -> None:
        def run_worker(parent_link: ParentLink, unblock: Callable[[], object]) -> int:
            return _serve(program, parent_link, lifeline, unblock)

        Keeper(control, parent, "fork", run_worker).run(mask)

    return KeeperHandle(*_fork(keep))


def fork_worker(program: Program, identity: Identity) -> Worker:
    worker_slot, slot_handle = Slot.create()

    def work(link: Link, lifeline: int, mask: Mask) -> None:
        gc.freeze()  # A collection would finalize the parent's garbage and copy its pages.
        processes.die_with(lifeline)
        signal.set_wakeup_fd(-1)
        parent_link = ParentLink(link, slot_handle, [identity])
        unblock = functools.partial(processes.set_signal_mask, mask)
        run_and_exit("fork", lambda: _serve(program, parent_link, lifeline, unblock))

    try:
        link, child = _fork(work)
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.ENOMEM):
            raise
        return _refused(error, worker_slot, slot_handle)
    finally:
        memory.close(slot_handle)
    return Worker(link, worker_slot, child)


def _refused(error: OSError, worker_slot: Slot, slot_handle: int) -> Worker:
    """A worker that died as it started, as a keeper reports it, so that the pool can shrink."""
    log_refusal(slot_handle, error)
    worker_slot.fields.note_exit(1)
    pipe, far_end = pipes.pair()
    os.close(far_end)
    return Worker(Link(pipe), worker_slot, Forked(worker_slot))
