"""The part of a child interpreter's handle that is the same on every platform."""

from __future__ import annotations

import contextlib
import subprocess


class Child:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process, self.pid = process, process.pid

    def exit_code(self) -> int | None:
        return self._process.poll()

    def wait(self, timeout: float | None) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        return self._process.returncode
