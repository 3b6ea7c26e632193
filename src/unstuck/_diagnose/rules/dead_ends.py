"""The well-known ways in which the standard library's processes wait for ever."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from unstuck._core.frames import Stack
from unstuck._diagnose.rules import stock
from unstuck._diagnose.rules.job import Exit, Job, Member
from unstuck._diagnose.rules.verdict import Finding, Verdict

Kind = Literal["lost task", "child died starting", "child died", "respawning"]

_CONNECTION = "multiprocessing/connection.py"
_FEWEST_RESPAWNS = 2


@dataclass(frozen=True)
class DeadEnd:
    kind: Kind
    verdict: Verdict  # "deadlocked" only where the system shows that no wait has a timeout
    members: tuple[Member, ...]
    exits: tuple[Exit, ...] = ()


def find_dead_end(job: Job) -> DeadEnd | None:
    standstills = (_lost_task, _child_died_starting, _child_died)
    for rule in (_respawning, *(() if job.new_processes else standstills)):
        for owner in job.members:
            if owner.finding.stacks and (dead_end := rule(job, owner)):
                return dead_end
    return None


def _respawning(job: Job, owner: Member) -> DeadEnd | None:
    finding = owner.finding
    servers = {m.pid for m in job.members if m.parent == owner.pid and m.role == "helper"}
    exits = tuple(exit for exit in job.exits if exit.parent in {owner.pid, *servers})
    collectors = [s for s in finding.stacks if s.runs(stock.POOL, "_handle_results")]
    # Workers are also replaced under maxtasksperchild, but those deliver a result and exit with 0.
    if finding.activity.wakeups:
        no_results = all(finding.wakeups_of(stack) == 0 for stack in collectors)
    else:
        no_results = sum(bool(exit.code) for exit in exits) >= _FEWEST_RESPAWNS
    # If any descendant has lived throughout, the exits are taken to be of the program's own
    # short-lived children.
    long_lived = [
        m for m in job.descendants(owner) if m.finding.activity.seconds > job.seconds * 0.8
    ]
    if collectors and no_results and len(exits) >= _FEWEST_RESPAWNS and not long_lived:
        return DeadEnd("respawning", "busy", (owner,), exits)
    return None


def _lost_task(job: Job, owner: Member) -> DeadEnd | None:
    """A Pool's caller waits for a result, but no task is being sent, run or returned."""
    finding = owner.finding
    main, *others = finding.stacks
    workers = [m for m in job.descendants(owner) if m.role == "Pool worker"]
    if not (main.is_at("threading.py") and Stack(main.frames[:5]).runs(stock.POOL)):
        return None
    if not workers or not all(w.idle and _slept(w.finding, w.finding.stack) for w in workers):
        return None
    if not all(exit.unreaped for exit in job.exits) or finding.verdict != "waiting":
        return None
    # Any other child may be a worker that is still starting.
    if any(m.finding.verdict != "waiting" for m in job.descendants(owner)):
        return None
    for stack in others:
        if stack.runs(stock.POOL, "worker"):  # This is a ThreadPool, whose workers are threads.
            return None
        if stack.runs(stock.POOL, "_handle_tasks", "_handle_results"):
            # Outside these files, the thread is running the user's generator or callback.
            at_rest = stack.is_within(stock.POOL, _CONNECTION, "threading.py")
            if not at_rest or not _slept(finding, stack):
                return None
    return DeadEnd("lost task", _certainty(finding, main), (owner,))


def _child_died_starting(job: Job, owner: Member) -> DeadEnd | None:
    """The parent writes to a child that died while starting.

    The write blocks rather than fails, because the parent holds the reading end too.
    """
    finding, main = owner.finding, owner.finding.stacks[0]
    innermost = Stack(main.frames[:2])
    launching = innermost.runs("popen_spawn_posix.py") or innermost.runs("popen_spawn_win32.py")
    if not launching or finding.verdict != "waiting" or not _slept(finding, main):
        return None
    for child in job.descendants(owner):
        stacks = child.finding.stacks
        if not stacks or not stacks[0].runs("multiprocessing/process.py", "_bootstrap"):
            return None  # This child may be the reader, and still be importing.
    return DeadEnd("child died starting", _certainty(finding, main), (owner,), _zombies(job, owner))


def _child_died(job: Job, owner: Member) -> DeadEnd | None:
    """The process blocks on a pipe to a dead child, because it holds both ends itself."""
    finding, (main, *others) = owner.finding, owner.finding.stacks
    wait, zombies = finding.wait, _zombies(job, owner)
    if not zombies or any(job.descendants(owner)) or finding.verdict != "waiting":
        return None
    if not main.is_at(_CONNECTION) or not _slept(finding, main) or wait is None:
        return None
    if set(wait.peers) - {owner.pid}:
        return None
    if wait.kind == "socket" and wait.target:  # This is a network connection.
        return None
    if not all(map(stock.feeds_a_queue, others)):
        return None
    if not any(exit.code for exit in zombies):
        return None
    # A worker's other end may be with its parent or a sibling, which we did not watch.
    alone = not main.runs("multiprocessing/process.py", "_bootstrap")
    return DeadEnd("child died", _certainty(finding, main), (owner,), zombies) if alone else None


def _zombies(job: Job, owner: Member) -> tuple[Exit, ...]:
    return tuple(exit for exit in job.exits if exit.unreaped and exit.parent == owner.pid)


def _slept(finding: Finding, stack: Stack | None) -> bool:
    """Whether the thread stayed asleep for as long as it was watched."""
    wakeups = finding.wakeups_of(stack) if stack else None
    if finding.activity.wakeups:
        return wakeups == 0
    there, looks = finding.hits
    return finding.activity.quiet and there == looks


def _certainty(finding: Finding, stack: Stack) -> Verdict:
    wait = finding.wait_of(stack)
    untimed = wait is not None and wait.timed is False and finding.wakeups_of(stack) == 0
    return "deadlocked" if untimed and not finding.activity.wakers else "waiting"
