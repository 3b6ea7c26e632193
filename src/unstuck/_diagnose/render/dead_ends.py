"""Words for the well-known ways in which the standard library's processes wait for ever."""

from __future__ import annotations

from unstuck._diagnose.render.chain import exit_words
from unstuck._diagnose.rules.dead_ends import DeadEnd
from unstuck._diagnose.rules.job import Job
from unstuck._report.text import duration, plural


def summary(dead_end: DeadEnd, job: Job, who: str) -> str:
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
        case "respawning":
            deaths = f"{plural(len(dead_end.exits), 'worker')} died in {duration(job.seconds)}"
            return f"a Pool is respawning its workers for ever: at least {deaths}"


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
        case "respawning":
            return [
                "their error is in this job's output: usually the initializer raises, an import"
                " fails, or `if __name__ == '__main__':` is missing"
            ]


def _deaths(dead_end: DeadEnd) -> str:
    for exit in dead_end.exits:
        if exit.code:
            return f" (pid {exit.pid}, {exit_words(exit.code)})"
    return ""
