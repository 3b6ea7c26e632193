"""The edges of the wait graph: what one thread waits for, and who is at the other end."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from unstuck._core.frames import Frame, Stack
from unstuck._diagnose.rules import stock
from unstuck._diagnose.rules.activity import Wait
from unstuck._diagnose.rules.job import Job, Member
from unstuck._diagnose.rules.threads import Awaited, AwaitedKind, ThreadFacts
from unstuck._os.stacks import origin, users_frame

Thread = tuple[int, int]  # a pid, and a thread's ident or 0 for the main thread
Kind = (
    AwaitedKind
    | Literal[
        "works",
        "computes",
        "halted",  # stopped or frozen
        "workers",  # it waits for its children, or for the threads of a pool
        "system",  # the thread's `Wait` says the rest
        "input",  # from standard input or a terminal
        "debugger",
        "poll",
        "retry",
        "tasks",
        "fork",  # it waits for a thread that was not copied
        "collective",  # it waits for other ranks
        "unknown",
    ]
)
# These keep threads of their own, which a fork does not copy.
FORK_UNSAFE = ("fsspec", "grpc", "polars", "numba", "cv2", "omp", "tbb", "tokenizers")


@dataclass(frozen=True)
class Step:
    kind: Kind
    targets: tuple[Thread, ...] = ()  # none, if the chain ends here
    sure: bool = True  # False if a target may have nothing to do with the wait
    bystanders: tuple[Thread, ...] = ()  # these count only if they get somewhere


@dataclass(frozen=True)
class Node:
    member: Member
    stack: Stack | None  # None for a process that is not Python, or cannot be read

    @property
    def key(self) -> Thread:
        return self.member.pid, self.stack.ident if self.stack and not self.stack.main else 0

    @property
    def facts(self) -> ThreadFacts:
        finding = self.member.finding
        return finding.threads.get(self.stack.ident if self.stack else 0) or ThreadFacts()

    @property
    def wait(self) -> Wait | None:
        return self.facts.wait

    @property
    def wakeups(self) -> int | None:
        activity = self.member.finding.activity
        main = activity.threads[0] if activity.threads else 0
        return activity.wakeups.get(self.stack.thread or 0 if self.stack else main)

    @property
    def where(self) -> Frame | None:
        """The user's line, else a library's."""
        finding = self.member.finding
        if self.facts.tasks:
            return users_frame(self.facts.tasks[0].frames)
        if self.stack and finding.stack and self.stack.ident == finding.stack.ident:
            return finding.where  # This is the most frequent line of several dumps.
        return users_frame(self.stack.frames) if self.stack else None

    @property
    def runs_users_code(self) -> bool:
        return self.stack is not None and stock.runs_users_code(self.stack)

    @property
    def finished(self) -> bool:
        """Whether this is a main thread whose script or function has returned."""
        return self.stack is not None and stock.is_exiting(self.stack)

    @property
    def unsafe_library(self) -> str:
        """The library that the thread is in, if that is known to lose its threads at a fork."""
        frames = stock.below_user(self.stack).frames if self.stack else ()
        packages = (
            f.file.rpartition("-packages/")[2] for f in frames if origin(f.file) == "library"
        )
        places = [*(self.wait.libraries if self.wait else ()), *packages]
        return next((name for name in FORK_UNSAFE if any(_names(p, name) for p in places)), "")


def _names(place: str, library: str) -> bool:
    return place.removeprefix("lib").lstrip("_").startswith(_ALIASES.get(library, library))


_ALIASES: dict[str, str | tuple[str, ...]] = {
    "grpc": ("grpc", "cygrpc"),
    "numba": ("numba", "omppool", "tbbpool", "workqueue"),
    "cv2": ("cv2", "opencv"),
    "omp": ("omp.", "omp-", "gomp", "iomp"),
}


def node(job: Job, thread: Thread) -> Node | None:
    """None if the process was not watched."""
    pid, ident = thread
    if (member := job.member(pid)) is None:
        return None
    stacks = member.finding.stacks
    return Node(
        member, next((s for s in stacks if s.ident == ident), stacks[0] if stacks else None)
    )


def step(job: Job, at: Node, trusted: bool) -> Step:
    """Writing or going round a loop is progress only in a thread that is `trusted` to matter."""
    finding, facts = at.member.finding, at.facts
    if finding.activity.starvation in ("stopped", "frozen"):
        return Step("halted")
    weak = facts.advance in ("output", "rounds")
    if (facts.advance and (trusted or not weak)) or (not at.key[1] and finding.delivers):
        return Step("works")
    if facts.awaited and facts.awaited.kind == "GIL":
        return Step("GIL", _own(at, facts.awaited.threads))
    if _computes(at):
        return Step("computes")
    if at.stack and at.stack.runs("bdb.py") and at.wait and not at.wakeups:
        return Step("debugger")
    if at.wait and at.wait.kind == "file lock":
        return Step("system", _others(at, at.wait.peers))
    if facts.awaited and (found := _on_object(job, at, facts.awaited)):
        return found
    in_pool = at.stack and stock.waits_for_workers(at.stack)
    if in_pool and not (at.wait and at.wait.target.isdigit()):
        workers = (*_children(job, at), *_pool_threads(at))
        return Step("workers", workers) if workers else Step("system", bystanders=_user_threads(at))
    if _lost_its_threads(job, at):
        return Step("fork")
    if facts.awaited and facts.awaited.kind != "lock file":
        return Step(facts.awaited.kind, bystanders=_helpers(job, at, facts.awaited))
    return _on_system(job, at)


def _computes(at: Node) -> bool:
    activity, wait = at.member.finding.activity, at.wait
    if at.member.finding.verdict == "busy" and (wait is None or not activity.wakeups):
        return not at.facts.awaited
    if at.stack and activity.computes(at.stack.thread or 0):
        return True
    # A native call may leave its work to threads that run no Python.
    python = {stack.thread for stack in at.member.finding.stacks}
    native = any(activity.computes(thread) for thread in activity.threads if thread not in python)
    inside = at.stack is None or (wait and wait.kind == "lock" and not at.facts.awaited)
    return bool(inside and native)


def _on_object(job: Job, at: Node, awaited: Awaited) -> Step | None:
    threads = _own(at, awaited.threads)
    if awaited.sure:
        return Step(awaited.kind, threads) if threads else None
    if at.stack and stock.waits_for_workers(at.stack):
        return None
    nodes = (other for thread in threads if (other := node(job, thread)))
    if servers := tuple(other.key for other in nodes if _may_serve(other, awaited)):
        return Step(awaited.kind, servers, sure=False, bystanders=_helpers(job, at, awaited))
    return None


def _may_serve(other: Node, awaited: Awaited) -> bool:
    theirs, loop = other.facts.awaited, other.facts.loop
    fellow = (
        theirs and awaited.kind == "queue" and (theirs.kind, theirs.name) == ("queue", awaited.name)
    )
    heartbeat = loop and loop.idles and loop.endless and awaited.kind != "lock"
    return not (fellow or heartbeat or other.finished)


def _helpers(job: Job, at: Node, awaited: Awaited) -> tuple[Thread, ...]:
    """Whoever might serve the object in a way that cannot be seen."""
    if awaited.kind in ("lock", "import", "thread"):
        return ()
    finding = at.member.finding
    active = (
        stack.ident
        for stack in finding.stacks
        if finding.activity.computes(stack.thread or 0)
        or finding.threads.get(stack.ident, ThreadFacts()).advance in ("input", "tasks")
    )
    return (*_own(at, active), *_children(job, at))


def _lost_its_threads(job: Job, at: Node) -> bool:
    finding, wait, awaited = at.member.finding, at.wait, at.facts.awaited
    if not finding.activity.forked or wait is None or at.stack is None:
        return False
    if awaited and awaited.kind in ("import", "thread") and not at.finished:
        return True
    if at.unsafe_library and finding.verdict == "deadlocked":
        return True
    # A library that has started threads of its own in this process is not waiting for lost ones.
    feeders = sum(stock.feeds_a_queue(stack) for stack in finding.stacks)
    if len(finding.activity.threads) > 1 + feeders:
        return bool(awaited and awaited.kind == "lock" and awaited.sure)
    if at.unsafe_library:
        return wait.kind in ("lock", "sleep") or (wait.kind == "events" and bool(at.wakeups))
    if wait.kind != "lock" or (awaited and awaited.threads):
        return False
    if awaited is None or awaited.kind == "lock":
        return wait.timed is False
    parent = job.member(at.member.parent)
    return parent is not None and any(map(stock.may_be_a_service, parent.finding.stacks))


def _on_system(job: Job, at: Node) -> Step:
    wait, finding = at.wait, at.member.finding
    around = (*_user_threads(at), *_children(job, at))
    if wait is None:
        if at.stack is None and (children := _children(job, at)):
            return Step("workers", children, sure=False)
        return Step("unknown", bystanders=around)
    if wait.kind == "child":
        named = wait.target.isdigit() and int(wait.target)
        children = ((named, 0),) if named else _children(job, at)
        return Step("workers", children) if children else Step("system")
    if at.facts.tasks and wait.kind in ("events", "sleep"):
        return Step("tasks", bystanders=around)
    if not wait.writing and (wait.kind == "terminal" or wait.descriptor == 0):
        # Standard input is followed only along a pipeline within the job.
        inside = {member.pid for member in job.members} - set(job.ancestors(at.member))
        writers = _others(at, (pid for pid in wait.peers if pid in inside))
        return Step("system", writers) if writers else Step("input", bystanders=around)
    if wait.kind in ("pipe", "socket") and not wait.guessed:
        return _on_channel(job, at, wait)
    if wait.kind == "shared lock":
        holders = tuple(
            Node(member, stack).key
            for member in job.everyone
            for stack in member.finding.stacks
            if wait.inode in Node(member, stack).facts.semaphores
        )
        if holders := tuple(holder for holder in holders if holder != at.key):
            return Step("system", holders)
        if children := _children(job, at):
            return Step("workers", children, sure=False)
        return Step("system", bystanders=_kin(job, at))
    if wait.kind == "sleep":
        return _in_sleep(job, at, around)
    if wait.kind == "lock" and (blocked := tuple(_blocked_writers(at))):
        return Step("system", blocked, sure=False)  # A buffered file has a lock.
    if wait.kind == "lock" and wait.timed is False and finding.stacks:
        return Step("system", bystanders=_children(job, at))
    if at.stack is None and (children := _children(job, at)):
        return Step("workers", children, sure=False)  # This is a shell or a launcher.
    return Step("system", bystanders=around)


def _on_channel(job: Job, at: Node, wait: Wait) -> Step:
    targets: list[Thread] = []
    for pid in wait.peers:
        member = job.member(pid)
        if pid == at.member.pid:
            # A process keeps both ends of multiprocessing's pipes, whether it uses them or not.
            own = _user_threads(at) if len(wait.peers) == 1 else ()
            targets += (t for t in own if not _only_ticks(job, t) and not _on_an_object(job, t))
        elif member is None:
            targets.append((pid, 0))
        elif not (member.idle or member.role == "helper"):
            targets += _answering_threads(member, wait)
    return Step("system", tuple(targets), sure=len(targets) == 1)


def _answering_threads(member: Member, wait: Wait) -> list[Thread]:
    """A server's main thread usually only listens, and another has the connection."""
    nodes = [Node(member, stack) for stack in member.finding.stacks]
    if wait.kind == "socket" and wait.target and not wait.unowned:
        busy = (
            n for n in nodes if n.runs_users_code and not (n.wait and n.wait.kind == "listener")
        )
        handlers = [
            n.key
            for n in busy
            if not (n.facts.loop and n.facts.loop.endless and n.facts.loop.idles)
        ]
        return handlers or [(member.pid, 0)]
    # With several threads, the one that should read a child's pipe is the one that waits for it.
    waiting = [n.key for n in nodes if wait.writing and n.wait and n.wait.kind == "child"]
    return waiting or [(member.pid, 0)]


def _in_sleep(job: Job, at: Node, around: tuple[Thread, ...]) -> Step:
    loop = at.facts.loop
    failing = loop and (loop.retries or (at.facts.error and not loop.is_for))
    if loop and failing and not loop.watches_workers:
        return Step("retry", bystanders=around)
    polls = bool(at.wakeups) or bool(loop and loop.idles and not loop.endless)
    supervises = loop and (loop.watches_workers or (loop.endless and loop.idles))
    if not at.key[1] and (supervises or (polls and not at.runs_users_code)):
        threads = tuple(t for t in _user_threads(at) if not _only_ticks(job, t))
        if workers := (*_children(job, at), *threads):
            return Step("workers", workers, sure=False)
    return Step("poll" if polls else "system", bystanders=around)


def _only_ticks(job: Job, thread: Thread) -> bool:
    loop = (other := node(job, thread)) and other.facts.loop
    return bool(loop and loop.idles and loop.endless)


def _on_an_object(job: Job, thread: Thread) -> bool:
    return (other := node(job, thread)) is not None and other.facts.awaited is not None


def _own(at: Node, idents: Iterable[int]) -> tuple[Thread, ...]:
    stacks = {stack.ident: stack for stack in at.member.finding.stacks}
    return tuple(Node(at.member, stacks[ident]).key for ident in idents if ident in stacks)


def _others(at: Node, pids: Iterable[int]) -> tuple[Thread, ...]:
    return tuple((pid, 0) for pid in pids if pid != at.member.pid)


def _siblings(at: Node) -> Iterator[Node]:
    return (replace(at, stack=stack) for stack in at.member.finding.stacks if stack is not at.stack)


def _user_threads(at: Node) -> tuple[Thread, ...]:
    return tuple(o.key for o in _siblings(at) if o.runs_users_code and not o.finished)


def _pool_threads(at: Node) -> tuple[Thread, ...]:
    return tuple(o.key for o in _siblings(at) if o.stack and stock.runs_a_task(o.stack))


def _blocked_writers(at: Node) -> Iterator[Thread]:
    return (o.key for o in _siblings(at) if o.wait and o.wait.writing and not o.wakeups)


def _children(job: Job, at: Node) -> tuple[Thread, ...]:
    return tuple((child.pid, 0) for child in job.children(at.member) if not child.idle)


def _kin(job: Job, at: Node) -> tuple[Thread, ...]:
    """Any process of the job may release a semaphore."""
    return _others(at, (member.pid for member in job.members if member.role != "helper"))
