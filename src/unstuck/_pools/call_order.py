"""Submits a Pool's calls in the order that they were made, each lazy input after the last.

Inputs may share an iterator or a random generator, so that order decides the results.
"""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from unstuck._os import threads
from unstuck._pools import messages
from unstuck._pools.engine import TaskPool
from unstuck._pools.task import Task
from unstuck._report.output import Reporter
from unstuck._supervisor import exits

_OVERTAKE_AFTER = 3.0  # seconds
_LONGEST_DRAW = 5.0  # Stock's terminate() waits for an input's next item, even for ever.


class _Turn(NamedTuple):
    submit: Callable[[], None]
    may_be_overtaken: bool


class CallOrder:
    """Any thread may call. A thread of its own runs while any input is still to be drawn."""

    def __init__(self, engine: TaskPool, reporter: Reporter) -> None:
        self._engine, self._reporter = engine, reporter
        self.may_overtake = True  # If not, a call waits for ever behind an endless input.
        self.waiting: deque[_Turn] = deque()
        self._lock = threading.RLock()
        self._threads: list[threading.Thread] = []  # the leader, and those that were overtaken
        self._leader: threading.Thread | None = None
        self._may_be_overtaken = self._is_closed = False
        self._timer: threading.Timer | None = None

    def submit(self, task: Task) -> None:
        if self._leader is None:
            self._engine.submit(task)
        else:
            self._add(_Turn(functools.partial(self._engine.submit, task), False))

    def feed(self, submit: Callable[[], None], items: object) -> None:
        """`submit` draws on `items`."""
        self._add(_Turn(submit, self.may_overtake and _seems_endless(items)))

    def _add(self, turn: _Turn) -> None:
        with self._lock:
            if self._leader is None:
                self._start_leader()
            self.waiting.append(turn)
            self._set_timer()

    def close(self) -> None:
        """Close the engine, once all has been submitted."""
        with self._lock:
            self._is_closed = True
            if not self._threads:
                self._engine.close()

    def join(self) -> None:
        """Call when the engine has ended. The program may then close an input, or exit."""
        deadline = time.monotonic() + (0.1 if exits.ending_by_interrupt() else _LONGEST_DRAW)
        for thread in self._threads.copy():
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _start_leader(self) -> None:
        leader = threading.Thread(target=self._run, name="unstuck-imap", daemon=True)
        threads.start(leader)
        self._leader, self._may_be_overtaken = leader, False
        self._threads.append(leader)
        self._engine.join_inputs = self.join

    def _run(self) -> None:
        while turn := self._next_turn():
            turn.submit()
            del turn  # An abandoned generator must be closed before join() returns.

    def _next_turn(self) -> _Turn | None:
        me = threading.current_thread()
        with self._lock:
            if self._leader is me:
                if self._timer:
                    self._timer.cancel()
                    self._timer = None
                if self.waiting:
                    turn = self.waiting.popleft()
                    self._may_be_overtaken = turn.may_be_overtaken
                    self._set_timer()
                    return turn
                self._leader = None
            self._threads.remove(me)
            if not self._threads:
                self._engine.join_inputs = None
                if self._is_closed:
                    self._engine.close()
        return None

    def _set_timer(self) -> None:
        if self._may_be_overtaken and self.waiting and not self._timer:
            self._timer = timer = threading.Timer(_OVERTAKE_AFTER, self._overtake)
            timer.name, timer.daemon = "unstuck-overtake", True
            threads.start(timer)

    def _overtake(self) -> None:
        with self._lock:
            if self._timer is not threading.current_thread():
                return
            self._timer = None
            if self._engine.broken is None:
                self._reporter.warn_once("overtaken", messages.overtaken(_OVERTAKE_AFTER))
            self._start_leader()


def _seems_endless(items: Any) -> bool:
    try:
        return len(items) >= 10**9
    except Exception:  # A tqdm with no total has a __len__ that raises.
        return True
