"""Says what a thread is doing: what it waits for, or how far its loop has come."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from unstuck._core.frames import Frame
from unstuck._diagnose.judge import loops, progress
from unstuck._diagnose.judge.activity import Activity
from unstuck._diagnose.judge.job import Job, Node
from unstuck._diagnose.judge.paces import Stage
from unstuck._diagnose.judge.progress import Advance
from unstuck._diagnose.snapshot import Loop, Wait
from unstuck._os.native import processes
from unstuck._os.stacks import origin
from unstuck._report import text
from unstuck._report.text import duration, plural, size

_SIGNS = {
    "loop": "its loop keeps taking steps",
    "beats": "its loop keeps taking steps",
    "tasks": "results keep coming",
    "items": "items keep passing through its queue",
    "input": "data keeps arriving",
    "output": "it keeps writing",
    "pages": "the pages of a file keep arriving",
    "children": "it runs one program after another",
}


def place(job: Job, frame: Frame) -> str:
    return text.place(frame, job.snapshot.lines.get(f"{frame.file}:{frame.line}", ""))


def in_test(node_id: str) -> str:
    return f"in the test {node_id}"


def exit_words(code: int) -> str:
    return f"exit code {code}" if code > 0 else processes.exit_name(code) or f"signal {-code}"


def on_a_lock(node: Node) -> str:
    """Python builds all of these on locks, so only the stack tells them apart."""
    if node.calls("pool result"):
        return "for a pool's result"
    if node.calls("future", "futures"):
        return "for a future"
    row = node.calls("queue", "join", "exit") or node.calls("event")
    return row.words if row else "on a lock"


def waiting_for(node: Node, wait: Wait) -> str:
    """The words that follow "waiting"."""
    target = wait.target
    direction = "to write to" if wait.writing else "to read from"
    match wait.kind:
        case "lock":
            return on_a_lock(node)
        case "shared lock":
            row = node.calls("shared queue") or node.calls("shared lock")
            return (row and row.words) or "on a lock shared between processes"
        case "file lock":
            return f"for the lock on {target or 'a file'}"
        case "sleep":
            left = (wait.until or 0) - node.job.snapshot.time
            return "in a sleep" + (f" that ends in {duration(left)}" if left > 60 else "")
        case "signal":
            return "for a signal"
        case "child":
            return f"for child process {target}" if target else "for a child process"
        case "pipe":
            pipe = "a full pipe" if wait.writing else "a pipe"
            return f"on {pipe}" if wait.guessed else f"{direction} {pipe}"
        case "socket" if node.calls("proxy call"):
            return "for the answer of a multiprocessing Manager"
        case "socket" if wait.guessed:
            return "on a socket"
        case "socket":
            return f"{direction} a socket" + (f" connected to {target}" if target else "")
        case "listener":
            return "for a connection or message" + (f" on {target}" if target else "")
        case "terminal":
            return "to write to the terminal" if wait.writing else "for input from the terminal"
        case "file" | "disk" if wait.mount:
            file = f" for {target}" if wait.kind == "file" else ""
            return f"on the mount {wait.mount}, which does not answer{file}"
        case "file":
            return f"{'to write to' if wait.writing else 'on'} the file {target}"
        case "device":
            return f"on the device {target}"
        case "disk":
            return "for the disk or a driver" + (f" (in {target})" if target else "")
        case "events":
            return "for any of several pipes or sockets"
        case "await":
            return "for a future"


def advance(found: Advance) -> str:
    return progress_of(found.position, with_time=False) if found.position else _SIGNS[found.sign]


def stands(node: Node, loop: Loop) -> str:
    """What was seen of a loop that does not advance."""
    line = f"line {loop.header.line}"
    if loop.catches and loops.fails(node, loop) and (loop.retries or not loop.acts):
        return f"every turn of the loop at {line} ends in `except {loop.catches}`"
    if loop.by_the_clock:
        return f"only the clock ends the loop at {line}"
    if loop.endless:
        return f"the loop at {line} has no exit"
    if loop.draws:
        return f"the loop at {line} tests one random draw after another, and none ends it"
    if loops.tests_nan(loop):
        return f"the test of the loop at {line} compares with NaN"
    tracks = [track for track in loops.exit_tracks(loop) if track.seen]
    if loop.unread or any(
        t.sort == "opaque" and (t.part == "exit" or not loops.has_answer(loop))
        for t in tracks
        if t.part != "behind"
    ):
        return f"what the exit of the loop at {line} depends on cannot be read"
    since = max([loop.since, *(loops.newest(track) for track in tracks)])
    seconds = duration(max(node.job.snapshot.time - since, 0.1))
    return f"the test of the loop at {line} has seen the same values for {seconds}"


def _endless_source(node: Node) -> str:
    taken = (t for loop in node.loops if not loop.in_generator for t in loop.tracks)
    repeats = any(track.part == "item" and track.seen[1:] for track in taken)
    return f"its generators draw on an endless source, and hand nothing{' new' * repeats} on"


def why_unsure(node: Node) -> str:
    loop = progress.standing(node).loop
    if any(x.in_generator for x in node.loops):
        return _endless_source(node)
    if loop is None:
        return "it pauses again and again, in no loop that can be read"
    unseen = f"; what line {loop.acts} does cannot be seen" if loop.acts > loop.header.line else ""
    return stands(node, loop) + unseen


def starvation(activity: Activity) -> str:
    share = f"{activity.share:.0%} of the CPU time that it asks for"
    match activity.starvation:
        case "stopped":
            return "stopped by a signal or a debugger, until it gets SIGCONT"
        case "frozen":
            return "its cgroup is frozen, as in a paused container"
        case "throttled":
            return f"a quota of {activity.quota or 0:.2g} cores leaves it {share}"
        case "swapping":
            return "it mostly waits for its memory to come back from swap"
        case _:
            return f"with far more runnable threads than cores, it gets {share}"


def computing(node: Node) -> str:
    """Says whether it does not advance, or cannot be read."""
    cpu, loop = f"{node.member.activity.cores:.0%} CPU", progress.standing(node).loop
    if loop and origin(loop.header.file) == "user":
        return f"{cpu}, and {stands(node, loop)}"
    if any(x.in_generator for x in node.loops):
        return f"{cpu}, and {_endless_source(node)}"
    return f"{cpu}, and no progress that can be read"


def reached(stage: Stage) -> str:
    done, total, level = stage.done, stage.total, stage.level
    if level.unit in ("part", "second"):
        return f"{(done or 0) / total:.0%} done" if total else ""
    if level.unit == "byte":
        return f"{size(done or 0)}{f' of {size(total)}' if total else ''} of {level.name} read"
    if done is None:
        return "" if stage.left is None else f"{plural(stage.left, level.name)} to go"
    if total is None:
        return f"{level.name} {done + 1:,}"
    return f"{level.name} {min(done + 1, total):,} of {total:,}"


def progress_of(stage: Stage, with_time: bool = True) -> str:
    if with_time and stage.has_a_time:
        return f"{reached(stage)}, {time_range(*stage.seconds_left)} left"
    return f"{reached(stage)}, {rate(stage.rate, stage.level.unit)}"


def rate(per_second: float, unit: str = "item") -> str:
    if unit == "byte":
        return f"{size(per_second * 60)} a minute"
    if per_second < 1:
        return f"{_rounded(per_second * 60)} a minute"
    return f"{_rounded(per_second)} a second"


def time_range(low: float, high: float) -> str:
    if high < 2:
        return "a moment"
    units = ((86400, "days"), (3600, "h"), (60, "min"))
    seconds, unit = next(((s, u) for s, u in units if high >= 2 * s and low >= s / 2), (1, "s"))
    low, high = math.floor(low), math.ceil(high)
    ends = _outwards(low / seconds, math.floor), _outwards(high / seconds, math.ceil)
    return (
        " to ".join(f"{end:,.{int(end < 10 and seconds > 1)}f}".removesuffix(".0") for end in ends)
        + f" {unit}"
    )


def at_least(seconds: float) -> str:
    low, *_, unit = time_range(seconds, max(seconds, 2)).split()
    return f"at least {low} {unit}"


def at_most(seconds: float) -> str:
    return f"at most {time_range(seconds, max(seconds, 2)).partition(' to ')[2]}"


def _outwards(number: float, rounding: Callable[[float], int]) -> float:
    """Two significant digits, rounded so that a range still holds what it held."""
    step = 10.0 ** max(math.floor(math.log10(max(number, 1))) - 1, -1)
    return rounding(round(number / step, 6)) * step


def stage_data(stage: Stage) -> dict[str, Any]:
    return {
        "done": stage.done,
        "total": stage.total,
        "unit": stage.level.unit,
        "per_second": stage.rate,
        "seconds_left": list(stage.seconds_left) if stage.has_a_time else None,
    }


def _rounded(number: float) -> str:
    """Two significant digits, since an estimate has no more."""
    kept = float(f"{number:.2g}")
    return f"{kept:,.0f}" if kept >= 3 else f"{round(kept, 1) or kept:g}"
