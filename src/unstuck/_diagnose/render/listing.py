"""What `unstuck why` says when it has no job to judge."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from unstuck._diagnose.collect.process_tree import Refusal
from unstuck._diagnose.render import advice
from unstuck._diagnose.render.words import at_least, at_most, time_range
from unstuck._report.text import duration, escape_controls


def refused(pid: int, refusal: Refusal, command: str, python_below: int | None) -> str:
    match refusal:
        case "gone":
            return f"there is no running process {pid}; `unstuck why` lists the Python ones"
        case "not ours":
            how = advice.elevated_why(pid, sys.executable, sys.platform)
            return f"process {pid} belongs to another user; {how}"
        case "not python":
            hint = f"; its descendant is: unstuck why {python_below}" if python_below else ""
            return escape_controls(f"process {pid} ({command}) is not Python{hint}")


def ended(pid: int) -> str:
    return f"process {pid} ended while it was being watched"


def no_such_job(name: str) -> str:
    name = name or "''"
    return escape_controls(f"no Python program named {name} is running; `unstuck why` lists them")


def candidate_table(jobs: Sequence[Mapping[str, Any]]) -> list[str]:
    """`jobs` are as the JSON has them."""
    if not jobs:
        return ["No other Python program is running."]
    rows = [("PID", "USER", "AGE", "CPU", "CHILDREN", "VERDICT", "TIME LEFT", "COMMAND")]
    rows += [
        (
            str(job["pid"]),
            job["user"],
            duration(max(job["age"], 1)),
            f"{job['cores']:.0%}",
            str(job["descendants"]),
            job["verdict"] or "-",
            _time_left(job["position"] or {}),
            job["notebook"] or job["command"],
        )
        for job in jobs
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows]
    if not all(job["verdict"] for job in jobs):
        lines += [
            "",
            "A job without a verdict is another user's, or there was no time to look at it.",
        ]
    return [*map(escape_controls, lines), "", f"Ask about one: unstuck why {jobs[0]['pid']}"]


def _time_left(position: Mapping[str, Any]) -> str:
    if whole := position.get("seconds_left"):
        return time_range(*whole) if whole[0] or whole[1] < 2 else at_most(whole[1])
    least = position.get("at_least") or 0
    return at_least(least) if least >= 2 else "-"
