"""Writes the watchdog's notices into the job's stderr and log."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import threading

from unstuck._report.output import Reporter, paragraph, write

_PATIENCE = 0.5


def say(reporter: Reporter, kind: str, lines: list[str], **facts: object) -> None:
    """The job may be stuck because nobody reads its stderr, and that must not hold us too."""

    def show() -> None:
        if not _at_start_of_line():
            write("\n")
        reporter.show(paragraph(lines))

    reporter.say(kind, lines, shown=False, **facts)
    if not reporter.quiet:
        writer = threading.Thread(target=show, daemon=True)
        writer.start()
        writer.join(_PATIENCE)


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
