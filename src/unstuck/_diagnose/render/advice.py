"""What this user can do about a hang, in their own code or shell. That may be nothing."""

from __future__ import annotations

import shlex
import subprocess
from collections.abc import Sequence
from itertools import pairwise

from unstuck._diagnose.judge import progress
from unstuck._diagnose.judge.dead_ends import DeadEnd
from unstuck._diagnose.judge.graph import Chain, Hop, wait_of
from unstuck._diagnose.judge.job import Member, Node
from unstuck._diagnose.render import chain as chains
from unstuck._diagnose.render import hops
from unstuck._os.stacks import origin
from unstuck._report.text import plural

_SKIPPED_RELEASE = "look for an acquire() whose release() was skipped; `with` is safer"
_BY_EDGE = {
    "lock": _SKIPPED_RELEASE,
    "event": "set it in a `finally` of the thread that should answer, or wait with a timeout",
    "future": "have whatever should set its result do so on an error too",
    "debugger": "remove the breakpoint, or run with PYTHONBREAKPOINT=0",
}
_BY_CLASS = {
    "Semaphore": _SKIPPED_RELEASE,
    "Barrier": "fewer threads have arrived than it counts: start as many, and keep them alive",
}
_UNREAD = (
    "read first: communicate() reads both stdout and stderr, unlike wait() or a loop over one;"
    " empty a queue before join()"
)
_DRAIN = "drain the queue before the end, or call its cancel_join_thread()"
_RELEASE_FIRST = "release the lock before waiting for the one who needs it"
_SHORT_HOLD = "do not hold the lock during a long wait"
_TIMEOUT = "a timeout turns this wait into an error"


def advice(chain: Chain) -> list[str]:
    if chains.has_lost_one(chain):
        if chains.deaths(chain)[0].startswith(chains.A_TASK):
            return ["a task keeps its error to itself: await it, or call its result(), to see that"]
        if any(hop.node.runs("broken pool") for hop in chain.hops):
            return ["look for a crash in the task, or an out-of-memory kill (dmesg)"]
        return [f"mend that error, which is in the job's output; {_TIMEOUT}"]
    if chain.cycle is not None:
        return list(filter(None, [_for_a_cycle(chain)]))
    end = chain.end
    lines = [_for_the_exit(chain), *(_for_a_link(*pair) for pair in pairwise(chain.hops))]
    lines = [line for line in dict.fromkeys(lines) if line][-2:]
    # How another program waits is not for this one's user to mend.
    is_ours = end.node.member.in_job and not (
        lines
        and end.edge.kind in ("poll", "event", "queue")
        and any(h.node.has_finished for h in chain.hops)
    )
    if is_ours or end.edge.kind == "halted":
        lines.append(_for_the_end(end))
    return list(dict.fromkeys(filter(None, lines)))


def _is_users(node: Node) -> bool:
    """Whether the user's own line makes the wait."""
    return node.runs_users_code and (not node.is_in_a_library or bool(node.calls("lock file")))


def _for_a_cycle(chain: Chain) -> str:
    cycle: Sequence[Hop] = chain.hops[chain.cycle :]
    kinds = {hop.edge.kind for hop in cycle}
    waits = (wait_of(hop.node) for hop in cycle if hop.edge.kind in ("system", "workers"))
    channels = [wait for wait in waits if wait and wait.kind in ("pipe", "socket")]
    if not any(_is_users(hop.node) for hop in cycle):
        return ""
    if (writer := chains.unread_writer(chain)) and writer.node.wait and writer.node.wait.stream:
        stream = writer.node.wait.stream
        return f"read its {stream} meanwhile, as communicate() does, or send that to a file"
    if chains.feeds_its_joiner(chain):
        return "take a child's items from the queue before join(), since it ends only after that"
    if any(wait.writing for wait in channels):
        return _UNREAD
    holds_a_file = any(hop.node.wait and hop.node.wait.kind == "file lock" for hop in cycle)
    if holds_a_file and kinds - {"system"}:
        return _RELEASE_FIRST
    if "import" in kinds:
        return "do not wait for a thread while a module is imported: move that into a function"
    for hop in cycle:
        if (row := hop.node.calls("queue", "shared queue")) and row.functions == "join":
            return row.fix
    if any(hop.edge.kind == "future" and not hop.edge.sure for hop in cycle):
        return "each waits for the other: give one of these waits a timeout"
    if not channels and ("future" in kinds or kinds == {"workers"}):
        return (
            "a task must not wait for another of the same pool: give the inner ones their own pool"
        )
    if kinds == {"thread"}:
        return "threads must not join each other: let one thread join them all"
    if ports := [wait for wait in channels if wait.kind == "socket" and wait.target[:1].isdigit()]:
        # If both ends of one connection read, the fault is in their protocol.
        is_served = len({wait.target for wait in ports if not wait.unowned}) == len(cycle) == 2
        serve = "each waits for the other: serve that port from a free thread, or set a timeout"
        return "" if is_served else serve
    if channels or kinds & {"queue", "event"}:
        return "each waits for the other: send an end marker or close the pipe, before waiting"
    if len(cycle) == 1:
        return "it takes a lock that it already holds: release it first, or use an RLock"
    if kinds & {"thread", "workers"}:
        return _RELEASE_FIRST
    return "take the locks in the same order everywhere, or use one lock for both"


def _for_the_exit(chain: Chain) -> str:
    for hop, following in zip(chain.hops, (*chain.hops[1:], None), strict=True):
        if not hop.node.has_finished:
            continue
        if hop.node.runs_users_code:
            return "Python waits for its exit hooks: give that one a time limit, or unregister it"
        if following is None or origin(hop.node.frames[-1].file) == "library":
            continue
        held = following.node
        if held.runs("feeder"):
            return _DRAIN
        if held.runs("pool task"):
            return "Python waits for an executor's tasks: give them a time limit, or cancel them"
        if hops.library_of(held):
            return row.fix if (row := held.runs("own thread")) else ""
        if held.is_a_timer:
            return "Python waits for the Timer: cancel() it before the end"
        if held.member is hop.node.member:
            return "Python waits for threads that are no daemons: stop it, or give it daemon=True"
        if held.runs_users_code:
            return "Python waits for children that are no daemons: end it, or give it daemon=True"
    return ""


def _for_a_link(hop: Hop, following: Hop) -> str:
    wait, other = wait_of(hop.node), following.node
    pid, kind = other.member.pid, hop.edge.kind
    if other.retakes_its_lock or not hop.node.member.in_job:
        return ""
    if kind == "GIL":
        return "no other thread runs until that call ends: bound it, or move it to a process"
    if kind == "lock" or (kind == "system" and wait and wait.kind == "shared lock"):
        return _SHORT_HOLD * other.runs_users_code
    if wait is None or kind != "system" or other.member is hop.node.member:
        return ""
    if wait.kind == "file lock" and other.runs("collective", "backward"):
        return f"process {pid} holds the lock while it waits for other ranks: release it before"
    if wait.kind == "file lock" and other.member.is_worker and other.member.in_job:
        return _SHORT_HOLD
    if wait.kind == "file lock":
        return f"let process {pid} finish, or end it (kill {pid}); do not delete the locked file"
    if wait.kind == "pipe" and wait.writing:
        return f"process {pid} must read that pipe; or send the output to a file"
    if wait.kind == "pipe" and not other.frames and not other.member.in_job:
        return f"process {pid} keeps that pipe open: send a background command's output elsewhere"
    if wait.kind == "socket" and wait.target and not _is_answered(hop.node):
        return _for_a_database(hop.node) or f"check or restart process {pid}; {_TIMEOUT}"
    return ""


def _is_answered(node: Node) -> bool:
    return progress.served_at(node.samples, node.member) > node.job.since


def _for_a_database(node: Node) -> str:
    row, wait = node.uses("database"), wait_of(node)
    return row.fix if row and wait and wait.twins else ""


def _for_the_end(hop: Hop) -> str:
    node, wait, kind = hop.node, wait_of(hop.node), hop.edge.kind
    loop, awaited = progress.standing(node).loop, node.awaited
    if kind == "halted":
        return for_starvation(node.member)
    if node.imports:
        return (
            "each spawned worker imports the script anew: move slow imports and other work under"
            " `if __name__ == '__main__':`"
        )
    if kind == "fork":
        return "; or ".join(filter(None, [_after_fork(node), _spawn(node)]))
    if kind in ("connection pool", "elsewhere") and (row := node.uses(kind)):
        return row.fix
    if kind in ("poll", "retry", "computes") and loop and origin(loop.header.file) == "user":
        if loop.retries:
            return "limit its attempts, so that the error is raised"
        return "give the loop a limit, in time or in turns" * (
            (kind == "poll" and not loop.endless) or loop.draws
        )
    if wait and wait.kind == "file lock" and wait.unowned:
        return f"unless a job on another machine uses it, delete it: rm {shlex.quote(wait.target)}"
    if wait and wait.kind == "file lock" and wait.peers == (node.member.pid,):
        return "release the first lock, or commit the other connection, before taking it again"
    if wait and wait.mount and wait.kind != "file lock":
        return "have its server answer again, or read from a copy on a local disk"
    if kind == "input" and wait and wait.kind != "terminal":
        return (
            "give it its input and close that pipe, or pass a flag that skips the question;"
            " stdin=DEVNULL makes it fail"
        )
    if kind == "debugger" and wait and wait.kind == "terminal":
        return "answer it in its terminal: `c` goes on"
    if wait and wait.kind == "terminal":
        if row := next(filter(None, (h.node.calls("shell escape") for h in hop.path)), None):
            return row.fix
        return (
            "Ctrl-Q in its terminal undoes a Ctrl-S"
            if wait.writing
            else "answer it in its terminal"
        )
    if kind == "system" and wait and wait.kind == "socket" and not node.calls("proxy call"):
        return _for_a_database(node) or _TIMEOUT * (not wait.timed)
    if wait and wait.kind == "pipe" and wait.writing and wait.peers == (node.member.pid,):
        return _DRAIN if node.runs("feeder") else _UNREAD * (not node.is_in_a_library)
    # The rest is about the line that waits, which must be the user's.
    if not (_is_users(node) or kind == "debugger"):
        return ""
    if node.retakes_its_lock:
        return "it has taken that lock before: use `with`, and take no lock in a signal handler"
    if node.strand.was_cancelled:
        return "a cancel() comes only once: let CancelledError pass, or cancel the task again"
    if node.calls("proxy call"):
        raised = "look for a task that raised, which a pool tells only in get(); "
        return raised * (not node.member.is_worker) + _TIMEOUT
    if row := node.calls("queue", "shared queue") or node.task_wait or node.calls("shared lock"):
        return row.fix
    if kind == "future" and node.runs("callback"):
        return "result() blocks the event loop that may have to set it: use `await`"
    return _BY_CLASS.get(awaited.name if awaited and kind == "event" else "") or _BY_EDGE.get(
        kind, ""
    )


def _after_fork(node: Node) -> str:
    if library := node.uses("loses threads"):
        return library.fix
    awaited = node.awaited
    if awaited and awaited.kind == "import":
        return f"import {awaited.name} before any thread or worker starts"
    if awaited and awaited.kind == "lock" and _is_users(node):
        return "fork copies a lock but not the thread that holds it: create the lock in the worker"
    return "fork copies objects but not their threads: make the object in the worker"


def _spawn(node: Node) -> str:
    """How to start workers without fork, in the words of whatever started this one."""
    if any("/multiprocess/" in frame.file for frame in node.frames):
        return "call multiprocess.set_start_method('spawn') first"
    row = node.runs("work loop") or node.runs("started")
    return row.fix if row else "start a new interpreter in place of os.fork()"


def for_a_dead_end(dead_end: DeadEnd) -> list[str]:
    match dead_end.kind:
        case "lost task":
            cause = "look for a crash, an exit inside the task, or an out-of-memory kill (dmesg)"
            if kills := dead_end.owner.job.snapshot.oom_kills:
                killed = f"the kernel has killed {plural(kills, 'process')} of this cgroup"
                cause = f"{killed} for memory: use fewer workers"
            return [cause, "unstuck.Pool and ProcessPoolExecutor raise when a worker dies"]
        case "lost result":
            return [
                "its error is in this job's output: usually a callback raises, or an exception"
                " cannot be unpickled because its __init__ does not pass on all its arguments"
            ]
        case "child died starting":
            return [
                "the child's own error is in this job's output: usually a failed import, too"
                " little memory, or a missing `if __name__ == '__main__':`"
            ]
        case "child died":
            return [
                "the child's error is in this job's output; to get an exception in place of this"
                " hang, close the child's end of the Pipe in the parent, or use a timeout"
            ]
        case "respawning":
            return [
                "their error is in this job's output: usually the initializer raises, an import"
                " fails, or `if __name__ == '__main__':` is missing"
            ]


def for_starvation(member: Member) -> str:
    match member.activity.starvation:
        case "stopped" if member.job.snapshot.platform == "win32":
            return "resume it in the debugger or in Resource Monitor (Windows has no SIGCONT)"
        case "stopped":
            return f"`kill -CONT {member.pid}` sends SIGCONT; after Ctrl-Z, `fg` in its shell does"
        case "frozen":
            return "unpause the container, or resume the job"
        case "throttled":
            return "raise the container's CPU limit, or use no more workers than it has cores"
        case "swapping":
            return "use fewer workers or smaller batches, or free some memory"
        case "crowded":
            return "use fewer workers or threads (OMP_NUM_THREADS=1), or end other jobs"
    return ""


def elevated_why(pid: int, python: str, platform: str) -> str:
    """How to run `why` with more rights. It gives full paths, since sudo changes PATH."""
    command = [python, "-m", "unstuck", "why", str(pid)]
    if platform == "win32":
        return f"run as administrator: {subprocess.list2cmdline(command)}"
    return f"run: sudo {shlex.join(command)}"
