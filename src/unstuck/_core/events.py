"""The events and commands that all schedulers share, and what is known of a worker's death."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass
from typing import NamedTuple

from unstuck._core.frames import Frame

_NO_MEMORY = re.compile(
    r"MemoryError|WinError (1455|1114|8)\b|paging file|out of memory|lack of memory|bad_alloc"
    r"|cannot allocate|allocation (still )?failed|failed to map segment|DLL load failed"
    r"|DLL initialization|can't start new thread|Resource temporarily unavailable",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Death:
    pid: int
    code: int
    signal: str | None = None  # or the NTSTATUS, by name
    call: str | None = None  # such as "os._exit(3)"
    out_of_memory: bool = False  # by the kernel's own count
    where: Frame | None = None
    log: str = ""  # what it printed while starting

    def lacked_memory(self, error_text: str = "") -> bool:
        """For a worker that never became ready."""
        return self.out_of_memory or bool(_NO_MEMORY.search(f"{self.signal}{self.log}{error_text}"))


class WorkerId(NamedTuple):
    """A replacement has its predecessor's number and a later generation."""

    number: int
    generation: int


class Cause(enum.Enum):
    """Why a worker ended, as far as that decides what happens next."""

    CRASH = enum.auto()  # a signal, an exit that nobody asked for, or a lost machine
    OUT_OF_MEMORY = enum.auto()
    START_ERROR = enum.auto()  # its imports or its initializer raised
    MEMORY_ERROR = enum.auto()  # the same, for lack of memory
    TIMEOUT = enum.auto()  # we killed it at the user's limit
    DEADLOCK = enum.auto()  # we killed it, with proof


@dataclass(frozen=True, slots=True)
class WorkerReady:
    worker: WorkerId


@dataclass(frozen=True, slots=True)
class Start:
    worker: WorkerId


@dataclass(frozen=True, slots=True)
class Stop:
    """Let it finish what it has been sent, and exit."""

    worker: WorkerId


@dataclass(frozen=True, slots=True)
class Kill:
    worker: WorkerId
