"""Gives each worker of another package's pool a slot, and looks at the slots from a thread."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from unstuck import _settings as settings
from unstuck._core.stalls import Stall
from unstuck._ipc import slot
from unstuck._os import limits, threads
from unstuck._worker.foreign import TaskNote, WatchedLoop

if TYPE_CHECKING:
    from unstuck._pools.foreign.reports import Loss, Reports
    from unstuck._wrong_data.pools import PoolJudge

_EXAMINE_AFTER = 5.0  # seconds on one task


class Member:
    """One worker. `process` is the pool's own object, and only the pool's threads may reap it."""

    def __init__(self, process: Any, worker_slot: slot.Slot, name: str, notice_after: float):
        self.process, self.slot, self.name = process, worker_slot, name
        self.fields, self.note = worker_slot.fields, TaskNote.from_buffer(worker_slot.spare_area())
        self.stall, self.on_task = Stall(notice_after), Stall(notice_after)
        self.oom_kills_before = limits.oom_kills()
        self._popen: Any = None
        self._read = 0

    @property
    def pid(self) -> int:
        self._popen = self._popen or self.process._popen
        return self._popen.pid if self._popen else 0

    def exit_code(self) -> int | None:
        return self._popen.returncode if self.pid else None

    def new_mail(self) -> Iterator[Any]:
        start, self._read = self._read, self.note.mailed
        mail = io.BytesIO(data := bytes(self.slot.mail_area()[start : self._read]))
        # A very long log overwrites the mail with text.
        while data.startswith(pickle.PROTO, mail.tell()):
            yield pickle.load(mail)


class PoolWatch:
    """`first_item` gives the place in the input at which a worker's task starts, if it is known."""

    def __init__(self, job: str, context: str, first_item: Callable[[TaskNote], int | None]):
        self.reporter = settings.reporter(job, None, None)
        self.notice_after = settings.notice_after(None)
        self.first_item, self._context = first_item, context
        self.threads_at_fork: list[str] = []
        self._members: list[Member] = []
        self._numbers = itertools.count()
        self._reports: Reports | None = None
        self._judge: PoolJudge | None = None
        self.has_initializer = False
        self._lock = threading.Lock()

    def make_process(self, make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the pool's `Process`, with our wrapper around its work loop."""
        try:
            worker_slot, handle = slot.Slot.create()
        except OSError:  # With no descriptor to spare, the worker runs unwatched.
            return make(*args, **kwargs)
        kwargs["target"] = WatchedLoop(kwargs["target"], handle, self._context)
        process = make(*args, **kwargs)
        worker_slot.fields.job = slot.JOBS.index(self.reporter.job)
        worker_slot.fields.owner = os.getpid()
        name = f"worker {next(self._numbers)}"
        self._members.append(Member(process, worker_slot, name, self.notice_after))
        return process

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Look for stalls in the meantime.

        The pool's own thread cannot do it, since `why` takes its wake-ups for arriving results.
        """
        stop = threading.Event()
        thread = threading.Thread(target=self._run, args=(stop,), name="unstuck-watch", daemon=True)
        with contextlib.suppress(RuntimeError):  # There are too many threads, or Python is exiting.
            threads.start(thread)
        try:
            yield
        finally:
            stop.set()
            if thread.is_alive():
                thread.join()
            with self._lock:
                self._hear()
            self._members.clear()

    def _run(self, stop: threading.Event) -> None:
        is_busy = True
        # Where no worker can be replaced, its memory is watched once a tenth of the room is gone.
        room = limits.memory_room().available if limits.dies_with_its_workers() else 0
        with contextlib.ExitStack() as at_end:
            while not stop.wait(min(0.25 if is_busy or room else 1.0, self.notice_after / 8)):
                # Whatever goes wrong while watching must not reach the job that is watched.
                with self._lock, contextlib.suppress(Exception):
                    if room and limits.memory_room().available < 0.9 * room:
                        room = 0
                        at_end.callback(self._load_reports().watch_memory(self._members))
                    is_busy = self._look(time.monotonic())

    def _hear(self) -> None:
        """Judge the evidence of wrong data that the workers have left."""
        members = self._members.copy()
        with contextlib.suppress(Exception):
            for member in members:
                for examined in member.new_mail():
                    from unstuck._wrong_data.pools import PoolJudge

                    self._judge = self._judge or PoolJudge(self.reporter, self.has_initializer)
                    self._judge.hear(member.name, examined, len(members))

    def _look(self, now: float) -> bool:
        busy = []
        self._hear()
        for member in self._members.copy():
            fields, has_ended = member.fields, member.exit_code() is not None
            if has_ended and member.note.has_finished:
                self._members.remove(member)
            is_due = member.pid and not has_ended and fields.phase != slot.IDLE
            is_due = is_due and not member.note.has_finished
            member.stall.see(now, (fields.task, fields.ticks, fields.phase) if is_due else None)
            member.on_task.see(now, fields.task if is_due else None)
            if is_due:
                busy.append(member)
        longest = max((member.on_task.seconds for member in busy), default=0)
        if self._reports or longest >= min(_EXAMINE_AFTER, self.notice_after / 4):
            self._load_reports().look(now, busy)
        return bool(busy)

    def _load_reports(self) -> Reports:
        # The diagnosis takes a tenth of a second to import, and short tasks never need it.
        from unstuck._pools.foreign.reports import Reports

        self._reports = self._reports or Reports(self)
        return self._reports

    def losses(self) -> list[Loss]:
        """The workers that have died in their loop, and been reaped, since the last call."""
        with self._lock:
            self._hear()
            ended = [member for member in self._members.copy() if member.exit_code() is not None]
            for member in ended:
                self._members.remove(member)
            return [self._load_reports().loss(m) for m in ended if not m.note.has_finished]
