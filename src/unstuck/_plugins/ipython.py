"""`%load_ext unstuck`: has each cell watched, and shows the answer under one that stands."""

from __future__ import annotations

import contextlib
import contextvars
import math
import sys
import threading
from typing import Any

from unstuck import _settings as settings
from unstuck._report.text import duration
from unstuck._watchdog import companion
from unstuck._watchdog.companion import Span

_POLL = 0.5
_loaded: dict[Any, _Extension] = {}


class _Extension:
    def __init__(self, shell: Any) -> None:
        self._shell, self._watchdog = shell, companion.shared()
        self._limit = settings.setting("notice_after", default=math.inf)
        self._cell, self._stream = contextvars.copy_context(), sys.stderr
        self._depth = 0  # A magic such as %%capture runs a cell inside its own.
        self._lock, self._is_unloaded = threading.Lock(), threading.Event()
        self._hooks = {"pre_run_cell": self._begin, "post_run_cell": self._end}
        for event, hook in self._hooks.items():
            shell.events.register(event, hook)
        shell.register_magic_function(self._set_limit, magic_name="unstuck")
        threading.Thread(target=self._show_answers, name="unstuck", daemon=True).start()

    def _set_limit(self, line: str) -> None:
        """`%unstuck 30s` tells of a cell that shows no progress for so long."""
        from IPython.core.error import UsageError

        if not line.strip():
            limit = "5 min or more" if self._limit == math.inf else duration(self._limit)
            print(f"unstuck tells of a cell after {limit} without progress; try `%unstuck 30s`")
            return
        try:
            self._limit = settings.checked("notice_after", line.strip(), "the limit of %unstuck")
        except ValueError as error:
            raise UsageError(str(error)) from None
        self._depth = max(self._depth, 1)  # The cell that has loaded us began without our hook.
        self._watch()

    def _begin(self, *_: object) -> None:
        self._depth += 1
        if self._depth == 1:
            self._watch()

    def _watch(self) -> None:
        # The kernel tells cells apart by the context, and %%capture is yet to replace the stream.
        self._cell, self._stream = contextvars.copy_context(), sys.stderr
        self._watchdog.enter(Span(limit=self._limit))

    def _end(self, *_: object) -> None:
        self._depth = max(self._depth - 1, 0)
        if not self._depth:
            with self._lock:
                self._watchdog.enter(Span())

    def _show_answers(self) -> None:
        shown = None
        while not self._is_unloaded.wait(_POLL):
            with self._lock, contextlib.suppress(OSError, ValueError):
                if (reply := self._watchdog.reply()) and reply != shown:
                    shown = reply
                    self._cell.run(self._stream.write, f"unstuck: {reply.text}\n")
                    self._cell.run(self._stream.flush)

    def unload(self) -> None:
        for event, hook in self._hooks.items():
            self._shell.events.unregister(event, hook)
        self._shell.magics_manager.magics["line"].pop("unstuck", None)
        self._is_unloaded.set()
        self._watchdog.enter(Span())


def load(shell: Any) -> None:
    unload(shell)
    _loaded[shell] = _Extension(shell)


def unload(shell: Any) -> None:
    if extension := _loaded.pop(shell, None):
        extension.unload()
