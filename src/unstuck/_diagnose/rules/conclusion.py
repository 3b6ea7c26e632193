"""One verdict for a whole job, from the chain of its waits."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from unstuck._diagnose.rules import forks, nodes, ranks
from unstuck._diagnose.rules.dead_ends import DeadEnd, find_dead_end
from unstuck._diagnose.rules.graph import Chain, Hop, follow
from unstuck._diagnose.rules.job import Job, Member
from unstuck._diagnose.rules.nodes import Node
from unstuck._diagnose.rules.position import Position
from unstuck._diagnose.rules.ranks import RankWait
from unstuck._diagnose.rules.steps import Step
from unstuck._diagnose.rules.verdict import Verdict


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    subjects: tuple[Member, ...]  # the processes that decide it
    chain: Chain
    dead_end: DeadEnd | None = None
    at_rest: bool = False  # it waits on purpose: for a person, for a client, or in one sleep
    place: Hashable = ()  # equal in two looks if nothing that the job waits for has moved
    ranks: RankWait | None = None

    @property
    def dead_end_name(self) -> str | None:
        """The well-known mistake behind it, if any."""
        if self.dead_end:
            return self.dead_end.kind
        end, cycle = self.chain.end, self.chain.cycle
        if end.step.kind == "fork" and self.verdict == "deadlocked":
            if library := forks.library_of(end.node):
                return "inherited OpenMP" if library == "OpenMP" else "lost thread"
            awaited = end.node.facts.awaited
            return (
                "lost thread"
                if awaited and awaited.kind not in ("lock", "import")
                else "inherited lock"
            )
        waits = (hop.node.wait for hop in self.chain.hops[cycle:] if cycle is not None)
        return "unread pipe" if any(w and w.kind == "pipe" and w.writing for w in waits) else None


def conclude(job: Job) -> Conclusion:
    if wait := ranks.judge(job.ranks):
        return _between_ranks(job, wait)
    chain = follow(job, job.root.pid)
    if chain.verdict != "deadlocked" and chain.end.step.kind != "halted":
        chain = _to_a_halted_worker(job) or chain
    place = _place(job, chain)
    if chain.hops[0].step.kind != "halted" and (dead_end := find_dead_end(job)):
        return Conclusion(dead_end.verdict, dead_end.members, chain, dead_end, place=place)
    subjects = {node.member.pid: _subject(node, chain) for node in chain.alike or [chain.end.node]}
    return Conclusion(chain.verdict, tuple(subjects.values()), chain, None, _rests(chain), place)


def _between_ranks(job: Job, wait: RankWait) -> Conclusion:
    """The collective is one more edge, and the chain goes on in the rank that is late."""
    waiter = nodes.node(job, (wait.waiting[0].pid, 0))
    assert waiter
    verdict = cast(Verdict, wait.verdict)
    place = tuple((call.where, call.number) for call in wait.calls)
    if late := next(filter(None, map(job.of_rank, wait.late[:1])), None):
        own = conclude(late)
        hops = (Hop(waiter, Step("collective", ((late.root.pid, 0),))), *own.chain.hops)
        cycle = None if own.chain.cycle is None else own.chain.cycle + 1
        chain = replace(own.chain, hops=hops, cycle=cycle)
        return Conclusion(verdict, own.subjects, chain, place=(place, own.place), ranks=wait)
    chain = Chain((Hop(waiter, Step("collective")),), verdict)
    return Conclusion(verdict, (waiter.member,), chain, place=place, ranks=wait)


def _subject(node: Node, chain: Chain) -> Member:
    """The process, described by the thread that the chain ends at."""
    finding = node.member.finding
    if chain.verdict in ("working", "busy", "starved") and not finding.delivers:
        finding = replace(finding, stack=node.stack, where=node.where, position=node.facts.position)
    return replace(node.member, finding=replace(finding, verdict=chain.verdict))


def _to_a_halted_worker(job: Job) -> Chain | None:
    """A halted worker holds a task, so the job cannot end however well the others do."""
    workers = (member for member in job.descendants(job.root) if member.is_worker)
    chains = [follow(job, worker.pid) for worker in workers if _may_be_halted(worker)]
    halted = [c for c in chains if c.verdict == "deadlocked" or c.end.step.kind == "halted"]
    if not halted:
        return None
    first = halted[0]
    alike = (c.end.node for c in halted if c.end.step.kind == first.end.step.kind)
    return replace(first, alike=tuple(alike))


def _may_be_halted(worker: Member) -> bool:
    return worker.finding.verdict not in ("working", "busy") and not worker.idle


def _rests(chain: Chain) -> bool:
    *way, end = chain.hops
    node, wait = end.node, end.node.wait
    if chain.verdict != "waiting" or chain.cycle is not None or wait is None:
        return False
    if any(hop.step.kind not in ("workers", "thread", "event") for hop in way):
        return False
    if wait.kind == "terminal":
        return not wait.writing
    if node.listens:
        return not node.member.is_worker
    if any(hop.node.finished for hop in chain.hops):
        return False
    if _keeps_alive(end):
        return any(other.listens for other in node.siblings())
    one_sleep = wait.kind == "sleep" and end.step.kind == "system"
    return one_sleep and not any(hop.node.runs_users_code for hop in way)


def _keeps_alive(hop: Hop) -> bool:
    """Whether the thread waits as a main thread does that leaves the work to a server's thread."""
    loop, wait = hop.node.facts.loop, hop.node.wait
    forever = hop.step.kind == "poll" and loop is not None and loop.endless
    return forever or hop.step.kind == "event" or (wait is not None and wait.kind == "signal")


def _place(job: Job, chain: Chain) -> Hashable:
    nodes = [*(hop.node for hop in chain.hops), *chain.alike]
    own = [node for node in nodes if job.has(node.member)]
    # A poll's line changes within its loop.
    places = (
        (n.key, n.facts.loop.header if n.facts.loop else n.where, n.facts.counts) for n in own
    )
    results = (member.published.last.items_done for member in job.members if member.published)
    return tuple(sorted(set(map(repr, places)))), sum(results)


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
