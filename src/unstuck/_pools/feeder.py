"""Draws a Pool's lazy input no faster than its results are used."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sized
from typing import Any

from unstuck._pools.engine import TaskPool
from unstuck._pools.task import Task

# Being faster than stock must not pile up more results. Up to this many bytes do no harm.
_UNREAD_BYTES = 8 << 20
_MOST_UNREAD, _MOST_ORDERED = 16, 2  # results for each worker, once they pass those bytes
_RESULT_OVERHEAD = 128  # bytes
_READER_AWAY = 1.0  # seconds


class Feeder:
    def __init__(self, engine: TaskPool, result: Any, later_calls: Sized) -> None:
        self._engine, self._result, self._later_calls = engine, result, later_calls
        self._unread: Any = getattr(result, "_items", None)  # A map's result has no such queue.
        self._most_ordered = _MOST_ORDERED * engine.size
        self._most_unread, self._has_waited_for_reader = 1, False
        self.sent = self._finished = 0
        self._result_size = _UNREAD_BYTES  # Results count as large until one has arrived.
        self._room = threading.Event()
        self._read, self._read_at = 0, -_READER_AWAY

    def feed(self, tasks: Iterator[Task]) -> BaseException | None:
        """Each task is pickled before the next is drawn: the input may reuse what it yields.

        Returns the error that ended the input or the pool, if any.
        """
        engine = self._engine
        while engine.broken is None:
            try:
                task = next(tasks, None)
                if task is None:
                    return None
                engine.feed(task)
            except BaseException as error:
                return error
            self.sent += 1
            # Stock's pipe likewise holds up its input until a worker has read a large item.
            while self._unread is not None and self._holds_large_pickle(task):
                time.sleep(0.0005)
            del task
            if self._unread is not None:
                self._wait_for_room()
        return engine.broken

    def finished(self, result_size: int) -> None:
        self._finished += 1
        self._result_size = result_size + _RESULT_OVERHEAD
        self._most_ordered = _MOST_ORDERED * self._engine.size
        if self._has_waited_for_reader and not self._unread:
            # The reader has run dry because we held back, so it needs a longer queue.
            self._most_unread = min(2 * self._most_unread, _MOST_UNREAD * self._engine.size)
            self._has_waited_for_reader = False
        ordered = self.sent - self._finished
        if not (self._room.is_set() or self._is_many(2 * ordered, 2 * self._most_ordered)):
            self._room.set()

    def _wait_for_room(self) -> None:
        engine, unread = self._engine, self._unread
        while self._is_many(self.sent - self._finished, self._most_ordered):
            if engine.broken is not None:
                return
            if not self._room.wait(0.5):
                # Slow tasks pile nothing up, and they may be waiting for more to be drawn.
                self._most_ordered = min(2 * self._most_ordered, 64 + _MOST_UNREAD * engine.size)
            self._room.clear()
        while self._is_many(len(unread), self._most_unread) and self._is_being_read():
            if engine.broken is not None or self._later_calls:
                return
            self._has_waited_for_reader = True
            time.sleep(0.002)

    def _holds_large_pickle(self, task: Task) -> bool:
        packed, engine = task.packed, self._engine
        if packed is None or packed.reuses_blocks:
            return False
        return engine.broken is None and not engine.has_started(task)

    def _is_many(self, results: int, most: int) -> bool:
        return results > most and results * self._result_size > _UNREAD_BYTES

    def _is_being_read(self) -> bool:
        """A reader that has gone away may be waiting for all the work to be done."""
        now, read = time.monotonic(), self._result._index - len(self._unread)
        if read > self._read:
            self._read, self._read_at = read, now
        return now - self._read_at < _READER_AWAY
