"""The parent's side of a keeper, on the platforms that have fork."""

from __future__ import annotations

import contextlib
import sys
import threading

from unstuck._ipc.link import Link
from unstuck._ipc.protocol import ForkWorker, Record
from unstuck._ipc.slot import Slot
from unstuck._os.native import memory, pipes, processes
from unstuck._supervisor.worker import Forked, Process, Worker, let_go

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
        let_go(self.process)
