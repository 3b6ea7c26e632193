"""Decides whether one thread gets anywhere. CPU time and waking up do not prove that."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from unstuck._core.frames import Stack
from unstuck._diagnose.rules import stock
from unstuck._diagnose.rules.activity import Activity
from unstuck._diagnose.rules.position import Position
from unstuck._diagnose.rules.threads import Advance, ThreadFacts
from unstuck._os.stacks import origin


def with_progress(
    facts: ThreadFacts,
    stack: Stack,
    activity: Activity,
    position: Position | None,
    counts: Hashable,
    tasks_move: bool,
) -> ThreadFacts:
    """`position` is that of a loop which advances, and `counts` are those of all its loops."""
    advance: Advance | None
    if position:
        advance = "steps" if position.unit == "step" else "loop"
    else:
        advance = "tasks" if tasks_move else _without_a_loop(facts, stack, activity)
    # Slow progress shows only between two looks.
    wakeups, written = activity.totals.get(stack.thread or 0, (0, 0))
    untimed = facts.wait is not None and facts.wait.timed is False and not activity.wakers
    counts = counts, wakeups * untimed, written * _writes_results(facts, stack)
    return replace(
        facts, advance=advance, position=position if advance == "loop" else None, counts=counts
    )


def _without_a_loop(facts: ThreadFacts, stack: Stack, activity: Activity) -> Advance | None:
    wait, loop, thread = facts.wait, facts.loop, stack.thread or 0
    if stock.waits_for_workers(stack) or stock.serves_proxies(stack):
        return None
    if thread in activity.writing and _writes_results(facts, stack):
        return "output"
    if wait is None or thread not in activity.waking or activity.computes(thread):
        return None
    if wait.kind == "sleep":
        plain = not wait.libraries and bool(stack.frames) and origin(stack.frames[0].file) == "user"
        works = loop and not (loop.is_for or loop.idles or loop.retries or loop.watches_workers)
        return "rounds" if plain and works and not facts.error else None
    # A thread that wakes before its timeout was given what it waited for.
    wakeups = activity.wakeups[thread]
    early = wakeups >= 4 and wakeups * (wait.timeout or 0) > 8 * activity.seconds
    served = early or (wait.timed is False and not activity.wakers)
    return "input" if served and wait.kind != "signal" else None


def _writes_results(facts: ThreadFacts, stack: Stack) -> bool:
    """Whether what the thread writes would be more than a log of its waiting."""
    wait, loop = facts.wait, facts.loop
    if stock.waits_for_workers(stack) or (wait and wait.kind == "file lock"):
        return False
    if any(not task.is_at("asyncio/tasks.py", "sleep") for task in facts.tasks):
        return False
    sleeps = wait is not None and wait.kind == "sleep"
    return not (loop and (loop.idles or loop.watches_workers or (loop.retries and sleeps)))
