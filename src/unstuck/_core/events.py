"""What is known about the end of a worker's process."""

from __future__ import annotations

import re
from dataclasses import dataclass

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
