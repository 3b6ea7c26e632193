"""Tells of watched workers that stay on one item, from the slots that they have announced."""

from __future__ import annotations

import contextlib
import ctypes
import os
import time
from typing import TYPE_CHECKING, Any, cast

from unstuck._core import sizing
from unstuck._core.stalls import Stall
from unstuck._diagnose.collect import process_tree
from unstuck._diagnose.watch import Watch
from unstuck._diagnose.worker_watch import Finding
from unstuck._ipc import slot
from unstuck._os import limits
from unstuck._os.native import memory
from unstuck._report.output import Reporter
from unstuck._report.progress import progress_text
from unstuck._report.text import duration
from unstuck._watch import note as notes
from unstuck._watchdog import output
from unstuck._watchdog.look import Look

if TYPE_CHECKING:
    from unstuck._supervisor.memory_watch import MemoryWatch

_NOTE_AT = 512  # where a slot has its spare area
_SIZE = _NOTE_AT + ctypes.sizeof(notes.WorkNote)
_LONGEST_INTERVAL, _WHILE_MEMORY_IS_LOW = 1.0, 0.25  # seconds between two readings
_MOST_AT_ONCE = 3  # Others that stand at the same time are only named.


class _Worker:
    def __init__(self, pid: int, descriptor: int | None, notice_after: float) -> None:
        self.pid, self._descriptor = pid, descriptor
        self.stall, self.on_task = Stall(notice_after), Stall(notice_after)
        self.fields, self.note = slot.Fields(), notes.WorkNote()

    @property
    def name(self) -> str:
        return f"worker {self.note.number}"

    @property
    def who(self) -> str:
        return f"{self.name} (pid {self.pid})"

    def doing(self) -> str:
        return notes.doing(self.fields, self.note)

    @property
    def done(self) -> int:
        """The items of its task so far."""
        return self.fields.offset_in_task() * (self.note.rows_per_call or 1)

    def has_started(self) -> bool:
        return self.fields.phase != slot.STARTING

    @property
    def mark(self) -> tuple[int, int, int] | None:
        fields = self.fields
        return None if fields.phase == slot.IDLE else (fields.task, fields.ticks, fields.phase)

    def read(self) -> bool:
        """Returns False once it is gone."""
        for data in self._slots():
            if len(data) == _SIZE:
                self.fields = slot.Fields.from_buffer_copy(data)
                self.note = notes.WorkNote.from_buffer_copy(data, _NOTE_AT)
                is_known = (self.fields.version, self.note.version) == (slot.VERSION, notes.VERSION)
                return is_known and self.fields.pid == self.pid and not self.note.has_finished
        return False

    def _slots(self) -> list[bytes]:
        if self._descriptor is None:
            return memory.read_slots_of(self.pid, _SIZE)
        path = f"/proc/{self.pid}/fd/{self._descriptor}"
        # The number may be another file's by now, and opening that could block.
        with contextlib.suppress(OSError):
            if "unstuck-slot" in os.readlink(path):
                with open(path, "rb", buffering=0) as file:
                    return [file.read(_SIZE)]
        return []


class WatchedWorkers:
    def __init__(self, notice_after: float, reporter: Reporter) -> None:
        self._notice_after, self._reporter = notice_after, reporter
        self._workers: dict[int, _Worker] = {}
        self._look: tuple[_Worker, object, Look] | None = None
        self._in_a_row = 0
        self._next = 0.0
        self._memory: MemoryWatch | None = None  # once memory has been short

    def add(self, pid: int, descriptor: int | None = None) -> None:
        if descriptor is not None or pid not in self._workers:
            self._workers[pid] = _Worker(pid, descriptor, self._notice_after)

    def add_descendants(self, root: int) -> None:
        """Where workers cannot announce themselves, a slot is found by its process's id."""
        for pid in process_tree.family(root):
            self.add(pid)

    def step(self) -> tuple[float, list[int]]:
        """Returns the time of the next step, and the pids of the workers that were told of."""
        now, told = time.monotonic(), []
        if now >= self._next:
            self._next = now + min(_LONGEST_INTERVAL, self._notice_after / 8)
            self._workers = {pid: each for pid, each in self._workers.items() if each.read()}
            for worker in self._workers.values():
                self._see(worker, now)
            self._tell_of_long_tasks()
            if self._workers:
                self._see_memory(now)
        if self._look and self._look[2].is_done():
            told = self._tell(*self._look)
            self._look = None
        if not self._look:
            due = [each for each in self._workers.values() if each.stall.is_due]
            self._in_a_row = self._in_a_row + 1 if due else 0
            self._look = (due[0], due[0].mark, Look(Watch(due[0].pid))) if due else None
        return (self._next if self._workers else now + _LONGEST_INTERVAL), told

    def _see(self, worker: _Worker, now: float) -> None:
        # Ctrl-Z stops the workers with their program, and that is no stall.
        is_paused = worker.stall.seconds and process_tree.is_stopped(worker.fields.owner)
        mark = None if is_paused else worker.mark
        worker.stall.see(now, mark)
        worker.on_task.see(now, mark and mark[0])

    def _tell_of_long_tasks(self) -> None:
        """A chunk or a shard whose items go by never stalls, and could be silent for hours."""
        due = [w for w in self._workers.values() if w.on_task.is_due and w.note.size and w.done > 0]
        for worker in due:
            worker.on_task.noticed()
        working = [worker for worker in due if worker.stall.seconds < self._notice_after / 2]
        slowest = min(working, key=lambda worker: worker.done / worker.note.size, default=None)
        are_many = len(working) > _MOST_AT_ONCE
        for worker in working:
            note, done = worker.note, worker.done
            doing = notes.doing(worker.fields, note, whole_task=True)
            text = progress_text(done, note.size, worker.on_task.seconds)
            text += f"; it is the slowest of {len(working)}" * (are_many and worker is slowest)
            facts = {"verdict": "working", "position": {"done": done, "total": note.size}}
            is_shown = not note.has_a_bar and (worker is slowest or not are_many)
            self._say(worker, [f"{worker.who}, {doing}, is working: {text}"], facts, is_shown)

    def _see_memory(self, now: float) -> None:
        room = limits.memory_room()
        if sizing.is_low(room.available, room.limit):
            from unstuck._supervisor.memory_watch import MemoryWatch

            self._memory = self._memory or MemoryWatch(self._reporter, cast(Any, _Worker.doing))
            self._memory.look(now, cast(Any, list(self._workers.values())))
            self._next = min(self._next, now + _WHILE_MEMORY_IS_LOW)

    def _tell(self, worker: _Worker, mark: object, look: Look) -> list[int]:
        answer = look.answer()
        if not worker.read() or worker.mark != mark:  # It has moved on meanwhile.
            return []
        seconds, doing = worker.stall.seconds, worker.doing()
        finding = answer.finding or Finding(worker.pid, places=answer.lines)
        threads = notes.text_of(worker.note.threads_at_fork)
        lines = [
            f"{worker.who}, {duration(seconds)} {doing}, {finding.headline}",
            *finding.lines(threads),
        ]
        others = [w for w in self._workers.values() if w.stall.is_due]
        others = [w for w in others if w is not worker and self._in_a_row >= _MOST_AT_ONCE]
        if others:
            names = ", ".join(other.name for other in others[:8])
            lines.append(f"no progress either in {names}{', ...' * (len(others) > 8)}")
        facts = {"verdict": answer.verdict, "doing": doing, "seconds": seconds, **answer.facts}
        self._say(worker, lines, facts)
        for each in (worker, *others):
            each.stall.noticed()
        return [each.pid for each in (worker, *others)]

    def _say(
        self, worker: _Worker, lines: list[str], facts: dict[str, Any], shown: bool = True
    ) -> None:
        facts |= {"job": slot.JOBS[worker.fields.job], "worker": worker.name}
        if shown:
            output.say(self._reporter, "stall", lines, pid=worker.pid, **facts)
        else:
            self._reporter.say("stall", lines, shown=False, pid=worker.pid, **facts)
