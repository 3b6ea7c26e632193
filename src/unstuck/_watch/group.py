"""The parent's record of the watched workers of one loader or pool."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from unstuck import _settings as settings
from unstuck._ipc import slot
from unstuck._os import limits
from unstuck._watch import note as notes
from unstuck._watch.note import WorkNote

if TYPE_CHECKING:
    from unstuck._watch.deaths import Loss

_REAPING_SECONDS = 1.0


class Member:
    """One worker. Only stock may reap it."""

    def __init__(self, worker_slot: slot.Slot) -> None:
        self.slot, self.fields = worker_slot, worker_slot.fields
        self.note = WorkNote.from_buffer(worker_slot.spare_area())
        self.oom_kills_before = limits.oom_kills() or 0
        self.popen: Any = None
        self.heard = 0

    @property
    def name(self) -> str:
        return f"worker {self.note.number}"

    def is_ending(self) -> bool:
        from multiprocessing.connection import wait

        return bool(wait([self.popen.sentinel], 0))

    def exit_code(self) -> int | None:
        popen = self.popen
        if sys.platform == "linux" and popen.returncode is None and popen.method != "forkserver":
            # Reaping it would hide the death from torch's handler of SIGCHLD.
            with contextlib.suppress(ChildProcessError):
                if ended := os.waitid(os.P_PID, popen.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    return ended.si_status * (1 if ended.si_code == os.CLD_EXITED else -1)
        else:
            popen.poll()
        return cast("int | None", popen.returncode)

    def new_mail(self) -> Iterator[Any]:
        start, self.heard = self.heard, self.note.mailed
        mail = io.BytesIO(data := bytes(self.slot.mail_area()[start : self.heard]))
        # A very long log overwrites the mail with text.
        while data.startswith(pickle.PROTO, mail.tell()):
            yield pickle.load(mail)


class Group:
    """`job` is one of `slot.JOBS`. `has_engine` says whether `--engine` would take it over."""

    def __init__(self, job: str, has_engine: bool) -> None:
        self.job, self.has_engine = job, has_engine
        self.reporter = settings.reporter(job, None, None)
        self.is_sampled = settings.profiles()
        self.members: list[Member] = []
        self.losses: list[Loss] = []  # the latest few
        self._numbers = itertools.count()
        # A signal's handler may ask for the losses while its thread holds this.
        self._lock = threading.RLock()

    def add(self, is_forked: bool) -> tuple[Member, int]:
        """Make the slot of a worker that is about to start. The caller closes the handle."""
        worker_slot, handle = slot.Slot.create()
        member = Member(worker_slot)
        fields, note = member.fields, member.note
        fields.job, fields.owner, fields.first_item = slot.JOBS.index(self.job), os.getpid(), -1
        note.version, note.number, note.task = notes.VERSION, next(self._numbers), -1
        note.is_sampled, note.has_engine = self.is_sampled, self.has_engine
        if is_forked:
            me = threading.current_thread()
            names = ", ".join(each.name for each in threading.enumerate() if each is not me)
            note.threads_at_fork = names.encode(errors="replace")[:119]
        self.members.append(member)
        return member, handle

    def hear(self, member: Member, message: Any) -> None:
        """Take in what a worker has left in its slot."""
        raise NotImplementedError

    def retire(self, member: Member, has_died: bool = False) -> None:
        self.members.remove(member)

    def has_news(self) -> bool:
        for member in self.members:
            if member.note.mailed != member.heard or member.note.has_finished:
                return True
        return False

    def read_news(self) -> None:
        with self._lock:
            for member in self.members.copy():
                has_finished = member.note.has_finished
                for message in member.new_mail():
                    self.hear(member, message)
                if has_finished:
                    self.retire(member)

    def await_death(self, is_sure: bool = False) -> None:
        """A process's files close a moment before it has an exit code, so wait for that.

        Unless a death `is_sure`, it waits only if a worker's sentinel has closed.
        """
        started = [member for member in self.members.copy() if member.popen]
        if is_sure or any(member.is_ending() for member in started):
            deadline = time.monotonic() + _REAPING_SECONDS
            while all(m.exit_code() is None for m in started) and time.monotonic() < deadline:
                time.sleep(0.002)

    def new_losses(self) -> list[Loss]:
        """The workers that have died since the last call."""
        with self._lock:
            self.read_news()
            ended = [(member, member.exit_code()) for member in self.members if member.popen]
            return [self.lose(member, code) for member, code in ended if code is not None]

    def lose(self, member: Member, code: int) -> Loss:
        from unstuck._watch import deaths

        pid = member.popen.pid if member.popen else member.fields.pid
        may_be_oom = (limits.oom_kills() or 0) > member.oom_kills_before
        loss = deaths.loss_of(member.slot, pid, code, may_be_oom)
        self.losses = [*self.losses[-7:], loss]
        self.retire(member, has_died=True)
        return loss

    def end(self) -> None:
        """Call when the workers' work is over."""
        with self._lock:
            self.read_news()
            for member in self.members.copy():
                self.retire(member)
