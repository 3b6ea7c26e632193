"""The watchdog's own children: its looks, and those that it takes for `why`."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from typing import IO, Any

from unstuck._watchdog import messages
from unstuck._watchdog.stalls import Answer

_LONGEST_LOOK = 180.0


def start(module: str, arguments: list[str], output: int | IO[bytes]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-S", "-m", module, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


def end(child: subprocess.Popen[bytes]) -> None:
    """With the py-spy that it runs. This does not wait, since a dead mount may hold the child."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            child.kill()
        elif child.returncode is None:
            os.killpg(child.pid, signal.SIGKILL)


class Look:
    """One full look, under way."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._deadline = time.monotonic() + _LONGEST_LOOK
        self._child: subprocess.Popen[bytes] | None = None
        self._output = b""
        self._reader = threading.Thread(target=self._read, daemon=True)
        try:
            self._child = start("unstuck._watchdog.look", [str(pid)], subprocess.PIPE)
            self._reader.start()
        except (OSError, RuntimeError) as error:  # The job may have used up memory or processes.
            self._output = str(error).encode()
            self.cancel()

    def _read(self) -> None:
        assert self._child
        self._output = self._child.communicate()[0]

    @property
    def is_done(self) -> bool:
        return not self._reader.is_alive() or time.monotonic() > self._deadline

    def cancel(self) -> None:
        if self._child:
            end(self._child)

    def answer(self) -> Answer:
        self.cancel()
        last = self._output.decode(errors="replace").strip().rpartition("\n")[2]
        with contextlib.suppress(ValueError, TypeError):
            fields: dict[str, Any] | None = json.loads(last)
            return Answer(**fields) if fields else Answer("unknown", at_rest=True)
        lines = messages.could_not_look(last or "the look was cut short", self._pid)
        return Answer("unknown", lines=lines, cost=1.0)
