"""Notes each line as it runs, for a last attempt at an item whose worker dies without a word."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from unstuck._ipc.slot import Slot
from unstuck._os.stacks import origin
from unstuck._worker.worker import frame_line, stack_text


@contextlib.contextmanager
def noting_lines(worker_slot: Slot) -> Iterator[None]:
    def trace(frame: FrameType, event: str, _: object) -> Any:
        if origin(frame.f_code.co_filename) != "user":
            return None
        if event == "line":
            worker_slot.note_line(stack_text([frame_line(frame.f_code, frame.f_lineno)]))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)
        worker_slot.note_line("")
