"""Leaves a worker's last position in its slot's log, however it ends."""

from __future__ import annotations

import contextlib
import faulthandler
import os
from typing import Any, NoReturn

from unstuck._ipc import watchdog
from unstuck._os.native import processes
from unstuck._os.stacks import STACK_SIGNAL


def prepare_for_faults(log: int, owner: int) -> None:
    """Arrange for the parent to learn where this process was, however it ends."""
    faulthandler.enable(log, all_threads=False)
    processes.report_signals_to(log, STACK_SIGNAL)
    # Yama takes one reader. The owner needs no leave, as an ancestor, but its py-spy does.
    if not watchdog.is_watched():
        processes.allow_stack_reading(owner)
    real_exit, pid = getattr(os._exit, "__wrapped__", os._exit), os.getpid()

    def record_and_exit(status: int) -> NoReturn:
        if os.getpid() == pid:
            record_exit(log, f"exit: os._exit({status})")
        real_exit(status)
        raise AssertionError

    record_and_exit.__wrapped__ = real_exit  # type: ignore[attr-defined]
    os._exit = record_and_exit


def record_exit(log: int, text: str, error: BaseException | None = None) -> None:
    """Leave the stack in the log, in faulthandler's form."""
    with contextlib.suppress(OSError):
        os.write(log, f"{text}\n".encode(errors="backslashreplace"))
        if error is None:
            faulthandler.dump_traceback(log, all_threads=False)
            return
        lines, trace = [], error.__traceback__
        while trace:
            lines.append(frame_line(trace.tb_frame.f_code, trace.tb_lineno))
            trace = trace.tb_next
        os.write(log, stack_text(lines[::-1]).encode(errors="backslashreplace"))


def frame_line(code: Any, line: int) -> str:
    return f'  File "{code.co_filename}", line {line} in {code.co_name}\n'


def stack_text(lines: list[str]) -> str:
    return "Stack (most recent call first):\n" + "".join(lines)
