"""Puts the finding about one process into words and into data."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict
from typing import Any

from unstuck._core.frames import Frame, Stack
from unstuck._diagnose.probes import pyspy
from unstuck._diagnose.render import waits
from unstuck._diagnose.rules.activity import Activity
from unstuck._diagnose.rules.position import Position
from unstuck._diagnose.rules.verdict import Finding
from unstuck._os.stacks import origin, users_frame
from unstuck._report.text import (
    duration,
    escape_controls,
    location,
    place,
    plural,
    short_name,
    size,
)

_MOST_THREAD_LINES = 8


def headline(finding: Finding) -> str:
    return escape_controls(f"is {state(finding)}")


def state(finding: Finding) -> str:
    """What the process is doing, worded to follow "is"."""
    match finding.verdict:
        case "working":
            return "working" + (f": {waits.progress(p)}" if (p := finding.position) else "")
        case "busy":
            return f"busy: {_cpu(finding.activity)}, and no progress that can be seen"
        case "waiting" if finding.wait:
            hedge = ", going by its line" if finding.wait.guessed else ""
            return f"waiting {waits.waiting_for(finding.wait, finding.stack)}{hedge}"
        case "waiting":
            return "waiting in a native call"
        case "starved":
            return f"starved: {starvation(finding.activity)}"
        case "deadlocked":
            return "deadlocked: every thread waits on a lock that nothing can release"
        case "unknown" if finding.obstacle == "gone":
            return "gone"
        case "unknown":
            return "in an unknown state: it uses no CPU, and what it waits for cannot be read"


def location_lines(finding: Finding) -> list[str]:
    """The user's line first, then the library code below it, then the other threads."""
    if (stack := finding.stack) is None or not stack.frames:
        return []
    where, innermost = finding.where or stack.frames[0], stack.frames[0]
    lines = [place(where) + ("" if stack.main else f"  (thread {escape_controls(stack.name)})")]
    if where != innermost and origin(innermost.file) != "unstuck":
        lines.append(f"inside {location(innermost)}")
    if (
        finding.verdict in ("deadlocked", "waiting")
        and finding.wait
        and finding.wait.kind == "lock"
    ):
        lines += _other_threads(finding, stack)
    return lines


def _other_threads(finding: Finding, shown: Stack) -> list[str]:
    names: dict[Frame, list[str]] = defaultdict(list)
    for stack in finding.stacks:
        if stack.ident != shown.ident and stack.frames:
            frame = users_frame(stack.frames) or stack.frames[0]
            if finding.verdict == "deadlocked" or origin(frame.file) == "user":
                names[frame].append(stack.name)
    lines = [
        escape_controls(f"thread {group[0]}" if len(group) == 1 else plural(len(group), "thread"))
        + f" {place(frame)}"
        for frame, group in sorted(names.items(), key=lambda pair: origin(pair[0].file) != "user")
    ]
    if len(lines) > _MOST_THREAD_LINES:
        lines[_MOST_THREAD_LINES:] = [f"and {len(lines) - _MOST_THREAD_LINES} more places"]
    return lines


def evidence(finding: Finding) -> list[str]:
    activity, lines = finding.activity, []
    watched = duration(activity.seconds)
    if finding.verdict == "working" and finding.position:
        lines.append(f"{_pace(finding.position)}; {_cpu(activity)}")
        if finding.standing:
            lines.append(f"all this is one step of {_standing(finding.standing)}")
        if activity.starvation:
            lines.append(f"slowed down: {starvation(activity)}")
    elif finding.verdict == "busy":
        if finding.where and finding.hits[1] > 1:
            lines.append("its hottest line: there in {} of {} looks".format(*finding.hits))
        if finding.standing:
            lines.append(f"no step in {watched} in {_standing(finding.standing)}")
        if max(activity.read, activity.written) >= 100_000:
            lines.append(f"read {size(activity.read)}, wrote {size(activity.written)} in {watched}")
    elif finding.verdict == "waiting":
        lines += _waiting_evidence(finding)
        if finding.standing:
            lines.append(f"no step in {watched} in {_standing(finding.standing)}")
    elif finding.verdict == "deadlocked":
        lines.append("no thread wakes, none has a timeout, and no timer is set")
    if finding.obstacle:
        lines.append(_OBSTACLES[finding.obstacle])
    return [escape_controls(line) for line in lines]


_OBSTACLES = {
    "refused": "the system refuses to let its stack and position be read",
    "gone": "it ended while it was being watched",
    "no py-spy": "its stack and position cannot be read without py-spy",
    "not python": "not a Python process, so it has no stack to show",
    "unreadable": "py-spy could not read its stack",
}


def _waiting_evidence(finding: Finding) -> list[str]:
    activity, wait = finding.activity, finding.wait
    watched = duration(activity.seconds)
    main = Stack((), thread=activity.threads[0] if activity.threads else None)
    wakeups = finding.wakeups_of(finding.stack or main)
    if wakeups:
        return [f"woke {plural(wakeups, 'time')} in {watched}; {_cpu(activity)}"]
    if wakeups is None:
        return [f"{_cpu(activity)} over {watched}"]
    line = f"did not wake in {watched}"
    if wait and wait.kind == "lock" and wait.timed is False:
        others = ["another thread"] if len(activity.threads) > 1 else []
        if wakers := [*others, *activity.wakers]:
            return [f"{line} and has no timeout, but {wakers[0]} could still wake it"]
    return [line]


def advice(finding: Finding) -> list[str]:
    lines = []
    if finding.activity.starvation:
        lines.append(_starvation_advice(finding))
    elif finding.verdict == "busy":
        lines.append("a long step and an endless loop look alike: check that its line can end")
    elif finding.verdict == "waiting" and finding.wait:
        lines.append(waits.advice(finding.wait))
    elif finding.verdict == "deadlocked" and finding.stack and finding.stack.is_at("threading.py"):
        forked = " (fork copies no threads)" if finding.activity.forked else ""
        lines.append(f"it will never go on: no thread is left that could answer it{forked}")
    elif finding.verdict == "deadlocked":
        lines.append("it will never go on: take locks in one order, and none of them twice")
    if finding.obstacle == "refused":
        lines.append(f"for its line and position, {pyspy.elevated_why(finding.pid)}")
    elif finding.obstacle == "no py-spy":
        lines.append("pip install py-spy")
    return lines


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


def _starvation_advice(finding: Finding) -> str:
    match finding.activity.starvation:
        case "stopped":
            return pyspy.resume_hint(finding.pid)
        case "frozen":
            return "unpause the container, or resume the job"
        case "throttled":
            return "raise the container's CPU limit, or use no more workers than it has cores"
        case "swapping":
            return "use fewer workers or smaller batches, or free some memory"
        case _:
            return "use fewer workers or threads (OMP_NUM_THREADS=1), or end other jobs"


def _cpu(activity: Activity) -> str:
    return f"{activity.cores:.0%} CPU"


def _loop(position: Position) -> str:
    return f"the loop in {position.function} ({short_name(position.file)})"


def _pace(position: Position) -> str:
    pace = waits.rate(position)
    return f"{pace} in {_loop(position)}" if position.function else pace


def _standing(position: Position) -> str:
    return f"{_loop(position)}, at {waits.reached(position)}"


def as_data(finding: Finding) -> dict[str, Any]:
    wait = finding.wait
    where = finding.where or next(iter(finding.stack.frames if finding.stack else ()), None)
    return {
        "pid": finding.pid,
        "verdict": finding.verdict,
        "summary": state(finding),
        "where": asdict(where) if where else None,
        "position": waits.position_data(finding.position),
        "wait": {"kind": wait.kind, "target": wait.target or None} if wait else None,
        "starved_by": finding.activity.starvation,
        "cpu_cores": round(finding.activity.cores, 3),
        "cpu_share": round(finding.activity.share, 3),
        "threads": [
            {"name": stack.name, "frames": [asdict(frame) for frame in stack.frames]}
            for stack in finding.stacks
        ],
        "unreadable": finding.obstacle,
        "evidence": evidence(finding),
        "help": advice(finding),
    }
