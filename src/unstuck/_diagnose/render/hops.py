"""Puts one hop of a chain into words: what the thread does, and how it leads to the next."""

from __future__ import annotations

from unstuck._diagnose.probes import process_tree
from unstuck._diagnose.render import findings, waits
from unstuck._diagnose.rules import forks, stock
from unstuck._diagnose.rules.graph import Chain, Hop
from unstuck._diagnose.rules.job import Job
from unstuck._diagnose.rules.nodes import Node
from unstuck._report.text import some

_QUEUE_WAITS = {
    "get": "for an item from a queue",
    "put": "for room in a full queue",
    "join": "for a queue's items to be done",
}


def doing(job: Job, chain: Chain, hop: Hop) -> str:
    """The words that follow "is"."""
    node = hop.node
    text = _doing(job, chain, hop)
    if node.stack and (module := stock.being_imported(node.stack)):
        return f"still importing {module}" + ("" if hop.step.kind == "works" else f", {text}")
    status = node.member.published
    if status and status.last.item is not None and not node.key[1]:
        return f"on item {status.last.item:,}, {text}"
    return text


def _doing(job: Job, chain: Chain, hop: Hop) -> str:
    node, facts = hop.node, hop.node.facts
    ends = hop is chain.end and chain.cycle is None
    thing = facts.awaited.name if facts.awaited else ""
    match hop.step.kind:
        case "works":
            position = facts.position or node.member.finding.position
            return f"working: {waits.progress(position) if position else waits.advance(node)}"
        case "computes":
            keeps = len(chain.hops) > 1 and chain.hops[-2].step.kind == "GIL"
            return "busy in one call that never lets go of it" if keeps else "busy computing"
        case "halted":
            return findings.starvation(node.member.finding.activity)
        case "workers":
            in_pool = node.stack and node.stack.runs(stock.POOL) and node.wait
            return "waiting for a pool's result" if in_pool else "waiting" + " for a child" * ends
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
            text = f"waiting {_QUEUE_WAITS[thing]}"
            serves = {"get": "fill", "put": "empty", "join": "finish"}[thing]
            return f"{text} that no living thread is seen to {serves}" if ends else text
        case "event":
            if node.stack and stock.is_a_timer(node.stack):
                return "a Timer that has yet to fire"
            text = f"waiting {f'on a threading.{thing}' if thing else waits.on_a_lock(node.stack)}"
            return f"{text} that no living thread is seen to serve" if ends else text
        case "future":
            return f"waiting for a future{' that is queued in a full thread pool' * bool(thing)}"
        case "debugger":
            return "stopped in a debugger (pdb), which waits for a command"
        case "input":
            return _for_input(node)
        case "poll":
            return "polling: it sleeps, looks and sleeps again"
        case "retry":
            return "in a retry loop that gets nowhere" + f" ({facts.error})" * bool(facts.error)
        case "tasks":
            names = some(list(dict.fromkeys(task.name for task in facts.tasks)))
            return f"in its event loop, where the asyncio task {names} is parked"
        case "fork":
            return _after_fork(node)
        case "system" | "lock file" if node.wait:
            text = f"waiting {waits.waiting_for(node.wait, node.stack)}"
            text += ", going by its line" * node.wait.guessed
            return text + (_where_it_ends(job, hop) if ends else "")
    if node.member.finding.obstacle == "refused":
        return "not ours to read, so what it waits for is unknown"
    return "waiting in a native call, for something that cannot be read"


def _for_input(node: Node) -> str:
    if node.wait is None or node.wait.kind == "terminal":
        return "waiting for input from the terminal"
    writers = [str(pid) for pid in node.wait.peers if pid != node.member.pid]
    source = f", from process {some(writers)}" if writers else ""
    return f"waiting to read from a {node.wait.kind} that is its standard input (stdin){source}"


def _after_fork(node: Node) -> str:
    awaited = node.facts.awaited
    if library := forks.library_of(node):
        return f"stuck in {library}, whose threads fork did not copy"
    if awaited and awaited.kind == "import":
        return f"stuck on the import lock of {awaited.name}, which fork copied while it was held"
    if awaited and awaited.kind != "lock":
        return "waiting for a thread that fork did not copy, most likely"
    lock = f"a lock ({awaited.name})" if awaited and awaited.name else "a lock"
    return f"stuck on {lock}, most likely one that was held at the moment of fork"


def _where_it_ends(job: Job, hop: Hop) -> str:
    """Why the chain cannot be followed further."""
    wait, pid = hop.node.wait, hop.node.member.pid
    if wait is None or wait.guessed:
        return ""
    others = [peer for peer in wait.peers if peer != pid]
    if unread := [peer for peer in others if job.member(peer) is None]:
        return f"{link(hop)} process {unread[0]} ({process_tree.short_command(unread[0])})"
    match wait.kind:
        case "file lock" if wait.unowned:
            return ", which no process on this machine holds: a dead job has likely left it behind"
        case "file lock":
            return (
                ", which this same process holds"
                if wait.peers
                else ", whose holder cannot be seen here"
            )
        case "shared lock" if hop.node.stack and hop.node.stack.is_at(
            "synchronize.py", "__enter__"
        ):
            return ", which no living process is seen to hold"
        case "socket" if hop.node.stack and hop.node.stack.runs("managers.py", "_callmethod"):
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


def link(hop: Hop) -> str:
    """The words between a wait and whoever is behind it."""
    wait, kind = hop.node.wait, hop.step.kind
    likely = "" if hop.step.sure else "likely "
    if kind in ("workers", "thread"):
        return " from" if hop.node.stack and hop.node.stack.runs(stock.POOL) else " for"
    if kind == "future":
        return ", behind" if hop.node.facts.awaited and hop.node.facts.awaited.name else " from"
    if kind in ("lock", "import", "GIL") or (kind == "system" and wait and "lock" in wait.kind):
        return f", {likely}held by"
    if kind == "system" and wait and wait.unowned:
        return ", which was never accepted by"
    if kind == "system" and wait and wait.kind in ("pipe", "socket"):
        return ", and the other end is with"
    return f", {likely}served by" if kind in ("queue", "event") else " for"
