"""The screen and the JSON of `unstuck why`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from unstuck._diagnose.probes import pyspy
from unstuck._diagnose.probes.process_tree import Candidate, Refusal
from unstuck._diagnose.render import chain, dead_ends, findings, ranks, waits
from unstuck._diagnose.render.advice import advice as chain_advice
from unstuck._diagnose.rules import stock
from unstuck._diagnose.rules.conclusion import Conclusion, combined
from unstuck._diagnose.rules.job import Job, Member
from unstuck._diagnose.rules.nodes import Node
from unstuck._diagnose.rules.verdict import Finding
from unstuck._report.text import duration, escape_controls, plural, some

LIVE_HINT = "Ctrl-C ends this view, not the job."
_MOST_GROUPS = 4

Variables = Mapping[int, Mapping[str, str]]


def screen(job: Job, conclusion: Conclusion, variables: Variables) -> list[str]:
    first, *rest = paragraph(job, conclusion)
    lines = [f"{conclusion.verdict}: {first}", *(f"  {line}" for line in rest)]
    if hops := _hop_lines(job, conclusion):
        lines += ["", *hops]
    job = _as_concluded(job, conclusion)
    groups = _grouped(job.root, list(job.descendants(job.root)), conclusion)
    for group in groups[:_MOST_GROUPS]:
        name, *body = _block(job, conclusion, group, variables)
        lines += ["", name, *(line for line in body if not any(line.strip() in r for r in rest))]
    footer = f"Watched {plural(len(job.everyone), 'process')} for {duration(job.seconds)}."
    if helpers := sum(member.role == "helper" for member in job.members[1:]):
        footer += f" Not shown: {plural(helpers, 'idle helper')}."
    if hidden := sum(map(len, groups[_MOST_GROUPS:])):
        footer += f" {hidden} more are in --json."
    return [_as_text(line) for line in (*lines, "", footer)]


def notice(job: Job, conclusion: Conclusion) -> list[str]:
    """The answer for the job's own log."""
    first, *rest = paragraph(job, conclusion)
    first = first if conclusion.verdict == "waiting" else f"{conclusion.verdict}: {first}"
    return [_as_text(line) for line in (first, *rest, *_hop_lines(job, conclusion))]


def _as_text(line: str) -> str:
    """A line break in a thread's name or a path must not start a line of the answer."""
    return escape_controls(line).replace("\n", "\\n")


def paragraph(job: Job, conclusion: Conclusion) -> list[str]:
    """The cause and the culprit, the user's lines, and the fix."""
    if conclusion.ranks:
        places = ranks.details(conclusion.ranks)
    elif _tells_chain(conclusion):
        places = chain.places(job, conclusion.chain)
    elif conclusion.verdict == "working":
        places = []
    else:
        places = findings.location_lines(conclusion.subjects[0].finding)[:2]
    fixes = (f"help: {line}" for line in advice(job, conclusion))
    return [summary(job, conclusion), *places, *fixes]


def _tells_chain(conclusion: Conclusion) -> bool:
    """Whether the answer is about a wait, rather than about how some process gets on."""
    hops = conclusion.chain.hops
    if conclusion.dead_end or (conclusion.verdict, len(hops)) == ("unknown", 1):
        return False
    if (stack := hops[-1].node.stack) and stock.being_imported(stack):
        return True
    if conclusion.verdict in ("busy", "starved"):
        return any(hop.step.kind not in ("workers", "thread") for hop in hops[:-1])
    return conclusion.verdict != "working"


def _hop_lines(job: Job, conclusion: Conclusion) -> list[str]:
    shown = _tells_chain(conclusion) and len(conclusion.chain.hops) > 1
    return chain.hop_lines(job, conclusion.chain) if shown else []


def summary(job: Job, conclusion: Conclusion) -> str:
    if conclusion.ranks:
        return ranks.summary(conclusion.ranks)
    if stock.is_at_rendezvous(conclusion.chain.hops[0].node.stack):
        return ranks.NO_RANK_YET
    if conclusion.dead_end:
        return dead_ends.summary(conclusion.dead_end, job, _who_is(conclusion.subjects))
    if _tells_chain(conclusion):
        return chain.summary(job, conclusion.chain)
    subjects, end = conclusion.subjects, conclusion.chain.end.node
    finding = _merged(subjects)
    if conclusion.verdict == "working" and finding.position is None:
        text = waits.advance(end)
        if subjects[0].is_worker and text.startswith("results"):
            return f"{text} from {_who(subjects)}"
    else:
        text = findings.state(finding).partition(": ")[2]
    if end.key[1]:
        return f"{text} ({chain.name(job, end)})"
    return text if end.member is job.root and len(subjects) == 1 else f"{text} ({_who(subjects)})"


def advice(job: Job, conclusion: Conclusion) -> list[str]:
    first = conclusion.subjects[0]
    lines = findings.advice(replace(first.finding, obstacle=None))
    if conclusion.ranks:
        lines = ranks.advice(conclusion.ranks)
    elif stock.is_at_rendezvous(conclusion.chain.hops[0].node.stack):
        lines = [ranks.START_THE_OTHERS]
    elif conclusion.dead_end:
        lines = dead_ends.advice(conclusion.dead_end, job)
    elif _tells_chain(conclusion):
        lines = chain_advice(job, conclusion.chain)
    elif conclusion.verdict == "working":
        timed = first.finding.position and first.finding.position.seconds_left
        note = "; the estimate covers the running tasks only" if timed and first.is_worker else ""
        lines = [f"let it run{note}", *lines]
    elif conclusion.verdict == "busy" and first.finding.standing:
        lines.append("`--seconds 60` watches long enough for a slow loop to take a step")
    # Suggest one command for the whole job, rather than one for each worker.
    obstacles = {member.finding.obstacle for member in job.members}
    if "refused" in obstacles:
        lines.append(f"for lines and positions, {pyspy.elevated_why(job.root.pid)}")
    elif "no py-spy" in obstacles:
        lines.append("for lines and positions: pip install py-spy")
    return lines


def as_data(job: Job, conclusion: Conclusion, variables: Variables) -> dict[str, Any]:
    working = conclusion.verdict == "working"
    return {
        "pid": job.root.pid,
        "verdict": conclusion.verdict,
        "summary": summary(job, conclusion),
        "dead_end": conclusion.dead_end_name,
        "chain": chain.as_data(job, conclusion.chain),
        "ranks": [asdict(rank) for rank in sorted(job.ranks, key=lambda rank: rank.number)],
        "position": waits.position_data(combined(conclusion.subjects) if working else None),
        "help": advice(job, conclusion),
        "seconds": round(job.seconds, 2),
        "processes": [
            _member_data(job, member, variables)
            for member in _as_concluded(job, conclusion).members
        ],
    }


def _as_concluded(job: Job, conclusion: Conclusion) -> Job:
    """A process works if the chain ends at a thread of its that does."""
    working = {m.pid: m for m in conclusion.subjects if conclusion.verdict == "working"}
    return replace(job, members=tuple(working.get(m.pid, m) for m in job.members))


def _member_data(job: Job, member: Member, variables: Variables) -> dict[str, Any]:
    status = None
    if published := member.published:
        status = {**asdict(published.last), "items_per_second": published.items_per_second}
    return {
        **findings.as_data(member.finding),
        "summary": _state(job, [member]),
        "parent": member.parent,
        "command": member.command,
        "role": member.role,
        "status": status,
        **({"locals": dict(variables[member.pid])} if member.pid in variables else {}),
    }


def _grouped(root: Member, others: list[Member], conclusion: Conclusion) -> list[list[Member]]:
    """Those that decide the verdict first, then the root, then the rest with the rarest first."""
    groups = [[root], *sorted(_alike(others), key=lambda group: (group[0].idle, len(group)))]
    return sorted(groups, key=lambda group: not _decides(group, conclusion))


def _decides(group: Sequence[Member], conclusion: Conclusion) -> bool:
    return not {m.pid for m in group}.isdisjoint(m.pid for m in conclusion.subjects)


def _alike(members: Sequence[Member]) -> list[list[Member]]:
    """Group the processes that are doing the same thing."""
    groups: dict[Hashable, list[Member]] = defaultdict(list)
    for member in members:
        finding = member.finding
        doing: Hashable
        if member.idle:
            doing = "idle"
        elif finding.verdict == "working":
            doing = finding.position and (finding.position.file, finding.position.function)
        elif finding.activity.busy:  # Its line keeps changing, so group by function.
            doing = finding.where and (finding.where.file, finding.where.function)
        else:
            doing = (finding.where, finding.wait and finding.wait.kind, finding.activity.starvation)
        groups[member.role, member.command, finding.verdict, doing].append(member)
    return list(groups.values())


def _merged(group: Sequence[Member]) -> Finding:
    return replace(group[0].finding, position=combined(group))


def _block(job: Job, end: Conclusion, group: list[Member], variables: Variables) -> list[str]:
    first = group[0]
    finding = first.finding
    name = _who(group) if len(group) == 1 else f"{_who(group)} ({_pids(group)})"
    if first is job.root or (first.command != job.root.command and not first.is_worker):
        name += f" ({first.command})"
    decides = _decides(group, end)
    # Do not repeat what the first line of the screen has said in full.
    repeated = decides and finding.verdict == ("deadlocked" if end.dead_end else end.verdict)
    lines = [f"{name}: {finding.verdict if repeated else _state(job, group)}"]
    if call := next((rank.call for rank in job.ranks if rank.pid == first.pid), None):
        # To the system, this is only a wait on some lock.
        lines = [f"{name}: waiting in {call.operation}"]
    if first.idle:
        return lines
    body = findings.location_lines(finding)
    if call or _only_waits_for_children(job, first):
        body = body[:1]
    elif repeated or not (decides and end.dead_end):
        # The evidence of a single process says nothing about a dead end.
        body += _published(group) + findings.evidence(_merged(group))
    if not decides and finding.verdict in ("deadlocked", "starved"):
        body += [f"help: {line}" for line in findings.advice(replace(finding, obstacle=None))]
    body += [f"{name} = {value}" for name, value in variables.get(first.pid, {}).items()]
    return lines + [f"  {line}" for line in body]


def _state(job: Job, group: Sequence[Member]) -> str:
    first = group[0]
    if first.idle:
        return "idle, waiting for a task"
    if _only_waits_for_children(job, first):
        workers = all(member.is_worker for member in job.descendants(first))
        return f"only waiting for its {'workers' if workers else 'children'}"
    if first.finding.verdict == "working" and first.finding.position is None:
        return f"working: {waits.advance(Node(first, first.finding.stack))}"
    return findings.state(_merged(group))


def _only_waits_for_children(job: Job, member: Member) -> bool:
    occupied = any(not child.idle for child in job.descendants(member))
    return occupied and stock.waits_for_children(member.finding)


def _published(group: Sequence[Member]) -> list[str]:
    if not (first := group[0].published):
        return []
    readings = [member.published for member in group if member.published]
    done = sum(reading.last.items_done for reading in readings)
    rate = sum(reading.items_per_second for reading in readings)
    line = f"{plural(done, 'item')} done for its {first.last.job}"
    if rate:
        line += f", {waits.rate(replace(first.job_position, rate=rate))}"
    if items := [f"{r.last.item:,}" for r in readings if r.last.item is not None]:
        line += f"; now on item {some(items)}"
    return [line]


def _who(group: Sequence[Member]) -> str:
    role = group[0].role
    return f"{role} {group[0].pid}" if len(group) == 1 else plural(len(group), role)


def _who_is(group: Sequence[Member]) -> str:
    return f"{_who(group)} {'is' if len(group) == 1 else 'are'}"


def _pids(group: Sequence[Member]) -> str:
    return some([str(member.pid) for member in group])


def refused(pid: int, refusal: Refusal, command: str, python_below: int | None) -> str:
    match refusal:
        case "gone":
            return f"there is no running process {pid}; `unstuck why` lists the Python ones"
        case "not ours":
            return f"process {pid} belongs to another user; {pyspy.elevated_why(pid)}"
        case "not python":
            hint = f"; its descendant is: unstuck why {python_below}" if python_below else ""
            return escape_controls(f"process {pid} ({command}) is not Python{hint}")


def ended(pid: int) -> str:
    return f"process {pid} ended while it was being watched"


def candidate_table(candidates: Sequence[Candidate]) -> list[str]:
    if not candidates:
        return ["No other Python program is running."]
    rows = [("PID", "USER", "AGE", "CPU", "CHILDREN", "COMMAND")]
    rows += [
        (
            str(c.pid),
            c.user,
            duration(max(c.age, 1)),
            f"{c.cores:.0%}",
            str(c.descendants),
            c.command,
        )
        for c in candidates
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows]
    return [*map(escape_controls, lines), "", f"Ask about one: unstuck why {candidates[0].pid}"]
