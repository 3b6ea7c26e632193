"""Runs py-spy, which finds the interpreter of any Python process without pausing it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import sys
import sysconfig
from typing import Any, NamedTuple

from unstuck._core.frames import Frame
from unstuck._diagnose.collect import paths
from unstuck._diagnose.collect.cpython import LAYOUTS, Interpreter
from unstuck._diagnose.snapshot import Frames, Obstacle

_PROGRAM = "py-spy.exe" if sys.platform == "win32" else "py-spy"
# Windows words its errors in the user's language, so go by the number of ERROR_ACCESS_DENIED.
_REFUSED = re.compile(
    r"(?i)\(os error 5\)|access is denied"
    if sys.platform == "win32"
    else r"(?i)permission denied|not permitted|requires root"
)


class Dump(NamedTuple):
    interpreter: Interpreter | None  # None for one whose layout we do not know
    threads: list[tuple[int, int | None, str, Frames]]  # ident, id, name; the main one first


@functools.cache
def program() -> str | None:
    """The path of py-spy. This environment comes first, since under sudo it is not on PATH."""
    beside = os.path.join(sysconfig.get_path("scripts"), _PROGRAM)
    if os.path.isfile(beside):
        return beside
    # These would add a sixth to the watchdog's memory.
    import shutil
    from importlib import metadata

    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("py-spy") or ():
            if file.name == _PROGRAM and os.path.isfile(path := str(file.locate())):
                return path
    return shutil.which(_PROGRAM)


def dump(pid: int, timeout: float) -> Dump | Obstacle:
    answer = _run(pid, timeout)
    if isinstance(answer, str):
        return answer
    traces, log = answer
    version = re.search(r"python version (\d+)\.(\d+)", log)
    address = re.search(r"Found interpreter at (0x[0-9a-f]+)", log)
    found = (
        version and address and Interpreter((int(version[1]), int(version[2])), int(address[1], 16))
    )
    threads = [
        (t["thread_id"], t["os_thread_id"], t["thread_name"] or "", tuple(map(_frame, t["frames"])))
        for t in reversed(traces)
    ]
    return Dump(found if found and found.version in LAYOUTS else None, threads)


def variables(pid: int, where: Frame, timeout: float) -> dict[str, str]:
    """The local variables of the innermost call of that function, as py-spy prints them."""
    answer = _run(pid, timeout, "--locals")
    for trace in [] if isinstance(answer, str) else reversed(answer[0]):
        for frame in trace["frames"]:
            found = _frame(frame)
            if where.file.endswith(found.file) and found.function == where.function:
                return {local["name"]: local["repr"] or "?" for local in frame["locals"] or ()}
    return {}


def _run(pid: int, timeout: float, *options: str) -> tuple[list[dict[str, Any]], str] | Obstacle:
    if (path := program()) is None:
        return "no py-spy"
    # To shorten a file's name it would look at the folders, which may be on a dead mount.
    command = [path, "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)]
    # Only py-spy's log says at which address it found the interpreter.
    environment = {**os.environ, "RUST_LOG": "py_spy::python_spy=info", "RUST_BACKTRACE": "0"}
    try:
        output = paths.run([*command, *options], timeout, environment).decode(errors="replace")
    except OSError as error:
        return "unreadable" if isinstance(error, TimeoutError) else "no py-spy"
    with contextlib.suppress(ValueError):
        if data := re.search(r"(?ms)^\[\r?\n.*^\]", output):
            return json.loads(data[0]), output[: data.start()]
    return "refused" if _REFUSED.search(output) else "unreadable"


def _frame(frame: dict[str, Any]) -> Frame:
    return Frame(frame["filename"], frame["line"], frame["name"].rpartition(".")[2])
