"""What the frames of one Python thread show, beyond their lines."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from unstuck._core.frames import Frame, Stack
from unstuck._diagnose.rules.activity import Wait
from unstuck._diagnose.rules.position import Position

AwaitedKind = Literal["lock", "import", "GIL", "thread", "queue", "event", "future", "lock file"]
Advance = Literal[
    "loop",  # an iterator moves
    "steps",  # a `while` loop's counter rises
    "rounds",  # it goes round a loop that does more than test and sleep
    "output",  # it keeps writing
    "input",  # it keeps getting what it waits for
    "tasks",  # its event loop keeps resuming tasks
]


@dataclass(frozen=True)
class Awaited:
    """The object that a thread waits on."""

    kind: AwaitedKind
    name: str = ""  # of the lock's variable, module, queue's method, event's class or file
    threads: tuple[int, ...] = ()  # the idents of those that hold it, or should serve it
    sure: bool = True  # False if those threads only refer to it


@dataclass(frozen=True)
class SourceLoop:
    """The innermost loop around a line, as the source shows it."""

    header: Frame
    is_for: bool
    retries: bool = False  # it tries one thing until that succeeds
    idles: bool = False  # it only tests, logs and sleeps
    endless: bool = False  # it has no condition and no exit
    in_handler: bool = False  # all of it runs inside an `except` block
    watches_workers: bool = False  # it asks whether threads, processes or futures are done
    counters: tuple[str, ...] = ()  # the variables that count its steps
    drains: tuple[str, ...] = ()  # the variables that it runs until they are empty


@dataclass(frozen=True)
class ThreadFacts:
    wait: Wait | None = None
    awaited: Awaited | None = None
    loop: SourceLoop | None = None  # the innermost loop that it is in
    error: str = ""  # the class of the exception that it is handling
    semaphores: tuple[int, ...] = ()  # the inodes of the locks between processes that it holds
    tasks: tuple[Stack, ...] = ()  # the asyncio tasks that its main task waits for in the end
    advance: Advance | None = None
    position: Position | None = None
    counts: Hashable = ()  # differs between two looks if the thread has advanced
    has_source: bool = False  # If not, it may be in a loop that is not known.

    @property
    def fails(self) -> bool:
        """Whether it handles an exception, other than one that came before its loop began."""
        return bool(self.error) and not (self.loop and self.loop.in_handler)


@dataclass(frozen=True)
class DeadThread:
    """A thread that ended with an exception. Only `unstuck run` records these."""

    name: str
    error: str
    where: Frame
