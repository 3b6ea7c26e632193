"""Puts one hop of a chain into words: what the thread does, and how it leads to the next."""

from __future__ import annotations

from unstuck._diagnose.judge import progress
from unstuck._diagnose.judge.graph import Hop, wait_of
from unstuck._diagnose.judge.job import Node
from unstuck._diagnose.render import words
from unstuck._diagnose.snapshot import Wait
from unstuck._os.stacks import origin
from unstuck._report.text import plural, short_name, some


def name(node: Node) -> str:
    member, job = node.member, node.job
    command, process = member.process.command, f"{member.role} {member.pid}"
    if rank := next((rank for rank in job.snapshot.ranks if rank.pid == member.pid), None):
        process = f"rank {rank.number} (pid {rank.pid})"
    elif not (
        node.frames
        and member.in_job
        and (member.is_worker or command == job.root.process.command or command.endswith("-c ..."))
    ):
        process += f" ({command})"
    if node.is_main:
        return process
    thread = f"{'the asyncio task' if node.is_task else 'thread'} {node.strand.name}"
    if node.is_task and node.strand.name == "<module>":
        thread = "the cell"
    elif node.runs("feeder"):
        thread = "the thread that feeds a queue"
    elif node.runs("manager"):
        thread = "the executor's manager thread"
    elif library := library_of(node):
        thread += f" of {library}"
    return thread if member is job.root else f"{thread} in {process}"


def library_of(node: Node) -> str:
    """The library whose function a thread was started with."""
    first = next((f for f in reversed(node.frames) if origin(f.file) != "stdlib"), None)
    is_its = first and origin(first.file) == "library" and not node.runs("pool task", "work loop")
    return short_name(first.file).partition("/")[0].removesuffix(".py") if first and is_its else ""


def doing(hop: Hop, ends: bool, with_item: bool = True) -> str:
    """The words that follow "is". `ends` says that the chain goes no further."""
    node, text = hop.node, _doing(hop, ends)
    if node.imports:
        return f"still importing {node.imports}" + ("" if hop.edge.kind == "works" else f", {text}")
    if ends and node.strand.was_cancelled:
        return f"still {text}, though it was cancelled"
    status = node.member.status
    if status and status.item is not None and node.is_main and with_item:
        return f"on item {status.item:,}, {text}"
    return text


def _doing(hop: Hop, ends: bool) -> str:
    node, wait = hop.node, wait_of(hop.node)
    thing = node.awaited.name if node.awaited else ""
    loop = progress.standing(node).loop
    match hop.edge.kind:
        case "works" if hop.edge.advance:
            return f"working: {words.advance(hop.edge.advance)}"
        case "computes" if hop.before and hop.before.edge.kind == "GIL":
            return "busy in one call that never lets go of it"
        case "computes":
            return f"busy: {words.computing(node)}"
        case "halted":
            return words.starvation(node.member.activity)
        case "workers" if node.calls("pool result"):
            return "waiting for a pool's result"
        case "workers" | "tasks":
            return "waiting" + " for a child" * ends
        case "GIL":
            return "waiting for the GIL"
        case "collective":
            return "waiting in a collective"
        case "lock":
            text = f"waiting on a lock{f' ({thing})' if thing else ''}"
            return f"{text} that no living thread is seen to hold" if ends else text
        case "import":
            return f"waiting for the import lock of {thing}"
        case "thread":
            return f"waiting for thread {thing}" if ends and thing else "waiting"
        case "queue":
            queue = node.calls("queue")  # A SimpleQueue has no frames.
            text = f"waiting {queue.words if queue else 'for an item from a queue'}"
            serves = {"put": "empty", "join": "finish"}.get(thing, "fill")
            return f"{text} that no living thread is seen to {serves}" if ends else text
        case "event" if node.is_a_timer:
            return "a Timer that has yet to fire"
        case "event":
            text = f"waiting {f'on a threading.{thing}' if thing else words.on_a_lock(node)}"
            return f"{text} that no living thread is seen to serve" if ends else text
        case "future":
            return f"waiting for a future{' that is queued in a full thread pool' * bool(thing)}"
        case "idle kernel":
            return "an idle kernel: no cell is running"
        case "prompt":
            return "waiting for input in its notebook"
        case "debugger":
            return "stopped in a debugger (pdb), which waits for a command"
        case "input" if wait and wait.kind != "terminal":
            writers = [str(pid) for pid in wait.peers if pid != node.member.pid]
            source = f", from process {some(writers)}" if writers else ""
            return f"waiting to read from a {wait.kind} that is its standard input (stdin){source}"
        case "input":
            return "waiting for input from the terminal"
        case "poll" if node.strand.polled_path:
            return f"polling for the file {node.strand.polled_path}, which does not come"
        case "poll" | "clock" if loop:
            how = "polling" if loop.asks else "looping in vain"
            how = "sleeping" if loop.endless or loop.by_the_clock else how
            return f"{how}: {words.stands(node, loop)}"
        case "retry" if loop:
            return f"retrying: {words.stands(node, loop)}"
        case "unsure" if not node.frames:
            return "running `sleep`, in a script that cannot be read"
        case "unsure" if row := node.calls("retries"):
            return f"sleeping between two tries, in {row.file.partition('/')[0]}"
        case "unsure":
            return f"going round: {words.why_unsure(node)}"
        case "connection pool" if pool := node.calls("connection pool"):
            return f"waiting for {pool.words}"
        case "task":
            return f"waiting {found.words}" if (found := node.task_wait) else "parked on a future"
        case "server":
            return "not answering"
        case "elsewhere" if launcher := node.uses("elsewhere"):
            return f"waiting for work that runs elsewhere, through {launcher.words}"
        case "fork":
            return _after_fork(node)
        case "system" if ends and _manages_nobody(node):
            return "waiting for a result, though the executor has no worker left"
        case "system" if wait:
            text = f"waiting {words.waiting_for(node, wait)}" + ", going by its line" * wait.guessed
            return text + (_where_it_ends(hop, wait) if ends and not wait.guessed else "")
    if node.member.process.obstacle == "refused":
        return "not ours to read, so what it waits for is unknown"
    if node.awaited and node.awaited.kind == "tasks":
        return "waiting for more asyncio tasks than can be read"
    return "waiting in a native call, for something that cannot be read"


def _manages_nobody(node: Node) -> bool:
    reads = node.calls("connection") and node.wait and not node.wait.writing
    return bool(reads and node.runs("manager") and not node.member.child_pids())


def _after_fork(node: Node) -> str:
    awaited = node.awaited
    if library := node.uses("loses threads"):
        return f"stuck in {library.words}, whose threads fork did not copy"
    if awaited and awaited.kind == "import":
        return f"stuck on the import lock of {awaited.name}, which fork copied while it was held"
    if awaited and awaited.kind != "lock":
        return "waiting for a thread that fork did not copy, most likely"
    lock = f"a lock ({awaited.name})" if awaited and awaited.name else "a lock"
    return f"stuck on {lock}, most likely one that was held at the moment of fork"


def _where_it_ends(hop: Hop, wait: Wait) -> str:
    """Why the chain cannot be followed further."""
    node = hop.node
    others = [peer for peer in wait.peers if peer != node.member.pid]
    if unread := [peer for peer in others if peer not in node.job.everyone]:
        return f"{link(hop)} process {unread[0]}"
    match wait.kind:
        case "file lock" if wait.unowned:
            return ", which no process on this machine holds: a dead job has likely left it behind"
        case "file lock" if wait.peers:
            return ", which this same process holds"
        case "file lock":
            return ", whose holder cannot be seen here"
        case "shared lock" if node.retakes_its_lock:
            return ", which it already holds"
        case "shared lock" if (row := node.calls("shared lock")) and row.fix:
            return ", which no living process is seen to hold"
        case "socket" if node.calls("proxy call"):
            return ", whose queue, lock or event no working process is seen to serve"
        case "pipe" | "socket" if others:
            return f", and process {some(list(map(str, others)))} at the other end is idle"
        case "pipe" | "socket" if wait.peers:
            return f" that no other process {'reads' if wait.writing else 'writes to'}"
        case "socket" if wait.target.startswith(("127.", "[::1]")):
            return ", whose other end is with no process that we may read"
        case "pipe" | "socket":
            return ", whose other end cannot be seen from this machine"
    return ""


def twins(node: Node) -> str:
    wait = wait_of(node)
    if wait is None or not wait.twins:
        return ""
    count = "a second connection" if wait.twins == 1 else plural(wait.twins, "other connection")
    return f"the same process has {count} to {wait.target}"


def link(hop: Hop) -> str:
    """The words between a wait and whoever is behind it."""
    wait, kind = wait_of(hop.node), hop.edge.kind
    likely = "" if hop.edge.sure else "likely "
    if kind in ("workers", "thread", "tasks"):
        return " from" if hop.node.calls("pool result") else " for"
    if kind == "future":
        return ", behind" if hop.node.awaited and hop.node.awaited.name else " from"
    if kind in ("lock", "import", "GIL") or (kind == "system" and wait and "lock" in wait.kind):
        return f", {likely}held by"
    if kind == "system" and wait and wait.unowned:
        return ", which was never accepted by"
    if kind == "system" and wait and wait.kind in ("pipe", "socket"):
        return ", and the other end is with"
    return f", {likely}served by" if kind in ("queue", "event") else ", beside"
