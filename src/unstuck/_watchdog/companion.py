"""A watchdog that a program starts for itself, to watch one test or cell at a time.

The program posts the span of work that it is in on a board of shared memory, which takes
microseconds and can never block. The watchdog's process, in `spans.py`, posts its answers there.
"""

from __future__ import annotations

import functools
import mmap
import os
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from marshal import dumps, loads  # A test may patch a module's functions, but not these names.
from typing import Literal, NamedTuple
from zlib import crc32

from unstuck._watchdog import invocation

# No library is known to use this signal. A handler for SIGALRM would void the proofs of deadlock.
SIGNAL = signal.SIGRTMIN + 11 if sys.platform == "linux" else int(getattr(signal, "SIGINFO", 0))
_HEAD = struct.Struct("II")  # a message's length and checksum
_HALF = 1 << 17

Action = Literal["show", "interrupt", "end"]


class Span(NamedTuple):
    number: int = 0
    limit: float | None = None  # None while nothing is to be watched
    action: Action = "show"  # what happens to one that is stuck
    label: str = ""
    began: float = 0.0  # by `since_boot`
    last_words: str = ""  # a file for the answer, should the process have to be ended


class Reply(NamedTuple):
    span: int = 0
    action: Action = "show"
    text: str = ""


# Linux dates its processes by CLOCK_BOOTTIME. conda's builds lack the name for its number.
since_boot: Callable[[], float] = float
if sys.platform == "linux":
    since_boot = functools.partial(time.clock_gettime, 7)


class Board:
    """Each side writes one half. A message that is being written reads as the one before it."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 2 * _HALF)
        self._last = {0: dumps(()), _HALF: dumps(())}

    def post(self, message: Span | Reply) -> None:
        # A test's parameters can make its name of any length.
        data = dumps(tuple(v[: _HALF // 8] if isinstance(v, str) else v for v in message))
        start = _HALF * isinstance(message, Reply)
        data = _HEAD.pack(len(data), crc32(data)) + data
        self._memory[start : start + len(data)] = data

    def _read(self, start: int) -> bytes:
        length, checksum = _HEAD.unpack_from(self._memory, start)
        data = self._memory[start + _HEAD.size : start + min(_HEAD.size + length, _HALF)]
        if data and crc32(data) == checksum:
            self._last[start] = data
        return self._last[start]

    def span(self) -> Span:
        return Span(*loads(self._read(0)))

    def reply(self) -> Reply:
        return Reply(*loads(self._read(_HALF)))


class Companion:
    """The program's side. Raises OSError if the watchdog cannot be started."""

    def __init__(self) -> None:
        self.span, self._is_a_copy = Span(), False
        with tempfile.TemporaryFile() as file:
            file.truncate(2 * _HALF)
            self._board = Board(file.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-m", "unstuck._watchdog.span_main", str(os.getpid())],
                env=invocation.environment(),
                cwd=sys.prefix,
                stdin=file,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=lambda: setattr(self, "_is_a_copy", True))
            self._process.wait()
            if not (pid := self._board.reply().text):
                raise OSError("its process has failed")
            if os.path.exists("/proc/sys/kernel/yama"):
                os.environ["_UNSTUCK_READER"] = pid
                from unstuck._os import reader  # noqa: F401

    def enter(self, span: Span) -> None:
        """The span gets a number of its own, so the watchdog starts over."""
        self.span = span._replace(number=self.span.number + 1)
        if not self._is_a_copy:  # A forked child shares the board.
            self._board.post(self.span)

    def reply(self) -> Reply | None:
        """The latest answer about the current span."""
        reply = self._board.reply()
        return reply if 0 < reply.span == self.span.number and not self._is_a_copy else None


shared = functools.cache(Companion)  # A process needs only one, however many sessions it runs.
