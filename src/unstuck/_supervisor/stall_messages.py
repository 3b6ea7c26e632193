"""Sentences about workers that make no progress."""

from __future__ import annotations

from typing import TYPE_CHECKING

from unstuck._report.text import duration
from unstuck._supervisor.messages import who

if TYPE_CHECKING:
    from unstuck._diagnose.worker_watch import Finding


def stalled(name: str, doing: str, seconds: float, finding: Finding) -> list[str]:
    subject = f"{who(name, finding.pid)}, {duration(seconds)} {doing},"
    lines = finding.places if finding.verdict == "working" else finding.lines("")
    return [f"{subject} {finding.headline}", *lines]


def also_stalled(names: list[str]) -> str:
    return f"no progress either in {', '.join(names[:8])}{', ...' * (len(names) > 8)}"


def deadlocked(name: str, doing: str, finding: Finding, threads_at_fork: list[str]) -> list[str]:
    lines = [f"{who(name, finding.pid)}, {doing}, {finding.headline}"]
    return [*lines, *finding.lines(", ".join(threads_at_fork))]


def outlives_sigterm(name: str, pid: int, seconds: float, finding: Finding | None) -> list[str]:
    return [
        f"the workers were terminated {duration(seconds)} ago; still running is {who(name, pid)},"
        " which handles or ignores SIGTERM",
        *(finding.places if finding else []),
        f"help: have the handler exit; to stop waiting, press Ctrl-C or `kill -KILL {pid}`",
    ]


def slow_server(pid: int, seconds: float) -> list[str]:
    return [
        f"the fork server (pid {pid}) has started no worker for {duration(seconds)}; it imports"
        " its preloads first",
        f"help: `unstuck why {pid}` shows where it is",
    ]


def may_be_woken(signal: str | None) -> str:
    return (
        f"only a signal handler, such as the one for {signal}, can end this wait; if none is meant"
        " to, it is a deadlock"
    )
