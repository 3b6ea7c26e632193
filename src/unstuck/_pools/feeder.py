"""Draws a Pool's lazy input on a thread of its own, since the input may block or never end."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from typing import Any

from unstuck._pools.engine import TaskPool
from unstuck._pools.task import Task

_UNREAD_BYTES = 8 << 20
_UNREAD_RESULTS = 16  # for each worker
_FIRST_AHEAD = 64  # tasks, until a result shows their size
_RESULT_OVERHEAD = 128
_READER_AWAY = 1.0  # seconds


class Feeder:
    def __init__(self, engine: TaskPool, result: Any) -> None:
        self._engine, self._result = engine, result
        self._unread: Any = getattr(result, "_items", None)  # A map's result has no such queue.
        self._few = _UNREAD_RESULTS * engine.size
        self.sent = self._finished = 0
        self._result_size = _UNREAD_BYTES // _FIRST_AHEAD
        self._room = threading.Event()
        self._read, self._read_at = 0, -_READER_AWAY

    def feed(self, tasks: Iterator[Task]) -> None:
        """Each task is pickled before the next is drawn: the input may reuse what it yields."""
        engine, unread = self._engine, self._unread
        for task in tasks:
            engine.feed(task)
            self.sent += 1
            # Stock's pipe likewise holds up its input until a worker has read a large item.
            while unread is not None and self._holds_large_pickle(task):
                time.sleep(0.0005)
            del task
            while unread is not None and engine.broken is None:
                if self._is_many(self.sent - self._finished):
                    self._room.wait(0.5)
                    self._room.clear()
                elif self._is_many(len(unread)) and self._is_being_read():
                    time.sleep(0.005)
                else:
                    break
            if engine.broken is not None:  # The reader must not take this for the input's end.
                raise engine.broken

    def finished(self, result_size: int) -> None:
        self._finished += 1
        self._result_size = result_size + _RESULT_OVERHEAD
        if not (self._room.is_set() or self._is_many(2 * (self.sent - self._finished))):
            self._room.set()

    def _holds_large_pickle(self, task: Task) -> bool:
        packed, engine = task.packed, self._engine
        if packed is None or packed.reuses_blocks:
            return False
        return engine.broken is None and not engine.has_started(task)

    def _is_many(self, results: int) -> bool:
        """Being faster than stock must not pile up more results."""
        return results > self._few and results * self._result_size > _UNREAD_BYTES

    def _is_being_read(self) -> bool:
        """A reader that has gone away may be waiting for all the work to be done."""
        now, read = time.monotonic(), self._result._index - len(self._unread)
        if read > self._read:
            self._read, self._read_at = read, now
        return now - self._read_at < _READER_AWAY
