"""Submits a Pool's calls in the order that they were made, each input after the last.

Inputs may share an iterator or a random generator, so that order decides the results.
"""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from unstuck._core.stalls import Stall
from unstuck._os import stacks, threads
from unstuck._pools import messages
from unstuck._pools.engine import TaskPool
from unstuck._pools.options import PoolOptions
from unstuck._pools.task import Task

_LONGEST_BLOCK = 5.0  # seconds


class CallOrder:
    """Any thread may call. A thread of its own runs while any input is still to be drawn."""

    def __init__(self, engine: TaskPool, options: PoolOptions) -> None:
        self._engine, self._options = engine, options
        self._waiting: deque[Callable[[], None]] = deque()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._is_done = threading.Event()
        self._is_done.set()
        self._is_closed = False

    def submit(self, task: Task) -> None:
        if self._thread is None:
            self._engine.submit(task)
        else:
            self.add(functools.partial(self._engine.submit, task))

    def add(self, submit: Callable[[], None]) -> None:
        """Call `submit` when all earlier calls have been submitted."""
        with self._lock:
            if self._thread is None:
                # If a signal's handler raises in between, the thread finds no work, and ends.
                thread = threading.Thread(target=self._run, name="unstuck-imap", daemon=True)
                threads.start(thread)
                self._thread, self._engine.join_inputs = thread, self.join
                self._is_done.clear()
            self._waiting.append(submit)

    def close(self) -> None:
        """Close the engine, once all has been submitted."""
        with self._lock:
            self._is_closed = True
            if self._thread is None:
                self._engine.close()

    def join(self) -> None:
        """Call when the engine has ended. As in stock, an input may finish its current item.

        One that only waits for a queue or a semaphore is left behind, where stock hangs.
        """
        thread, clock = self._thread, self._options.notice_after
        if thread is None or thread is threading.current_thread() or not thread.is_alive():
            return
        waited, blocked = Stall(clock), Stall(clock)
        while blocked.seconds < _LONGEST_BLOCK and not self._is_done.wait(0.1):
            now, frame = time.monotonic(), sys._current_frames().get(thread.ident or 0)
            if frame is None:
                return
            is_waiting = frame.f_code is threading.Condition.wait.__code__
            blocked.see(now, (is_waiting and frame.f_locals["timeout"] is None) or None)
            waited.see(now, True)
            if waited.seconds >= waited.due:
                waited.noticed()
                lines = messages.input_outlives(waited.seconds, stacks.users_running_frame(frame))
                self._options.reporter.say("stall", lines, verdict="waiting")

    def _run(self) -> None:
        while submit := self._next():
            submit()
            del submit  # An abandoned generator must be closed before join() returns.

    def _next(self) -> Callable[[], None] | None:
        with self._lock:
            if self._thread is threading.current_thread():
                if self._waiting:
                    return self._waiting.popleft()
                self._thread = self._engine.join_inputs = None
                self._is_done.set()
                if self._is_closed:
                    self._engine.close()
        return None
