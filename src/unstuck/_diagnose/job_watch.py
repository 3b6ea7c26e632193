"""Watches a process and all its descendants."""

from __future__ import annotations

import ctypes
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace

from unstuck._diagnose.probes import family
from unstuck._diagnose.process_watch import Watch, pause
from unstuck._diagnose.rules import stock
from unstuck._diagnose.rules.job import (
    Exit,
    Job,
    Member,
    Published,
    WorkerStatus,
    with_shared_evidence,
)
from unstuck._diagnose.rules.position import READINGS_NEEDED
from unstuck._ipc import slot
from unstuck._os import limits
from unstuck._os.native import memory

_STEP = 0.1
_DUMPS_PER_LOOK = 5
_DUMPS_IN_ALL = 60
_DUMPS_AT_ONCE = 4
_DUMP_TIMEOUT = 10.0


@dataclass
class _Subject:
    watch: Watch
    parent: int
    obituary: family.Obituary
    since: float = field(default_factory=time.monotonic)
    python: bool = False
    dumping: Future[None] | None = None
    dumped_at: float = 0.0
    first_status: tuple[float, WorkerStatus] | None = None


class JobWatch:
    """Each `look` takes about `seconds`, and builds on those before it."""

    def __init__(self, pid: int, seconds: float) -> None:
        self._pid = pid
        self._seconds = seconds
        self._subjects: dict[int, _Subject] = {}
        self._exits: dict[int, Exit] = {}

    def look(self) -> Job | None:
        """None if the process has ended."""
        self._exits.clear()
        with ThreadPoolExecutor(_DUMPS_AT_ONCE) as dumpers:
            # Loops can be read only once py-spy has found the interpreter.
            self._step(dumpers)
            wait([s.dumping for s in self._subjects.values() if s.dumping])
            start, steps = time.monotonic(), 0
            # A loaded machine gives fewer readings a second, so go on until there are enough.
            while time.monotonic() - start < self._seconds or steps <= READINGS_NEEDED:
                pause(_STEP)
                self._step(dumpers)
                steps += 1
                if self._pid not in self._subjects:
                    return None
        seconds = time.monotonic() - start
        # Too little is known of a process that has only just started.
        members = tuple(
            self._member(subject)
            for subject in self._subjects.values()
            if subject.since <= start + seconds * 0.7 and not subject.watch.gone
        )
        if not members or members[0].pid != self._pid:
            return None
        job = Job(
            members,
            exits=tuple(self._exits.values()),
            newcomers=len(self._subjects) - len(members),
            seconds=seconds,
            oom_kills=limits.oom_kills(self._pid) or 0,
        )
        return with_shared_evidence(job)

    def _step(self, dumpers: ThreadPoolExecutor) -> None:
        relatives = family.relatives(self._pid)
        living = {relative.pid: relative for relative in relatives if not relative.dead}
        # A list of children that is read while it changes can leave one out.
        for pid in self._subjects.keys() - living.keys():
            if self._subjects[pid].watch.gone or not family.is_alive(pid):
                ended = self._subjects.pop(pid)
                self._exits[pid] = Exit(pid, ended.parent, False, ended.obituary.exit_code())
        for pid, exit in self._exits.items():
            self._exits[pid] = replace(exit, unreaped=False)
        for dead in (relative for relative in relatives if relative.dead):
            self._exits[dead.pid] = Exit(dead.pid, dead.parent, True, dead.exit_code)
        for pid, relative in living.items():
            if pid not in self._subjects:
                watch = Watch(pid, memory=self._seconds)
                self._subjects[pid] = _Subject(watch, relative.parent, family.Obituary(pid))
        for subject in self._subjects.values():
            self._read(subject, dumpers)

    def _read(self, subject: _Subject, dumpers: ThreadPoolExecutor) -> None:
        watch, now = subject.watch, time.monotonic()
        watch.look()
        # Each dump starts a process, and many workers together give enough samples, so take fewer
        # dumps of each.
        dumps = max(1, min(_DUMPS_PER_LOOK, _DUMPS_IN_ALL // len(self._subjects)))
        if now - subject.dumped_at < self._seconds / dumps:
            return
        if subject.dumping is None or subject.dumping.done():
            subject.dumped_at = now
            # This is asked each time, since the process may call exec.
            subject.python = family.is_python(watch.pid)
            if subject.python:
                subject.dumping = dumpers.submit(watch.read_stacks, _DUMP_TIMEOUT)
            if subject.first_status is None and (status := read_status(watch.pid)):
                subject.first_status = now, status

    def _member(self, subject: _Subject) -> Member:
        finding = subject.watch.conclude()
        if not subject.python:
            # "Unknown" here means that it uses no CPU, and more rights would not reveal more.
            verdict = "waiting" if finding.verdict == "unknown" else finding.verdict
            finding = replace(finding, verdict=verdict, obstacle="not python")
        published = None
        if subject.first_status and (status := read_status(finding.pid)):
            now, (then, first) = time.monotonic(), subject.first_status
            published = Published(first, status, now - then)
            subject.first_status = now, status
        role = "worker" if published else stock.role_of(finding)
        return Member(finding, subject.parent, family.short_command(finding.pid), role, published)


def read_status(pid: int) -> WorkerStatus | None:
    """None for a process that is no worker of ours."""
    size = ctypes.sizeof(slot.Fields)
    for data in memory.read_slots_of(pid, size):
        fields = slot.Fields.from_buffer_copy(data.ljust(size, b"\0"))
        # A process that a worker forked holds that worker's slot too.
        if fields.version == slot.VERSION and fields.pid == pid:
            in_item = fields.phase == slot.WORKING
            first = fields.first_item
            return WorkerStatus(
                job=slot.JOBS[fields.job],
                owner=fields.owner,
                phase=slot.PHASES[fields.phase],
                item=first + max(0, fields.offset_in_task()) if in_item and first >= 0 else None,
                items_done=max(0, fields.ticks - in_item),
                job_done=fields.job_done,
                job_total=fields.job_total or None,
            )
    return None
