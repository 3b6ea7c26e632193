"""Runs the command of `--on-stuck`, each time in a thread, so that it holds up nobody."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from typing import IO

from unstuck._report.output import Event
from unstuck._watchdog import ON_STUCK

KINDS = ("job_stall", "rank_stall", "job_exit")
_LONGEST = 60.0
_LONGEST_AT_THE_END = 10.0
_LARGEST_VALUE = 30_000  # Windows takes no longer variable, and Linux only four times as much.
_threads: list[threading.Thread] = []
_deadlines = [float("inf")]


def start(event: Event, complain: Callable[[str], None]) -> None:
    thread = threading.Thread(target=_run, args=(event, complain), daemon=True)
    thread.start()
    _threads.append(thread)


def finish() -> None:
    """Waits for the commands that still run, and ends those that take too long."""
    _deadlines.append(time.monotonic() + _LONGEST_AT_THE_END)
    for thread in _threads:
        thread.join(max(0.0, min(_deadlines) + 2 - time.monotonic()))


def _run(event: Event, complain: Callable[[str], None]) -> None:
    import subprocess

    from unstuck._os.native import processes

    # The watchdog has left the user's folder, and has changed Python's variables.
    command, folder, python = json.loads(os.environ[ON_STUCK])
    ours = "PYTHON", ON_STUCK, "UNSTUCK_ON_STUCK"
    environment = {name: v for name, v in os.environ.items() if not name.startswith(ours)} | python
    environment |= {"UNSTUCK_EVENT": _as_json(event), "UNSTUCK_EVENT_KIND": event["kind"]}
    began = time.monotonic()
    try:
        process = subprocess.Popen(
            command,
            shell=True,
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=2,  # The job's stdout may be data.
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        complain(f"could not be started ({type(error).__name__})")
        return
    text = f"unstuck: {event['message']}\n".encode(errors="backslashreplace")
    threading.Thread(target=_feed, args=(process.stdin, text), daemon=True).start()
    while process.poll() is None:
        if (now := time.monotonic()) > min(began + _LONGEST, *_deadlines):
            processes.kill_tree(process.pid)
            process.wait()
            complain(f"had not finished after {now - began:.0f} s, and was killed")
            return
        time.sleep(0.05)
    if code := process.returncode:
        complain(f"failed with exit code {code if code > 0 else 128 - code}")


def _feed(pipe: IO[bytes], text: bytes) -> None:
    with contextlib.suppress(OSError), pipe:  # The command need not read it.
        pipe.write(text)


def _as_json(event: Event) -> str:
    """Without its largest fields, if a variable cannot hold it."""
    sizes = {name: len(json.dumps(value, default=repr)) for name, value in event.items()}
    kept = sorted(event, key=sizes.__getitem__)
    while sum(sizes[name] + len(name) + 6 for name in kept) > _LARGEST_VALUE:
        kept.pop()
    return json.dumps({name: event[name] for name in event if name in kept}, default=repr)
