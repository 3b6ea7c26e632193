"""Writes a job's timeline as Trace Event JSON.

Every process writes its own events as they happen, over the file's closing bracket and with a new
one. So nothing piles up in memory, and the file is whole however the job ends.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import stat
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from unstuck._os import file_lock
from unstuck._report.console import tell
from unstuck._report.text import escape_controls

_HEAD = b'{"otherData":{"unstuck_trace":1},"traceEvents":[\n'
_TAIL = b"\n]}\n"
_LARGEST = 500_000_000  # bytes, beyond which only notices are added. Viewers take little more.
_PATIENCE = 1.0  # seconds. Whoever holds the lock longer has been stopped.
_OPEN = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_NOTICES = 255  # the number of the track that takes a process's notices
_NODE = ("GROUP_RANK", "NODE_RANK", "SLURM_NODEID")

_encode = json.JSONEncoder(separators=(",", ":")).encode
_held_back: deque[tuple[int, str, str]] = deque(maxlen=1000)  # a pid, a path and events
_failed: set[str] = set()
_numbers = itertools.count()
# perf_counter() is one clock for all the processes of a machine. This ties it to other machines'.
_OFFSET = time.time() - time.perf_counter()

Event = dict[str, Any]


def check(path: str, replace: bool = False) -> None:
    """Raise OSError unless events can be added there. With `replace`, drop those it has."""
    file = os.open(path, _OPEN, 0o600)
    try:
        if not stat.S_ISREG(os.fstat(file).st_mode):
            raise OSError("it is not an ordinary file")
        is_ours = _HEAD.startswith(os.read(file, len(_HEAD)))
        if not (is_ours or (replace and path.endswith(".json"))):
            raise OSError("it holds something other than a trace of ours")
        if replace:
            with _locked(file, _PATIENCE):  # Another rank may be writing already.
                os.ftruncate(file, 0)
                _write(file, "", True)
    finally:
        os.close(file)


class Trace(NamedTuple):
    path: str
    offset: float = _OFFSET  # Workers get their parent's.

    def track(self, name: str, is_process: bool = False) -> Track:
        """A new row of the timeline. With `is_process`, the name is this whole process's."""
        pid = _shown(os.getpid())
        track = Track(self, pid, pid if is_process else _tid(pid, next(_numbers) % _NOTICES))
        process = name if is_process else os.path.basename((sys.argv or [""])[0]) or "python"
        if (rank := os.environ.get("RANK", "")).isdigit():
            process = f"rank {rank}: {process}"
        track.write(track.label("process", process), track.label("thread", name))
        return track

    def notice(self, event: dict[str, Any]) -> None:
        """Mark a stall, a death or any other notice, on the process that it is about."""
        pid = _shown(event.get("pid") or os.getpid())
        track, now = Track(self, pid, _tid(pid, _NOTICES)), time.perf_counter()
        seconds = (event["kind"] == "stall" and event.get("seconds")) or 0.0
        mark = track.span(event["kind"], now - seconds, now, message=event["message"])
        if not seconds:
            mark |= {"ph": "i", "s": "t"}
        track.write(track.label("thread", "notices"), mark, is_notice=True)


def _shown(pid: int) -> int:
    """Nodes that share a trace often have the same pids. Those of the first node stay true."""
    node = next(filter(str.isdecimal, (os.environ.get(name, "") for name in _NODE)), "0")
    return pid + (int(node) % 256 << 22)


def _tid(pid: int, number: int) -> int:
    """Viewers expect threads' ids to differ across processes too, and from every pid."""
    return (1 << 30) + (pid * 256 + number) % 1_000_000_007


class Track(NamedTuple):
    trace: Trace
    pid: int
    tid: int

    def is_of_this_process(self) -> bool:
        return self.pid == _shown(os.getpid())

    def label(self, of: str, name: str) -> Event:
        return self._event(f"{of}_name", "M", 0, {"name": name})

    def span(self, name: str, began: float, ended: float, **facts: object) -> Event:
        """The times are perf_counter()'s."""
        start, end = (round((self.trace.offset + at) * 1e6) for at in (began, ended))
        return self._event(name, "X", start, facts) | {"dur": end - start}

    def _event(self, name: str, phase: str, at: int, facts: dict[str, Any]) -> Event:
        return {
            "name": name,
            "ph": phase,
            "ts": at,
            "pid": self.pid,
            "tid": self.tid,
            "args": facts,
        }

    def write(self, *events: Event, is_notice: bool = False) -> None:
        path = self.trace.path
        if path in _failed:
            return
        try:
            _append(path, ",\n".join(map(_encode, events)), is_notice)
        except OSError as error:  # A full disk must not end the job.
            _failed.add(path)
            tell(escape_controls(f"cannot write to UNSTUCK_TRACE: {error}"))


def _append(path: str, text: str, is_notice: bool) -> None:
    pid, file = os.getpid(), os.open(path, _OPEN, 0o600)
    try:
        with _locked(file, 0 if _held_back else _PATIENCE) as is_locked:
            if not is_locked:
                _held_back.append((pid, path, text))
                return
            while _held_back:
                writer, meant_for, earlier = _held_back.pop()
                text = f"{earlier},\n{text}" if (writer, meant_for) == (pid, path) else text
            _write(file, text, is_notice)
    finally:
        os.close(file)


@contextlib.contextmanager
def _locked(file: int, patience: float) -> Iterator[bool]:
    deadline = time.monotonic() + patience
    while True:
        with file_lock.trying(file) as is_locked:
            if is_locked or time.monotonic() >= deadline:
                yield is_locked
                return
        time.sleep(0.0002)


def _write(file: int, text: str, is_notice: bool) -> None:
    end = _end_of_events(file)
    if end > _LARGEST and not is_notice:
        return
    data = (b",\n" if end > len(_HEAD) else _HEAD[end:]) + text.encode() + _TAIL
    os.lseek(file, end, os.SEEK_SET)
    if os.write(file, data) < len(data):
        os.ftruncate(file, end)
        os.lseek(file, end, os.SEEK_SET)
        os.write(file, _TAIL if end else b"")
        raise OSError("there is no room for more")


def _end_of_events(file: int) -> int:
    size = os.lseek(file, 0, os.SEEK_END)
    os.lseek(file, max(0, size - len(_TAIL)), os.SEEK_SET)
    if not size or os.read(file, len(_TAIL)) == _TAIL:
        return max(0, size - len(_TAIL))
    # A writer was killed in the middle of an event. Each whole one ends a line.
    start = os.lseek(file, max(0, size - (1 << 20)), os.SEEK_SET)
    last = os.read(file, 1 << 20).rfind(b",\n")
    os.ftruncate(file, end := start + last if last >= 0 else 0)
    return end
