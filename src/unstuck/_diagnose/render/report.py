"""The screen and the JSON of `unstuck why`, and the same answer for a job's log."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from unstuck._diagnose.judge import ranks as rank_rules
from unstuck._diagnose.judge.dead_ends import DeadEnd
from unstuck._diagnose.judge.job import Member, grouped
from unstuck._diagnose.judge.ranks import RankWait
from unstuck._diagnose.judge.report import Report
from unstuck._diagnose.render import advice, chain, hops, position, processes, ranks, words
from unstuck._diagnose.render.processes import Finding
from unstuck._diagnose.snapshot import Rank, Snapshot
from unstuck._report.text import duration, escape_controls, location, place, plural, some

LIVE_HINT = "Ctrl-C ends this view, not the job."
_MOST_GROUPS = 4

Variables = Mapping[int, Mapping[str, str]]


def screen(report: Report, variables: Variables) -> list[str]:
    job = report.job
    first, *rest = paragraph(report)
    lines = [f"{report.verdict}: {first}", *(f"  {line}" for line in rest)]
    if hop_lines := _hop_lines(report):
        lines += ["", *hop_lines]
    root, *others = (
        processes.finding(report, m) for m in job.members if m is job.root or m.role != "helper"
    )
    alike = grouped(others, processes.likeness).values()
    groups = [[root], *sorted(alike, key=lambda g: (g[0].member.is_idle, len(g)))]
    groups.sort(key=lambda group: not _decides(report, group))
    for group in groups[:_MOST_GROUPS]:
        name, *body = _block(report, group, variables)
        lines += ["", name, *(f"  {line}" for line in body if not any(line in r for r in rest))]
    footer = f"Watched {plural(len(job.everyone), 'process')} for {duration(job.snapshot.seconds)}."
    marks = job.root.main.strand.marks
    if marks and (followed := job.snapshot.time - marks[0].time) > 2 * job.snapshot.seconds + 2:
        footer += f" Its position was followed for {duration(followed)}."
    if helpers := len(job.members) - len(others) - 1:
        footer += f" Not shown: {plural(helpers, 'idle helper')}."
    if hidden := sum(map(len, groups[_MOST_GROUPS:])):
        footer += f" {hidden} more are in --json."
    return [escape_controls(line) for line in (*lines, "", footer)]


def notice(report: Report) -> list[str]:
    """The answer for the job's own log."""
    first, *rest = paragraph(report)
    first = first if report.verdict == "waiting" else f"{report.verdict}: {first}"
    return [first, *rest, *_hop_lines(report)]


def paragraph(report: Report) -> list[str]:
    """The cause and the culprit, the user's lines, and the fix."""
    where = [*map(words.in_test, tests(report)), *places(report)]
    # The test's name says where a suite stands.
    if report.verdict != "working" and report.position and not tests(report):
        where += filter(None, [position.of_a_slow_job(report.position, report.fate == "open")])
    return [summary(report), *where, *(f"help: {line}" for line in helps(report))]


def tests(report: Report) -> list[str]:
    """The running tests that the answer is about."""
    everyone = report.job.everyone
    members = [report.dead_end.owner] if report.dead_end else []
    members += (hop.node.member for hop in report.subjects)
    pids = [hop.node.member.pid for hop in report.chain.hops]
    pids += (pid for member in members for pid in (*member.ancestors(), member.pid))
    found = (everyone[pid].process.test for pid in pids if pid in everyone)
    return list(dict.fromkeys(filter(None, found)))[:_MOST_GROUPS]


def tells_chain(report: Report) -> bool:
    """Whether the answer is about a wait, rather than about how some process gets on."""
    *way, end = report.chain.hops
    if report.dead_end or report.rank_wait:
        return False
    if end.node.imports:
        return True
    if report.verdict in ("busy", "starved"):
        return any(hop.edge.kind not in ("workers", "thread", "tasks") for hop in way)
    return report.verdict != "working"


def _hop_lines(report: Report) -> list[str]:
    is_told = tells_chain(report) or (
        report.rank_wait and report.verdict not in ("working", "busy")
    )
    return chain.hop_lines(report.chain) if is_told and len(report.chain.hops) > 1 else []


def _is_at_rendezvous(report: Report) -> bool:
    return report.job.root.main.runs("rendezvous") is not None


def summary(report: Report, of_a_rank: bool = False) -> str:
    """Those who wait for a rank want the time of its loop at hand, and not the job's."""
    if wait := _rank_wait(report):
        return ranks.summary(wait)
    if _is_at_rendezvous(report):
        return ranks.NO_RANK_YET
    if report.dead_end:
        return _dead_end(report.dead_end)
    if tells_chain(report):
        return chain.summary(report.chain)
    end = report.chain.end
    if report.of_a_loop and of_a_rank:
        text = words.progress_of(report.of_a_loop)
    elif report.verdict == "working" and report.position and position.is_telling(report.position):
        return position.headline(report.position)
    elif end.edge.advance:
        text = words.advance(end.edge.advance)
    else:
        text = (
            words.computing(end.node)
            if report.verdict == "busy"
            else words.starvation(end.node.member.activity)
        )
    if not end.node.is_main:
        return f"{text} ({hops.name(end.node)})"
    members = [hop.node.member for hop in report.subjects]
    return text if members == [report.job.root] else f"{text} ({_who(members)})"


def _dead_end(dead_end: DeadEnd) -> str:
    owner, exits = dead_end.owner, dead_end.exits
    how = "".join([f" (pid {e.pid}, {words.exit_words(e.code)})" for e in exits if e.code][:1])
    match dead_end.kind:
        case "lost task":
            return "a Pool waits for a task that no worker has: its worker was killed or exited"
        case "lost result":
            return "a Pool waits for a result, but its thread that reads results has died"
        case "child died starting":
            return f"a child died while starting{how}, and {_who([owner])} is blocked writing to it"
        case "child died":
            doing = "writing to" if owner.main.wait and owner.main.wait.writing else "reading from"
            return f"a child died{how}, and {_who([owner])} is blocked {doing} it"
        case "respawning":
            deaths = (
                f"{plural(len(exits), 'worker')} died in {duration(owner.job.snapshot.seconds)}"
            )
            return f"a Pool is respawning its workers for ever: at least {deaths}"


def places(report: Report) -> list[str]:
    if wait := _rank_wait(report):
        return ranks.details(wait)
    if report.dead_end:
        return processes.location_lines(processes.finding(report, report.dead_end.owner))[:2]
    if tells_chain(report):
        return chain.places(report.chain)
    end = report.chain.end
    return (
        []
        if report.verdict == "working"
        else [*chain.lines_of(end), *filter(None, [chain.inside(end.node)])]
    )


def helps(report: Report) -> list[str]:
    end, snapshot = report.chain.end, report.job.snapshot
    if wait := _rank_wait(report):
        lines = ranks.advice(wait)
    elif _is_at_rendezvous(report):
        lines = [ranks.START_THE_OTHERS]
    elif report.dead_end:
        lines = advice.for_a_dead_end(report.dead_end)
    elif report.verdict == "working" and not end.node.imports:
        covers = report.position and position.covers(report.position)
        lines = ["let it run" + (f"; {covers}" if covers else "")]
    else:
        lines = advice.advice(report.chain)
    if report.verdict in ("working", "starved") and not report.rank_wait:
        lines.append(advice.for_starvation(end.node.member))
    is_slow = report.verdict in ("busy", "unknown") and processes.standing_loop(end.node)
    wake = end.node.wait and end.node.wait.until
    naps = report.verdict == "waiting" and report.position and end.edge.kind == "system"
    wakes_soon = naps and wake and wake - snapshot.time < 60
    if (is_slow or wakes_soon) and not lines and snapshot.seconds < 30:
        lines.append(
            "`unstuck why --seconds 60` watches long enough for a slow loop to take a step"
        )
    # Suggest one command for the whole job, rather than one for each worker.
    obstacles = {member.process.obstacle for member in report.job.members}
    if "refused" in obstacles:
        how = advice.elevated_why(report.pid, snapshot.python, snapshot.platform)
        lines.append(f"for lines and positions, {how}")
    elif "no py-spy" in obstacles:
        lines.append("for lines and positions: pip install py-spy")
    return list(dict.fromkeys(filter(None, lines)))


def dead_end_name(report: Report) -> str | None:
    """The well-known mistake behind it, if any."""
    if report.dead_end:
        return report.dead_end.kind
    node = report.chain.end.node
    if report.chain.end.edge.kind == "fork" and report.verdict == "deadlocked":
        if library := node.uses("loses threads"):
            return "inherited OpenMP" if library.words == "OpenMP" else "lost thread"
        is_lock = node.awaited is None or node.awaited.kind in ("lock", "import")
        return "inherited lock" if is_lock else "lost thread"
    return "unread pipe" if chain.unread_writer(report.chain) else None


def accounted(report: Report) -> list[Rank]:
    """The ranks, each late one with its own answer as text, since that may go to other machines."""
    found = sorted(report.ranks, key=lambda rank: rank.number)
    return [_with_account(r, own) if (own := report.of_ranks.get(r.number)) else r for r in found]


def _rank_wait(report: Report) -> RankWait | None:
    return report.rank_wait and rank_rules.judge(accounted(report))


def _with_account(rank: Rank, own: Report) -> Rank:
    text, lines, root, end = summary(own, True), places(own), own.job.root, own.chain.end
    at = [place(rank.where, rank.source)] if rank.where else []
    # The chain may end in another process, and the rank's own line is what the user asks for.
    if rank.where and lines and not any(location(rank.where) in line for line in lines):
        lines.append(f"rank {rank.number} {at[0]}")
    subjects = (f"{subject} is " for subject in (f"{root.role} {rank.pid}", "the main thread"))
    if subject := next(filter(text.startswith, subjects), None):
        text = f"is {text.removeprefix(subject)}"
    elif own.verdict in ("working", "busy", "starved"):
        text = "is stopped" if rank.state == "stopped" else f"is {own.verdict}: {text}"
    else:
        text = f"is held up: {text}"
    # A rank that polls or sleeps may well wait for what the others would do after the collective.
    idles = end.node.member is root and end.node.wait and end.node.wait.kind in ("sleep", "signal")
    return replace(
        rank, account=(text, *(lines or at)), advice="" if idles else "; ".join(helps(own)[:2])
    )


def as_data(report: Report, variables: Variables) -> dict[str, Any]:
    return {
        "pid": report.pid,
        "verdict": report.verdict,
        "summary": summary(report),
        "dead_end": dead_end_name(report),
        "chain": chain.as_data(report.chain),
        "ranks": [asdict(rank) for rank in accounted(report)],
        "position": position.as_data(report.position),
        "help": helps(report),
        "seconds": round(report.job.snapshot.seconds, 2),
        "processes": [_member_data(report, member, variables) for member in report.job.members],
    }


def _member_data(report: Report, member: Member, variables: Variables) -> dict[str, Any]:
    status = member.status and {
        **asdict(member.status),
        "items_per_second": processes.items_per_second(member),
    }
    return {
        **processes.as_data(processes.finding(report, member)),
        "parent": member.process.parent,
        "command": member.process.command,
        "role": member.role,
        "test": member.process.test or None,
        "status": status,
        **({"locals": dict(variables[member.pid])} if member.pid in variables else {}),
    }


def _decides(report: Report, group: Sequence[Finding]) -> bool:
    deciding = {hop.node.member.pid for hop in report.subjects}
    deciding = {report.dead_end.owner.pid} if report.dead_end else deciding
    return any(found.member.pid in deciding for found in group)


def _block(report: Report, group: list[Finding], variables: Variables) -> list[str]:
    first, root = group[0], report.job.root
    member, name = first.member, _who([found.member for found in group])
    if len(group) > 1:
        name += f" ({some([str(found.member.pid) for found in group])})"
    if member is root or (member.process.command != root.process.command and not member.is_worker):
        name += f" ({member.process.command})"
    decides = _decides(report, group)
    # Do not repeat what the first line of the screen has said in full.
    head = first.verdict if decides and first.verdict == report.verdict else processes.state(group)
    body = processes.location_lines(first)
    if call := next((rank.call for rank in report.ranks if rank.pid == member.pid), None):
        head, body = f"waiting in {call.operation}", body[:1]  # To the system, that is some lock.
    elif member.is_idle and first.verdict != "working":
        body = []
    elif processes.only_waits_for_children(first):
        body = body[:1]
    elif not (decides and report.dead_end):  # One process's evidence says nothing of a dead end.
        body += processes.published(group) + processes.evidence(group)
    body += (words.in_test(test) for found in group if (test := found.member.process.test))
    if not decides and first.verdict == "starved":
        body.append(f"help: {advice.for_starvation(member)}")
    body += [f"{name} = {value}" for name, value in variables.get(member.pid, {}).items()]
    return [f"{name}: {head}", *body]


def _who(members: Sequence[Member]) -> str:
    return (
        f"{members[0].role} {members[0].pid}"
        if len(members) == 1
        else plural(len(members), members[0].role)
    )


def failure(snapshot: Snapshot, error: BaseException | None) -> list[str]:
    """What can still be said if a rule has failed: the stacks."""
    stacks = ", so here are the stacks" * bool(snapshot.processes)
    lines = [f"a rule of unstuck's has failed ({type(error).__name__}){stacks}"]
    for process in snapshot.processes:
        for strand in process.strands:
            lines.append(f"process {process.pid} ({process.command}), {strand.name}")
            frames = (frame for seen in strand.sightings[-1:] for frame in seen.frames)
            lines += (f"  at {location(frame)}" for frame in frames)
    lines.append("help: please report this to unstuck's authors, with all of this text")
    return [escape_controls(line) for line in lines]


def failure_data(pid: int, lines: list[str]) -> dict[str, Any]:
    empty: dict[str, Any] = {"dead_end": None, "position": None, "chain": [], "ranks": []}
    told = {"pid": pid, "verdict": "unknown", "summary": lines[0], "help": lines[1:]}
    return {**told, **empty, "processes": []}
