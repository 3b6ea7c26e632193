"""One verdict for a whole job, from those of its processes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from unstuck._diagnose.rules import stock
from unstuck._diagnose.rules.dead_ends import DeadEnd, find_dead_end
from unstuck._diagnose.rules.job import Job, Member
from unstuck._diagnose.rules.position import Position
from unstuck._diagnose.rules.verdict import Verdict


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    subjects: tuple[Member, ...]  # the processes that decide it
    dead_end: DeadEnd | None = None

    @property
    def at_rest(self) -> bool:
        """Whether the job waits on purpose: for a person, for a client, or in one sleep."""
        return self.verdict == "waiting" and all(
            (wait := member.finding.wait) is not None
            and wait.kind in ("terminal", "listener", "sleep")
            and not any(member.finding.activity.wakeups.values())
            for member in self.subjects
        )

    @property
    def place(self) -> Hashable:
        """Equal in two looks if nothing that the job waits for has moved."""
        return tuple((m.pid, m.finding.where, m.finding.standing) for m in self.subjects)


def conclude(job: Job) -> Conclusion:
    root = job.root
    members = [root, *job.descendants(root)]

    def having(verdict: Verdict) -> list[Member]:
        return [member for member in members if member.finding.verdict == verdict]

    if _halted(root) and root.finding.verdict == "starved":
        return Conclusion("starved", tuple(filter(_halted, having("starved"))))
    if dead_end := find_dead_end(job):
        return Conclusion(dead_end.verdict, dead_end.members, dead_end)
    working, busy, starved = having("working"), having("busy"), having("starved")
    running = [*working, *busy, *(member for member in starved if not _halted(member))]
    # A halted worker holds a task, so the job cannot end however well the others do. Any other
    # process may be parked on purpose, and counts only if it is all that the job waits for.
    awaited = not running and stock.waits_for_children(root.finding)
    for verdict in ("deadlocked", "starved"):
        halted = [m for m in having(verdict) if _halted(m) and (m.is_worker or awaited)]
        if halted:
            return Conclusion(verdict, tuple(halted))
    if working:
        return Conclusion("working", (root,) if root in working else tuple(working))
    if running:
        slowed = [member for member in running if member not in busy]
        if len(slowed) >= len(busy):
            return Conclusion("starved", tuple(slowed))
        return Conclusion("busy", tuple(busy))
    if root.finding.verdict == "deadlocked":
        return Conclusion("deadlocked", (root,))
    if unknown := having("unknown"):
        return Conclusion("unknown", tuple(unknown))
    return Conclusion("waiting", _cause_of_waiting(job, root))


def combined(members: Sequence[Member]) -> Position | None:
    """The sum over processes that are in the same loop. The slowest one sets the time left."""
    positions = [p for member in members if (p := member.finding.position)]
    if not positions:
        return None
    slowest = max(positions, key=lambda position: position.seconds_left or (0, 0))
    alike = [
        position
        for position in positions
        if (position.file, position.function) == (slowest.file, slowest.function)
        and (position.total is None) == (slowest.total is None)
    ]
    return replace(
        slowest,
        done=sum(position.done for position in alike),
        total=sum(position.total or 0 for position in alike) or None,
        rate=sum(position.rate for position in alike),
    )


def _halted(member: Member) -> bool:
    finding = member.finding
    return finding.verdict == "deadlocked" or finding.activity.starvation in ("stopped", "frozen")


def _cause_of_waiting(job: Job, waiter: Member) -> tuple[Member, ...]:
    """Follows a wait for children down to those that wait for something else."""
    if stock.waits_for_children(waiter.finding):
        causes = [
            member
            for member in job.descendants(waiter)
            if member.finding.verdict == "waiting"
            and not member.idle
            and not (stock.waits_for_children(member.finding) and any(job.descendants(member)))
        ]
        if causes:
            return tuple(causes)
    return (waiter,)
