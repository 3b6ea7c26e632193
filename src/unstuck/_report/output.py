"""Where notices go: stderr, the user's callback and the log file."""

from __future__ import annotations

import json
import os
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from unstuck._report.console import tell
from unstuck._report.ranks import is_first_on_machine, own_rank
from unstuck._report.text import escape_controls
from unstuck._report.trace import Trace

Event = dict[str, Any]
_NEXT_LINE = "\n  "
_said_once: set[tuple[str, str]] = set()


def paragraph(lines: list[str]) -> str:
    """Join a message's lines. A line break inside one is a user's text, and is spelt out."""
    return _NEXT_LINE.join(escape_controls(line) for line in lines if line)


def lines_of(message: object) -> list[str]:
    """The lines of a paragraph, or of an error of ours that holds one, to tell it again."""
    return str(message).split(_NEXT_LINE)


@dataclass
class Reporter:
    job: str
    quiet: bool = False
    log: str | None = None
    on_event: Callable[[Event], object] | None = None
    heard: set[tuple[str, str]] = field(default_factory=set)
    trace: Trace | None = None

    def say(self, kind: str, lines: list[str], *, shown: bool = True, **facts: object) -> None:
        message = paragraph(lines)
        event = {"kind": kind, "job": self.job, "time": time.time(), "message": message, **facts}
        if (rank := own_rank()) is not None:
            event.setdefault("rank", rank)
        if shown:
            self.show(message)
        if self.log:
            self._append(self.log, event)
        if self.trace:
            self.trace.notice(event)
        if self.on_event is not None:
            try:
                self.on_event(event)
            except Exception:  # A broken callback must not end the job.
                trace = traceback.format_exc().rstrip().split("\n")
                tell("\n".join(["on_event raised", *map(escape_controls, trace)]))

    def show(self, message: str) -> None:
        if not self.quiet:
            tell(message)

    def warn_once(self, kind: str, lines: list[str], **facts: object) -> None:
        """Print a warning once, however many epochs, loaders and ranks of a machine cause it."""
        key = kind, lines[0]
        if key not in self.heard:
            shown = not self.quiet and key not in _said_once
            if shown and own_rank() is not None:
                shown = is_first_on_machine(f"{kind} {lines[0]}")
            # The event is sent even if the text was printed before, since this reporter's callback
            # has not had it yet.
            self.say(kind, lines, shown=shown, **facts)
            self.heard.add(key)
            if not self.quiet:
                _said_once.add(key)

    def _append(self, path: str, event: Event) -> None:
        line = json.dumps(event, default=repr) + "\n"
        try:  # A single write in append mode lets several ranks share the file.
            with open(
                path, "ab", 0, opener=lambda name, flags: os.open(name, flags, 0o600)
            ) as file:
                file.write(line.encode())
        except OSError as error:
            self.log = None
            tell(paragraph([f"cannot write to UNSTUCK_LOG: {error}"]))
