"""Takes one full look at a job, and prints the answer as JSON.

The watchdog runs this as a child, which Yama lets read the job too. The memory that a look takes
goes with the child, and a look that fails or blocks does not take the watchdog with it.
"""

from __future__ import annotations

import ast
import json
import os
import re
import sys
from dataclasses import asdict

from unstuck._diagnose.job_watch import JobWatch
from unstuck._diagnose.render import jobs
from unstuck._diagnose.rules.activity import PROOF_SECONDS
from unstuck._diagnose.rules.conclusion import Conclusion, conclude
from unstuck._os.stacks import source_lines
from unstuck._watchdog.stalls import Answer

_CLOCK = re.compile(r"(^|\.)(time|monotonic|perf_counter|now|utcnow)(_ns)?$")


def look(pid: int) -> Answer | None:
    """None if the job has ended."""
    if (job := JobWatch(pid, PROOF_SECONDS).look()) is None:
        return None
    conclusion = conclude(job)
    data = jobs.as_data(job, conclusion, {})
    # Where stacks cannot be read, as on macOS without root, every healthy job looks like this.
    is_hidden = conclusion.verdict in ("busy", "starved") and all(
        member.finding.obstacle == "refused" and member.finding.activity.busy
        for member in conclusion.subjects
    )
    passes_time = _passes_time(conclusion)
    return Answer(
        conclusion.verdict,
        at_rest=conclusion.at_rest or is_hidden or passes_time,
        place=repr((conclusion.place, passes_time)),  # Another wait in that loop is no rest.
        lines=jobs.notice(job, conclusion),
        pids=[member.pid for member in conclusion.subjects],
        is_outside=not any(map(job.has, conclusion.subjects)),
        cost=sum(os.times()[:4]),
        facts={key: data[key] for key in ("summary", "chain", "help") if key in data},
        ranks=data["ranks"],
    )


def _passes_time(conclusion: Conclusion) -> bool:
    """Whether the job sleeps in a loop that only the clock ends, which is one sleep in parts."""
    *way, end = conclusion.chain.hops
    loop, wait = end.node.facts.loop, end.node.wait
    if conclusion.verdict != "waiting" or not (loop and wait and wait.kind == "sleep"):
        return False
    if loop.retries or loop.watches_workers or any(hop.node.runs_users_code for hop in way):
        return False
    try:
        nodes = ast.walk(ast.parse("".join(source_lines(loop.header.file))))
    except (SyntaxError, ValueError, RecursionError):
        return False
    loops = (n for n in nodes if isinstance(n, ast.While) and n.lineno == loop.header.line)
    return any(map(_ends_by_the_clock, loops))


def _ends_by_the_clock(loop: ast.While) -> bool:
    calls = [ast.unparse(node.func) for node in ast.walk(loop.test) if isinstance(node, ast.Call)]
    asks_the_clock = bool(calls) and all(map(_CLOCK.search, calls))
    leaves = any(isinstance(node, ast.Break | ast.Return | ast.Raise) for node in ast.walk(loop))
    return isinstance(loop.test, ast.Compare) and asks_the_clock and not leaves


if __name__ == "__main__":
    answer = look(int(sys.argv[1]))
    print(json.dumps(answer and asdict(answer), default=repr))
