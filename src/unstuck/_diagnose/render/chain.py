"""Puts a chain of waits into words and into data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from unstuck._core.frames import Frame
from unstuck._diagnose.render.hops import doing, link
from unstuck._diagnose.rules import stock
from unstuck._diagnose.rules.graph import Chain, Hop
from unstuck._diagnose.rules.job import Job
from unstuck._diagnose.rules.nodes import Node
from unstuck._os.native import processes
from unstuck._os.stacks import origin, users_frame
from unstuck._report.text import location, place, plural, short_name, some

_MOST_IN_SUMMARY = 3
_MOST_PLACES = 4


def summary(job: Job, chain: Chain) -> str:
    """One sentence, from the first wait that is more than one for workers, to the culprit."""
    hops = _telling(chain)
    text = f"{_subject(job, chain, hops[0])} {doing(job, chain, hops[0])}"
    for before, hop in pairwise(hops):
        if hop not in hops[1 - _MOST_IN_SUMMARY :]:
            continue
        words = link(before) if before in (hops[0], *hops[-2:]) else ", and so in the end for"
        text += f"{words} {_named(job, chain, hop)}, which is {doing(job, chain, hop)}"
    if chain.cycle is not None:
        first = chain.hops[chain.cycle]
        text += f"{link(chain.end)} {'itself' if first is chain.end else _named(job, chain, first)}"
    elif len(hops) == 1 and len(chain.alike) > 1:
        text += f" (pid {some(list(dict.fromkeys(str(n.member.pid) for n in chain.alike)))})"
    elif hops[0].node.member.is_worker and (idle := sum(m.idle for m in job.members)):
        text += f"; the other {'worker is' if idle == 1 else f'{idle} workers are'} idle"
    if finished := next((hop.node for hop in chain.hops if hop.node.finished), None):
        return f"{_has_finished(job, finished)}, but {text}"
    return text


def places(job: Job, chain: Chain) -> list[str]:
    """The user's lines that the summary is about, then what else is known of the cause."""
    own = [hop for hop in chain.hops if hop.node.runs_users_code or hop.node.facts.tasks]
    shown = [hop for hop in own if hop in _telling(chain)]
    if not any(job.has(hop.node.member) for hop in shown):
        shown = [hop for hop in own if job.has(hop.node.member)][-1:] + shown
    shown = shown or [hop for hop in chain.hops if hop.node.where][-1:]
    if len(shown) > _MOST_PLACES:
        del shown[1 : 1 - _MOST_PLACES]
    lines = []
    for hop in shown:
        label = (
            f"{_named(job, chain, hop).partition(' (')[0]} "
            if len(shown) > 1 or hop is not _telling(chain)[0]
            else ""
        )
        lines += [label + line for line in _lines(hop.node)]
    if inside := _inside(chain.end.node):
        lines.append(inside)
    return lines + _deaths(job, chain)


def hop_lines(job: Job, chain: Chain) -> list[str]:
    lines = []
    for index, hop in enumerate(chain.hops):
        following = index + 1 if hop is not chain.end else chain.cycle
        line = f"{index + 1}. {name(job, hop.node)}"
        if where := hop.node.where:
            line += f" at {short_name(where.file)}:{where.line}"
        line += f" is {doing(job, chain, hop)}"
        lines.append(line if following is None else f"{line}{link(hop)} ({following + 1})")
    return lines


def as_data(job: Job, chain: Chain) -> list[dict[str, Any]]:
    return [
        {
            "pid": (node := hop.node).member.pid,
            "thread": node.stack.name if node.stack else None,
            "command": node.member.command,
            "in_job": job.has(node.member),
            "kind": node.wait.kind if node.wait and hop.step.kind == "system" else hop.step.kind,
            "summary": doing(job, chain, hop),
            "where": asdict(node.where) if node.where else None,
            "target": (node.wait and node.wait.target) or None,
            "native": _native(node) or None,
            "waits_for": index + 1 if hop is not chain.end else chain.cycle,
            "sure": hop.step.sure,
        }
        for index, hop in enumerate(chain.hops)
    ]


def name(job: Job, node: Node) -> str:
    member, stack = node.member, node.stack
    process = f"{member.role} {member.pid}"
    if rank := next((rank for rank in job.ranks if rank.pid == member.pid), None):
        process = f"rank {rank.number} (pid {rank.pid})"
        return process if stack is None or stack.main else f"thread {stack.name} of {process}"
    if stack is None or not job.has(member) or member.command != job.root.command:
        process += (
            ""
            if stack and (member.is_worker or member.command.endswith("-c ...")) and job.has(member)
            else f" ({member.command})"
        )
    if stack is None or stack.main:
        return process
    thread = (
        "the thread that feeds a queue" if stock.feeds_a_queue(stack) else f"thread {stack.name}"
    )
    return thread if member.pid == job.root.pid else f"{thread} of {process}"


def _named(job: Job, chain: Chain, hop: Hop) -> str:
    among_threads = any(o.node.member is job.root and o.node.key[1] for o in chain.hops)
    is_main = hop.node.key == (job.root.pid, 0)
    return "the main thread" if is_main and among_threads else name(job, hop.node)


def _telling(chain: Chain) -> Sequence[Hop]:
    """The hops without those at the start that only wait for their children."""
    last = len(chain.hops) - 1 if chain.cycle is None else chain.cycle
    for index, hop in enumerate(chain.hops[:last]):
        same_process = chain.hops[index + 1].node.member is hop.node.member
        if (
            hop.step.kind != "workers"
            or hop.node.finished
            or (same_process and len(chain.alike) < 2)
        ):
            return chain.hops[index:]
    return chain.hops[last:]


def _subject(job: Job, chain: Chain, hop: Hop) -> str:
    if hop is chain.end and len(chain.alike) > 1 and chain.cycle is None:
        kind = "thread" if hop.node.key[1] else hop.node.member.role
        return f"{plural(len(chain.alike), kind)} are"
    if hop.node.finished and hop.node.stack:
        hook = hop.node.stack.frames[-1]
        return "it is" if origin(hook.file) == "stdlib" else f"its exit hook {hook.function} is"
    return f"{name(job, hop.node)} is"


def _has_finished(job: Job, node: Node) -> str:
    return (
        "the script has finished" if node.member is job.root else f"{name(job, node)} has finished"
    )


def _lines(node: Node) -> list[str]:
    if tasks := node.facts.tasks:
        frames = dict.fromkeys(filter(None, (users_frame(task.frames) for task in tasks)))
        return [place(frame) for frame in frames][:_MOST_PLACES]
    lines = [place(node.where)] if node.where else []
    if node.stack and stock.being_imported(node.stack):
        script = [
            frame
            for frame in node.stack.frames
            if frame.file.endswith(".py") and origin(frame.file) == "user"
        ][-1:]
        lines += [f"imported {place(frame)}" for frame in script if frame != node.where]
    loop = node.facts.loop
    # The loop's first line says what it polls for.
    if loop and (loop.idles or loop.retries) and not loop.endless and _is_above(loop.header, node):
        lines.append(f"in the loop {place(loop.header)}")
    return lines


def _is_above(header: Frame, node: Node) -> bool:
    return origin(header.file) == "user" and header != node.where


def _inside(node: Node) -> str:
    stack = node.facts.tasks[0] if node.facts.tasks else node.stack
    frames = stock.below_user(stack).frames if stack else ()
    # A library's frame says more than the standard library's below it.
    inner = next((f for f in frames if origin(f.file) == "library"), frames[0] if frames else None)
    explained = node.facts.awaited or node.facts.tasks
    hidden = ("unstuck", "stdlib") if explained else ("unstuck",)
    shown = inner and inner != node.where and origin(inner.file) not in hidden
    native = _native(node) and f"native code: {_native(node)}"
    parts = filter(None, [location(inner) if inner and shown else "", native])
    return f"inside {text}" if (text := ", in ".join(parts)) else ""


def _native(node: Node) -> str:
    if node.stack is None or node.wait is None or not node.wait.libraries:
        return ""
    return node.wait.libraries[0] + (f" ({node.wait.function})" if node.wait.function else "")


def _deaths(job: Job, chain: Chain) -> list[str]:
    """Whoever should have answered may have died before."""
    members = {hop.node.member.pid: hop.node.member for hop in chain.hops}
    lines = [
        f"thread {dead.name} died earlier, at {location(dead.where)}: {dead.error}"
        for member in members.values()
        for dead in member.dead_threads[-2:]
    ]
    dead_children = (e for e in job.exits if e.unreaped and e.code and e.parent in members)
    return (
        lines
        + [
            f"child {exit.pid} died earlier ({exit_words(exit.code or 0)})"
            for exit in dead_children
        ][:2]
    )


def exit_words(code: int) -> str:
    return f"exit code {code}" if code > 0 else processes.exit_name(code) or f"signal {-code}"
