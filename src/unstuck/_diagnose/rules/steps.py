"""The edges of the wait graph: what one thread waits for, and who is at the other end."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from unstuck._diagnose.rules import forks, stock
from unstuck._diagnose.rules.activity import Wait
from unstuck._diagnose.rules.job import Job, Member
from unstuck._diagnose.rules.nodes import Node, Thread, node
from unstuck._diagnose.rules.threads import Awaited, AwaitedKind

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


@dataclass(frozen=True)
class Step:
    kind: Kind
    targets: tuple[Thread, ...] = ()  # none, if the chain ends here
    sure: bool = True  # False if a target may have nothing to do with the wait
    bystanders: tuple[Thread, ...] = ()  # these count only if they get somewhere


def step(job: Job, at: Node, trusted: bool) -> Step:
    """Writing or going round a loop is progress only in a thread that is `trusted` to matter."""
    finding, facts, wait = at.member.finding, at.facts, at.wait
    if finding.activity.starvation in ("stopped", "frozen"):
        return Step("halted")
    weak = facts.advance in ("output", "rounds") or at.ticks
    if (facts.advance and (trusted or not weak)) or (not at.key[1] and finding.delivers):
        return Step("works")
    if facts.awaited and facts.awaited.kind == "GIL":
        return Step("GIL", _keys(_behind(at, facts.awaited)))
    if _computes(at):
        return Step("computes")
    if at.stack and at.stack.runs("bdb.py") and wait and not at.wakeups:
        return Step("debugger")
    if wait and wait.kind == "file lock":
        return Step("system", _processes(at, wait.peers))
    if facts.awaited and facts.awaited.sure and (holders := _keys(_behind(at, facts.awaited))):
        return Step(facts.awaited.kind, holders)
    if at.stack and stock.waits_for_workers(at.stack) and not (wait and wait.target.isdigit()):
        return _on_workers(job, at)
    if facts.awaited and facts.awaited.kind != "lock file":
        return _on_object(job, at, facts.awaited)
    return Step("fork") if forks.waits_for_lost_thread(job, at) else _on_system(job, at)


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


def _on_workers(job: Job, at: Node) -> Step:
    if workers := (*_children(job, at), *_pool_threads(at)):
        return Step("workers", workers)
    if at.facts.awaited and at.facts.awaited.kind == "future" and not any(job.children(at.member)):
        return _on_object(job, at, at.facts.awaited)
    return Step("system", bystanders=_keys(_user_threads(at)))


def _on_object(job: Job, at: Node, awaited: Awaited) -> Step:
    """No holder is known for sure, so go by who refers to the object."""
    servers = _keys(other for other in _behind(at, awaited) if _may_serve(other, at, awaited))
    if not servers and forks.waits_for_lost_thread(job, at):
        return Step("fork")
    if awaited.kind in ("lock", "import", "thread"):
        return Step(awaited.kind, servers, sure=False)
    # A library such as dask waits in its own way for the tasks that it has given to a pool.
    if not servers and at.stack and stock.is_in_a_library(at.stack) and (busy := _pool_threads(at)):
        return Step("workers", busy, sure=False)
    # A thread or a child may also serve it in a way that cannot be seen.
    others = (o for o in at.siblings() if not (o.stack and o.stack.runs("logging/handlers.py")))
    active = (o for o in others if _computes(o) or o.facts.advance in ("input", "tasks"))
    return Step(awaited.kind, servers, False, (*_keys(active), *_children(job, at)))


def _may_serve(other: Node, at: Node, awaited: Awaited) -> bool:
    if awaited.kind == "lock":
        return not other.finished
    theirs = other.facts.awaited or Awaited("GIL")
    only_joins = theirs.kind == "thread" and not other.key[1]
    # Consumers that wait for more have nothing left to do for `join`.
    idle = (awaited.name, theirs.name) == ("join", "get")
    fellow = (theirs.kind, theirs.name) == (awaited.kind, awaited.name) and (
        awaited.kind == "queue" or other.where == at.where
    )
    return not (only_joins or idle or fellow or other.finished or other.ticks)


def _on_system(job: Job, at: Node) -> Step:
    wait, children = at.wait, _children(job, at)
    around = (*_keys(_user_threads(at)), *children)
    is_launcher = at.stack is None and bool(children)  # It may be a shell, for example.
    if wait is None:
        return (
            Step("workers", children, False) if is_launcher else Step("unknown", (), True, around)
        )
    if wait.kind == "child":
        children = ((int(wait.target), 0),) if wait.target.isdigit() else children
        return Step("workers", children) if children else Step("system")
    if at.facts.tasks and (step := _in_event_loop(job, at, wait, around)):
        return step
    if not wait.writing and (wait.kind == "terminal" or wait.descriptor == 0):
        # Standard input is followed only along a pipeline within the job.
        inside = {member.pid for member in job.members} - set(job.ancestors(at.member))
        writers = _processes(at, (pid for pid in wait.peers if pid in inside))
        return Step("system", writers) if writers else Step("input", bystanders=around)
    if wait.kind in ("pipe", "socket") and not wait.guessed:
        return _on_channel(job, at, wait)
    if wait.kind == "shared lock":
        return _on_semaphore(job, at, wait)
    if wait.kind == "sleep":
        return _in_sleep(job, at, around)
    if wait.kind == "lock" and at.stack:
        # A buffered file has a lock, which a thread keeps while its write blocks.
        writers = _keys(o for o in at.siblings() if o.wait and o.wait.writing and not o.wakeups)
        return Step("system", writers, False, children if wait.timed is False else around)
    return Step("workers", children, False) if is_launcher else Step("system", (), True, around)


def _in_event_loop(job: Job, at: Node, wait: Wait, around: tuple[Thread, ...]) -> Step | None:
    """None if the descriptors that the loop waits on say more than its tasks."""
    tasks = at.facts.tasks
    if any(task.runs("asyncio/subprocess.py", "wait") for task in tasks) and _children(job, at):
        return Step("workers", _children(job, at))
    # `to_thread` and `run_in_executor` park a task on a plain future.
    plain = (t for t in tasks if t.is_at("asyncio/threads.py") or not stock.below_user(t).frames)
    if any(plain) and (workers := (*_pool_threads(at), *_pool_workers(job, at))):
        return Step("workers", workers, sure=False)
    answers = wait.kind == "listener" and not any(map(stock.is_idle_server, tasks))
    if answers and not job.has(at.member):
        return Step("tasks")
    if wait.kind not in ("events", "sleep"):
        return None
    if stock.all_sleep(tasks):
        return _in_sleep(job, at, around)
    return Step("tasks", bystanders=around)


def _on_channel(job: Job, at: Node, wait: Wait) -> Step:
    targets: list[Thread] = []
    for pid in wait.peers:
        member = job.member(pid)
        if member is None:
            targets.append((pid, 0))
        elif pid != at.member.pid:
            is_no_help = member.idle or member.role == "helper" or _reads_alike(job, at, pid)
            targets += () if is_no_help else _answerers(member, wait)
        elif wait.target[:1].isdigit():  # It is its own server.
            targets += (thread for thread in _answerers(member, wait) if thread != at.key)
        elif len(wait.peers) == 1:  # It keeps both ends of multiprocessing's pipes in any case.
            targets += _keys(o for o in _user_threads(at) if not (o.ticks or o.facts.awaited))
    children = {child.pid for child in job.children(at.member)}
    collects = targets and not (wait.writing or wait.target[:1].isdigit())
    kind: Kind = "workers" if collects and children.issuperset(t[0] for t in targets) else "system"
    return Step(kind, tuple(targets), sure=len(targets) == 1)


def _reads_alike(job: Job, at: Node, pid: int) -> bool:
    """Whether both wait on one line for a queue's next item, so that neither will send it."""
    other = node(job, (pid, 0))
    if other is None or other.where != at.where:
        return False
    return all(n.stack and n.stack.runs("multiprocessing/queues.py", "get") for n in (at, other))


def _answerers(member: Member, wait: Wait) -> tuple[Thread, ...]:
    """The threads of the process that should act on its end."""
    nodes = [Node(member, stack) for stack in member.finding.stacks]
    if wait.kind == "socket" and wait.target and not wait.unowned:
        # A server's main thread usually only listens, and another has the connection.
        found = _keys(n for n in nodes if n.stack and stock.handles_a_request(n.stack)) or _keys(
            n for n in nodes if n.runs_users_code and not (n.listens or n.ticks)
        )
    else:
        # The thread that should read a child's output is the one that waits for the child.
        own = (n for n in nodes if not (n.stack and n.stack.runs("asyncio/unix_events.py")))
        found = _keys(n for n in own if wait.writing and n.wait and n.wait.kind == "child")
    return found or ((member.pid, 0),)


def _on_semaphore(job: Job, at: Node, wait: Wait) -> Step:
    nodes = (Node(member, stack) for member in job.everyone for stack in member.finding.stacks)
    if holders := _keys(n for n in nodes if wait.inode in n.facts.semaphores and n.key != at.key):
        return Step("system", holders)
    if children := _children(job, at):
        return Step("workers", children, sure=False)
    # Any process of the job may release it.
    return Step(
        "system", bystanders=_processes(at, (m.pid for m in job.members if m.role != "helper"))
    )


def _in_sleep(job: Job, at: Node, around: tuple[Thread, ...]) -> Step:
    loop = at.facts.loop
    failing = at.facts.fails and (not loop.is_for if loop else at.wakeups)
    if (failing or (loop and loop.retries)) and not (loop and loop.watches_workers):
        return Step("retry", bystanders=around)
    polls = bool(at.wakeups) or bool(loop and loop.idles and not loop.endless)
    supervises = at.ticks or (loop and loop.watches_workers) or (polls and not at.runs_users_code)
    # A shell sleeps through a child, which is then no worker of its own.
    naps = {(child.pid, 0) for child in job.children(at.member) if child.command == "sleep"}
    children = (child for child in _children(job, at) if child not in naps)
    workers = (*children, *_keys(o for o in _user_threads(at) if not o.ticks))
    if supervises and workers and not at.key[1]:
        return Step("workers", workers, sure=False)
    return Step("poll" if polls else "system", bystanders=around)


def _keys(nodes: Iterable[Node]) -> tuple[Thread, ...]:
    return tuple(node.key for node in nodes)


def _behind(at: Node, awaited: Awaited) -> Iterator[Node]:
    return (n for n in (at, *at.siblings()) if n.stack and n.stack.ident in awaited.threads)


def _user_threads(at: Node) -> Iterator[Node]:
    return (other for other in at.siblings() if other.runs_users_code and not other.finished)


def _pool_threads(at: Node) -> tuple[Thread, ...]:
    return _keys(o for o in at.siblings() if o.stack and stock.runs_a_task(o.stack))


def _pool_workers(job: Job, at: Node) -> tuple[Thread, ...]:
    return tuple((m.pid, 0) for m in job.children(at.member) if m.is_worker and not m.idle)


def _processes(at: Node, pids: Iterable[int]) -> tuple[Thread, ...]:
    return tuple((pid, 0) for pid in pids if pid != at.member.pid)


def _children(job: Job, at: Node) -> tuple[Thread, ...]:
    return tuple((child.pid, 0) for child in job.children(at.member) if not child.idle)
