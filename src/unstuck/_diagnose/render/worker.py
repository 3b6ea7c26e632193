"""What the waits within one worker add to a loader's or pool's own notice."""

from __future__ import annotations

from unstuck._diagnose.render import chain
from unstuck._diagnose.render.advice import advice
from unstuck._diagnose.rules import forks
from unstuck._diagnose.rules.graph import follow
from unstuck._diagnose.rules.job import Job, Member
from unstuck._diagnose.rules.verdict import Finding


def cause(finding: Finding, threads_at_fork: list[str]) -> list[str]:
    """The cause and the fix, or nothing if the finding says as much by itself."""
    if finding.verdict not in ("waiting", "deadlocked") or not finding.stacks:
        return []
    job = Job((Member(finding, parent=0, command="", role="worker"),))
    found = follow(job, finding.pid)
    node, step = found.end.node, found.end.step
    plain = step.kind in ("system", "workers", "unknown") and not (node.wait and node.wait.peers)
    if plain and len(found.hops) == 1:
        return []
    lines = [chain.summary(job, found)]
    if step.kind == "fork" and threads_at_fork and not forks.library_of(node):
        lines.append(f"threads alive when the workers were forked: {', '.join(threads_at_fork)}")
    return lines + [f"help: {line}" for line in advice(job, found)]
