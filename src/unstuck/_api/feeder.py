"""Draws a Pool's lazy input on a thread of its own, since the input may block or never end."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from unstuck._runtime.pool import TaskPool
from unstuck._runtime.task import Task

_UNREAD_BYTES = 8 << 20
_UNREAD_RESULTS = 16  # for each worker
_RESULT_OVERHEAD = 128
_READER_AWAY = 1.0  # seconds


class Feeder:
    def __init__(self, engine: TaskPool, result: Any) -> None:
        self._engine, self._result = engine, result
        self._unread = getattr(result, "_items", ())  # a map's results are read all at once
        self.sent = self.result_size = 0
        self._read, self._read_at = 0, -_READER_AWAY

    def feed(self, tasks: Iterator[Task]) -> None:
        """Each task is pickled before the next is drawn: the input may reuse what it yields."""
        engine, unread, most = self._engine, self._unread, _UNREAD_RESULTS * self._engine.size
        for task in tasks:
            engine.feed(task)
            self.sent += 1
            del task
            while len(unread) > most and self._outruns_its_reader() and engine.broken is None:
                time.sleep(0.005)
            if engine.broken is not None:  # its loop must not take this for the end of the input
                raise engine.broken

    def _outruns_its_reader(self) -> bool:
        """Being faster than stock must not pile up more results. A reader that has gone away may
        be waiting for all the work to be done, so it holds nothing up."""
        count = len(self._unread)
        if count * (self.result_size + _RESULT_OVERHEAD) < _UNREAD_BYTES:
            return False
        now, read = time.monotonic(), self._result._index - count
        if read > self._read:
            self._read, self._read_at = read, now
        return now - self._read_at < _READER_AWAY
