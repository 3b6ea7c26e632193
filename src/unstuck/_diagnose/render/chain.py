"""Puts a chain of waits into words and into data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from unstuck._diagnose import known
from unstuck._diagnose.judge import progress
from unstuck._diagnose.judge.graph import Chain, Hop, wait_of
from unstuck._diagnose.judge.job import Member, Node
from unstuck._diagnose.render import hops, words
from unstuck._diagnose.render.hops import link, name
from unstuck._os.stacks import origin
from unstuck._report.text import cell_number, file_and_line, location, plural, some

A_TASK = "a task"
_MOST_IN_SUMMARY = 3
_MOST_PLACES = 4


def summary(chain: Chain, about: Node | None = None) -> str:
    """One sentence: the cause, and the waits that lead to it. `about` has been named already."""
    text = _unread_pipe(chain) or _waits(chain, about)
    finished = next((hop.node for hop in chain.hops if hop.node.has_finished), None)
    if finished and feeds_its_joiner(chain):
        joiner = _named(chain, chain.hops[chain.cycle or 0])
        text = (
            f"{joiner} is waiting for {name(finished)}, which cannot exit until its items are taken"
            " from a queue, whose pipe is full"
        )
    elif finished:
        who = "the script" if finished.member is finished.job.root else name(finished)
        text = f"{who} has finished, but {text}"
    death = next(iter(deaths(chain)), "") if has_lost_one(chain) else ""
    if death and chain.cycle is not None:  # The others only wait for one another because of that.
        waiter = chain.hops[chain.cycle].node
        return f"{death}, and {name(waiter)} is still waiting for what it should have done"
    return f"{death}, and {text}" if death else text


def feeds_its_joiner(chain: Chain) -> bool:
    """Whether a child's exit waits for a queue to be read by the one who waits for that exit."""
    feeder = chain.end.node
    is_a_child = feeder.member is not chain.hops[chain.cycle or 0].node.member
    is_held = is_a_child and feeder.member.main.has_finished and feeder.runs("feeder")
    return bool(is_held) and unread_writer(chain) is chain.end


def _doing(chain: Chain, hop: Hop) -> str:
    return hops.doing(hop, ends=hop is chain.end and chain.cycle is None)


def _waits(chain: Chain, about: Node | None) -> str:
    told, job = _telling(chain), chain.end.node.job
    text = f"{_subject(chain, told[0])} {_doing(chain, told[0])}"
    if told[0].node is about and not about.has_finished:
        text = hops.doing(told[0], told[0] is chain.end and chain.cycle is None, with_item=False)
    for before, hop in pairwise(told):
        if hop in told[1 - _MOST_IN_SUMMARY :]:
            between = link(before) if before in (told[0], *told[-2:]) else ", and so in the end for"
            text += f"{between} {_named(chain, hop)}, which is {_doing(chain, hop)}"
    if chain.cycle is not None:
        first = chain.hops[chain.cycle]
        text += f"{link(chain.end)} {'itself' if first is chain.end else _named(chain, first)}"
    elif len(told) == 1 and len(chain.alike) > 1 and chain.end.node.is_main:
        text += f" (pid {some([str(hop.node.member.pid) for hop in chain.alike])})"
    elif told[0].node.member.is_worker and (idle := sum(m.is_idle for m in job.members)):
        text += f"; the other {'worker is' if idle == 1 else f'{idle} workers are'} idle"
    elif chain.end.edge.kind == "poll" and (workers := [m for m in job.members if m.is_worker]):
        text += "; its pool has no task left" * all(worker.is_idle for worker in workers)
    return text


def unread_writer(chain: Chain) -> Hop | None:
    """The one in a cycle whose output is not read. A child's comes before its parent's."""
    cycle = chain.hops[chain.cycle :] if chain.cycle is not None else ()
    writers = (h for h in reversed(cycle) if (w := h.node.wait) and w.kind == "pipe" and w.writing)
    return next(writers, None)


def _unread_pipe(chain: Chain) -> str:
    writer = unread_writer(chain)
    if writer is not chain.end or not (writer and writer.node.wait and writer.node.wait.stream):
        return ""
    reader = chain.hops[chain.cycle or 0]
    return (
        f"the {writer.node.wait.stream} of {name(writer.node)} is a full pipe that nobody reads,"
        f" since {_named(chain, reader)} is waiting for that process"
    )


def has_lost_one(chain: Chain) -> bool:
    """Whether the chain ends in a wait that a dead thread or child may have had to serve."""
    last = chain.hops[chain.cycle if chain.cycle is not None else -1 :]

    def is_unserved(hop: Hop) -> bool:
        wait, kind = hop.node.wait, hop.edge.kind
        is_shared = wait and wait.kind in ("pipe", "shared lock") and not wait.stream
        return (
            kind in ("queue", "event", "future", "poll", "task")
            or (kind == "unsure" and bool(hop.node.member.dead_children))
            or (kind == "lock" and not hop.edge.targets)
            or bool(is_shared)
        )

    return bool(deaths(chain)) and all(map(is_unserved, last))


def deaths(chain: Chain) -> list[str]:
    members: dict[Member, None] = dict.fromkeys(hop.node.member for hop in chain.hops)
    children = [
        f"child {exit.pid} died ({words.exit_words(exit.code or 0)})"
        for member in members
        for exit in member.dead_children
    ]
    threads = [
        f"thread {dead.name} died of {dead.error} at {location(dead.where)}"
        if dead.where
        else f"{A_TASK} has raised {dead.error}"
        for member in members
        for dead in reversed(member.process.dead_threads)
    ]
    broken = any(hop.node.runs("broken pool") for hop in chain.hops)
    return [*(children[:2] or ["a worker has most likely died"] * broken), *threads[:2]]


def places(chain: Chain) -> list[str]:
    """The user's lines that the summary is about, then what else is known of the cause."""
    own, told = [hop for hop in chain.hops if hop.node.runs_users_code], _telling(chain)
    shown = [hop for hop in own if hop in told]
    if not any(hop.node.member.in_job for hop in shown):
        shown = [hop for hop in own if hop.node.member.in_job][-1:] + shown
    shown = shown or [hop for hop in chain.hops if hop.node.where][-1:]
    if len(shown) > _MOST_PLACES:
        del shown[1 : 1 - _MOST_PLACES]
    lines = []
    for hop in shown:
        is_named = len(shown) > 1 or hop is not told[0]
        label = f"{_named(chain, hop).partition(' (')[0]} " if is_named else ""
        lines += [label + line for line in lines_of(hop)]
    lines += [
        inside(chain.end.node),
        *(hops.twins(hop.node) for hop in chain.hops if hop.node.member.in_job),
    ]
    lines += _kept_out(chain)
    if (made_at := chain.end.node.strand.made_at) and chain.hops[0].node.has_finished:
        lines.append(f"that thread was made {words.place(chain.end.node.job, made_at)}")
    lines += deaths(chain)[has_lost_one(chain) :]
    if (doubt := chain.doubt) and doubt.node.member.in_job:
        if doubt is not chain.end:
            lines.append(
                f"{name(doubt.node)} may be at work: it is {hops.doing(doubt, ends=False)}"
            )
        elif doubt.node.is_task and any(t.strand.has_callback for t in doubt.node.member.threads):
            lines.append("it may be at work all the same: its event loop has a callback to run")
        elif doubt.edge.kind not in ("unsure", "elsewhere", "unknown"):
            lines.append("it may be at work all the same: something in it keeps changing")
    return list(filter(None, lines))


def _kept_out(chain: Chain) -> list[str]:
    """A thread that needs a lock of one in the chain may be the one that could end the wait."""
    holders = {
        hop.node.strand.id: hop for hop in chain.hops if hop.node.member is chain.end.node.member
    }
    for node in chain.end.node.siblings():
        lock = node.awaited
        if lock and lock.kind == "lock" and lock.sure and node.strand.id not in holders:
            for holder in filter(None, map(holders.get, lock.strands)):
                at = f", at {location(node.where)}" if node.where else ""
                return [f"{_named(chain, holder)} holds a lock that {name(node)} waits for{at}"]
    return []


def lines_of(hop: Hop) -> list[str]:
    node = hop.node
    lines = [words.place(node.job, node.where)] if node.where else []
    if node.imports:
        script = [f for f in node.frames if f.file.endswith(".py") and origin(f.file) == "user"][
            -1:
        ]
        lines += [f"imported {words.place(node.job, f)}" for f in script if f != node.where]
    if (cell := node.frames[-1] if node.frames else None) and cell_number(cell.file):
        is_other = node.where is not None and node.where.file != cell.file
        lines += [f"called {words.place(node.job, cell)}"] * is_other
    loop = progress.standing(node).loop
    is_round = hop.edge.kind in ("poll", "retry", "unsure", "computes")
    if is_round and loop and origin(loop.header.file) == "user" and loop.header != node.where:
        lines.append(f"in the loop {words.place(node.job, loop.header)}")
    return lines


def inside(node: Node) -> str:
    frames = () if node.is_an_idle_kernel else node.called
    # A library's frame says more than the standard library's below it.
    inner = next((f for f in frames if origin(f.file) == "library"), frames[0] if frames else None)
    hidden = ("unstuck", "stdlib") if node.awaited or node.is_task else ("unstuck",)
    shown = inner and inner != node.where and origin(inner.file) not in hidden
    native = _native(node) and f"native code: {_native(node)}"
    parts = filter(None, [location(inner) if inner and shown else "", native])
    return f"inside {text}" if (text := ", in ".join(parts)) else ""


def hop_lines(chain: Chain) -> list[str]:
    lines = []
    for index, hop in enumerate(chain.hops):
        following = index + 1 if hop is not chain.end else chain.cycle
        line = f"{index + 1}. {name(hop.node)}"
        # The script that starts a command such as pytest says nothing.
        if (where := hop.node.where) and (known.is_users(where) or origin(where.file) != "user"):
            line += f" at {file_and_line(where)}"
        line += f" is {_doing(chain, hop)}"
        lines.append(line if following is None else f"{line}{link(hop)} ({following + 1})")
    return lines


def as_data(chain: Chain) -> list[dict[str, Any]]:
    return [
        {
            "pid": (node := hop.node).member.pid,
            "thread": node.strand.name if node.frames else None,
            "command": node.member.process.command,
            "in_job": node.member.in_job,
            "kind": wait.kind
            if (wait := wait_of(node)) and hop.edge.kind == "system"
            else hop.edge.kind,
            "summary": _doing(chain, hop),
            "where": asdict(node.where) if node.where else None,
            "target": (wait and wait.target) or None,
            "native": _native(node) or None,
            "waits_for": index + 1 if hop is not chain.end else chain.cycle,
            "sure": hop.edge.sure,
        }
        for index, hop in enumerate(chain.hops)
    ]


def _named(chain: Chain, hop: Hop) -> str:
    root = hop.node.job.root
    among_threads = any(o.node.member is root and not o.node.is_main for o in chain.hops)
    return "the main thread" if hop.node is root.main and among_threads else name(hop.node)


def _telling(chain: Chain) -> Sequence[Hop]:
    """The hops without those at the start that only wait for their children or tasks."""
    last = len(chain.hops) - 1 if chain.cycle is None else chain.cycle
    for index, hop in enumerate(chain.hops[:last]):
        is_for_one_thread = (
            chain.hops[index + 1].node.member is hop.node.member and len(chain.alike) < 2
        )
        if hop.edge.kind != "tasks" and (
            hop.edge.kind != "workers" or hop.node.has_finished or is_for_one_thread
        ):
            return chain.hops[index:]
    return chain.hops[last:]


def _subject(chain: Chain, hop: Hop) -> str:
    node = hop.node
    if hop is chain.end and len(chain.alike) > 1 and chain.cycle is None:
        kind = node.member.role if node.is_main else "asyncio task" if node.is_task else "thread"
        names = f" ({node.strand.name})" * node.is_task
        return f"{plural(len(chain.alike), kind)}{names} are"
    if node.has_finished:
        hook = node.frames[-1]
        return "it is" if origin(hook.file) == "stdlib" else f"its exit hook {hook.function} is"
    return f"{name(node)} is"


def _native(node: Node) -> str:
    if not node.frames or node.wait is None or not node.wait.libraries:
        return ""
    return node.wait.libraries[0] + (f" ({node.wait.function})" if node.wait.function else "")
