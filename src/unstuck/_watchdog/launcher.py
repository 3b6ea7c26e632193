"""Starts a job with a watchdog beside it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable

import unstuck
from unstuck import _settings as settings
from unstuck._ipc import watchdog
from unstuck._os.native import processes
from unstuck._watchdog import EXIT_CODE

# The watchdog begins so much later. A short job neither shares the CPU with that nor waits for it.
HEAD_START = 1.0 if sys.platform == "win32" else 0.5
# Other PYTHON* variables are meant for the program, and would make the watchdog print or stop.
_KEPT = [
    f"PYTHON{name}"
    for name in ("HOME", "PLATLIBDIR", "UTF8", "IOENCODING", "PYCACHEPREFIX", "DONTWRITEBYTECODE")
]


def launch(start_program: Callable[..., int]) -> int:
    """`start_program` is `exec_program` for the job's command."""
    watchdog.send("nested")  # An outer job's watchdog leaves this part to ours.
    os.environ.pop(watchdog.VARIABLE, None)
    if settings.setting("no_watchdog"):
        return start_program()
    if sys.platform == "win32":
        return _launch_on_windows(start_program)
    else:  # noqa: RET505 (mypy follows platforms only through else)
        from unstuck._watchdog import posix_launcher

        return posix_launcher.launch(start_program)


def command(root: int, pidfd: int = -1, inbox: int = -1) -> list[str]:
    return [sys.executable, "-S", "-m", "unstuck._watchdog", str(root), str(pidfd), str(inbox)]


def environment() -> dict[str, str]:
    """The watchdog imports what we can, but none of the user's files or start-up hooks."""
    found = {k: v for k, v in os.environ.items() if k in _KEPT or not k.startswith("PYTHON")}
    standard = os.path.dirname(os.__file__)
    paths = sys.path[sys.path.index(standard) :] if standard in sys.path else []
    home = os.path.dirname(os.path.dirname(os.path.abspath(unstuck.__file__)))
    before = [] if home in paths else [home]
    others = [path for path in sys.path[1:] if path not in paths]
    first = [standard, *(path for path in paths if path.endswith(("lib-dynload", "DLLs")))]
    entries = filter(None, map(_absolute, [*first, *before, *paths, *others]))
    found["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(entries))
    found["PYTHONHASHSEED"] = "0"  # Looks are compared as text.
    if log := settings.setting("log"):
        found["UNSTUCK_LOG"] = _absolute(log)
    return found


def _absolute(path: str) -> str:
    with contextlib.suppress(OSError):  # The current directory may have been deleted.
        return os.path.abspath(path)
    return ""


def _launch_on_windows(start_program: Callable[..., int]) -> int:
    import threading

    def watch(job: int) -> None:
        if has_ended.wait(HEAD_START):
            return
        with contextlib.suppress(OSError):
            code = subprocess.call(
                command(job),
                env=environment(),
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
