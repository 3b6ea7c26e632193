"""The parent's side of a keeper, on the platforms that have fork."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

from unstuck._ipc.link import Link
from unstuck._ipc.protocol import ForkWorker, Record
from unstuck._ipc.slot import Slot
from unstuck._os.native import memory, pipes, processes
from unstuck._supervisor.worker import Forked, Process, Worker
from unstuck._worker.keeper import Keeper
from unstuck._worker.worker import ParentLink, Program, flush_streams, run_as_child

assert sys.platform != "win32"


class KeeperHandle:
    def __init__(self, link: Link, process: Process) -> None:
        self._link, self.process = link, process
        self._lock = threading.RLock()  # Groups in several threads may share a spawned keeper.

    def launch(self) -> Worker:
        with contextlib.ExitStack() as handles, contextlib.ExitStack() as on_failure:
            pipe, far_end = pipes.pair()
            on_failure.callback(pipe.close)
            handles.callback(memory.close, far_end)
            pipe.hold_far_end(far_end)
            worker_slot, slot_handle = Slot.create()
            handles.callback(memory.close, slot_handle)
            self.tell(ForkWorker(handles=[far_end, slot_handle]))
            on_failure.pop_all()
        return Worker(Link(pipe), worker_slot, Forked(worker_slot))

    def tell(self, record: Record) -> None:
        with self._lock:
            self._link.send(record)

    def is_lost(self) -> bool:
        with self._lock:
            self._link.pipe.flush()
            return self.process.exit_code() is not None

    def close(self) -> None:
        """Hang up, which makes the keeper kill its remaining workers and exit."""
        self._link.pipe.hang_up()
        if self.process.wait(2.0) is None:  # It may have been stopped.
            processes.kill_tree(self.process.pid)
            self.process.wait(2.0)
        self.process.release()


class _Child:
    def __init__(self, pid: int, lifeline: processes.Lifeline) -> None:
        self.pid, self._lifeline = pid, lifeline
        self._code: int | None = None

    def exit_code(self) -> int | None:
        if self._code is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:
                # The program ignores SIGCHLD, or has reaped the keeper itself.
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
            time.sleep(max(0.0003, waited / 10))
        return self._code

    def release(self) -> None:
        self._lifeline.close()


def fork_keeper(program: Program) -> KeeperHandle:
    """Fork a keeper, which is a snapshot of this process as it is now."""
    flush_streams()
    parent = os.getpid()

    def run_worker(parent_link: ParentLink, unblock_signals: Callable[[], object]) -> int:
        def work() -> None:
            unblock_signals()
            program.serve(parent_link)

        return run_as_child(parent_link, lifeline.far_end, work)

    with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
        pipe, far_end = pipes.pair()
        ours.callback(pipe.close)
        theirs.callback(os.close, far_end)
        lifeline = processes.Lifeline()
        ours.callback(lifeline.close)
        theirs.callback(os.close, lifeline.far_end)
        # A signal that reached the child before it was ready would run the user's program there.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        theirs.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        pid = processes.fork()
        if pid == 0:
            try:
                control = Link(pipes.Pipe(far_end, blocking=True))
                Keeper(control, parent, "fork", run_worker).run(mask)
            finally:
                os._exit(1)
        ours.pop_all()
    return KeeperHandle(Link(pipe), _Child(pid, lifeline))
