"""Names each well-known dead end, and its fix."""

from __future__ import annotations

import signal

from unstuck._diagnose.render import findings
from unstuck._diagnose.rules.dead_ends import DeadEnd
from unstuck._diagnose.rules.job import Exit, Job
from unstuck._diagnose.rules.verdict import Finding
from unstuck._report.text import duration, plural


def summary(dead_end: DeadEnd, job: Job, who: str) -> str:
    """`who` names the processes of the dead end, with its verb."""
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
            return inherited(dead_end.members[0].finding, who)


def inherited(finding: Finding, who: str) -> str:
    if finding.inherited == "OpenMP":
        return f"{who} stuck in an OpenMP thread pool, whose threads fork did not copy"
    return f"{who} stuck on a lock, most likely one that was held at the moment of fork"


def advice(dead_end: DeadEnd, job: Job) -> list[str]:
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
    failed = [exit for exit in dead_end.exits if exit.code]
    return f" ({_death(failed[0])})" if failed else ""


def _death(exit: Exit) -> str:
    code = exit.code or 0
    if code > 0:
        return f"pid {exit.pid}, exit code {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"pid {exit.pid}, {names.get(-code, f'signal {-code}')}"
