"""Leaves a worker's last position in its slot's log, however it ends.

Faulthandler has one file. If the program uses it, it stays the program's, and the log only says
where that file is.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import io
import os
import sys
from typing import Any, NoReturn

from unstuck._ipc import watchdog
from unstuck._os.native import processes
from unstuck._os.stacks import STACK_SIGNAL

_enable, _disable, _is_enabled = faulthandler.enable, faulthandler.disable, faulthandler.is_enabled
# In a watched job `os` is a copy, which `_watch/originals.py` made before the program ran.
_programs_os: Any = sys.modules["os"]
real_exit = os._exit
_NO_FILE = 2**31 - 1
_log: int | None = None
_pid = 0  # the process that the log is for
_is_ours = False  # whether faulthandler is enabled by us, and not by the program


def prepare_for_faults(log: int, owner: int) -> None:
    """Let the parent learn where this process is when it asks, and where it was when it ended."""
    record_faults(log)
    processes.dump_stack_on(STACK_SIGNAL, log)
    # Yama takes one reader. The owner needs no leave, as an ancestor, but its py-spy does.
    if not watchdog.is_watched():
        processes.allow_stack_reading(owner)


def record_faults(log: int) -> None:
    """Leave the stack in the log at a crash or an os._exit(). Every signal keeps its effect.

    In torch's own workers, call it after torch has set its handlers.
    """
    global _log, _pid, _is_ours
    _log, _pid = log, os.getpid()
    if _programs_os._exit is real_exit:  # A replacement of the program's stays.
        _programs_os._exit = _recording_exit
    if _is_enabled() and not _is_ours:
        # The module refers to its file, unless it was given a descriptor.
        files = [part for part in gc.get_referents(faulthandler) if isinstance(part, io.IOBase)]
        _note_dump_file(files[-1] if files else 2)
    elif _is_ours or not processes.has_fault_handler():
        _enable(log, all_threads=False)
        _is_ours = True
    faulthandler.enable, faulthandler.disable = _programs_enable, _programs_disable
    faulthandler.is_enabled = _programs_is_enabled


def stop_recording() -> None:
    """Call it before the log is closed."""
    global _log, _is_ours
    if _is_ours:
        _disable()
    _log, _is_ours = None, False
    stop_recording_exits()


def stop_recording_exits() -> None:
    if _programs_os._exit is _recording_exit:
        _programs_os._exit = real_exit


def _keep_fork_out_of_the_log() -> None:
    """Its crash would pass for the worker's. Disabling would drop handlers that were set since."""
    global _log
    _log = None
    if _is_ours:
        _enable(_NO_FILE, all_threads=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_fork_out_of_the_log)


@functools.wraps(_enable)
def _programs_enable(file: Any = None, *args: Any, **kwargs: Any) -> None:
    global _is_ours
    _enable(file, *args, **kwargs)
    _is_ours = False
    _note_dump_file(sys.stderr if file is None else file)


@functools.wraps(_disable)
def _programs_disable() -> Any:
    return not _is_ours and _disable()


@functools.wraps(_is_enabled)
def _programs_is_enabled() -> bool:
    return not _is_ours and _is_enabled()


def _note_dump_file(file: Any) -> None:
    """Leave the name and the present size of the file that will get the dump of a crash."""
    with contextlib.suppress(Exception):
        handle = file if isinstance(file, int) else file.fileno()
        path = os.path.realpath(f"/proc/self/fd/{handle}" if sys.platform == "linux" else file.name)
        if _log is not None and os.path.isfile(path):
            os.write(_log, f"dumps: {os.path.getsize(path)} {os.fsencode(path).hex()}\n".encode())


def _recording_exit(status: int) -> NoReturn:
    if _log is not None and os.getpid() == _pid:
        record_exit(_log, f"exit: os._exit({status})")
    real_exit(status)


# Pickle then finds it, and sends it, as os._exit.
_recording_exit.__module__, _recording_exit.__qualname__ = "os", "_exit"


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
