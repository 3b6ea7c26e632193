"""Detects that a worker died while holding a lock that is shared between processes.

Such a lock records no owner. It counts as lost once it has never been free since the death, and for
a while no living worker could have been holding it.
"""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from unstuck._core.events import Death
from unstuck._diagnose.snapshot import ProcessSample
from unstuck._ipc import slot
from unstuck._os import threads
from unstuck._report.output import Reporter, paragraph
from unstuck._supervisor import messages, shared_locks
from unstuck._supervisor.worker import Worker, has_other_children
from unstuck.errors import WorkerDied

_LOST_AFTER = 2.0  # seconds
_LOST_AFTER_IF_UNSURE = 15.0  # This applies if a process that we cannot inspect may hold the lock.
_LONGEST_BLOCK = 20.0
_STEP = 0.1

_watches: list[LockWatch] = []


@dataclass(eq=False)
class _Suspect:
    """A lock that was held when a worker died."""

    lock: shared_locks.SharedLock
    worker: str
    death: Death
    since: float  # when it last may have been in normal use
    is_cleared: bool = False
    is_reported: bool = False

    def wait_until_free(self) -> None:
        with contextlib.suppress(Exception):  # For example, its Manager has ended.
            while not (self.is_cleared or self.lock.comes_free(0.5)):
                pass
        self.is_cleared = True

    def lines(self, is_sure: bool) -> list[str]:
        return messages.lock_left_taken(self.worker, self.death, self.lock.name(), is_sure)


class LockWatch:
    """Watches the shared locks that were taken when a worker of one group died.

    With `unattended`, the program's own thread runs the group, and could be the next to wait for
    the lock. check() then blocks until the lock comes free or counts as lost.
    """

    def __init__(self, workers: list[Worker], reporter: Reporter, unattended: bool) -> None:
        self._workers, self._reporter, self._unattended = workers, reporter, unattended
        self.suspects: list[_Suspect] = []
        self.thread = threading.current_thread()
        self._noted: set[int] = set()
        self._cpu: dict[int, float] = {}
        self._looked = self._block_until = 0.0
        self._is_checking = False
        self._error: WorkerDied | None = None
        _watches.append(self)
        if unattended and shared_locks.may_exist():
            _install_sigchld_handler()

    def close(self) -> None:
        for suspect in self.suspects:
            suspect.is_cleared = True
        self.suspects, self._error = [], None
        if self in _watches:
            _watches.remove(self)
        if not any(watch._unattended for watch in _watches):
            _remove_sigchld_handler()

    def note(self, worker: Worker, death: Death) -> None:
        at_rest = worker.fields.phase in (slot.IDLE, slot.STARTING)
        was_orderly = worker.failed or (at_rest and not death.code)
        is_fatal = worker.kill_error and self._unattended
        if self not in _watches or was_orderly or is_fatal or death.pid in self._noted:
            return
        self._noted.add(death.pid)
        now, known = time.monotonic(), [s.lock.lock for s in self.suspects if not s.is_cleared]
        self._block_until = now + _LONGEST_BLOCK * self._unattended
        for lock in shared_locks.taken():
            if not any(lock.lock is other for other in known):
                self.suspects.append(suspect := _Suspect(lock, worker.name, death, now))
                if lock.reader is None:
                    waiter = threading.Thread(
                        None, suspect.wait_until_free, "unstuck-lock", daemon=True
                    )
                    with contextlib.suppress(RuntimeError):
                        threads.start(waiter)

    def check(self, may_block: bool = True) -> None:
        """Raises if a lock is lost. A death that ends the job anyway needs no wait for that."""
        self._is_checking = True
        try:
            self._look()
            while undecided := [s for s in self.suspects if s.lock.is_mutex and not s.is_reported]:
                if not (self._unattended and may_block):
                    break
                if time.monotonic() > self._block_until:
                    self._report(undecided[0])
                time.sleep(0.01)
                self._look()
        finally:
            self._is_checking = False

    def _look(self) -> None:
        if self._error:  # Raise it again, since the program may have caught it outside the loader.
            raise self._error
        now = time.monotonic()
        for suspect in self.suspects:
            suspect.is_cleared |= not suspect.lock.may_be_lost()
        self.suspects = [suspect for suspect in self.suspects if not suspect.is_cleared]
        if not self.suspects or now < self._looked + _STEP:
            return
        self._looked = now
        samples = _samples(self._workers)
        for suspect in self.suspects:
            lock = suspect.lock
            roles = {self._role(*pair, lock.is_remote) for pair in samples.items()}
            is_needed = "waits" in roles or (self._unattended and lock.is_mutex)
            try:
                if "may hold" in roles or not (lock.is_wanted() and (is_needed or lock.is_mutex)):
                    suspect.since = now
            except (OSError, ValueError):  # The queue has been closed.
                suspect.is_cleared = True
                continue
            if suspect.is_cleared or now - suspect.since < _lost_after(lock):
                continue
            if is_needed:
                raise self._give_up(suspect)
            self._report(suspect)
        self._cpu = {worker.pid: sample.cpu for worker, sample in samples.items() if sample}

    def _give_up(self, suspect: _Suspect) -> WorkerDied:
        """Make the error, and print it: the program may need the lock to log it, or to exit."""
        lines = suspect.lines(is_sure=True)
        self._error = error = WorkerDied(paragraph(lines))
        error.exitcode, error.where = suspect.death.code, suspect.death.where
        self._reporter.say("death", lines)
        return error

    def _report(self, suspect: _Suspect) -> None:
        if not suspect.is_reported:
            suspect.is_reported = True
            self._reporter.say("death", suspect.lines(is_sure=False))

    def _role(self, worker: Worker, sample: ProcessSample | None, is_remote: bool) -> str:
        """Whether the worker "may hold" the lock, "waits" for it, or neither ("")."""
        if sample is None:
            return "may hold"
        at_work = worker.fields.phase not in (slot.IDLE, slot.SENDING)
        if sample.threads[0].state == "unknown":  # This system shows only CPU time.
            computes = sample.cpu - self._cpu.get(worker.pid, -math.inf) > _STEP / 2
            return "" if not at_work else "may hold" if computes else "waits"
        waits = [thread.wait for thread in sample.threads]
        # Where the system call cannot be read, a shared lock looks like any other lock.
        waiting = [
            wait is not None
            and (
                wait.kind == ("socket" if is_remote else "shared lock")
                or (wait.kind == "lock" and wait.timed is None)
            )
            for wait in waits
        ]
        # A queue's own thread holds the write lock for as long as the pipe is full.
        writes = any(wait and wait.kind == "pipe" and wait.writing for wait in waits)
        if writes or (at_work and not waiting[0]):
            return "may hold"
        return "waits" if (waiting[0] and at_work) or any(waiting[1:]) else ""

    def notice_deaths(self) -> None:
        """Check for deaths while the group is not being pumped."""
        if self._unattended and not (self._is_checking or self._error):
            for worker in list(self._workers):
                if (code := worker.process.exit_code()) is not None:
                    self.note(worker, worker.death(code, None))
            if self.suspects:
                self.check()


def _samples(workers: list[Worker]) -> dict[Worker, ProcessSample | None]:
    from unstuck._diagnose.collect.probe import open_probe  # A healthy run does not need it.

    living = [worker for worker in list(workers) if worker.process.exit_code() is None]
    return {w: open_probe(w.pid).sample() if w.pid else None for w in living}


def _lost_after(lock: shared_locks.SharedLock) -> float:
    has_other_processes = (
        has_other_children() or multiprocessing.parent_process() or len(_watches) > 1
    )
    is_plain = lock.is_mutex and not lock.is_remote and sys.platform == "linux"
    return _LOST_AFTER if is_plain and not has_other_processes else _LOST_AFTER_IF_UNSURE


# A SIGCHLD handler, like torch's, reaches the main thread even while that waits for the lost lock
# somewhere outside the loader.


class _SigchldHandler:
    def __init__(self, before: Callable[..., object] | int) -> None:
        self.before = before

    def __call__(self, number: int, frame: Any) -> None:
        if callable(self.before):
            self.before(number, frame)
        while frame and not frame.f_globals.get("__name__", "").startswith("unstuck._supervisor."):
            frame = frame.f_back
        if frame is None:  # Otherwise a group is running, and will notice the death itself.
            for watch in list(_watches):
                if watch.thread is threading.current_thread():
                    watch.notice_deaths()


def _handler() -> Any:
    """The current SIGCHLD handler, or None if this thread cannot change it."""
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGCHLD) if is_main and sys.platform != "win32" else None


def _install_sigchld_handler() -> None:
    before = _handler()
    if before not in (None, signal.SIG_IGN) and not isinstance(before, _SigchldHandler):
        signal.signal(signal.SIGCHLD, _SigchldHandler(before))


def _remove_sigchld_handler() -> None:
    if isinstance(handler := _handler(), _SigchldHandler):
        signal.signal(signal.SIGCHLD, handler.before)


def _forget_parents() -> None:
    _watches.clear()
    _remove_sigchld_handler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents)
