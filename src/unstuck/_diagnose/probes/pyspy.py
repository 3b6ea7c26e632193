"""Runs py-spy, which reads the stacks of any Python process without pausing it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import psutil

from unstuck._core.frames import Frame, Stack
from unstuck._diagnose.probes.cpython import Dump, Interpreter, system_thread_id
from unstuck._diagnose.rules.verdict import Obstacle
from unstuck._os.stacks import own_frames

_PROGRAM = "py-spy.exe" if sys.platform == "win32" else "py-spy"
_NO_CONSOLE = getattr(subprocess, "CREATE_NO_WINDOW", 0)
# Windows words its errors in the user's language, so go by the number of ERROR_ACCESS_DENIED.
_REFUSED = re.compile(
    r"(?i)\(os error 5\)|access is denied"
    if sys.platform == "win32"
    else r"(?i)permission denied|not permitted|requires root"
)


@functools.cache
def program() -> str | None:
    """The path of py-spy. This environment comes first, since under sudo it is not on PATH."""
    beside = os.path.join(sysconfig.get_path("scripts"), _PROGRAM)
    if os.path.isfile(beside):
        return beside
    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("py-spy") or ():
            if file.name == _PROGRAM and os.path.isfile(path := str(file.locate())):
                return path
    return shutil.which(_PROGRAM)


def dump(pid: int, threads: Sequence[int], timeout: float) -> Dump | Obstacle:
    """`threads` are the system's ids for the process's threads, the main one first."""
    answer = _run(pid, timeout)
    if isinstance(answer, str):
        return answer
    traces, log = answer
    # Names are missing until the program imports threading. The list is newest first.
    main = next((t for t in traces if t["thread_name"] == "MainThread"), traces[-1])
    folder = _working_folder(pid)
    stacks = [
        Stack(
            own_frames(_frame(frame, folder) for frame in trace["frames"]),
            name=trace["thread_name"] or ("MainThread" if trace is main else "a thread"),
            ident=trace["thread_id"],
            thread=trace["os_thread_id"]
            if trace["os_thread_id"] in threads
            else system_thread_id(pid, trace["thread_id"], threads, trace is main),
            main=trace is main,
        )
        for trace in reversed(traces)
    ]
    stacks = [stack for stack in stacks if not stack.is_sampler()]
    return Dump(tuple(sorted(stacks, key=lambda stack: not stack.main)), _interpreter(log))


def variables(pid: int, where: Frame, timeout: float) -> dict[str, str]:
    """The local variables of the innermost call of that function, as py-spy prints them."""
    answer = _run(pid, timeout, "--locals")
    folder = _working_folder(pid)
    for trace in [] if isinstance(answer, str) else reversed(answer[0]):
        for frame in trace["frames"]:
            found = _frame(frame, folder)
            if (found.file, found.function) == (where.file, where.function):
                return {local["name"]: local["repr"] or "?" for local in frame["locals"] or ()}
    return {}


def _run(pid: int, timeout: float, *options: str) -> tuple[list[dict[str, Any]], str] | Obstacle:
    if (path := program()) is None:
        return "no py-spy"
    try:
        result = subprocess.run(
            [path, "dump", "--nonblocking", "--json", "--pid", str(pid), *options],
            # Only py-spy's log says at which address it found the interpreter.
            env={**os.environ, "RUST_LOG": "py_spy::python_spy=info", "RUST_BACKTRACE": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout,
            creationflags=_NO_CONSOLE,
        )
    except subprocess.TimeoutExpired:
        return "unreadable"
    except OSError:
        return "no py-spy"
    log = result.stderr.decode(errors="replace")
    with contextlib.suppress(ValueError):
        if traces := json.loads(result.stdout.decode(errors="replace")):
            return traces, log
    return "refused" if _REFUSED.search(log) else "unreadable"


def _interpreter(log: str) -> Interpreter | None:
    version = re.search(r"python version (\d+)\.(\d+)", log)
    address = re.search(r"Found interpreter at (0x[0-9a-f]+)", log)
    if not version or not address:
        return None
    return Interpreter((int(version[1]), int(version[2])), int(address[1], 16))


def _frame(frame: dict[str, Any], folder: str) -> Frame:
    file = frame["filename"]
    # Before Python 3.9 the main script's path stays as it was typed.
    if not os.path.isabs(file) and os.path.isfile(joined := os.path.join(folder, file)):
        file = os.path.normpath(joined)
    return Frame(file, frame["line"], frame["name"].rpartition(".")[2])


def _working_folder(pid: int) -> str:
    try:
        return psutil.Process(pid).cwd()
    except (psutil.Error, OSError):
        return ""


def elevated_why(pid: int) -> str:
    """Advice on running `why` with more rights. It gives full paths, since sudo changes PATH."""
    command = [sys.executable, "-m", "unstuck", "why", str(pid)]
    if sys.platform == "win32":
        return f"run as administrator: {subprocess.list2cmdline(command)}"
    return f"run: sudo {shlex.join(command)}"


def resume_hint(pid: int) -> str:
    if sys.platform == "win32":
        return "resume it in the debugger or in Resource Monitor (Windows has no SIGCONT)"
    return f"`kill -CONT {pid}` sends SIGCONT; after Ctrl-Z, `fg` in its shell does"
