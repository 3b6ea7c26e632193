"""Recognises a forked process that waits for a thread which the fork did not copy."""

from __future__ import annotations

from unstuck._diagnose.rules import stock
from unstuck._diagnose.rules.job import Job
from unstuck._diagnose.rules.nodes import Node
from unstuck._os.stacks import origin

# These keep threads of their own. Each maps to how its packages' and native files' names start.
_LIBRARIES = {
    "fsspec": ("fsspec/asyn",),
    "gRPC": ("grpc", "cygrpc"),
    "polars": ("polars",),
    "numba": ("numba", "omppool", "tbbpool", "workqueue"),
    "OpenCV": ("cv2", "opencv"),
    "OpenMP": ("omp.", "omp-", "gomp", "iomp"),
    "TBB": ("tbb",),
    "tokenizers": ("tokenizers",),
}


def library_of(at: Node) -> str:
    """The library that the thread is in, if that is known to lose its threads at a fork."""
    frames = stock.below_user(at.stack).frames if at.stack else ()
    packages = (f.file.rpartition("-packages/")[2] for f in frames if origin(f.file) == "library")
    native = (
        name.removeprefix("lib").lstrip("_") for name in (at.wait.libraries if at.wait else ())
    )
    names = [*native, *packages]
    found = (key for key, starts in _LIBRARIES.items() if any(n.startswith(starts) for n in names))
    return next(found, "")


def waits_for_lost_thread(job: Job, at: Node) -> bool:
    """Ask only if no living thread is seen to hold or serve what it waits on."""
    wait, awaited, activity = at.wait, at.facts.awaited, at.member.finding.activity
    if not activity.forked or wait is None or at.stack is None:
        return False
    if awaited and awaited.sure and awaited.kind in ("import", "thread", "lock"):
        return not at.finished  # Its owner is known, and is no thread of this process.
    library = library_of(at)
    python = {stack.thread for stack in at.member.finding.stacks}
    native = [thread for thread in activity.threads if thread not in python]
    if library and (awaited or wait.kind == "lock" or library == "gRPC"):
        # A library that has started threads in this process is not waiting for lost ones.
        return not native or bool(awaited) or at.member.finding.verdict == "deadlocked"
    if wait.kind != "lock":
        return False
    if awaited and awaited.kind != "lock":
        parent = job.member(at.member.parent)
        served_there = parent is not None and any(
            map(stock.may_be_a_service, parent.finding.stacks)
        )
        return served_there and not any(stock.may_be_a_service(s) for s in at.member.finding.stacks)
    alone = all(other.stack and stock.feeds_a_queue(other.stack) for other in at.siblings())
    return wait.timed is False and (bool(awaited) or (alone and not native))
