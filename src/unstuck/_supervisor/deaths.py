"""Reads how and where a worker ended, from what `_worker/faults.py` left in its slot."""

from __future__ import annotations

import os
import re

from unstuck._core.events import Death
from unstuck._core.frames import Frame
from unstuck._ipc.slot import Slot
from unstuck._os.native import processes
from unstuck._os.stacks import parse_faulthandler, users_frame

UNSEEN = "?"  # stands for the call that ended a worker, if even its exit code is in doubt
_CRASH = re.compile(r"Fatal Python error|Windows fatal exception")
_RECORD = re.compile(rf"(?m)^({_CRASH.pattern}|exit: |dumps: |Stack \(|Current thr|Thread 0x)")
_LEAVE_A_DUMP = "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT"
_MOST_READ = 1 << 20  # bytes, from the end of the program's own file


def read_death(pid: int, code: int, slot: Slot, seen: int = 0, may_be_oom: bool = False) -> Death:
    """The log's first `seen` characters hold stacks that were asked for while the worker lived."""
    whole, signal = slot.log(), processes.exit_name(code)
    log = whole[seen:]
    call = next(iter(re.findall(r"(?m)^exit: (.*?)\s*$", log)), None)
    where = users_frame(parse_faulthandler(log) or parse_faulthandler(slot.noted_line()))
    if not where and signal and (signal in _LEAVE_A_DUMP or os.name == "nt"):
        where = _place_in_programs_file(whole)
    if not code and not call and processes.may_lose_exit_codes():
        call = UNSEEN
    is_oom = signal == "SIGKILL" and may_be_oom
    return Death(pid, code, signal, call, is_oom, where, _RECORD.split(log)[0])


def _place_in_programs_file(log: str) -> Frame | None:
    """The place of a crash that the program's own faulthandler has written to a file.

    Other processes write there too, so it is known only if all the dumps agree.
    """
    try:
        start, name = re.findall(r"(?m)^dumps: (\d+) (\w+)", log)[-1]
        path = bytes.fromhex(name)
        if not os.path.isfile(path):
            return None
        with open(path, "rb") as file:
            file.seek(max(int(start), os.path.getsize(path) - _MOST_READ))
            text = file.read(_MOST_READ).decode(errors="replace")
    except (IndexError, ValueError, OSError):
        return None
    places = {users_frame(parse_faulthandler(dump)) for dump in _CRASH.split(text)[1:]}
    return places.pop() if len(places) == 1 else None
