"""Where notices go: stderr, the user's callback and the log file."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from unstuck._report.ranks import is_first_on_machine, own_rank
from unstuck._report.text import escape_controls
from unstuck._report.trace import Trace

Event = dict[str, Any]
_said_once: set[tuple[str, str]] = set()


def paragraph(lines: list[str]) -> str:
    return escape_controls("\n  ".join(filter(None, lines)))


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
                tell(f"on_event raised\n{escape_controls(traceback.format_exc()).rstrip()}")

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
            tell(f"cannot write to UNSTUCK_LOG: {error}")


def tell(message: str) -> None:
    """Print a message under our name, and in a distributed job under this process's rank."""
    rank = own_rank()
    write(f"unstuck: {'' if rank is None else f'[rank {rank}] '}{message}\n")


def write(text: str) -> None:
    """Write to stderr, above any progress bars. There may be no stderr, or a closed one."""
    bars = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    with contextlib.suppress(OSError, ValueError, AttributeError), contextlib.ExitStack() as stack:
        if bars and bars._instances:
            # Workers share tqdm's lock, and the one that we report may have died with it.
            stack.enter_context(bars.external_write_mode(sys.stderr, nolock=True))
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        sys.stderr.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stderr.flush()
