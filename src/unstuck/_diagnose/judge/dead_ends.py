"""The well-known ways in which the standard library's processes wait for ever."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from unstuck._diagnose import known
from unstuck._diagnose.judge import progress
from unstuck._diagnose.judge.job import Job, Member, Node
from unstuck._diagnose.snapshot import Exit
from unstuck._os.stacks import origin

Kind = Literal["lost task", "lost result", "child died starting", "child died", "respawning"]

_FEWEST_RESPAWNS = 2


@dataclass(frozen=True)
class DeadEnd:
    kind: Kind
    owner: Member
    exits: tuple[Exit, ...] = ()


def find_dead_end(job: Job) -> DeadEnd | None:
    # Too little is known of a process that was not read, or has only just started.
    late = job.since + job.snapshot.seconds * 0.7
    young = any(
        m.main.strand.since > late or len(m.children()) < len(m.child_pids()) for m in job.members
    )
    standstills = (_lost_task, _child_died_starting, _child_died)
    for rule in (_respawning, *(() if young else standstills)):
        for owner in job.members:
            if owner.main.frames and not owner.is_halted and (dead_end := rule(owner)):
                return dead_end
    return None


def may_be_respawning(job: Job) -> bool:
    """Whether a longer look could show a Pool that replaces its workers for ever."""
    return any(map(_exits_without_results, job.members))


def _respawning(owner: Member) -> DeadEnd | None:
    exits = _exits_without_results(owner)
    # A descendant that has lived through most of the look may be a worker with a long task.
    early = owner.job.since + owner.job.snapshot.seconds * 0.2
    if len(exits) < _FEWEST_RESPAWNS or any(
        member.process.started is not None and member.process.started < early
        for member in owner.descendants()
    ):
        return None
    return DeadEnd("respawning", owner, exits)


def _exits_without_results(owner: Member) -> tuple[Exit, ...]:
    """Its workers' exits during the look, if it waits for a Pool that has delivered nothing."""
    job = owner.job
    collectors = [thread for thread in owner.threads if thread.runs("pool service")]
    if not (collectors and owner.main.calls("workers")):
        return ()
    if any(thread.runs("work loop") for thread in owner.threads):  # It has a ThreadPool.
        return ()
    servers = {m.pid for m in job.by_parent[owner.pid] if m.role == "helper"}
    own = (exit for exit in job.snapshot.exits if exit.parent in {owner.pid, *servers})
    exits = tuple(exit for exit in own if exit.time >= job.since and exit.is_own)
    # Workers are also replaced under maxtasksperchild, but those deliver a result and exit with 0.
    if not owner.activity.wakeups:
        return tuple(exit for exit in exits if exit.code)
    return exits if all(thread.wakeups == 0 for thread in collectors) else ()


def _lost_task(owner: Member) -> DeadEnd | None:
    """A Pool's caller waits for a result, but no task is being sent, run or returned."""
    main, *others = owner.threads
    below = owner.descendants()
    workers = [member for member in below if member.role == "Pool worker"]
    if not (main.calls("pool result") and _slept(main) and workers):
        return None
    if not all(worker.is_idle and _slept(worker.main) for worker in workers):
        return None
    # Any other child may be a worker that is still starting.
    if any(e.time >= owner.job.since and not e.unreaped for e in owner.exits) or any(
        member.activity.busy or member.main.imports for member in below
    ):
        return None
    for thread in others:
        # A ThreadPool's workers are threads, and a Pool's run the user's generator or callback.
        at_rest = all(
            origin(f.file) == "stdlib" or known.plays(f, "workers", "connection")
            for f in thread.frames
        )
        if thread.runs("work loop") or (
            thread.runs("pool service") and not (at_rest and _slept(thread))
        ):
            return None
    is_unread = any(t.runs("pool service") for t in others) and not any(
        t.runs("collector") for t in others
    )
    return DeadEnd("lost result" if is_unread else "lost task", owner)


def _child_died_starting(owner: Member) -> DeadEnd | None:
    """The parent writes to a child that died while starting.

    The write blocks rather than fails, because the parent holds the reading end too.
    """
    if not known.find(owner.main.frames[:2], "launch") or not _slept(owner.main):
        return None
    if not all(child.main.runs("started") for child in owner.descendants()):
        return None  # One may be the reader, and still be importing.
    return DeadEnd("child died starting", owner, tuple(owner.dead_children))


def _child_died(owner: Member) -> DeadEnd | None:
    """The process blocks on a pipe to a dead child, because it holds both ends itself."""
    (main, *others), wait = owner.threads, owner.main.wait
    if not owner.dead_children or owner.descendants() or wait is None or not _slept(main):
        return None
    is_network = wait.kind == "socket" and wait.target
    if not known.find(main.frames[:1], "connection") or set(wait.peers) - {owner.pid} or is_network:
        return None
    # A worker's other end may be with its parent or a sibling, which we did not watch.
    if main.runs("started") or not all(thread.runs("feeder") for thread in others):
        return None
    return DeadEnd("child died", owner, tuple(owner.dead_children))


def _slept(node: Node) -> bool:
    """Whether the thread stayed asleep for as long as it was watched."""
    if node.member.activity.wakeups:
        return node.wakeups == 0 and not progress.computes(node)
    return node.member.activity.quiet and node.hottest[1] == len(node.recent)
