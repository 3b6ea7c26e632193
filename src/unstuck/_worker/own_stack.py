"""A thread that gives the parent this worker's stack, where only root may read it from outside.

A signal would do without a thread, but can cut a native call's wait short, and macOS does not show
whether a thread is waiting. Linux does without, since a thread that wakes hides a deadlock.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
import traceback

from unstuck._ipc import slot
from unstuck._os import threads
from unstuck._worker.faults import frame_line, stack_text

IS_NEEDED = sys.platform == "darwin"
_PAUSE = 0.1
_MOST_FRAMES = 50


def answer_requests(worker_slot: slot.Slot, log: int) -> None:
    """Call it in the working thread."""
    if IS_NEEDED and not worker_slot.stack_request():
        arguments = worker_slot, log, threading.get_ident()
        with contextlib.suppress(RuntimeError):
            threads.start(threading.Thread(None, _run, "unstuck-stack", arguments, daemon=True))
            worker_slot.set_stack_request(slot.MAY_ASK)


def _run(worker_slot: slot.Slot, log: int, working: int) -> None:
    if sys.platform != "win32":  # Signals are meant for the working thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        time.sleep(_PAUSE)
        if worker_slot.stack_request() == slot.ASKED:
            with contextlib.suppress(OSError, KeyError):
                os.write(log, _stack_of(working).encode(errors="backslashreplace"))
            worker_slot.set_stack_request(slot.MAY_ASK)


def _stack_of(thread: int) -> str:
    frames = traceback.walk_stack(sys._current_frames()[thread])
    return stack_text([frame_line(frame.f_code, line) for frame, line in frames][:_MOST_FRAMES])
