"""Sends a line of text to the watchdog of a job. Linux only.

The watchdog holds a pipe, which others open through /proc. The kernel allows that to the same user
alone, in any network namespace. There is no file to leave behind, and the job inherits no
descriptor. Every interpreter of a job loads this file, so it imports little.
"""

from __future__ import annotations

import os

VARIABLE = "_UNSTUCK_WATCHDOG"  # "PID DESCRIPTOR INODE"
_LONGEST = 4096  # Writes up to this size are never interleaved.
_address = os.environ.get(VARIABLE, "")  # The program may clear its environment later.


def open_pipe(address: str) -> int | None:
    """None if the watchdog has ended, or is another user's."""
    try:
        pid, descriptor, inode = map(int, address.split())
        path = f"/proc/{pid}/fd/{descriptor}"
        # The pid may be another process's by now.
        if os.readlink(path) != f"pipe:[{inode}]":
            return None
        # As a reader too, we cannot get SIGPIPE.
        return os.open(path, os.O_RDWR | getattr(os, "O_NONBLOCK", 0))
    except (OSError, ValueError):
        return None


def send(kind: str, text: object = "", address: str | None = None) -> bool:
    """Never blocks or raises. Without `address`, the message goes to this job's watchdog."""
    if (pipe := open_pipe(_address if address is None else address)) is None:
        return False
    line = f"{kind} {os.getpid()} {text}".replace("\n", " ").encode(errors="replace")
    try:
        return os.write(pipe, line[: _LONGEST - 1] + b"\n") > 0
    except OSError:
        return False
    finally:
        os.close(pipe)


def is_watched() -> bool:
    return bool(_address)
