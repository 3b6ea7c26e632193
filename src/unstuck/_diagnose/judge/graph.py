"""Follows the waits from a main thread to one who waits for nobody, or to a cycle."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from unstuck._diagnose.judge import edges, progress
from unstuck._diagnose.judge.activity import PROOF_SECONDS
from unstuck._diagnose.judge.edges import WEAK, Edge
from unstuck._diagnose.judge.job import Key, Member, Node, once
from unstuck._diagnose.judge.progress import Sign
from unstuck._diagnose.snapshot import Wait

Verdict = Literal["working", "busy", "waiting", "starved", "deadlocked", "unknown"]
_INNER_WAITS = ("lock", "shared lock", "child")


@dataclass(frozen=True, eq=False)
class Hop:
    node: Node
    edge: Edge
    before: Hop | None = None
    ignored: frozenset[Sign] = frozenset()
    is_bystander: bool = False

    @property
    def path(self) -> tuple[Hop, ...]:
        hops = [self]
        while before := hops[-1].before:
            hops.append(before)
        return tuple(reversed(hops))


@dataclass(frozen=True)
class Chain:
    hops: tuple[Hop, ...]  # Each waits for the next.
    verdict: Verdict
    cycle: int | None = None  # the index of the hop that the last one waits for
    alike: tuple[Hop, ...] = ()  # those that stand where the last one does, itself included
    doubt: Hop | None = None  # one that may be at work, for all that can be seen

    @property
    def end(self) -> Hop:
        return self.hops[-1]


_Way = tuple[Key, Hop | None, bool]  # a thread, the hop before it, and whether it is a bystander


class Graph:
    """All that one thread waits for, directly or not."""

    def __init__(self, start: Node, with_bystanders: bool = True) -> None:
        self._job = start.job
        self.hops: dict[Key, Hop] = {}
        self.unseen: dict[int, None] = {}  # the processes that are waited for, but were not read
        self._followed: set[int] = set()  # the ids of tuples of bystanders
        self._search([(start.key, None, False)], False)
        if with_bystanders:
            self._search([way for hop in self.hops.values() for way in self._aside(hop)], True)

    def _search(self, ways: list[_Way], is_bystander: bool) -> None:
        """Visits each thread once, by the shortest way."""
        for key, before, is_aside in ways:
            if (node := self._job.node(key)) is None:
                self.unseen.update({} if key[1] else {key[0]: None})
            elif key not in self.hops:
                ignored = _ignored(before, is_aside)
                serves = (
                    before is not None
                    and before.edge.kind == "system"
                    and edges.is_served(wait_of(before.node))
                )
                edge = edges.edge(node, ignored, serves)
                self.hops[key] = hop = Hop(node, edge, before, ignored, is_bystander)
                ways += ((target, hop, False) for target in self._without_holders(edge))
                ways += self._aside(hop) if is_bystander else ()

    def _aside(self, hop: Hop) -> list[_Way]:
        if id(others := hop.edge.bystanders) in self._followed:
            return []
        self._followed.add(id(others))
        return [(other, hop, True) for other in others]

    def _without_holders(self, edge: Edge) -> Sequence[Key]:
        """Leaves out workers that hold another's lock, so that the chain goes through it."""
        if edge.kind != "workers" or len(edge.targets) < 2:
            return edge.targets
        workers = filter(None, map(self._job.node, edge.targets))
        lockers = (node for node in workers if node.wait and "lock" in node.wait.kind)
        holders = {held for node in lockers for held in edges.edge(node).targets}
        return [target for target in edge.targets if target not in holders] or edge.targets

    def advanced_at(self) -> float:
        """When the job was last seen to get anywhere."""
        own = [
            hop
            for hop in self.hops.values()
            if hop.node.member.in_job and hop.edge.kind != "server"
        ]
        signs = (a.at for h in own for a in progress.advances(h.node) if a.sign not in h.ignored)
        moves = (progress.went_on_at(hop.node) for hop in own if not hop.is_bystander)
        return max([0.0, *signs, *moves])

    def stirred_at(self) -> float:
        """When it last did anything that may be work. Until a thread was read, it may have."""
        firsts = (h.node.strand.since for h in self.hops.values() if not h.is_bystander)
        return max([*firsts, *map(_stirred_at, self.hops.values())])

    def best_chain(self) -> Chain:
        """The one whose end decides the job's fate."""
        hops = list(self.hops.values())
        chains = [chain for hop in hops if (chain := self._ending(hop))] or [self._cycle(hops[0])]
        places = Counter(map(_place, chains))

        def rank(chain: Chain) -> tuple[int, ...]:
            # Of those that wait, the odd one out is the likeliest culprit. Of those that work, it
            # says the least about the time left.
            if chain.verdict in ("working", "busy"):
                advance = chain.end.edge.advance
                is_vague = not (advance and advance.position)
                return _urgency(chain), is_vague, -places[_place(chain)]
            return _urgency(chain), places[_place(chain)]

        best = min(chains, key=rank)
        return replace(best, alike=tuple(c.end for c in chains if _place(c) == _place(best)))

    def chain(self) -> Chain:
        """The best one, with any doubt that it waits."""
        if (best := self.best_chain()).verdict not in ("waiting", "unknown"):
            return best
        doubts = [hop for hop in (best.end, *self.hops.values()) if self._is_in_doubt(hop)]
        doubts.sort(key=lambda hop: not hop.node.member.in_job)
        doubt = doubts[0] if doubts else self._anyone_at_work()
        is_own = doubt is not None and doubt.node.member.in_job
        is_own &= best.end.edge.kind != "idle kernel"  # No cell waits for that work.
        return replace(best, doubt=doubt, verdict="unknown" if is_own else "waiting")

    def _is_in_doubt(self, hop: Hop) -> bool:
        node, kind = hop.node, hop.edge.kind
        if kind in ("idle kernel", "prompt"):
            return False
        if kind in ("works", "computes") or _stirred_at(hop) > self._job.since:
            return True
        host = node.member.node(node.strand.host or 0) if kind == "task" else None
        if host and host.strand.has_callback:
            return True
        if hop.is_bystander:
            return kind in ("unsure", "elsewhere") and (node.runs_users_code or not node.frames)
        if kind == "workers":
            is_unread = not any(target in self.hops for target in hop.edge.targets)
            is_own = node.runs_users_code and not node.calls("workers")
            return is_unread or (is_own and progress.may_act(node))
        if kind == "clock":
            return progress.may_act(node) and any(h.edge.kind != "tasks" for h in hop.path[:-1])
        is_hidden = node.member.in_job and node.member.process.obstacle not in (None, "not python")
        is_vague = node.wait is None or node.wait.kind in ("lock", "sleep", "events")
        return kind in ("unsure", "elsewhere", "unknown") or (is_hidden and is_vague)

    def _anyone_at_work(self) -> Hop | None:
        """The main thread may wait for something that comes only once the others are done."""
        members = self._job.members
        others = [n for member in members for n in member.nodes.values() if n.key not in self.hops]
        for node in others:
            if node.runs_users_code or not node.frames:
                # A feeder runs the user's code only to pickle an item, so it is no heartbeat.
                edge = edges.edge(node, frozenset() if node.runs("feeder") else WEAK)
                if edge.kind in ("works", "computes"):
                    return Hop(node, edge, is_bystander=True)
        # A library's thread may count for ever, but it seldom computes in vain. It may be pickling
        # a large task, for example. A thread that runs no Python is told as its process.
        busy = [node for node in others if progress.computes(node) and not node.runs("spins")]
        busy += (m.main for m in members if any(map(m.activity.computes, m.native_threads)))
        return Hop(busy[0], Edge("computes"), is_bystander=True) if busy else None

    def _ending(self, hop: Hop) -> Chain | None:
        node, edge, path = hop.node, hop.edge, hop.path
        if edge.kind in ("works", "computes"):
            is_idle_chatter = hop.is_bystander and (
                (edge.kind == "computes" and not node.runs_users_code and node.frames)
                or not node.member.in_job
            )
            return None if is_idle_chatter else Chain(path, _of_a_runner(path))
        if hop.is_bystander:
            return None
        if edge.kind == "halted":
            return Chain(path, "starved")
        if any(target in self.hops for target in edge.targets):
            # A cycle of sure waits is an answer, whatever other threads do.
            chain = self._cycle(hop) if len(edge.targets) == 1 and edge.sure else None
            return chain if chain and chain.verdict == "deadlocked" else None
        lost = edge.kind == "fork" and (node.uses("loses threads") or _is_final(node))
        # That a server or another job is dead does not show that our wait has no end.
        if (lost or node.member.is_deadlocked) and all(h.node.member.in_job for h in path):
            return Chain(path, "deadlocked")
        return Chain(
            path, "unknown" if self._is_in_doubt(hop) and node.member.in_job else "waiting"
        )

    def _cycle(self, start: Hop) -> Chain:
        hops = list(start.path)
        while following := [self.hops[t] for t in hops[-1].edge.targets if t in self.hops]:
            # Of several that may hold a lock, one who has led here is the least likely.
            if hops[-1].edge.kind == "lock":
                following = [hop for hop in following if hop not in hops] or following
            if closing := [hops.index(hop) for hop in following if hop in hops]:
                proven = self._is_dead(hops[max(closing)])
                return Chain(tuple(hops), "deadlocked" if proven else "waiting", max(closing))
            hops.append(following[0])
        return Chain(tuple(hops), "waiting")

    def _is_dead(self, first: Hop) -> bool:
        """Whether this thread and all that it waits for sleep for ever."""
        hops, seen = [first], {first.node.key}
        for hop in hops:
            node, edge = hop.node, hop.edge
            if node.member.is_deadlocked:
                continue
            # On a crowded machine, most of a look may go into its first reading.
            needed = min(self._job.snapshot.seconds / 2, PROOF_SECONDS)
            is_watched = node.member.activity.seconds >= needed
            if not (edge.targets and node.never_wakes and is_watched) or not all(
                target in self.hops for target in edge.targets
            ):
                return False
            # Another thread could yet read the pipe or serve the queue.
            exclusive = edge.sure and edge.kind in ("lock", "import", "thread", "future")
            locks_file = node.wait and node.wait.kind == "file lock"
            if not (exclusive or locks_file) and not _all_others_blocked(node):
                return False
            hops += [self.hops[key] for key in edge.targets if key not in seen]
            seen.update(edge.targets)
        return True


def wait_of(node: Node) -> Wait | None:
    return edges.descriptors_of(node) or node.wait


def _ignored(before: Hop | None, is_aside: bool) -> frozenset[Sign]:
    """The signs that are no progress in a thread that is reached in this way."""
    if before is None or before.edge.kind == "works":
        return before.ignored if before else frozenset()
    ignored = before.ignored | before.edge.ignores
    if is_aside:
        return ignored | WEAK
    # A poll may well have a task run in each turn.
    asks = before.edge.kind != "workers" and progress.is_in_vain(before.node)
    return ignored | {"tasks"} if asks else ignored


def _stirred_at(hop: Hop) -> float:
    # A supervisor reads /proc and logs, and a server keeps house.
    supervises = hop.edge.kind == "workers" and hop.node.calls("workers")
    if supervises or hop.edge.kind == "server" or hop.node.listens:
        return 0.0
    node, samples = hop.node, hop.node.member.process.samples
    # Timers that start one another may each take a step of the work.
    is_new = node.is_a_timer and all(node.strand.since > sample.time for sample in samples[:1])
    return max(progress.stirred_at(node), node.strand.since * is_new)


def _of_a_runner(path: tuple[Hop, ...]) -> Verdict:
    node, edge = path[-1].node, path[-1].edge
    if not node.member.in_job:  # The work of another job is no progress of this one.
        return "waiting"
    if len(path) > 1 and path[-2].edge.kind == "GIL":
        return "busy"
    if edge.kind == "works":
        return "working"
    return "starved" if progress.is_starved(node) else "busy"


def _is_final(node: Node) -> bool:
    """Whether a wait for a thread that was lost at a fork can end in no other way."""
    owned = node.awaited is not None and node.awaited.sure
    return node.never_wakes and (owned or _all_others_blocked(node))


def _all_others_blocked(node: Node) -> bool:
    return _not_blocked(node.member) in ([], [node])


@once
def _not_blocked(member: Member) -> list[Node]:
    def is_blocked(node: Node) -> bool:
        wait = node.wait
        return bool(wait and node.never_wakes and (wait.writing or wait.kind in _INNER_WAITS))

    return [thread for thread in member.threads if not is_blocked(thread)]


def _urgency(chain: Chain) -> int:
    """The lowest decides the job's fate."""
    end = chain.end
    if chain.verdict == "deadlocked" or end.edge.kind == "halted":
        # A process that is no worker may be parked on purpose, unless it alone is waited for.
        needed = any(hop.node.member.is_worker for hop in chain.hops) or all(
            hop.edge.sure and len(hop.edge.targets) == 1 for hop in chain.hops[:-1]
        )
        return (chain.verdict != "deadlocked") + (0 if needed else 5)
    if chain.verdict in ("working", "busy", "starved"):
        return 2 if chain.verdict == "working" else 3
    if chain.verdict == "unknown":
        return 4
    # These wait for work, and hold nobody up.
    awaited = end.node.awaited
    return (
        9
        if end.node.listens or (awaited and awaited.name == "get") or edges.is_heartbeat(end.node)
        else 8
    )


def _place(chain: Chain) -> Hashable:
    node, advance = chain.end.node, chain.end.edge.advance
    doing: Hashable
    if advance and advance.position:
        doing = advance.position.function
    elif chain.end.edge.kind in ("works", "computes"):  # Its line keeps changing.
        doing = node.where and node.where.function
    else:
        doing = node.where, node.wait and node.wait.kind
    return chain.verdict, chain.end.edge.kind, node.member.role, node.is_main, doing
