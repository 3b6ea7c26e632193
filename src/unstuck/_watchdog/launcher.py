"""Starts a job with a watchdog beside it."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable

from unstuck import _settings as settings
from unstuck._ipc import watchdog
from unstuck._os.native import processes
from unstuck._watchdog import APART, EXIT_CODE, ON_STUCK, invocation


def launch(start_program: Callable[..., int], install_command: str = "") -> int:
    """`start_program` is `exec_program` for the job's command.

    `install_command` is given if the job's Python has no unstuck, and would install it.
    """
    invocation.variables[APART] = install_command
    if on_stuck := settings.setting("on_stuck"):
        python = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
        invocation.variables[ON_STUCK] = json.dumps([on_stuck, invocation.absolute("."), python])
    watchdog.send("nested")  # An outer job's watchdog leaves this part to ours.
    os.environ.pop(watchdog.VARIABLE, None)
    if settings.setting("no_watchdog"):
        return start_program()
    if sys.platform == "win32":
        return _launch_on_windows(start_program)
    else:  # noqa: RET505 (mypy follows platforms only through else)
        from unstuck._watchdog import posix_launcher

        return posix_launcher.launch(start_program)


def _launch_on_windows(start_program: Callable[..., int]) -> int:
    import threading

    def watch(job: int) -> None:
        if has_ended.wait(invocation.HEAD_START):
            return
        with contextlib.suppress(OSError):
            code = subprocess.call(
                invocation.command(job),
                env=invocation.environment(),
                cwd=sys.prefix,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            if code == EXIT_CODE:
                is_stuck.set()
                processes.kill_tree(job)

    def start_watching(job: int) -> None:
        watchers.append(threading.Thread(target=watch, args=(job,), daemon=True))
        watchers[0].start()

    is_stuck, has_ended = threading.Event(), threading.Event()
    watchers: list[threading.Thread] = []
    code = start_program(start_watching)
    has_ended.set()
    if is_stuck.is_set():
        watchers[0].join()
        return EXIT_CODE
    return code
