"""The command and the environment with which a watchdog is started."""

from __future__ import annotations

import contextlib
import os
import sys

import unstuck
from unstuck import _settings as settings

# The watchdog begins so much later. A short job neither shares the CPU with that nor waits for it.
HEAD_START = 1.0 if sys.platform == "win32" else 0.5
# Other PYTHON* variables are meant for the program, and would make the watchdog print or stop.
_KEPT = [
    f"PYTHON{name}"
    for name in ("HOME", "PLATLIBDIR", "UTF8", "IOENCODING", "PYCACHEPREFIX", "DONTWRITEBYTECODE")
]
variables: dict[str, str] = {}  # for the watchdog alone


def command(root: int, pidfd: int = -1, inbox: int = -1) -> list[str]:
    return [sys.executable, "-S", "-m", "unstuck._watchdog", str(root), str(pidfd), str(inbox)]


def environment() -> dict[str, str]:
    """The watchdog imports what we can, but none of the user's files or start-up hooks."""
    found = {k: v for k, v in os.environ.items() if k in _KEPT or not k.startswith("PYTHON")}
    standard = os.path.dirname(os.__file__)
    paths = sys.path[sys.path.index(standard) :] if standard in sys.path else []
    home = os.path.dirname(os.path.dirname(os.path.abspath(unstuck.__file__)))
    before = [] if home in paths else [home]
    first = [standard, *(path for path in paths if path.endswith(("lib-dynload", "DLLs")))]
    entries = filter(None, map(absolute, [*first, *before, *paths]))
    found["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(entries))
    if log := settings.setting("log"):
        found["UNSTUCK_LOG"] = absolute(log)
    return found | {name: value for name, value in variables.items() if value}


def absolute(path: str) -> str:
    with contextlib.suppress(OSError):  # The current directory may have been deleted.
        return os.path.abspath(path)
    return ""
