"""Recognises a forked process that waits for a thread which the fork did not copy."""

from __future__ import annotations

from unstuck._diagnose.judge.job import Member, Node


def waits_for_lost_thread(at: Node) -> bool:
    """Ask only if no living thread is seen to hold or serve what it waits on."""
    wait, awaited = at.wait, at.awaited
    if not at.member.activity.forked or wait is None or not at.frames or at.is_task:
        return False
    if awaited and awaited.sure and awaited.kind in ("import", "thread", "lock"):
        return not at.has_finished  # Its owner is known, and is no thread of this process.
    library, native = at.uses("loses threads"), at.member.native_threads
    if library and (awaited or wait.kind == "lock" or library.wait):
        # A library that has started threads in this process is not waiting for lost ones.
        return not native or bool(awaited) or at.member.is_deadlocked
    if wait.kind != "lock":
        return False
    if awaited and awaited.kind != "lock":
        parent = at.job.everyone.get(at.member.process.parent)
        return parent is not None and _has_a_service(parent) and not _has_a_service(at.member)
    alone = all(other.runs("feeder") for other in at.siblings())
    return wait.timed is False and (bool(awaited) or (alone and not native))


def _has_a_service(member: Member) -> bool:
    """Whether the program or a library has started a thread, other than a pool's own."""
    return any(
        not thread.runs("housekeeping", "pool service", "work loop")
        and "unstuck" not in thread.origins
        for thread in member.threads[1:]
    )
