"""Keeps a worker that wakes from taking the core of the process that woke it."""

from __future__ import annotations

import os
import sys


class Unhurried:
    """Wrap a wait in this. On Linux, the thread then wakes on a free core, or when its turn comes.

    The user's code never runs inside, since its own waits would each last longer on a busy machine.
    """

    _was_changed = False

    def __enter__(self) -> None:
        if sys.platform == "linux":
            try:
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, _NO_PRIORITY)
                    self._was_changed = True
            except OSError:  # A sandbox may offer only one policy.
                return

    def __exit__(self, *_: object) -> None:
        if sys.platform == "linux" and self._was_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, _NO_PRIORITY)


if sys.platform == "linux":
    _NO_PRIORITY = os.sched_param(0)
