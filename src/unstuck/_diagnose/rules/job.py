"""A process and its descendants, as they were seen over a few seconds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from unstuck._diagnose.rules import stock
from unstuck._diagnose.rules.collectives import Rank
from unstuck._diagnose.rules.position import Position, Unit, time_left
from unstuck._diagnose.rules.threads import DeadThread
from unstuck._diagnose.rules.verdict import Finding

_UNITS: dict[str, Unit] = {"DataLoader": "batch", "map": "item"}


@dataclass(frozen=True)
class Published:
    """Two readings of what a worker of ours says about itself."""

    first: WorkerStatus
    last: WorkerStatus
    seconds: float

    @property
    def items_per_second(self) -> float:
        moved = self.last.items_done - self.first.items_done
        return moved / self.seconds if moved > 0 and self.seconds else 0.0

    @property
    def job_position(self) -> Position:
        done, total = self.last.job_done, self.last.job_total
        unit = _UNITS.get(self.last.job, "task")
        if (moved := done - self.first.job_done) <= 0 or not self.seconds:
            return Position(done, total, unit=unit)
        left = None if total is None else time_left(max(total - done, 0), moved, self.seconds)
        return Position(done, total, moved / self.seconds, left, unit)


@dataclass(frozen=True)
class Member:
    """One process of a job."""

    finding: Finding
    parent: int
    command: str
    role: stock.Role = "process"
    published: Published | None = None
    dead_threads: tuple[DeadThread, ...] = ()

    @property
    def pid(self) -> int:
        return self.finding.pid

    @property
    def is_worker(self) -> bool:
        return self.role.endswith("worker")

    @property
    def idle(self) -> bool:
        if self.published:
            return self.finding.verdict == "waiting" and self.published.last.phase == "idle"
        return stock.is_idle_worker(self.finding)


@dataclass(frozen=True)
class Exit:
    """A child that ended while we watched, or before and was never reaped."""

    pid: int
    parent: int
    unreaped: bool
    code: int | None = None  # negative for a signal


@dataclass(frozen=True)
class Job:
    members: tuple[Member, ...]  # the root first, parents before their children
    exits: tuple[Exit, ...] = ()
    new_processes: int = 0  # descendants that started too late to be judged
    seconds: float = 0.0
    oom_kills: int = 0
    outsiders: tuple[Member, ...] = ()  # other processes that it waits for, and their descendants
    ranks: tuple[Rank, ...] = ()  # of a distributed job

    @property
    def root(self) -> Member:
        return self.members[0]

    @property
    def everyone(self) -> tuple[Member, ...]:
        return self.members + self.outsiders

    @cached_property
    def _by_pid(self) -> dict[int, Member]:
        return {member.pid: member for member in self.everyone}

    def member(self, pid: int) -> Member | None:
        return self._by_pid.get(pid)

    def has(self, member: Member) -> bool:
        return all(member.pid != outsider.pid for outsider in self.outsiders)

    def ancestors(self, member: Member) -> Iterator[int]:
        yield member.parent
        if (parent := self.member(member.parent)) and parent is not member:
            yield from self.ancestors(parent)

    def children(self, parent: Member) -> Iterator[Member]:
        """The children, with a helper's own in place of that helper."""
        for member in self.everyone:
            if member.parent == parent.pid and member is not parent:
                yield from self.children(member) if member.role == "helper" else [member]

    def of_rank(self, rank: Rank) -> Job | None:
        """The rank and its descendants as a job of their own. None if it was not watched."""
        if (root := self.member(rank.pid)) is None:
            return None
        own, others = {root.pid: root}, {other.pid for other in self.ranks}
        for member in self.members:
            if member.parent in own and member.pid not in others:
                own[member.pid] = member
        # Under Lightning the other ranks are children of rank 0, and must not pass for its workers.
        rest = (m for m in self.everyone if m.pid not in own)
        outsiders = tuple(replace(m, parent=0) if m.parent in own else m for m in rest)
        exits = tuple(exit for exit in self.exits if exit.parent in own)
        return replace(self, members=(*own.values(),), outsiders=outsiders, exits=exits, ranks=())

    def descendants(self, ancestor: Member) -> Iterator[Member]:
        """The descendants, without helpers such as resource trackers and keepers."""
        tree = {ancestor.pid}
        for member in self.members:
            if member.parent in tree and member is not ancestor:
                tree.add(member.pid)
                if member.role != "helper":
                    yield member


def with_shared_evidence(job: Job) -> Job:
    """Mark processes as working if results are arriving, even when no loop is seen to advance."""
    with_results = {
        worker.pid
        for owner in job.members
        if stock.results_arrive(owner.finding)
        for worker in job.descendants(owner)
    }

    # A keeper can be recognised without its stack: it is a worker's parent, but not its owner.
    keepers = {m.parent for m in job.members if m.published and m.published.last.owner != m.parent}

    def updated(member: Member) -> Member:
        finding = member.finding
        if finding.verdict == "deadlocked" or finding.activity.starvation in ("stopped", "frozen"):
            return member
        if member.pid in keepers:
            return replace(member, role="helper")
        if member.published:
            delivers = member.published.items_per_second > 0
        elif member.role == "loader worker":
            delivers = stock.sends_batches(finding)
        else:
            delivers = (
                member.is_worker and member.pid in with_results and finding.activity.written > 0
            )
            # Under maxtasksperchild no worker lives long enough to be watched.
            recycles = any(not exit.unreaped for exit in job.exits) and not finding.position
            delivers = delivers or (recycles and stock.results_arrive(finding))
            alone = not any(job.descendants(member)) and not finding.position
            delivers = delivers or (alone and stock.takes_results(finding))
        if delivers:  # Results are arriving, so a position inside one task says little.
            return replace(member, finding=_delivering(finding, None))
        for published in (m.published for m in job.members if m.published):
            if published.last.owner == member.pid and (position := published.job_position).rate:
                return replace(member, finding=_delivering(finding, position))
        return member

    return replace(job, members=tuple(map(updated, job.members)))


def _delivering(finding: Finding, position: Position | None) -> Finding:
    return replace(finding, verdict="working", position=position, delivers=True)


@dataclass(frozen=True)
class WorkerStatus:
    """What a worker of ours publishes in its slot."""

    job: str  # "DataLoader", "map", "Pool" or "ProcessPoolExecutor"
    owner: int  # the pid of the process that the worker serves
    phase: str  # "starting", "idle", "working", "collating" or "sending"
    item: int | None  # the index or task number at hand
    items_done: int  # by this worker; two readings give its rate
    job_done: int  # batches, items or tasks of the whole job
    job_total: int | None
