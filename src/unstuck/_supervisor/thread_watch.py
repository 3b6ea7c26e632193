"""Notices for work that runs on threads of the user's process."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections import defaultdict
from typing import Any

from unstuck._core.frames import Frame
from unstuck._core.stalls import Stall
from unstuck._ipc import slot
from unstuck._os.stacks import users_frame
from unstuck._report.output import Reporter
from unstuck._report.source_lines import place
from unstuck._report.text import duration


class ThreadWatch:
    def __init__(self, reporter: Reporter, notice_after: float) -> None:
        self._reporter = reporter
        self._stalls: dict[threading.Thread, Stall] = defaultdict(lambda: Stall(notice_after))
        self.tick = min(0.25, notice_after / 8)
        self._next = 0.0

    def is_due(self) -> bool:
        now = time.monotonic()
        if now < self._next:
            return False
        self._next = now + self.tick * 0.9
        return True

    def look(self, thread: threading.Thread, fields: slot.Fields, doing: str | None) -> float:
        """Returns for how long it has not moved."""
        stall = self._stalls[thread]
        progress = fields.task, fields.ticks, fields.phase
        stall.see(time.monotonic(), progress if doing else None)
        if stall.seconds >= stall.due:
            stall.noticed()
            lines = [f"{thread.name} (a thread) has spent {duration(stall.seconds)} {doing}"]
            facts: dict[str, Any] = {
                "worker": thread.name,
                "doing": doing,
                "seconds": stall.seconds,
            }
            self._reporter.say(
                "stall", lines + self.whereabouts(thread), verdict="unknown", **facts
            )
        return stall.seconds

    def whereabouts(self, thread: threading.Thread) -> list[str]:
        innermost = sys._current_frames().get(thread.ident or 0)
        stack = traceback.walk_stack(innermost) if innermost else ()
        where = users_frame(
            Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in stack
        )
        return [place(where)] if where else []
