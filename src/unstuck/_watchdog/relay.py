"""Lets `unstuck why` borrow the watchdog's right to read a job, which Yama denies to others.

The watchdog runs `why` as its child, and that writes each view as a line of JSON into a pipe of the
asker's.
"""

from __future__ import annotations

import contextlib
import json
import math
import operator
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from typing import IO, Any

from unstuck._diagnose.collect import paths, process_tree
from unstuck._ipc import watchdog

SWITCHES = ("json", "locals", "watch", "stack", "snapshot")
_MOST_AT_ONCE = 8
_PATIENCE = 10.0  # The watchdog may be stopped, or frozen with its job.
_ACCEPTED = b"accepted\n"


class Unanswered(Exception):
    pass


def _arguments(pid: int | str) -> tuple[int, int] | None:
    """If the process is a watchdog of this user's: its job's first process, and its pipe."""
    words = paths.read_proc(f"/proc/{pid}/cmdline").split("\0")
    with contextlib.suppress(OSError, ValueError, IndexError):
        owners = (os.stat(f"/proc/{each}").st_uid for each in (pid, "self"))
        if words[2:4] == ["-m", "unstuck._watchdog"] and operator.eq(*owners):
            return int(words[4]), int(words[6])
    return None


def past_parent(pid: int) -> int:
    """The job itself, if `pid` is a launcher that has stayed as the parent of job and watchdog."""
    below = process_tree.children(pid) if sys.platform == "linux" else []
    return next((job for job, _ in filter(None, map(_arguments, below)) if job in below), pid)


def address_if_needed(pid: int) -> str | None:
    """The address of the watchdog of a process that we may not read ourselves."""
    return None if process_tree.is_readable(pid) else address_of(pid)


def address_of(pid: int) -> str | None:
    """The process's environment has it too, but a program that sets its title overwrites that."""
    if sys.platform == "linux":
        others = filter(str.isdecimal, os.listdir("/proc"))
        watchdogs = {found[0]: (dog, found[1]) for dog in others if (found := _arguments(dog))}
        with contextlib.suppress(OSError, IndexError):
            while pid not in watchdogs:
                pid = int(process_tree.stat_fields(pid)[1])
            dog, pipe = watchdogs[pid]
            return f"{dog} {pipe} {os.stat(f'/proc/{dog}/fd/{pipe}').st_ino}"
    return None


def ask(address: str, pid: int, seconds: float | None, switches: Iterable[str]) -> Iterator[Any]:
    """The views that the watchdog's `why` gives. Raises Unanswered before the first, if at all."""
    ours, theirs = os.pipe()
    with open(ours, "rb") as answers:
        try:
            request = {"pipe": theirs, "pid": pid, "seconds": seconds, "switches": list(switches)}
            sent = watchdog.send("why", json.dumps(request), address)
            if not sent or not select.select([ours], [], [], _PATIENCE)[0]:
                raise Unanswered
        finally:
            os.close(theirs)
        answered = False
        for line in answers:
            with contextlib.suppress(ValueError):
                view = json.loads(line)
                answered = True
                yield view
        if not answered:
            raise Unanswered


def pipe_of(asker: int, descriptor: str) -> IO[bytes]:
    """Opens a pipe of the asker's for writing. Raises OSError or ValueError if it is none."""
    path = f"/proc/{asker}/fd/{int(descriptor)}"
    if sys.platform != "linux" or not os.readlink(path).startswith("pipe:"):
        raise ValueError("it is no pipe")
    pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    os.set_blocking(pipe, True)
    return open(pipe, "wb")


def _start(arguments: list[str], output: IO[bytes]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-S", "-m", "unstuck", *arguments]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )


def _end(child: subprocess.Popen[bytes]) -> None:
    """With the py-spy that it runs. This does not wait, since a dead mount may hold the child."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and child.returncode is None:
            os.killpg(child.pid, signal.SIGKILL)


class Relays:
    """The watchdog's side."""

    def __init__(self) -> None:
        self._running: list[tuple[subprocess.Popen[bytes], int]] = []

    def start(self, asker: int, text: str) -> None:
        self.reap()
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, OverflowError):
            request = json.loads(text)
            seconds = float(request["seconds"] or 0)
            arguments = ["why", str(int(request["pid"])), "--relay"]
            arguments += [f"--seconds={seconds}"] if seconds else []
            arguments += [f"--{name}" for name in SWITCHES if name in request["switches"]]
            with pipe_of(asker, request["pipe"]) as pipe:
                os.set_blocking(pipe.fileno(), False)
                os.write(pipe.fileno(), _ACCEPTED)
                os.set_blocking(pipe.fileno(), True)
                if len(self._running) < _MOST_AT_ONCE and math.isfinite(seconds):
                    self._running.append((_start(arguments, pipe), asker))

    def reap(self) -> None:
        for child, asker in self._running:
            if not process_tree.is_alive(asker):
                _end(child)
        self._running = [entry for entry in self._running if entry[0].poll() is None]

    def end(self) -> None:
        for child, _ in self._running:
            _end(child)
