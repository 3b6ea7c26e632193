"""Writes the watchdog's notices into the job's stderr and log."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import sys
import threading
import time
from collections.abc import Callable

from unstuck._report.console import write
from unstuck._report.output import Reporter, paragraph
from unstuck._watchdog import ON_STUCK, on_stuck

_PATIENCE, _LAST_PATIENCE = 0.5, 5.0
_WRITER = "unstuck notice"


def say(reporter: Reporter, kind: str, lines: list[str], **facts: object) -> None:
    """Nobody may be reading the job's stderr, or its mount may be dead. That must not hold us."""

    def show() -> None:
        if not _at_start_of_line():
            write("\n")
        reporter.show(paragraph(lines))

    log = functools.partial(reporter.say, kind, lines, shown=False, **facts)
    writes: list[Callable[[], None]] = [log] if reporter.quiet else [log, show]
    for each in writes:
        writer = threading.Thread(target=each, name=_WRITER, daemon=True)
        writer.start()
        writer.join(_PATIENCE)

    def complain(how: str) -> None:  # The command's text may hold a secret.
        say(reporter, "on_stuck_failed", [f"the command of --on-stuck {how}"])

    if kind in on_stuck.KINDS and ON_STUCK in os.environ:
        run = functools.partial(on_stuck.start, complain=complain)
        Reporter(reporter.job, on_event=run).say(kind, lines, shown=False, **facts)


def finish() -> None:
    """Gives notices that are still being written some seconds, since the exit would lose them."""
    deadline = time.monotonic() + _LAST_PATIENCE
    for thread in threading.enumerate():
        if thread.name == _WRITER and thread.is_alive():
            thread.join(deadline - time.monotonic())


def _at_start_of_line() -> bool:
    """A progress bar leaves its line open. Only a file can be asked whether one has."""
    with contextlib.suppress(OSError):
        status = os.fstat(2)
        if stat.S_ISREG(status.st_mode) and not status.st_size:
            return True
        if stat.S_ISREG(status.st_mode) and sys.platform == "linux":
            with open("/proc/self/fd/2", "rb") as file:
                file.seek(-1, os.SEEK_END)
                return file.read(1) == b"\n"
    return False
