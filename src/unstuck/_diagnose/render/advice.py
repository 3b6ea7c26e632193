"""What to do about a chain of waits."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from unstuck._diagnose.render import findings, waits
from unstuck._diagnose.rules import forks, stock
from unstuck._diagnose.rules.activity import Wait
from unstuck._diagnose.rules.collectives import C10D
from unstuck._diagnose.rules.graph import Chain, Hop
from unstuck._diagnose.rules.job import Job
from unstuck._diagnose.rules.nodes import Node
from unstuck._os.stacks import origin

_AFTER_FORK = {
    "fsspec": "open the file system and its files in the worker, with skip_instance_cache=True",
    "gRPC": "make each worker's channel in that worker, with none open in the parent at the fork",
    "polars": "run no polars in the parent before it forks",
    "numba": "set NUMBA_THREADING_LAYER=workqueue, or run no parallel function before the fork",
    "OpenCV": "call cv2.setNumThreads(0) in the parent, before its first use of OpenCV",
    "OpenMP": "the parent used OpenMP before it forked: keep workers to one thread"
    " (OMP_NUM_THREADS=1, no set_num_threads above 1)",
    "TBB": "run no parallel code in the parent before it forks",
    "tokenizers": "set TOKENIZERS_PARALLELISM=false",
}
_BY_STEP = {
    "lock": "look for an acquire() whose release() an exception skipped; `with` is safer",
    "import": "look at what that module runs when it is imported",
    "event": "look for an error in the thread that should have answered, and wait with a timeout",
    "future": "look for an error in whatever should have set its result",
    "debugger": "remove the breakpoint, or run with PYTHONBREAKPOINT=0",
    "poll": "check that what it polls for can still happen, and give the loop a time limit",
    "retry": "fix what it keeps failing on, and limit its attempts",
    "tasks": "check the task that should wake it: it may have returned or raised without an end"
    " marker. asyncio.TaskGroup or wait_for turns that into an error",
    "unknown": "`py-spy dump --native` shows more, but pauses the process for an instant",
}
_BY_QUEUE_METHOD = {
    "get": "have the producer put an end marker in a `finally`, or get() with a timeout",
    "put": "its consumer has ended or died: have it drain the queue, or put() with a timeout",
    "join": "have the consumer call task_done() in a `finally`, and keep it alive",
}
_BY_CLASS = {
    "Semaphore": "look for an acquire() whose release() was skipped; `with` is safer",
    "Barrier": "fewer threads have arrived than it counts: look for one that ended or raised",
}
_UNREAD = (
    "read first: communicate() reads both stdout and stderr, unlike wait() or a loop over one;"
    " empty a queue before join()"
)
_CHILDS_ERROR = (
    "that child's error is in this job's output; a timeout turns this wait into an error"
)


def advice(job: Job, chain: Chain) -> list[str]:
    if chain.cycle is not None:
        hops = chain.hops[chain.cycle :]
        on_pipes = all(hop.node.wait and _reads_a_pipe(hop.node.wait) for hop in hops)
        has_lost_one = on_pipes and any(_has_lost_a_child(job, hop.node) for hop in hops)
        return [_CHILDS_ERROR if has_lost_one else _for_a_cycle(hops)]
    end = chain.end
    lines = [_for_the_exit(chain), *(_for_a_link(job, *pair) for pair in pairwise(chain.hops))]
    lines = [line for line in dict.fromkeys(lines) if line][-2:]
    # How another program waits is not for this one's user to mend.
    plain = end.step.kind in ("works", "computes", "poll") or _only_sleeps(end)
    plain = plain or bool(end.node.stack and stock.is_a_timer(end.node.stack))
    if not (lines and (plain or not job.has(end.node.member))) or end.step.kind == "halted":
        lines.append(_for_the_end(job, end))
    return list(dict.fromkeys(lines))


def _reads_a_pipe(wait: Wait) -> bool:
    return wait.kind in ("pipe", "shared lock") and not wait.writing


def _has_lost_a_child(job: Job, node: Node) -> bool:
    return any(exit.unreaped and exit.code and exit.parent == node.member.pid for exit in job.exits)


def _retakes_its_lock(node: Node) -> bool:
    wait = node.wait
    return wait is not None and wait.kind == "shared lock" and wait.inode in node.facts.semaphores


def _is_in_a_collective(node: Node) -> bool:
    is_native = node.wait is not None and "c10d::" in node.wait.function
    return is_native or (node.stack is not None and node.stack.runs(C10D))


def _only_sleeps(hop: Hop) -> bool:
    return hop.step.kind == "system" and hop.node.wait is not None and hop.node.wait.kind == "sleep"


def _for_a_cycle(hops: Sequence[Hop]) -> str:
    kinds = {hop.step.kind for hop in hops}
    channels = [
        wait
        for hop in hops
        if (wait := hop.node.wait) and wait.kind in ("pipe", "socket") and hop.step.kind == "system"
    ]
    if any(wait.writing for wait in channels):
        return _UNREAD
    if "import" in kinds:
        return "do not wait for a thread while a module is imported: move that into a function"
    if any(h.node.stack and h.node.stack.runs("queues.py", "join") for h in hops):
        return _BY_QUEUE_METHOD["join"]
    if ("future" in kinds and not channels) or kinds == {"workers"}:
        return (
            "a task must not wait for another of the same pool: give the inner ones their own pool"
        )
    if kinds == {"thread"}:
        return "threads must not join each other: let one thread join them all"
    if any(wait.kind == "socket" and wait.target[:1].isdigit() for wait in channels):
        return "each waits for the other: serve that port from a free thread, or set a timeout"
    if channels or kinds & {"queue", "event"}:
        return "each waits for the other: send an end marker or close the pipe, before waiting"
    if len(hops) == 1:
        return "it takes a lock that it already holds: release it first, or use an RLock"
    if kinds & {"thread", "workers"}:
        return "release the lock before waiting for the one who needs it"
    return "take the locks in the same order everywhere, or use one lock for both"


def _for_the_exit(chain: Chain) -> str:
    for hop, following in zip(chain.hops, (*chain.hops[1:], None), strict=True):
        if not hop.node.finished or hop.node.stack is None:
            continue
        hook = hop.node.stack.frames[-1]
        if origin(hook.file) in ("user", "library") or hop.node.runs_users_code:
            return "Python waits for its exit hooks: give that one a time limit, or unregister it"
        if following is None:
            continue
        if following.node.stack and stock.feeds_a_queue(following.node.stack):
            return "drain the queue before the end, or call its cancel_join_thread()"
        if following.node.stack and following.node.stack.runs("futures/thread.py"):
            return "Python waits for an executor's tasks: give them a time limit, or cancel them"
        if following.node.member is hop.node.member:
            return "Python waits for threads that are no daemons: stop it, or give it daemon=True"
        return "Python waits for children that are no daemons: end it, or give it daemon=True"
    return ""


def _for_a_link(job: Job, hop: Hop, following: Hop) -> str:
    wait, other = hop.node.wait, following.node.member.pid
    if _retakes_its_lock(following.node):
        return ""
    if hop.step.kind == "GIL":
        return "no other thread runs until that call ends: bound it, or move it to a process"
    if hop.step.kind == "lock" or (
        hop.step.kind == "system" and wait and wait.kind == "shared lock"
    ):
        return "do not hold the lock during a long wait"
    if wait is None or hop.step.kind != "system" or other == hop.node.member.pid:
        return ""
    if wait.kind == "file lock" and _is_in_a_collective(following.node):
        return f"process {other} holds the lock while it waits for other ranks: release it before"
    if (
        wait.kind == "file lock"
        and following.node.member.is_worker
        and job.has(following.node.member)
    ):
        return "do not hold the lock during a long wait"
    if wait.kind == "file lock":
        return (
            f"let process {other} finish, or end it (kill {other}); do not delete the locked file"
        )
    if wait.kind == "pipe" and wait.writing:
        return f"process {other} must read that pipe; or send the output to a file"
    if wait.kind == "pipe" and following.node.stack is None and not job.has(following.node.member):
        return f"process {other} keeps that pipe open: send a background command's output elsewhere"
    if wait.kind == "socket" and wait.target:
        return f"check or restart process {other}; a timeout turns this wait into an error"
    return ""


def _for_the_end(job: Job, hop: Hop) -> str:
    node, wait, kind = hop.node, hop.node.wait, hop.step.kind
    if kind == "halted":
        return findings.advice(replace(node.member.finding, obstacle=None))[0]
    if node.stack and stock.being_imported(node.stack):
        return (
            "each spawned worker imports the script anew: move slow imports and other work under"
            " `if __name__ == '__main__':`"
        )
    if kind in ("works", "computes"):
        return "it goes on when that is done"
    if kind == "fork":
        return f"{_after_fork(node)}; or {_spawn(node)}"
    if kind == "queue" and node.facts.awaited:
        return _BY_QUEUE_METHOD[node.facts.awaited.name]
    if kind == "tasks" and any(t.runs("asyncio/queues.py", "join") for t in node.facts.tasks):
        return f"a consumer task may have raised: {_BY_QUEUE_METHOD['join']}"
    if kind == "tasks" and any(t.is_at("asyncio/locks.py", "acquire") for t in node.facts.tasks):
        return "look for a Lock or Semaphore whose release() was skipped; `async with` is safer"
    if kind == "event" and node.facts.awaited and node.facts.awaited.name in _BY_CLASS:
        return _BY_CLASS[node.facts.awaited.name]
    if kind == "future" and node.stack and node.stack.runs("asyncio/events.py"):
        return "result() blocks the event loop that may have to set it: use `await`"
    if kind == "debugger" and wait and wait.kind == "terminal":
        return "answer it in its terminal: `c` goes on"
    if kind == "input" and wait and wait.kind != "terminal":
        return (
            "give it its input and close that pipe, or pass a flag that skips the question;"
            " stdin=DEVNULL makes it fail"
        )
    if kind in _BY_STEP or wait is None:
        return _BY_STEP.get(kind, _BY_STEP["unknown"])
    if wait.kind == "file lock" and wait.unowned:
        return f"unless a job on another machine uses it, delete it: rm {shlex.quote(wait.target)}"
    if wait.kind == "file lock" and wait.peers == (node.member.pid,):
        return "release the first lock, or commit the other connection, before taking it again"
    if wait.kind == "pipe" and wait.writing and wait.peers == (node.member.pid,):
        fed = node.stack and stock.feeds_a_queue(node.stack)
        return (
            "drain the queue before the end, or call its cancel_join_thread()" if fed else _UNREAD
        )
    if _has_lost_a_child(job, node):
        return _CHILDS_ERROR
    if _retakes_its_lock(node):
        return "it has taken that lock before and not released it; `with` is safer"
    if node.stack and node.stack.runs("managers.py", "_callmethod"):
        return "look for a task that raised, which a pool tells only in get(); wait with a timeout"
    if wait.kind == "shared lock" and node.stack:
        if node.stack.is_at("multiprocessing/queues.py", "put"):
            return _BY_QUEUE_METHOD["put"]
        if node.stack.is_at("synchronize.py", "__enter__"):
            return "a process that is killed leaves its lock held: look for one, and start anew"
    return waits.advice(wait)


def _after_fork(node: Node) -> str:
    if text := _AFTER_FORK.get(forks.library_of(node)):
        return text
    awaited = node.facts.awaited
    if awaited and awaited.kind == "import":
        return f"import {awaited.name} before any thread or worker starts"
    if awaited and awaited.kind != "lock":
        return "fork copies objects but not their threads: make the object in the worker"
    return "fork copies a lock but not the thread that holds it: create the lock in the worker"


def _spawn(node: Node) -> str:
    """How to start workers without fork, in the words of whatever started this one."""
    files = [frame.file for frame in node.stack.frames] if node.stack else []
    if node.member.role == "loader worker" or any("/_loader/" in file for file in files):
        return "give the DataLoader multiprocessing_context='spawn'"
    if node.member.role == "executor worker":
        return "give the executor mp_context=multiprocessing.get_context('spawn')"
    if any("/multiprocess/" in file for file in files):
        return "call multiprocess.set_start_method('spawn') first"
    if node.member.is_worker or any("/multiprocessing/" in file for file in files):
        return "start workers from multiprocessing.get_context('spawn')"
    return "start a new interpreter in place of os.fork()"
