"""The screen and the JSON of `unstuck why`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from unstuck._diagnose.probes import pyspy
from unstuck._diagnose.probes.process_tree import Candidate, Refusal
from unstuck._diagnose.render import findings, waits
from unstuck._diagnose.rules import stock
from unstuck._diagnose.rules.conclusion import Conclusion, combined
from unstuck._diagnose.rules.dead_ends import DeadEnd
from unstuck._diagnose.rules.job import Job, Member
from unstuck._diagnose.rules.verdict import Finding
from unstuck._os.native import processes
from unstuck._report.text import duration, escape_controls, plural

LIVE_HINT = "Ctrl-C ends this view, not the job."
_MOST_GROUPS = 4
_MOST_PIDS = 3

Variables = Mapping[int, Mapping[str, str]]


def screen(job: Job, conclusion: Conclusion, variables: Variables) -> list[str]:
    lines = [f"{conclusion.verdict}: {summary(job, conclusion)}"]
    lines += [f"  help: {line}" for line in advice(job, conclusion)]
    groups = _grouped(job.root, list(job.descendants(job.root)), conclusion)
    for group in groups[:_MOST_GROUPS]:
        lines += ["", *_block(job, conclusion, group, variables)]
    footer = f"Watched {plural(len(job.members), 'process')} for {duration(job.seconds)}."
    if helpers := sum(member.role == "helper" for member in job.members[1:]):
        footer += f" Not shown: {plural(helpers, 'idle helper')}."
    if hidden := sum(map(len, groups[_MOST_GROUPS:])):
        footer += f" {hidden} more are in --json."
    return [escape_controls(line) for line in (*lines, "", footer)]


def notice(job: Job, conclusion: Conclusion) -> list[str]:
    """The answer for the job's own log."""
    where = findings.location_lines(conclusion.subjects[0].finding)
    return [summary(job, conclusion), *where, *(f"help: {h}" for h in advice(job, conclusion))]


def summary(job: Job, conclusion: Conclusion) -> str:
    if conclusion.dead_end:
        return _dead_end_summary(conclusion.dead_end, job, _who_is(conclusion.subjects))
    subjects = _leading_group(conclusion)
    finding = _merged(subjects)
    if conclusion.verdict == "working" and finding.position is None:
        return "results keep coming" + (f" from {_who(subjects)}" if subjects[0].is_worker else "")
    text = findings.state(finding)
    if conclusion.verdict == "waiting":
        return f"{_who_is(subjects)} {_state(job, subjects)}"
    if finding.inherited:
        return _inherited(finding, _who_is(subjects))
    text = text.partition(": ")[2]
    return text if subjects == [job.root] else f"{text} ({_who(subjects)})"


def advice(job: Job, conclusion: Conclusion) -> list[str]:
    subjects = _leading_group(conclusion)
    first = subjects[0]
    lines = findings.advice(replace(first.finding, obstacle=None))
    if conclusion.dead_end:
        lines = _dead_end_advice(conclusion.dead_end, job)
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
        "dead_end": conclusion.dead_end.kind if conclusion.dead_end else None,
        "position": waits.position_data(combined(conclusion.subjects) if working else None),
        "help": advice(job, conclusion),
        "seconds": round(job.seconds, 2),
        "processes": [_member_data(job, member, variables) for member in job.members],
    }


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
    """The processes that decide the verdict first, then the root, then the rest."""
    groups = [[root], *_alike(others)]
    return sorted(groups, key=lambda group: group[0] not in conclusion.subjects)


def _alike(members: Sequence[Member]) -> list[list[Member]]:
    """Group the processes that are doing the same thing, the largest group first."""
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
    return sorted(groups.values(), key=len, reverse=True)


def _leading_group(conclusion: Conclusion) -> list[Member]:
    groups = _alike(conclusion.subjects)
    return next((group for group in groups if group[0].finding.position), groups[0])


def _merged(group: Sequence[Member]) -> Finding:
    return replace(group[0].finding, position=combined(group))


def _block(job: Job, end: Conclusion, group: list[Member], variables: Variables) -> list[str]:
    first = group[0]
    finding = first.finding
    name = _who(group) if len(group) == 1 else f"{_who(group)} ({_pids(group)})"
    if first is job.root or (first.command != job.root.command and not first.is_worker):
        name += f" ({first.command})"
    decides = first in end.subjects
    # Do not repeat what the first line of the screen has said in full.
    if end.dead_end:
        repeated = decides and finding.verdict == "deadlocked"
    else:
        repeated = group == _leading_group(end) or (decides and end.verdict == "starved")
    lines = [f"{name}: {finding.verdict if repeated else _state(job, group)}"]
    if first.idle:
        return lines
    body = findings.location_lines(finding)
    if _only_waits_for_children(job, first):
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
        return "working: results keep coming"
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
    line = f"{plural(done, 'item')} done for unstuck's {first.last.job}"
    if rate:
        line += f", {waits.rate(replace(first.job_position, rate=rate))}"
    if items := [f"{r.last.item:,}" for r in readings if r.last.item is not None]:
        line += f"; now on item {_some(items)}"
    return [line]


def _who(group: Sequence[Member]) -> str:
    role = group[0].role
    return f"{role} {group[0].pid}" if len(group) == 1 else plural(len(group), role)


def _who_is(group: Sequence[Member]) -> str:
    return f"{_who(group)} {'is' if len(group) == 1 else 'are'}"


def _pids(group: Sequence[Member]) -> str:
    return _some([str(member.pid) for member in group])


def _some(items: Sequence[str]) -> str:
    return ", ".join([*items[:_MOST_PIDS], *(["..."] if len(items) > _MOST_PIDS else [])])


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


def _dead_end_summary(dead_end: DeadEnd, job: Job, who: str) -> str:
    """`who` is the sentence's subject and verb, such as "2 workers are"."""
    match dead_end.kind:
        case "lost task":
            return "a Pool waits for a task that no worker has: its worker was killed or exited"
        case "child died starting":
            return f"{who} blocked writing to a child that died while starting{_deaths(dead_end)}"
        case "child died":
            wait = dead_end.members[0].finding.wait
            doing = "writing to" if wait and wait.writing else "reading from"
            return f"{who} blocked {doing} a child that died{_deaths(dead_end)}"
        case "unread pipe":
            parent, child = (member.pid for member in dead_end.members)
            return f"process {parent} waits for {child} to end, but never reads the pipe it filled"
        case "respawning":
            deaths = f"{plural(len(dead_end.exits), 'worker')} died in {duration(job.seconds)}"
            return f"a Pool is respawning its workers for ever: at least {deaths}"
        case "inherited lock" | "inherited OpenMP":
            return _inherited(dead_end.members[0].finding, who)


def _inherited(finding: Finding, who: str) -> str:
    if finding.inherited == "OpenMP":
        return f"{who} stuck in an OpenMP thread pool, whose threads fork did not copy"
    return f"{who} stuck on a lock, most likely one that was held at the moment of fork"


def _dead_end_advice(dead_end: DeadEnd, job: Job) -> list[str]:
    match dead_end.kind:
        case "lost task":
            cause = "look for a crash, an exit inside the task, or an out-of-memory kill (dmesg)"
            if job.oom_kills:
                kills = plural(job.oom_kills, "process")
                cause = (
                    f"the kernel has killed {kills} of this cgroup for memory: use fewer workers"
                )
            return [cause, "unstuck.Pool and ProcessPoolExecutor raise when a worker dies"]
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
        case "unread pipe":
            return [
                "read first: communicate() in place of wait(), or empty the queue before join()"
            ]
        case "respawning":
            return [
                "their error is in this job's output: usually the initializer raises, an import"
                " fails, or `if __name__ == '__main__':` is missing"
            ]
        case "inherited lock" | "inherited OpenMP":
            return findings.advice(dead_end.members[0].finding)


def _deaths(dead_end: DeadEnd) -> str:
    for exit in dead_end.exits:
        if exit.code:
            how = f"exit code {exit.code}" if exit.code > 0 else processes.exit_name(exit.code)
            return f" (pid {exit.pid}, {how})"
    return ""
