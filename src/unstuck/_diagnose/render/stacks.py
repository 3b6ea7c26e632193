"""The whole stack of every thread and task, for `why --stack`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from unstuck._diagnose.judge.job import Node, grouped
from unstuck._diagnose.judge.report import Report
from unstuck._diagnose.render import hops, words
from unstuck._report.text import escape_controls, some


def _nodes(report: Report) -> list[Node]:
    members = report.job.everyone.values()
    nodes = (n for m in members for n in sorted(m.nodes.values(), key=lambda n: not n.is_main))
    return [node for node in nodes if node.frames]


def lines(report: Report) -> list[str]:
    """Like stacks are shown once."""
    alike = grouped(_nodes(report), lambda node: node.frames)
    names = {frames: list(map(hops.name, nodes)) for frames, nodes in alike.items()}
    found = ["", "Stacks, with the innermost call last:" if names else "No stack could be read."]
    for frames, group in names.items():
        found += ["", some(group) + f" ({len(group)} alike)" * (len(group) > 1)]
        found += (f"  {words.place(report.job, frame)}" for frame in reversed(frames))
    return list(map(escape_controls, found))


def as_data(report: Report) -> list[dict[str, Any]]:
    return [
        {
            "pid": node.member.pid,
            "name": node.strand.name,
            "is_task": node.is_task,
            "frames": list(map(asdict, node.frames)),
        }
        for node in _nodes(report)
    ]
