"""Follows the waits from a main thread to one who waits for nobody, or to a cycle."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from unstuck._diagnose.rules import forks, nodes, steps
from unstuck._diagnose.rules.job import Job
from unstuck._diagnose.rules.nodes import Node, Thread
from unstuck._diagnose.rules.steps import Step
from unstuck._diagnose.rules.verdict import Verdict

_INNER_WAITS = ("lock", "shared lock", "child")


@dataclass(frozen=True, eq=False)
class Hop:
    node: Node
    step: Step


@dataclass(frozen=True)
class Chain:
    hops: tuple[Hop, ...]  # each waits for the next
    verdict: Verdict
    cycle: int | None = None  # the index of the hop that the last one waits for
    alike: tuple[Node, ...] = ()  # those that stand where the last one does, itself included
    unseen: tuple[int, ...] = ()  # the processes that were not watched, though they are waited for

    @property
    def end(self) -> Hop:
        return self.hops[-1]


@dataclass(frozen=True)
class _Visit:
    hop: Hop
    before: _Visit | None
    bystander: bool

    @property
    def path(self) -> tuple[Hop, ...]:
        return (*(self.before.path if self.before else ()), self.hop)


def follow(job: Job, pid: int) -> Chain:
    """The chain from the main thread of a process that was watched."""
    visits, unseen = _search(job, (pid, 0))
    graph = {visit.hop.node.key: visit for visit in visits}
    chains = [chain for visit in visits if (chain := _ending(job, visit, graph))]
    chains = chains or [_cycle(visits[0], graph)]
    places = Counter(map(_place, chains))

    def rank(chain: Chain) -> tuple[int, ...]:
        # Of those that wait, the odd one out is the likeliest culprit. Of those that work, it says
        # the least about the time left.
        if chain.verdict in ("working", "busy"):
            return _urgency(chain), not chain.end.node.facts.position, -places[_place(chain)]
        return _urgency(chain), places[_place(chain)]

    best = min(chains, key=rank)
    alike = tuple(chain.end.node for chain in chains if _place(chain) == _place(best))
    return replace(best, alike=alike, unseen=() if best.verdict == "working" else unseen)


def _search(job: Job, start: Thread) -> tuple[list[_Visit], tuple[int, ...]]:
    """Visits each thread once, by the shortest way. Bystanders come last."""
    visits: list[_Visit] = []
    seen: set[Thread] = set()
    unseen: dict[int, None] = {}
    wanted: list[tuple[Thread, _Visit | None]] = [(start, None)]
    for bystander in (False, True):
        for thread, before in wanted:
            if (node := nodes.node(job, thread)) is None:
                unseen.update({} if bystander else {thread[0]: None})
            elif node.key not in seen:
                seen.add(node.key)
                step = steps.step(job, node, _is_trusted(node, before, bystander))
                visits.append(visit := _Visit(Hop(node, step), before, bystander))
                following = (*_without_holders(job, step), *(step.bystanders if bystander else ()))
                wanted += [(target, visit) for target in following]
        wanted = [(other, visit) for visit in visits for other in visit.hop.step.bystanders]
    return visits, tuple(unseen)


def _is_trusted(node: Node, before: _Visit | None, bystander: bool) -> bool:
    """A side thread or a tool that writes on and on may well be a heartbeat."""
    if before is None or (node.stack and node.stack.main):
        return True
    if before.hop.node.finished and node.facts.advance == "rounds":
        return False
    return before.hop.step.sure and not bystander


def _without_holders(job: Job, step: Step) -> Sequence[Thread]:
    """Leaves out workers that hold another's lock, so that the chain reaches them through that."""
    if step.kind != "workers" or len(step.targets) < 2:
        return step.targets
    workers = (node for target in step.targets if (node := nodes.node(job, target)))
    lockers = (node for node in workers if node.wait and "lock" in node.wait.kind)
    holders = {held for node in lockers for held in steps.step(job, node, True).targets}
    return [target for target in step.targets if target not in holders] or step.targets


def _ending(job: Job, visit: _Visit, graph: dict[Thread, _Visit]) -> Chain | None:
    node, step = visit.hop.node, visit.hop.step
    if step.kind in ("works", "computes"):
        return Chain(visit.path, _of_a_runner(job, visit.path))
    if visit.bystander:
        return None
    if step.kind == "halted":
        return Chain(visit.path, "starved")
    if any(nodes.node(job, target) for target in step.targets):
        # A cycle of sure waits is an answer, whatever other threads do.
        chain = _cycle(visit, graph) if len(step.targets) == 1 and step.sure else None
        return (
            chain if chain and chain.verdict == "deadlocked" and chain.cycle is not None else None
        )
    finding = node.member.finding
    lost = step.kind == "fork" and (forks.library_of(node) or _is_final(node))
    verdict: Verdict = "deadlocked" if lost or finding.verdict == "deadlocked" else "waiting"
    # That a server or another job is dead does not show that our wait has no end.
    if verdict == "deadlocked" and not all(job.has(hop.node.member) for hop in visit.path):
        verdict = "waiting"
    unknown = len(visit.path) == 1 or job.has(node.member)
    return Chain(visit.path, "unknown" if finding.verdict == "unknown" and unknown else verdict)


def _of_a_runner(job: Job, path: tuple[Hop, ...]) -> Verdict:
    node, step = path[-1].node, path[-1].step
    if not job.has(node.member):  # The work of another job is no progress of this one.
        return "waiting"
    if len(path) > 1 and path[-2].step.kind == "GIL":
        return "busy"
    if step.kind == "works":
        return "working"
    return "starved" if node.member.finding.activity.starvation else "busy"


def _cycle(start: _Visit, graph: dict[Thread, _Visit]) -> Chain:
    hops = list(start.path)
    while following := [graph[t].hop for t in hops[-1].step.targets if t in graph]:
        keys = [hop.node.key for hop in hops]
        # Of several that may hold a lock, one who has led here is the least likely.
        if hops[-1].step.kind == "lock":
            following = [hop for hop in following if hop.node.key not in keys] or following
        if closing := [keys.index(hop.node.key) for hop in following if hop.node.key in keys]:
            proven = _is_dead(hops[max(closing)], graph)
            return Chain(tuple(hops), "deadlocked" if proven else "waiting", max(closing))
        hops.append(following[0])
    return Chain(tuple(hops), "waiting")


def _is_dead(first: Hop, graph: dict[Thread, _Visit]) -> bool:
    """Whether this thread and all that it waits for sleep for ever."""
    hops = [first]
    for hop in hops:
        node, step = hop.node, hop.step
        if node.member.finding.verdict == "deadlocked":
            continue
        if not step.targets or not node.never_wakes or set(step.targets) - graph.keys():
            return False
        # Another thread could yet read the pipe or serve the queue.
        exclusive = step.sure and step.kind in ("lock", "import", "thread", "future")
        locks_file = node.wait and node.wait.kind == "file lock"
        if not (exclusive or locks_file) and not _all_others_blocked(node):
            return False
        known = {hop.node.key for hop in hops}
        hops += [graph[target].hop for target in step.targets if target not in known]
    return True


def _is_final(node: Node) -> bool:
    """Whether a wait for a thread that was lost at a fork can end in no other way."""
    owned = node.facts.awaited is not None and node.facts.awaited.sure
    return node.never_wakes and (owned or _all_others_blocked(node))


def _all_others_blocked(node: Node) -> bool:
    return all(
        other.wait and other.never_wakes and (other.wait.writing or other.wait.kind in _INNER_WAITS)
        for other in node.siblings()
    )


def _urgency(chain: Chain) -> int:
    """The lowest decides the job's fate."""
    end = chain.end
    if chain.verdict == "deadlocked" or end.step.kind == "halted":
        # A process that is no worker may be parked on purpose, unless it alone is waited for.
        needed = any(hop.node.member.is_worker for hop in chain.hops) or all(
            hop.step.sure and len(hop.step.targets) == 1 for hop in chain.hops[:-1]
        )
        return (chain.verdict != "deadlocked") + (0 if needed else 5)
    if chain.verdict in ("working", "busy", "starved"):
        return 2 if chain.verdict == "working" else 3
    if chain.verdict == "unknown":
        return 7
    # These wait for work, and hold nobody up.
    awaited = end.node.facts.awaited
    return (
        9
        if end.node.listens or (awaited and (awaited.kind, awaited.name) == ("queue", "get"))
        else 8
    )


def _place(chain: Chain) -> Hashable:
    node = chain.end.node
    doing: Hashable
    if position := node.facts.position or node.member.finding.position:
        doing = position.file, position.function
    elif chain.end.step.kind in ("works", "computes"):  # Its line keeps changing.
        doing = node.member.finding.where and node.member.finding.where.function
    else:
        doing = node.where, node.wait and node.wait.kind
    return chain.verdict, chain.end.step.kind, node.member.role, bool(node.key[1]), doing
