"""For reuse_workers: looks for signs that an interpreter differs from a freshly spawned one."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading

from unstuck._inspect.fingerprint import fingerprints
from unstuck._inspect.walk import ObjectWalk, users_modules

_BUDGET = 100_000


def users_files() -> dict[str, int]:
    """When each of the user's modules was last edited. A spawned worker would see an edit."""
    files = {}
    for module in users_modules().values():
        with contextlib.suppress(OSError, AttributeError, TypeError):
            files[str(module.__file__)] = os.stat(str(module.__file__)).st_mtime_ns
    return files


def snapshot() -> object | None:
    """Equal snapshots show an interpreter as its imports left it. None if it cannot be seen."""
    walk = ObjectWalk(dict(users_modules()), _BUDGET)
    prints = fingerprints(walk)
    if not walk.complete or None in prints.values():
        return None
    torch = sys.modules.get("torch")
    modes = torch and (
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
    )
    return prints, dict(os.environ), os.getcwd(), list(sys.path), modes


def obligations() -> tuple[int, int]:
    """Threads and exit handlers, which only a real exit would see to."""
    # tqdm's monitor, for one, is a daemon that does nothing for a job that has ended.
    threads = [thread for thread in threading.enumerate() if type(thread).__name__ != "TMonitor"]
    return len(threads), atexit._ncallbacks()
