"""Says what a thread is doing: what it waits for, or how far its loop has come."""

from __future__ import annotations

import os
from typing import Any

from unstuck._core.frames import Stack
from unstuck._diagnose.rules.activity import Wait
from unstuck._diagnose.rules.nodes import Node
from unstuck._diagnose.rules.position import Position
from unstuck._report.text import duration, size

# Python builds all of these on locks, so only the stack tells them apart.
_BUILT_ON_LOCKS = {
    "multiprocessing/pool.py": "for a pool's result",
    "concurrent/futures/_base.py": "for a future",
    "queue.py": "on a queue",
}
_SHARED = {
    ("multiprocessing/queues.py", "put"): "to put an item in a multiprocessing queue",
    ("multiprocessing/queues.py", "join"): "for a multiprocessing queue's items to be done",
    ("multiprocessing/synchronize.py", "wait"): "on a multiprocessing Event, Condition or Barrier",
}


def on_a_lock(stack: Stack | None) -> str:
    if stack is None or not stack.is_at("threading.py"):
        return "on a lock"
    callers = Stack(stack.frames[:3])
    if callers.runs("threading.py", "join", "_shutdown"):
        return "for a thread to end"
    purposes = (purpose for file, purpose in _BUILT_ON_LOCKS.items() if callers.runs(file))
    return next(purposes, "on an event, condition or semaphore")


def waiting_for(wait: Wait, stack: Stack | None) -> str:
    """The words that follow "waiting"."""
    target = wait.target
    direction = "to write to" if wait.writing else "to read from"
    match wait.kind:
        case "lock":
            return on_a_lock(stack)
        case "shared lock":
            found = (words for place, words in _SHARED.items() if stack and stack.runs(*place))
            return next(found, "on a lock shared between processes")
        case "file lock":
            return f"for the lock on {target or 'a file'}"
        case "sleep":
            long = wait.timeout and wait.timeout > 60
            return "in a sleep" + (f" that ends in {duration(wait.timeout or 0)}" if long else "")
        case "signal":
            return "for a signal"
        case "child":
            return f"for child process {target}" if target else "for a child process"
        case "pipe":
            pipe = "a full pipe" if wait.writing else "a pipe"
            return f"on {pipe}" if wait.guessed else f"{direction} {pipe}"
        case "socket" if stack and stack.runs("managers.py", "_callmethod"):
            return "for the answer of a multiprocessing Manager"
        case "socket" if wait.guessed:
            return "on a socket"
        case "socket":
            return f"{direction} a socket" + (f" connected to {target}" if target else "")
        case "listener":
            return "for a connection or message" + (f" on {target}" if target else "")
        case "terminal":
            return "to write to the terminal" if wait.writing else "for input from the terminal"
        case "file":
            return f"{'to write to' if wait.writing else 'on'} the file {target}"
        case "device":
            return f"on the device {target}"
        case "disk":
            return "for the disk or a driver" + (f" (in {target})" if target else "")
        case "events":
            return "for any of several pipes or sockets"


def advice(wait: Wait) -> str:
    match wait.kind:
        case "lock" | "shared lock":
            return "it goes on when another thread or process acts: check the one that should"
        case "file lock":
            if wait.peers:
                return f"it goes on when process {wait.peers[0]} releases that lock"
            return "on a shared file system, look for its holder on the other machines"
        case "sleep":
            return "it goes on when the sleep ends"
        case "signal":
            return "it goes on when a signal arrives"
        case "child":
            return "it goes on when the child ends"
        case "pipe":
            return f"it goes on when the other end {'reads' if wait.writing else 'writes'}"
        case "socket":
            return "check the other end; a timeout on the socket turns this wait into an error"
        case "listener" | "events":
            return "it is idle until something arrives"
        case "terminal" if wait.writing:
            return "its terminal takes no output; Ctrl-Q there undoes a Ctrl-S"
        case "terminal":
            return "answer the prompt in its terminal"
        case "file":
            return "check the file's disk or mount; a named pipe waits for its other end"
        case "device" | "disk":
            return "check the disk, mount or device; `dmesg` shows its errors"


def advance(node: Node) -> str:
    """How a thread is seen to work when it has no position."""
    match None if node.member.finding.delivers else node.facts.advance:
        case "steps" | "rounds":
            return "its loop keeps taking steps"
        case "output":
            return "it keeps writing"
        case "tasks":
            return "its asyncio tasks keep moving"
        case _:
            return "results keep coming"


def reached(position: Position) -> str:
    if position.unit == "byte":
        name = os.path.basename(position.file)
        return f"{size(position.done)} of {size(position.total or 0)} of {name} read"
    if position.total is None:
        return f"{position.unit} {position.done + 1:,}"
    return f"{position.unit} {min(position.done + 1, position.total):,} of {position.total:,}"


def progress(position: Position) -> str:
    if position.seconds_left is None:
        return f"{reached(position)}, {rate(position)}"
    return f"{reached(position)}, {time_range(*position.seconds_left)} left"


def rate(position: Position) -> str:
    if position.unit == "byte":
        return f"{size(position.rate * 60)} a minute"
    if position.rate < 1:
        return f"{_rounded(position.rate * 60)} a minute"
    return f"{_rounded(position.rate)} a second"


def time_range(low: float, high: float) -> str:
    if high < 2:
        return "a moment"
    units = ((86400, "days"), (3600, "h"), (60, "min"))
    seconds, unit = next(((s, u) for s, u in units if high >= 2 * s and low >= s / 2), (1, "s"))
    return f"{_rounded(low / seconds)} to {_rounded(high / seconds)} {unit}"


def position_data(position: Position | None) -> dict[str, Any] | None:
    if position is None:
        return None
    return {
        "done": position.done,
        "total": position.total,
        "unit": position.unit,
        "per_second": position.rate,
        "seconds_left": list(position.seconds_left) if position.seconds_left else None,
    }


def _rounded(number: float) -> str:
    """Two significant digits, since an estimate has no more."""
    kept = float(f"{number:.2g}")
    return f"{kept:,.0f}" if kept >= 3 else f"{round(kept, 1) or kept:g}"
