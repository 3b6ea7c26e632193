"""Who may read another process, and the commands that get round a refusal."""

from __future__ import annotations

import shlex
import subprocess
import sys


def elevated_why(pid: int) -> str:
    """An instruction that ends in the exact command. sudo has a PATH of its own."""
    command = [sys.executable, "-m", "unstuck", "why", str(pid)]
    if sys.platform == "win32":
        return f"run as administrator: {subprocess.list2cmdline(command)}"
    return f"run: sudo {shlex.join(command)}"


def resume_hint(pid: int) -> str:
    if sys.platform == "win32":
        return "resume it in the debugger or in Resource Monitor (Windows has no SIGCONT)"
    return f"`kill -CONT {pid}` sends SIGCONT; after Ctrl-Z, `fg` in its shell does"
