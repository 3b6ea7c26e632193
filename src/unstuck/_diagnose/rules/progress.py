"""Decides whether one thread gets anywhere. CPU time and waking up do not prove that."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from unstuck._core.frames import Stack
from unstuck._diagnose.rules import stock
from unstuck._diagnose.rules.activity import Activity, Wait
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
    if facts.wait and facts.wait.kind == "events" and stock.all_sleep(facts.tasks):
        facts = replace(facts, wait=Wait("sleep", timed=True))
    advance: Advance | None
    if position and position.unit == "step":
        # The standard library's steps are a pool's tasks and a queue's items.
        passes = origin(position.file) == "stdlib"
        advance = "steps" if not passes else "tasks" if tasks_move else "input"
    elif position:
        advance = "loop"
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
    works = not (facts.fails or (loop and (loop.idles or loop.retries)))
    if wait and wait.kind == "child" and thread in activity.waking:
        # Only the end of a child ends that wait, so it runs one after another.
        undisturbed = all("SIGCHLD" in waker for waker in activity.wakers)
        return "rounds" if works and undisturbed and not wait.timed else None
    if stock.waits_for_workers(stack) or stock.serves_proxies(stack):
        return None
    if thread in activity.writing and _writes_results(facts, stack):
        return "output"
    if wait is None or thread not in activity.waking or activity.computes(thread):
        return None
    # With no loop, a library or a recursion calls the function that pauses.
    is_no_poll = not loop.watches_workers if loop else facts.has_source
    if works and is_no_poll and _pauses(facts, stack, wait):
        return "rounds"
    if wait.kind == "sleep":
        return None
    # A thread that wakes before its timeout was given what it waited for.
    wakeups = activity.wakeups[thread]
    # A lock's wait also wakes for the GIL, and an attempt that times out for its connection.
    margin = 8 if wait.kind not in ("socket", "pipe") else 4 if loop and loop.retries else 2
    early = wakeups >= 4 and wakeups * (wait.timeout or 0) > margin * activity.seconds
    served = early or (wait.timed is False and not activity.wakers)
    return "input" if served and wait.kind != "signal" else None


def _pauses(facts: ThreadFacts, stack: Stack, wait: Wait) -> bool:
    """Whether the user's own line lets time pass, by a sleep or by an event's timeout."""
    if facts.tasks:
        return stock.all_sleep(facts.tasks)
    called = stock.below_user(stack)
    if wait.kind == "sleep":
        return not wait.libraries and bool(stack.frames) and not called.frames
    on_event = facts.awaited is not None and facts.awaited.name == "Event"
    return on_event and bool(wait.timed) and called.is_within("threading.py")


def _writes_results(facts: ThreadFacts, stack: Stack) -> bool:
    """Whether what the thread writes would be more than a log of its waiting."""
    wait, loop = facts.wait, facts.loop
    if stock.waits_for_workers(stack) or (wait and wait.kind == "file lock"):
        return False
    if facts.tasks and not stock.all_sleep(facts.tasks):
        return False
    sleeps = wait is not None and wait.kind == "sleep"
    return not (loop and (loop.idles or loop.watches_workers or (loop.retries and sleeps)))
