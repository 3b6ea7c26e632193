"""Watches a process and all its descendants, and the other processes that they wait for."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace

from unstuck._core.frames import Frame
from unstuck._diagnose.probes import process_tree, ranks
from unstuck._diagnose.process_watch import Watch, pause
from unstuck._diagnose.render.rank_accounts import with_accounts
from unstuck._diagnose.rules import stock
from unstuck._diagnose.rules.activity import PROOF_SECONDS
from unstuck._diagnose.rules.graph import follow
from unstuck._diagnose.rules.job import (
    Exit,
    Job,
    Member,
    Published,
    WorkerStatus,
    with_shared_evidence,
)
from unstuck._diagnose.rules.position import READINGS_NEEDED
from unstuck._diagnose.rules.threads import DeadThread
from unstuck._ipc import notes, slot
from unstuck._os import limits
from unstuck._os.native import memory

_STEP = 0.1
_DUMPS_PER_LOOK = 5
_DUMPS_IN_ALL = 60
_DUMPS_AT_ONCE = 4
_DUMP_TIMEOUT = 10.0
_MOST_OUTSIDE_HOPS = 3
_MOST_OUTSIDERS = 16


@dataclass
class _Watched:
    watch: Watch
    parent: int
    exit_reader: process_tree.ExitCodeReader
    in_job: bool
    since: float = field(default_factory=time.monotonic)
    python: bool = False
    dumping: Future[None] | None = None
    dumped_at: float = 0.0
    first_status: tuple[float, WorkerStatus] | None = None


class JobWatch:
    """Each `look` takes about `seconds`, and builds on those before it."""

    def __init__(self, pid: int, seconds: float, peers: Sequence[int] = ()) -> None:
        """`peers` are other processes that belong to the job, such as a rank's fellows."""
        self._pid, self._peers = pid, peers
        self._seconds = seconds
        self._watched: dict[int, _Watched] = {}
        self._exits: dict[int, Exit] = {}
        self._outside: list[int] = []

    def look(self) -> Job | None:
        """None if the process has ended."""
        self._exits.clear()
        self._outside.clear()
        job = self._look()
        # Whoever holds a lock or serves a socket may belong to another job, and wait in turn.
        for _ in range(_MOST_OUTSIDE_HOPS):
            unseen = _unseen(job) if job else ()
            if not (wanted := [pid for pid in unseen if pid not in self._outside]):
                break
            self._outside += wanted[:_MOST_OUTSIDERS]
            job = self._look()
        return job and with_accounts(job)

    def _look(self) -> Job | None:
        with ThreadPoolExecutor(_DUMPS_AT_ONCE) as dumpers:
            # Loops can be read only once py-spy has found the interpreter.
            self._step(dumpers)
            wait([s.dumping for s in self._watched.values() if s.dumping])
            start, steps = time.monotonic(), 0
            least = PROOF_SECONDS if self._outside else self._seconds
            # A loaded machine gives fewer readings a second, so go on until there are enough.
            while time.monotonic() - start < least or steps <= READINGS_NEEDED:
                pause(_STEP)
                self._step(dumpers)
                steps += 1
                if self._pid not in self._watched:
                    return None
        seconds = time.monotonic() - start
        # Too little is known of a process that has only just started.
        judged = [
            (self._member(watched), watched.in_job)
            for watched in self._watched.values()
            if watched.since <= start + seconds * 0.7 and not watched.watch.gone
        ]
        # A short-lived program may have ended since the last step, and then it has no name.
        judged = [
            (member, in_job)
            for member, in_job in judged
            if member.command != "?" or process_tree.is_alive(member.pid)
        ]
        members = tuple(member for member, in_job in judged if in_job)
        if not members or members[0].pid != self._pid:
            return None
        job = Job(
            members,
            exits=tuple(self._exits.values()),
            new_processes=sum(w.in_job for w in self._watched.values()) - len(members),
            seconds=max(seconds, self._seconds),
            oom_kills=limits.oom_kills(self._pid) or 0,
            outsiders=tuple(member for member, in_job in judged if not in_job),
        )
        job = with_shared_evidence(job)
        interpreters = {pid: watched.watch.interpreter for pid, watched in self._watched.items()}
        return replace(job, ranks=ranks.read(job, interpreters))

    def _step(self, dumpers: ThreadPoolExecutor) -> None:
        entries = [e for pid in (self._pid, *self._peers) for e in process_tree.entries(pid)]
        own = {entry.pid: entry for entry in entries if not entry.dead}
        others = (e for pid in self._outside for e in process_tree.entries(pid)[:_MOST_OUTSIDERS])
        living = own | {entry.pid: entry for entry in others if not entry.dead}
        # A list of children that is read while it changes can leave one out.
        for pid in self._watched.keys() - living.keys():
            if not self._watched[pid].in_job:
                del self._watched[pid]
            elif self._watched[pid].watch.gone or not process_tree.is_alive(pid):
                ended = self._watched.pop(pid)
                self._exits[pid] = Exit(pid, ended.parent, False, ended.exit_reader.exit_code())
        for pid, exit in self._exits.items():
            self._exits[pid] = replace(exit, unreaped=False)
        for dead in (entry for entry in entries if entry.dead):
            self._exits[dead.pid] = Exit(dead.pid, dead.parent, True, dead.exit_code)
        for pid, entry in living.items():
            if pid not in self._watched:
                watch = Watch(pid, window=self._seconds)
                reader = process_tree.ExitCodeReader(pid)
                self._watched[pid] = _Watched(watch, entry.parent, reader, pid in own)
        for watched in self._watched.values():
            self._read(watched, dumpers)

    def _read(self, watched: _Watched, dumpers: ThreadPoolExecutor) -> None:
        watch, now = watched.watch, time.monotonic()
        watch.look()
        # Each dump starts a process, and many workers together give enough samples, so take fewer
        # dumps of each.
        dumps = max(1, min(_DUMPS_PER_LOOK, _DUMPS_IN_ALL // len(self._watched)))
        if now - watched.dumped_at < self._seconds / dumps:
            return
        if watched.dumping is None or watched.dumping.done():
            watched.dumped_at = now
            # This is asked each time, since the process may call exec.
            watched.python = process_tree.is_python(watch.pid)
            if watched.python:
                watched.dumping = dumpers.submit(watch.read_stacks, _DUMP_TIMEOUT)
            if watched.first_status is None and (status := read_status(watch.pid)):
                watched.first_status = now, status

    def _member(self, watched: _Watched) -> Member:
        finding = watched.watch.conclude()
        if not watched.python:
            # "Unknown" here means that it uses no CPU, and more rights would not reveal more.
            verdict = "waiting" if finding.verdict == "unknown" else finding.verdict
            finding = replace(finding, verdict=verdict, obstacle="not python")
        published = None
        if watched.first_status and (status := read_status(finding.pid)):
            now, (then, first) = time.monotonic(), watched.first_status
            published = Published(first, status, now - then)
            watched.first_status = now, status
        role = "worker" if published else stock.role_of(finding)
        command = process_tree.short_command(finding.pid)
        return Member(finding, watched.parent, command, role, published, _dead_threads(finding.pid))


def _unseen(job: Job) -> list[int]:
    """The processes outside the job that its main thread, or a late rank, waits for."""
    late = (rank.pid for rank in job.ranks if not rank.call and job.member(rank.pid))
    starts = list(late) if any(rank.call for rank in job.ranks) else [job.root.pid]
    return list(dict.fromkeys(pid for start in starts for pid in follow(job, start).unseen))


def _dead_threads(pid: int) -> tuple[DeadThread, ...]:
    return tuple(
        DeadThread(dead["name"], dead["error"], Frame(dead["file"], dead["line"], dead["function"]))
        for dead in notes.read(pid).get("dead threads", ())
    )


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
