"""The edges of the wait graph: what one thread waits for, and who is at the other end."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from unstuck._diagnose import known
from unstuck._diagnose.judge import forks, progress
from unstuck._diagnose.judge.job import Job, Key, Member, Node, once
from unstuck._diagnose.judge.progress import Advance, Sign
from unstuck._diagnose.snapshot import Awaited, AwaitedKind, Wait
from unstuck._os.stacks import origin

Kind = (
    AwaitedKind
    | Literal[
        "works",
        "computes",
        "halted",  # stopped or frozen
        "workers",  # It waits for its children, or for the threads of a pool.
        "system",  # The thread's `Wait` says the rest.
        "input",  # from standard input or a terminal
        "debugger",
        "prompt",  # A notebook's cell waits for what its user types.
        "idle kernel",
        "poll",
        "retry",
        "clock",  # It sleeps in a loop that only the time ends.
        "unsure",  # It goes round a loop that may or may not get anywhere.
        "task",  # It is a parked asyncio task.
        "connection pool",
        "server",  # It is no Python, and has the other end of a socket.
        "elsewhere",  # The work that it waits for cannot be seen from here.
        "fork",  # It waits for a thread that was not copied.
        "collective",  # It waits for other ranks.
        "unknown",
    ]
)
# A heartbeat shows all of these too.
WEAK: frozenset[Sign] = frozenset(("beats", "items", "input", "output", "pages", "children"))


@dataclass(frozen=True)
class Edge:
    kind: Kind
    targets: tuple[Key, ...] = ()  # none, if the chain ends here
    sure: bool = True  # False if a target may have nothing to do with the wait
    # These count only if they get somewhere. Edges share one tuple, so it may name this thread.
    bystanders: tuple[Key, ...] = ()
    ignores: frozenset[Sign] = frozenset()  # the signs in its targets that are no progress for it
    advance: Advance | None = None


def edge(at: Node, ignored: frozenset[Sign] = frozenset(), serves: bool = False) -> Edge:
    """What a thread waits for, or does. `serves` is for one that was reached through a socket."""
    return _edge(at, ignored, serves)  # With the defaults filled in, all callers share one answer.


@once
def _edge(at: Node, ignored: frozenset[Sign], serves: bool) -> Edge:
    if at.member.is_halted:
        return Edge("halted")
    if at.is_an_idle_kernel or at.calls("prompt"):
        return Edge("idle kernel" if at.is_an_idle_kernel else "prompt")
    if serves and not at.frames:
        return Edge("computes" if progress.computes(at) else "server")
    signs = (a for a in progress.advances(at) if a.sign not in ignored)
    if advance := next((a for a in signs if progress.is_current(at, a)), None):
        # Its workers' tasks give no position, but their own loops may.
        is_vague = advance.sign == "tasks" and not advance.position and at.calls("workers")
        below = _on_workers(at) if is_vague else None
        return Edge("works", advance=advance, bystanders=below.targets if below else ())
    wait, awaited = at.wait, at.awaited
    if awaited and awaited.kind == "GIL":
        return Edge("GIL", _behind(at, awaited.strands))
    if progress.computes(at):
        tasks = awaited.strands if awaited and awaited.kind == "tasks" else ()
        # One that polls its workers may use enough CPU time to look busy itself.
        workers = _children(at.member) if at.calls("workers") else ()
        return Edge("computes", bystanders=(*_behind(at, tasks), *workers))
    if at.runs("debugger") and wait and not at.wakeups:
        return Edge("debugger")
    if wait and wait.kind == "file lock":
        return Edge("system", _processes(at, wait.peers))
    if at.calls("connection pool"):
        return Edge("connection pool", bystanders=_around(at))
    if at.uses("elsewhere"):
        return Edge("elsewhere", bystanders=_children(at.member))
    if awaited and awaited.kind == "tasks" and not at.calls("callback"):
        return _on_tasks(at, awaited)
    awaited = None if awaited and awaited.kind == "tasks" else awaited
    if awaited and awaited.sure and (holders := _behind(at, awaited.strands)):
        return Edge(awaited.kind, holders)
    if at.is_task:
        return _of_a_task(at)
    # A future that no thread of a pool has is set by a child, or else by whoever made it.
    is_plain = awaited and awaited.kind == "future" and not (awaited.sure or _children(at.member))
    is_for_one = is_plain or (wait and wait.target.isdigit())
    if at.calls("workers") and not is_for_one and (found := _on_workers(at)):
        return found
    if progress.pauses(at) and wait:
        return _in_a_pause(at)
    if awaited:
        return _on_object(at, awaited)
    return Edge("fork") if forks.waits_for_lost_thread(at) else _on_system(at)


def _on_workers(at: Node) -> Edge | None:
    children = _children(at.member)
    members = at.member.children()
    if any(child.is_worker for child in members) and not at.calls("program", "proxy call"):
        others = {child.main.key for child in members if not _may_be_a_worker(child)}
        children = tuple(child for child in children if child not in others)
    if workers := (*children, *_pool_threads(at)):
        return Edge("workers", workers)
    if not at.member.child_pids():
        return None
    return Edge("system", bystanders=_around(at))


def _may_be_a_worker(child: Member) -> bool:
    """A pool's other children, such as a metrics agent, are not what it waits for."""
    if not child.main.frames:
        return child.process.obstacle != "not python"
    return child.is_worker or bool(child.main.runs("starting", "started") or child.descendants())


def _on_tasks(at: Node, awaited: Awaited) -> Edge:
    tasks = _behind(at, awaited.strands)
    if at.is_task and at.calls("server"):  # Those that only sleep are its housekeeping.
        tasks = _keys(
            n
            for key in tasks
            if (n := at.job.node(key)) and not progress.pauses(n) and n.runs_users_code
        )
        return Edge("tasks", tasks, sure=False) if tasks else Edge("system")
    # Any of the tasks that were not read may have been resumed, if the event loop has run at all.
    host = at.member.node(at.strand.host or at.strand.id)
    if len(tasks) < len(awaited.strands) and host and host.wakeups != 0:
        return Edge("unknown", bystanders=tasks)
    return Edge("tasks", tasks) if tasks else Edge("task")


def _of_a_task(at: Node) -> Edge:
    if progress.pauses(at):
        return _in_a_pause(at)
    if at.calls("task child") and (children := _children(at.member)):
        return Edge("workers", children)
    # `to_thread` and `run_in_executor` park a task on a plain future.
    if at.calls("task thread") or not (at.called or at.strand.is_on_own_future):
        pooled = ((m.pid, 0) for m in at.member.children() if m.is_worker and not m.is_idle)
        if workers := (*_pool_threads(at), *pooled):
            return Edge("workers", workers, sure=False)
    wait = descriptors_of(at)
    if wait and not at.calls("task wait"):
        return replace(_on_channel(at, wait), sure=False)
    # A library such as anyio hands the user's coroutine to another task, and awaits a future.
    parked = (n for n in _fellows(at) if n.is_task and n.runs_users_code and not progress.pauses(n))
    if not at.runs_users_code and at.strand.is_on_own_future and (tasks := _keys(parked)):
        host = at.member.node(at.strand.host or 0)
        if host and host.awaited and at.strand.id in host.awaited.strands:
            return Edge("tasks", tasks, sure=False, bystanders=_around(at))
    return Edge("task", bystanders=_around(at))


def descriptors_of(task: Node) -> Wait | None:
    """The socket or pipe that a task's event loop waits on, which is likely what the task does."""
    host = task.member.node(task.strand.host) if task.strand.host is not None else None
    is_channel = host and host.wait and host.wait.kind in ("socket", "pipe")
    return host.wait if host and is_channel and task.called else None


def _in_a_pause(at: Node) -> Edge:
    standing = progress.standing(at)
    loop = standing.loop
    kind: Kind = "system" if standing.kind in ("sleep", "blocked") else standing.kind
    # A loop that only keeps the program alive, or a library's, stands for those that do the work.
    keeps_alive = kind == "poll" and loop is not None and loop.endless
    supervises = (
        (loop and loop.watches) or keeps_alive or (kind != "system" and not at.runs_users_code)
    )
    if supervises and (at.is_main or (loop and loop.watches)) and not progress.naps(at.member):
        own = (o for o in _fellows(at) if o.runs_users_code and not (is_heartbeat(o) or o.listens))
        if workers := (*_children(at.member), *_keys(own), *_pool_threads(at)):
            return Edge("workers", tuple(dict.fromkeys(workers)), sure=False)
    return Edge(kind, bystanders=_around(at))


def is_heartbeat(node: Node) -> bool:
    """Whether it only logs and sleeps for ever."""
    standing = progress.standing(node)
    return standing.kind == "poll" and standing.loop is not None and standing.loop.endless


def _on_object(at: Node, awaited: Awaited) -> Edge:
    """No holder is known for sure, so go by who refers to the object."""
    behind = filter(None, map(at.member.node, awaited.strands))
    servers = _keys(other for other in behind if _may_serve(other, at, awaited))
    if not servers and forks.waits_for_lost_thread(at):
        return Edge("fork")
    if awaited.kind in ("lock", "import", "thread"):
        return Edge(awaited.kind, servers, False, _behind(at, awaited.users))
    # A library such as dask waits in its own way for the tasks that it has given to a pool.
    if not servers and at.is_in_a_library and (busy := _pool_threads(at)):
        return Edge("workers", busy, sure=False)
    # A consumer that puts its item back keeps items passing, and none gets done.
    ignores: frozenset[Sign] = frozenset(["items"] if awaited.name == "join" else [])
    # A thread or a child may also serve it in a way that cannot be seen.
    return Edge(awaited.kind, servers, False, () if servers else _around(at), ignores)


def _may_serve(other: Node, at: Node, awaited: Awaited) -> bool:
    if awaited.kind == "lock":
        return not other.has_finished
    theirs = other.awaited or Awaited("GIL")
    # A semaphore is released by those who take it, not by the one who waits for them.
    only_joins = other.is_main and (
        theirs.kind == "thread" or (other.awaited and awaited.name == "Semaphore")
    )
    # Consumers that wait for more have nothing left to do for `join`.
    idle = (awaited.name, theirs.name) == ("join", "get") and not other.wakeups
    fellow = (theirs.kind, theirs.name) == (awaited.kind, awaited.name) and (
        awaited.kind in ("queue", "future") or other.where == at.where
    )
    return not (only_joins or idle or fellow or other.has_finished or is_heartbeat(other))


def _on_system(at: Node) -> Edge:
    wait, children = at.wait, _children(at.member)
    is_launcher = not at.frames and bool(children)  # It may be a shell, for example.
    if progress.naps(at.member):
        return Edge("unsure", bystanders=children)
    if wait is None:
        return (
            Edge("workers", children, False)
            if is_launcher
            else Edge("unknown", (), True, _around(at))
        )
    if wait.kind == "child":
        children = ((int(wait.target), 0),) if wait.target.isdigit() else children
        return Edge("workers", children) if children else Edge("system")
    if not wait.writing and (
        wait.kind == "terminal" or (wait.descriptor == 0 and wait.kind != "events")
    ):
        # Standard input is followed only along a pipeline within the job.
        inside = {member.pid for member in at.job.members} - set(at.member.ancestors())
        writers = _processes(at, (pid for pid in wait.peers if pid in inside))
        return Edge("system", writers) if writers else Edge("input", bystanders=_around(at))
    if progress.standing(at).kind == "unsure":
        return Edge("unsure", bystanders=_around(at))
    if wait.kind in ("pipe", "socket") and not wait.guessed:
        return _on_channel(at, wait)
    if wait.kind == "shared lock":
        return _on_semaphore(at, wait)
    if wait.kind == "lock" and at.frames:
        # A buffered file has a lock, which a thread keeps while its write blocks.
        writers = _blocked_writers(at.member)
        return Edge("system", writers, False, children if wait.timed is False else _around(at))
    if wait.kind in ("file", "disk"):
        return Edge("system")
    return (
        Edge("workers", children, False) if is_launcher else Edge("system", (), True, _around(at))
    )


def _on_channel(at: Node, wait: Wait) -> Edge:
    # A process that takes its orders from above waits for those that carry them out.
    takes_orders = not wait.writing and set(wait.peers) & set(at.member.ancestors())
    if takes_orders and (workers := (*_children(at.member), *_pool_threads(at))):
        return Edge("workers", workers, sure=False)
    targets: list[Key] = []
    for pid in wait.peers:
        member = at.job.everyone.get(pid)
        if member is None:
            targets.append((pid, 0))
        elif pid != at.member.pid:
            is_no_help = member.is_idle or member.role == "helper" or _reads_alike(at, member.main)
            targets += () if is_no_help else _answerers(member, wait)
        elif wait.target[:1].isdigit():  # It is its own server.
            targets += (thread for thread in _answerers(member, wait) if thread != at.key)
        elif len(wait.peers) == 1:  # It keeps both ends of multiprocessing's pipes in any case.
            own = (o for o in at.siblings() if o.runs_users_code and not o.has_finished)
            targets += _keys(o for o in own if not (_beats(o) or o.awaited))
    collects = targets and not (wait.writing or wait.target[:1].isdigit())
    is_own = collects and set(at.member.child_pids()).issuperset(key[0] for key in targets)
    # What a server does besides is no answer to us.
    ignores = WEAK - {"beats"} if is_served(wait) else frozenset[Sign]()
    # If no other process will answer by itself, then any thread of this one may bring the answer.
    is_up_to_us = wait.peers and all(pid == at.member.pid for pid, _ in targets)
    others = _may_answer(at.member, at.strand.host) if is_up_to_us else ()
    kind: Kind = "workers" if is_own else "system"
    return Edge(kind, tuple(targets), len(targets) == 1, others, ignores)


def _beats(node: Node) -> bool:
    """Whether it only logs and sleeps, even if not for ever."""
    return is_heartbeat(node) or any(a.sign == "beats" for a in progress.advances(node))


@once
def _may_answer(member: Member, host: int | None) -> tuple[Key, ...]:
    nodes = ((key, member.job.node(key)) for key in _may_work(member, host))
    return tuple(key for key, node in nodes if not (node and _beats(node)))


def is_served(wait: Wait | None) -> bool:
    """Whether the wait is on a connection to some address."""
    return wait is not None and wait.kind == "socket" and bool(wait.target)


def _reads_alike(at: Node, other: Node) -> bool:
    """Whether both wait on one line for a queue's next item, so that neither will send it."""
    return other.where == at.where and all(n.calls("shared queue") for n in (at, other))


def _answerers(member: Member, wait: Wait) -> tuple[Key, ...]:
    """The threads of the process that should act on its end."""
    threads = member.threads
    if is_served(wait) and not wait.unowned:
        # A server's main thread usually only listens, and another has the connection.
        handlers = (n for n in threads if n.runs("request") and n.runs_users_code)
        others = (n for n in threads if n.runs_users_code and not (n.listens or is_heartbeat(n)))
        found = _keys(handlers) or _keys(others)
    else:
        # The thread that should read a child's output is the one that waits for the child.
        own = (n for n in threads if not n.runs("child watcher"))
        found = _keys(n for n in own if wait.writing and n.wait and n.wait.kind == "child")
    return found or ((member.pid, 0),)


def _on_semaphore(at: Node, wait: Wait) -> Edge:
    if holders := tuple(key for key in _holders(at.job, wait.inode) if key != at.key):
        return Edge("system", holders)
    if children := _children(at.member):
        return Edge("workers", children, sure=False)
    # Any process of the job may release it.
    others = _mains(at.job)
    return Edge("system", bystanders=(*others, *_around(at)) if at.member.threads[1:] else others)


@once
def _holders(job: Job, inode: int) -> tuple[Key, ...]:
    nodes = (node for member in job.everyone.values() for node in member.threads)
    return _keys(node for node in nodes if inode in node.strand.semaphores)


@once
def _mains(job: Job) -> tuple[Key, ...]:
    return _keys(member.main for member in job.members if member.role != "helper")


@once
def _blocked_writers(member: Member) -> tuple[Key, ...]:
    return _keys(o for o in member.threads if o.wait and o.wait.writing and not o.wakeups)


def _keys(nodes: Iterable[Node]) -> tuple[Key, ...]:
    return tuple(node.key for node in nodes)


def _behind(at: Node, strands: Iterable[int]) -> tuple[Key, ...]:
    return _keys(filter(None, map(at.member.node, strands)))


def _fellows(at: Node) -> list[Node]:
    return [node for node in _beside(at.member, at.strand.host) if node is not at]


def _beside(member: Member, host: int | None) -> list[Node]:
    """The tasks of that thread's event loop, and the process's other threads."""
    nodes = (node for node in member.nodes.values() if not node.has_finished)
    return [n for n in nodes if (n.strand.host == host if n.is_task else n.strand.id != host)]


def _around(at: Node) -> tuple[Key, ...]:
    """Whoever else may be doing the work."""
    return _may_work(at.member, at.strand.host)


@once
def _may_work(member: Member, host: int | None) -> tuple[Key, ...]:
    fellows = (n for n in _beside(member, host) if not n.runs("housekeeping"))
    theirs = (n for n in fellows if n.runs_users_code or "unstuck" not in n.origins)
    return (*_keys(theirs), *_children(member))


def _pool_threads(at: Node) -> tuple[Key, ...]:
    """The threads of a pool that are in the code that it was given."""
    return tuple(key for key in _in_tasks(at.member) if key != at.key)


@once
def _in_tasks(member: Member) -> tuple[Key, ...]:
    def is_in_a_task(thread: Node) -> bool:
        given = (f for f in thread.frames if not known.plays(f, "workers", "connection"))
        has_left_the_pool = any(origin(frame.file) in ("user", "library") for frame in given)
        is_its = thread.runs("work loop", "pool service") and has_left_the_pool
        return bool(is_its or thread.runs("pool task"))

    return _keys(filter(is_in_a_task, member.threads[1:]))


def _processes(at: Node, pids: Iterable[int]) -> tuple[Key, ...]:
    return tuple((pid, 0) for pid in pids if pid != at.member.pid)


@once
def _children(member: Member) -> tuple[Key, ...]:
    idle = {
        child.pid
        for child in member.children()
        if child.is_idle and not progress.is_working(child.main)
    }
    return tuple((pid, 0) for pid in member.child_pids() if pid not in idle)
