"""Hands a pool's outcomes to its front end, in the order that they came.

A Pool's callbacks run on a thread of their own, as in stock, so that a slow one holds up neither
the pickling nor the sending of tasks.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from typing import Any

from unstuck._os import threads
from unstuck._pools.task import Task

# The task, whether it has succeeded, and the arguments for its succeed() or fail().
Outcome = tuple[Task, bool, Any, Any]

_ROOM = 1 << 20  # This many bytes of results may wait for a callback. Stock's pipe takes 64 KB.
_OVERHEAD = 64  # bytes for each result


class Deliveries:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._backlog: deque[Outcome] = deque()  # Its first stays in it while it is delivered.
        self._size = 0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._is_closed = False

    # Any thread may call these.

    def abort(self, error: BaseException) -> None:
        """Whatever waits for a callback fails with `error`."""
        with self._changed:
            self._error = error if self._error is None else self._error
            self._changed.notify_all()

    def join(self) -> None:
        while self._thread and self._thread.is_alive() and not self.is_in_callback():
            self._thread.join(0.5)

    def is_in_callback(self) -> bool:
        return threading.current_thread() is self._thread

    # The pool's thread calls these, with no lock held.

    def hand_over(self, outcomes: list[Outcome]) -> None:
        outcomes.reverse()
        while outcomes:  # Each result is freed as soon as it has been handed over.
            if self._backlog or outcomes[-1][0].has_callback:
                if self._has_thread():
                    self._queue(outcomes)
                else:
                    self._deliver(*outcomes.pop())
                continue
            task, has_succeeded, outcome, detail = outcomes.pop()
            if has_succeeded:
                task.succeed(outcome, detail)
            else:
                task.fail(outcome, detail)

    def close(self) -> None:
        """Wait until all is delivered, unless it is aborted."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._backlog or self._error is not None)

    def _has_thread(self) -> bool:
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="unstuck-callbacks", daemon=True)
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
                threads.start(thread)
                self._thread = thread
        return self._thread is not None

    def _queue(self, outcomes: list[Outcome]) -> None:
        with self._changed:
            while outcomes:
                self._size += outcomes[-1][0].result_size + _OVERHEAD
                self._backlog.append(outcomes.pop())
            self._changed.notify_all()
            self._changed.wait_for(self._has_room)

    def _has_room(self) -> bool:
        return self._size < _ROOM or len(self._backlog) <= self._workers or self._error is not None

    # The rest runs in the callbacks' thread.

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self._is_closed)
                if not self._backlog:
                    return
            self._deliver(*self._backlog[0])
            with self._changed:
                self._size -= self._backlog.popleft()[0].result_size + _OVERHEAD
                self._changed.notify_all()

    def _deliver(self, task: Task, has_succeeded: bool, outcome: Any, detail: Any) -> None:
        if self._error is not None:
            task.fail(self._error)
        elif has_succeeded:
            task.succeed(outcome, detail)
        else:
            task.fail(outcome, detail)
