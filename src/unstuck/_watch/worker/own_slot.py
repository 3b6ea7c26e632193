"""A watched worker's side of its slot: its messages, and the error that ends it."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from unstuck._ipc import slot, watchdog
from unstuck._os.native import memory
from unstuck._watch import note as notes
from unstuck._watch.note import WorkNote
from unstuck._watch.shield import hide_our_frames, shielded
from unstuck._worker import faults

if TYPE_CHECKING:
    from unstuck._report.trace import Track


class OwnSlot:
    """The slot of this worker."""

    def __init__(self, handle: int) -> None:
        self.slot = slot.Slot(handle, publish=True)
        self.fields, self.note = self.slot.fields, WorkNote.from_buffer(self.slot.spare_area())
        if self.note.version != notes.VERSION:
            raise ImportError("the parent runs another release of unstuck")
        self.fields.pid = os.getpid()
        self.log = _out_of_the_way(memory.as_descriptor(handle))
        self.track: Track | None = None
        self.began = time.perf_counter()
        watchdog.send("worker", self.log)

    def send(self, message: object) -> None:
        """Leave a message for the parent, for as long as there is room."""
        data, start, area = pickle.dumps(message), self.note.mailed, self.slot.mail_area()
        if start + len(data) <= len(area):
            area[start : start + len(data)] = data
            self.note.mailed += len(data)

    post = send

    def flush(self) -> None:
        """The parent reads the slot by itself."""

    def note_ready(self) -> None:
        self.note.ready_at, self.note.error = time.perf_counter(), b""
        if self.track:
            self.track.write(self.track.span("start-up", self.began, self.note.ready_at))

    def note_error(self, error: BaseException, is_unpickling: bool = False) -> None:
        """Leave the place of an error that ends this worker."""
        if self.fields.pid != os.getpid():  # This is a fork of the worker.
            return
        with shielded:
            self.note.is_interrupted = isinstance(error, KeyboardInterrupt)
            is_exit = isinstance(error, SystemExit)
            faults.record_exit(self.log, f"exit: {'sys.exit' if is_exit else _name(error)}", error)
            if not is_exit and (self.fields.phase == slot.STARTING or is_unpickling):
                self.note.error = _summary(error).encode(errors="replace")[:299]

    def noting_errors(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                self.note_error(error)
                hide_our_frames(error)
                raise

        return call


def _out_of_the_way(descriptor: int) -> int:
    """Move it to a high number.

    The program's files then have stock's numbers. If it closes ours, none of them takes its place
    and gets the dump of a crash.
    """
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):
            high = max(3, min(os.sysconf("SC_OPEN_MAX"), 1024) - 16)
            descriptor, low = fcntl.fcntl(descriptor, fcntl.F_DUPFD, high), descriptor
            os.close(low)
    os.set_inheritable(descriptor, False)
    return descriptor


def _name(error: BaseException) -> str:
    return type(error).__name__


def _summary(error: BaseException) -> str:
    """With its text, which Python prints too, unless a hook of the program's may withhold it."""
    is_public = sys.excepthook is sys.__excepthook__ and type(error).__module__ == "builtins"
    text = " ".join(str(error).split()) if is_public else ""
    return f"{_name(error)}: {text}" if text else _name(error)
