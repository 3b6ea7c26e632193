"""Starts a worker through stock's fork server, which the program's other processes use too."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading
from multiprocessing import connection, forkserver

from unstuck._os.native import pipes, processes
from unstuck._worker.spawned import ServedEntry

assert sys.platform != "win32"

_SERVER_LOST = 255  # the exit code that stock gives then


def _connect(descriptors: list[int]) -> tuple[int, int]:
    """A server that has died in its preloads looks like one that dies a moment later."""
    try:
        return forkserver.connect_to_new_process(descriptors)
    except ConnectionError:
        return os.open(os.devnull, os.O_RDONLY), os.open(os.devnull, os.O_WRONLY)


class Served:
    """A child of the server, which reports first its pid and then its exit code.

    Nothing here waits for the server, which may still be importing its preloads.
    """

    def __init__(self, package_root: str) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.pipe, far_end = pipes.pair()
            ours.callback(self.pipe.close)
            theirs.callback(os.close, far_end)
            self.pipe.hold_far_end(far_end)
            self._lifeline = processes.Lifeline()
            ours.callback(self._lifeline.close)
            theirs.callback(os.close, self._lifeline.far_end)
            status, data = _connect([far_end, self._lifeline.far_end])
            self._status = connection.Connection(status, writable=False)
            theirs.callback(os.close, data)
            # The child takes these for stock's preparation and for the process to run.
            preparation = {"sys_path": [*sys.path, package_root]}
            with contextlib.suppress(BrokenPipeError), open(data, "wb", closefd=False) as file:
                file.write(pickle.dumps(preparation) + pickle.dumps(ServedEntry()))
            ours.pop_all()
        self._reports: list[int] = []
        self._reading = threading.RLock()  # The program may ask from any thread.

    def _read(self, count: int) -> list[int]:
        with self._reading:
            while len(self._reports) < count and not self._status.closed and self._status.poll():
                try:
                    self._reports.append(forkserver.read_signed(self._status.fileno()))
                except (OSError, EOFError):
                    self._reports.append(_SERVER_LOST if self._reports else 0)
        return self._reports

    @property
    def pid(self) -> int:
        return next(iter(self._read(1)), 0)

    def exit_code(self) -> int | None:
        return next(iter(self._read(2)[1:]), None)

    def wait(self, timeout: float | None) -> int | None:
        with contextlib.suppress(OSError):  # It has been released.
            while self.exit_code() is None and self._status.poll(timeout):
                pass
        return self.exit_code()

    def release(self) -> None:
        self._lifeline.close()
        with self._reading:
            self._status.close()
