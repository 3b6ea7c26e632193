"""The one answer about a job: its verdict, whether it may be ended, and the chain behind both."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

from unstuck._core.frames import Frame
from unstuck._core.stalls import Fate
from unstuck._diagnose.judge import edges, loops, progress, ranks
from unstuck._diagnose.judge.dead_ends import DeadEnd, find_dead_end
from unstuck._diagnose.judge.edges import Edge
from unstuck._diagnose.judge.graph import Chain, Graph, Hop, Verdict
from unstuck._diagnose.judge.job import Job, Member
from unstuck._diagnose.judge.paces import Stage, together
from unstuck._diagnose.judge.position import JobPosition, position_of
from unstuck._diagnose.judge.ranks import RankWait
from unstuck._diagnose.snapshot import Rank, Snapshot

_PLAIN_STEPS = 5


@dataclass(frozen=True)
class Report:
    job: Job
    verdict: Verdict
    fate: Fate
    chain: Chain
    graph: Graph
    dead_end: DeadEnd | None = None
    ranks: tuple[Rank, ...] = ()  # with the verdicts on those that are in no collective
    of_ranks: dict[int, Report] = field(default_factory=dict)  # on each of those, by its number
    rank_wait: RankWait | None = None

    @property
    def pid(self) -> int:
        return self.job.root.pid

    @property
    def where(self) -> Frame | None:
        """The user's line in the process that was asked about."""
        return self.hop_in(self.job.root).node.where or self.job.root.main.where

    @property
    def subjects(self) -> tuple[Hop, ...]:
        """The threads that decide the verdict."""
        return self.chain.alike or (self.chain.end,)

    @cached_property
    def position(self) -> JobPosition | None:
        return position_of(self.graph, self.chain, self.of_a_loop)

    @property
    def of_a_loop(self) -> Stage | None:
        """The one count that shows that it works."""
        return combined(self.subjects) if self.verdict == "working" else None

    @property
    def unseen(self) -> list[int]:
        """The processes that it waits for, but that were not read."""
        graphs = (self.graph, *(own.graph for own in self.of_ranks.values()))
        return list(dict.fromkeys(pid for graph in graphs for pid in graph.unseen))

    @property
    def advanced_at(self) -> float:
        return 0.0 if self.dead_end else self.graph.advanced_at()

    @property
    def nap(self) -> float:
        """The seconds left of the sleep that the main thread is in."""
        wait = self.job.root.main.wait
        return wait.until - self.job.snapshot.time if wait and wait.until else 0.0

    @property
    def is_attended(self) -> bool:
        """Whether a person has stopped the job, is debugging it, or is asked for input."""
        root, wait = self.job.root, self.chain.end.node.wait
        asks = self.fate == "rests" and wait is not None and wait.kind == "terminal"
        return asks or root.is_halted or any(t.runs("debugger") for t in root.threads)

    @property
    def timers(self) -> list[float]:
        """The seconds until each thread that has slept through the look wakes by itself."""
        threads = (t for member in self.job.members for t in member.threads if t.wakeups == 0)
        awaited = [hop.node for hop in self.chain.hops[1:]]  # such as a Timer, or `sleep`
        waits = (
            t.wait
            for t in threads
            if t.wait and (t.runs_users_code or t.is_a_timer or t in awaited)
        )
        now = self.job.snapshot.time
        return [
            wait.until - now if wait.until else wait.timeout or 0.0
            for wait in waits
            if wait.kind in ("sleep", "lock", "shared lock") and (wait.until or wait.timeout)
        ]

    def is_plain(self, seconds: float) -> bool:
        """Whether it so plainly advances that so many more seconds would change nothing."""
        if self.verdict != "working" or self.rank_wait:
            return False
        # One worker's deadlock decides the verdict, and its proof takes a full look.
        waits = (m.main.wait for m in self.job.members if m.is_worker and not m.is_idle)
        if any(wait and wait.kind == "lock" and not wait.timed for wait in waits):
            return False
        position, steps = self.position, sum(_steps(hop, seconds) for hop in self.subjects)
        if position is None or all(stage.left is None for stage in position.stages):
            return steps >= _PLAIN_STEPS
        if (top := position.top) and top.left is not None:
            steps = max(steps, int(top.rate * self.job.snapshot.seconds))
        return position.timed is not None and steps >= _PLAIN_STEPS

    def hop_in(self, member: Member) -> Hop:
        """The thread that says most about a process."""
        hop = self._runners.get(member.pid) or self.graph.hops.get(member.main.key)
        return hop or Hop(member.main, edges.edge(member.main))

    @cached_property
    def _runners(self) -> dict[int, Hop]:
        running = (hop for hop in self.subjects[::-1] if hop.edge.kind in ("works", "computes"))
        return {hop.node.member.pid: hop for hop in running}


def judge(snapshot: Snapshot) -> Report:
    return _judge(Job(snapshot))


def _judge(job: Job) -> Report:
    graph = Graph(job.root.main)
    of_ranks = {}
    for rank in job.snapshot.ranks:
        if rank.pid in job.everyone and not (rank.call and rank.call.certainty == "sure"):
            own_report = _judge(job.of_rank(rank.pid))
            # Unfinished work, such as an early irecv, does not hold up a rank that advances.
            if not rank.call or own_report.verdict == "working":
                of_ranks[rank.number] = own_report
    judged = tuple(_with_verdict(rank, of_ranks.get(rank.number)) for rank in job.snapshot.ranks)
    chain = graph.chain()
    if chain.verdict != "deadlocked" and chain.end.edge.kind != "halted":
        chain = _to_a_halted_worker(job) or chain
    report = Report(job, chain.verdict, _fate(chain), chain, graph, None, judged, of_ranks)
    if (wait := ranks.judge(judged)) and (waiter := job.node((wait.waiting[0].pid, 0))):
        # The collective is one more edge, and the chain goes on in the rank that is late.
        verdict = cast(Verdict, wait.verdict)
        chain = Chain((Hop(waiter, Edge("collective")),), verdict)
        if own := next((of_ranks[r.number] for r in wait.late[:1] if r.number in of_ranks), None):
            cycle = None if own.chain.cycle is None else own.chain.cycle + 1
            chain = replace(own.chain, hops=(*chain.hops, *own.chain.hops), cycle=cycle)
        fate = "advances" if verdict == "working" else wait.fate
        return replace(report, verdict=verdict, fate=fate, chain=chain, rank_wait=wait)
    if chain.verdict == "unknown" and job.root.main.runs("rendezvous"):
        return replace(report, verdict="waiting")  # The other machine may yet come.
    if not job.root.is_halted and (dead_end := find_dead_end(job)):
        is_dead = dead_end.owner.main.never_wakes and dead_end.kind != "respawning"
        verdict = (
            "busy" if dead_end.kind == "respawning" else "deadlocked" if is_dead else "waiting"
        )
        fate = "dead" if is_dead else "open" if verdict == "busy" else "stuck"
        # It is no dead end of the job's while others get on, unless a worker has to deliver.
        if (
            dead_end.owner is job.root
            or dead_end.owner.main.key in graph.hops
            or chain.verdict != "working"
        ):
            return replace(report, verdict=verdict, fate=fate, dead_end=dead_end)
    return report


def _steps(hop: Hop, seconds: float) -> int:
    """Those seen of the thread's quickest count that will not start over within `seconds`."""
    rounds = len(loops.goes_round(hop.node))

    def lasts(stage: Stage | None) -> bool:
        # An endless loop around the one that moves shows only when that one starts over.
        return (not rounds or stage.seconds_left.low > seconds) if stage else rounds <= 1

    own = (a for a in progress.advances(hop.node) if a.sign not in hop.ignored)
    return max((a.steps for a in own if lasts(a.position)), default=0)


def _with_verdict(rank: Rank, own: Report | None) -> Rank:
    if own is None:
        return rank
    # How long a worker needs for its task says little about the rank's loop.
    is_own = all(hop.node.member.pid == rank.pid for hop in own.subjects)
    loop = own.of_a_loop
    left = tuple(loop.seconds_left) if loop and loop.has_a_time and is_own else None
    verdict = "unknown" if (own.verdict, own.fate) == ("waiting", "open") else own.verdict
    return replace(rank, call=None, queued=(), verdict=verdict, seconds_left=left)


def _to_a_halted_worker(job: Job) -> Chain | None:
    """A halted worker holds a task, so the job cannot end however well the others do."""
    workers = (
        m for m in job.root.descendants() if m.is_worker and not (m.is_idle or m.activity.busy)
    )
    halted: list[Chain] = []
    # Each search may cover the whole job, so of workers in the same open wait one stands for all.
    open_waits: set[Hashable] = set()
    for worker in workers:
        edge = edges.edge(worker.main)
        wait = edge.kind, edge.targets, edge.sure, worker.main.never_wakes, worker.is_deadlocked
        if wait in open_waits:
            continue
        chain = Graph(worker.main, with_bystanders=False).best_chain()
        if chain.verdict == "deadlocked" or chain.end.edge.kind == "halted":
            halted.append(chain)
        elif edge.targets:
            open_waits.add(wait)
    if not halted:
        return None
    alike = (c.end for c in halted if c.end.edge.kind == halted[0].end.edge.kind)
    return replace(halted[0], alike=tuple(alike))


def _fate(chain: Chain) -> Fate:
    """The table of verdicts. The first row that fits decides."""
    end = chain.end
    if chain.verdict in ("working", "deadlocked"):
        return "advances" if chain.verdict == "working" else "dead"
    if chain.verdict in ("busy", "starved"):
        # Where stacks cannot be read, as on macOS without root, every healthy job looks like this.
        is_hidden = end.node.member.process.obstacle == "refused" and end.node.member.activity.busy
        return "rests" if is_hidden else "open"
    if _rests(chain):
        return "rests"
    loop = progress.standing(end.node).loop if end.edge.kind in ("poll", "retry") else None
    # A loop that counts its tries towards a limit will end by itself.
    has_limit = loop and (
        loop.is_for or any(t.counts_turns for t in loops.tallies_of(end.node, loop))
    )
    return "open" if chain.doubt or has_limit else "stuck"


def _rests(chain: Chain) -> bool:
    """Whether it waits on purpose: for a person, for a client, or for a time that will come."""
    *way, end = chain.hops
    node, wait, kind = end.node, end.node.wait, end.edge.kind
    if kind in ("idle kernel", "prompt"):
        return not way
    if chain.cycle is not None or wait is None:
        return False
    if any(hop.edge.kind not in ("workers", "thread", "event", "tasks") for hop in way):
        return False
    if wait.kind == "terminal":
        return not wait.writing and not any(hop.node.calls("shell escape") for hop in way)
    if node.listens:
        return not node.member.is_worker
    if any(hop.node.has_finished for hop in chain.hops):
        return False
    task_wait = node.task_wait
    keeps_alive = (
        edges.is_heartbeat(node)
        or kind == "event"
        or wait.kind == "signal"
        or (kind == "task" and not (task_wait and task_wait.fix))
    )
    if keeps_alive:  # A main thread does so if it leaves the work to a server's thread.
        return any(other.listens for other in node.member.threads)
    standing = progress.standing(node)
    has_slept_on = kind == "poll" and standing.loop is not None and not standing.loop.has_woken
    sleeps = kind == "clock" or has_slept_on or (kind == "system" and standing.kind == "sleep")
    # An event loop's main task is the main thread's own work.
    others = (hop for hop in way if hop.edge.kind != "tasks")
    return sleeps and not any(hop.node.runs_users_code for hop in others)


def combined(hops: Iterable[Hop]) -> Stage | None:
    """The slowest of their loops, summed over the threads that are in it."""
    stages = [stage for hop in hops if hop.edge.advance and (stage := hop.edge.advance.position)]
    if (top := max(stages, key=lambda stage: stage.seconds_left.low, default=None)) is None:
        return None
    alike = (s for s in stages if (s.function, s.left is None) == (top.function, top.left is None))
    return together(top, list(alike))
