"""Puts what was seen of each process into words and into data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from unstuck._core.frames import Frame
from unstuck._diagnose.judge import progress
from unstuck._diagnose.judge.graph import Hop, Verdict
from unstuck._diagnose.judge.job import Member, Node
from unstuck._diagnose.judge.paces import Stage, stage_of
from unstuck._diagnose.judge.report import Report, combined
from unstuck._diagnose.render import advice, hops, words
from unstuck._os.stacks import origin
from unstuck._report.text import duration, location, plural, short_name, size, some

_MOST_THREAD_LINES = 8
_MORE_THAN_A_WAIT = ("poll", "retry", "clock", "unsure", "elsewhere", "unknown", "server")
_OBSTACLES = {
    "refused": "the system refuses to let its stack and position be read",
    "gone": "it ended while it was being watched",
    "no py-spy": "its stack and position cannot be read without py-spy",
    "not python": "not a Python process, so it has no stack to show",
    "unreadable": "py-spy could not read its stack",
}


@dataclass(frozen=True)
class Finding:
    """One process by itself."""

    member: Member
    hop: Hop  # the thread that says most about it
    verdict: Verdict
    position: Stage | None

    @property
    def node(self) -> Node:
        return self.hop.node


def finding(report: Report, member: Member) -> Finding:
    hop, verdict = report.hop_in(member), "waiting"
    if member.is_halted or member.is_deadlocked:
        verdict = "starved" if member.is_halted else "deadlocked"
    elif hop.edge.kind == "works":
        verdict = "working"
    elif hop.edge.kind == "computes" or member.activity.busy:
        verdict = "starved" if progress.is_starved(hop.node) else "busy"
    elif hop.edge.kind in ("unknown", "unsure", "elsewhere") or hop is report.chain.doubt:
        verdict = "unknown"
    return Finding(member, hop, verdict, combined([hop]))  # type: ignore[arg-type]


def state(group: Sequence[Finding]) -> str:
    """What they are doing, worded to follow "is"."""
    first = group[0]
    member, node, kind = first.member, first.node, first.hop.edge.kind
    if member.is_idle and first.verdict != "working":
        return "idle, waiting for a task"
    match first.verdict:
        case "working" if position := combined(each.hop for each in group):
            return f"working: {words.reached(position)}"
        case "working" if first.hop.edge.advance:
            return f"working: {words.advance(first.hop.edge.advance)}"
        case "busy":
            return f"busy: {words.computing(node)}"
        case "starved":
            return f"starved: {words.starvation(member.activity)}"
        case "deadlocked":
            return "deadlocked: every thread waits on a lock that nothing can release"
    if kind in ("fork", "idle kernel", "prompt"):
        return hops.doing(first.hop, ends=True)
    if only_waits_for_children(first):
        are_workers = all(child.is_worker for child in member.children())
        return f"only waiting for its {'workers' if are_workers else 'children'}"
    if node.wait and kind not in _MORE_THAN_A_WAIT:
        guessed = ", going by its line" * node.wait.guessed
        return f"waiting {words.waiting_for(node, node.wait)}{guessed}"
    return hops.doing(first.hop, ends=False)


def only_waits_for_children(found: Finding) -> bool:
    edge = found.hop.edge
    return edge.kind == "workers" and any(pid != found.member.pid for pid, _ in edge.targets)


def location_lines(found: Finding) -> list[str]:
    """The user's line first, then the library code below it, then the other threads."""
    node = found.node
    if not node.frames or (node.runs("kernel") and not node.where):
        return []
    where, innermost = node.where or node.frames[0], node.frames[0]
    lines = [words.place(node.job, where) + ("" if node.is_main else f"  ({hops.name(node)})")]
    if where != innermost and origin(innermost.file) != "unstuck":
        lines.append(f"inside {location(innermost)}")
    if found.verdict in ("deadlocked", "waiting") and node.wait and node.wait.kind == "lock":
        lines += _other_threads(found)
    return lines


def _other_threads(found: Finding) -> list[str]:
    names: dict[Frame, list[str]] = defaultdict(list)
    for other in found.node.siblings():
        frame = other.where or next(iter(other.frames), None)
        if frame and (found.verdict == "deadlocked" or origin(frame.file) == "user"):
            names[frame].append(other.strand.name)
    lines = [
        (f"thread {group[0]}" if len(group) == 1 else plural(len(group), "thread"))
        + f" {words.place(found.member.job, frame)}"
        for frame, group in sorted(names.items(), key=lambda pair: origin(pair[0].file) != "user")
    ]
    if len(lines) > _MOST_THREAD_LINES:
        lines[_MOST_THREAD_LINES:] = [f"and {len(lines) - _MOST_THREAD_LINES} more places"]
    return lines


def standing_loop(node: Node) -> Stage | None:
    """The outermost loop of the user's that is under way, but has not moved."""
    still = (t for t in node.strand.tallies if t.moved_at < node.job.since and t.unit == "item")
    own = (t for t in still if origin(t.file) == "user" and t.line and t.readings > 2)
    positions = map(stage_of, sorted(own, key=lambda tally: tally.depth))
    return next((position for position in positions if (position.total or 0) > 1), None)


def evidence(group: Sequence[Finding]) -> list[str]:
    found = group[0]
    node, activity, lines = found.node, found.member.activity, []
    watched, cpu = duration(activity.seconds), f"{activity.cores:.0%} CPU"
    standing = standing_loop(node)
    stands = f"{_loop(standing)}, at {words.reached(standing)}" if standing else ""
    if found.verdict == "working" and (position := combined(each.hop for each in group)):
        where = f" in {_loop(position)}" * bool(position.level.where.function)
        lines.append(f"{words.rate(position.rate, position.level.unit)}{where}; {cpu}")
        lines += [f"slowed down: {words.starvation(activity)}"] * bool(activity.starvation)
    elif found.verdict == "busy":
        if node.where and len(node.recent) > 1:
            lines.append(
                f"its hottest line: there in {node.hottest[1]} of {len(node.recent)} looks"
            )
        if max(activity.read, activity.written) >= 100_000:
            lines.append(f"read {size(activity.read)}, wrote {size(activity.written)} in {watched}")
    elif found.verdict == "deadlocked":
        lines.append("no thread wakes, none has a timeout, and no timer is set")
    elif found.verdict != "working" and node.wakeups == 0:
        wakers = [*["another thread"] * (len(activity.threads) > 1), *activity.wakers]
        could = node.wait and node.wait.kind == "lock" and node.wait.timed is False and wakers
        still = f" and has no timeout, but {wakers[0]} could still wake it" if could else ""
        lines.append(f"did not wake in {watched}{still}")
    elif found.verdict in ("waiting", "unknown"):
        lines.append(
            f"woke {plural(node.wakeups, 'time')} in {watched}; {cpu}"
            if node.wakeups
            else f"{cpu} over {watched}"
        )
    if stands and found.verdict in ("busy", "waiting", "unknown"):
        lines.append(f"no step in {watched} in {stands}")
    if obstacle := found.member.process.obstacle:
        lines.append(_OBSTACLES[obstacle])
    return lines


def _loop(stage: Stage) -> str:
    where = stage.level.where
    line = f":{where.line}" * bool(where.line)
    return f"the loop in {where.function} ({short_name(where.file)}{line})"


def items_per_second(member: Member) -> float:
    (start, first), (end, last) = member.process.statuses[0], member.process.statuses[-1]
    return max(last.items_done - first.items_done, 0) / (end - start) if end > start else 0.0


def published(group: Sequence[Finding]) -> list[str]:
    statuses = [status for each in group if (status := each.member.status)]
    if not statuses:
        return []
    done = sum(status.items_done for status in statuses)
    line = f"{plural(done, 'item')} done for its {statuses[0].job}"
    if rate := sum(items_per_second(each.member) for each in group if each.member.status):
        line += f", {words.rate(rate)}"
    if items := [f"{status.item:,}" for status in statuses if status.item is not None]:
        line += f"; now on item {some(items)}"
    return [line]


def likeness(found: Finding) -> Hashable:
    """The same for processes that are doing the same thing."""
    member, node = found.member, found.node
    doing: Hashable = node.where, node.wait and node.wait.kind, member.activity.starvation
    if found.verdict == "working":
        doing = found.position and found.position.function
    elif member.is_idle:
        doing = "idle"
    elif member.activity.busy:  # Its line keeps changing, so group by function.
        doing = node.where and (node.where.file, node.where.function)
    return member.role, member.process.command, found.verdict, doing


def as_data(found: Finding) -> dict[str, Any]:
    member, node, wait = found.member, found.node, found.node.wait
    where = node.where or next(iter(node.frames), None)
    return {
        "pid": member.pid,
        "verdict": found.verdict,
        "summary": state([found]),
        "where": asdict(where) if where else None,
        "position": found.position and words.stage_data(found.position),
        "wait": {"kind": wait.kind, "target": wait.target or None}
        if wait and found.verdict != "busy"
        else None,
        "starved_by": member.activity.starvation,
        "cpu_cores": round(member.activity.cores, 3),
        "cpu_share": round(member.activity.share, 3),
        "threads": [
            {"name": thread.strand.name, "frames": [asdict(frame) for frame in thread.frames]}
            for thread in member.threads
            if thread.frames
        ],
        "unreadable": member.process.obstacle,
        "evidence": evidence([found]),
        "help": list(filter(None, [advice.for_starvation(member)])),
    }
