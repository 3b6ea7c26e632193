"""Gives each late rank the answer that `why` would give for that rank alone."""

from __future__ import annotations

from dataclasses import replace

from unstuck._diagnose.render import jobs
from unstuck._diagnose.rules.collectives import Rank
from unstuck._diagnose.rules.conclusion import combined, conclude
from unstuck._diagnose.rules.job import Job
from unstuck._report.text import location, place


def with_accounts(job: Job) -> Job:
    """An account is text, since it may be printed on another machine."""
    return replace(job, ranks=tuple(_with_account(job, rank) for rank in job.ranks))


def _with_account(whole: Job, rank: Rank) -> Rank:
    if rank.call or (job := whole.of_rank(rank)) is None:
        return rank
    conclusion = conclude(job)
    verdict, position = conclusion.verdict, combined(conclusion.subjects)
    summary, *rest = jobs.paragraph(job, conclusion)
    places = [line for line in rest if not line.startswith("help: ")]
    # The chain may end in another process, and the rank's own line is what the user asks for.
    if rank.where and places and not any(location(rank.where) in line for line in places):
        places.append(f"rank {rank.number} {place(rank.where)}")
    own = (f"{subject} is " for subject in (f"{job.root.role} {rank.pid}", "the main thread"))
    if subject := next(filter(summary.startswith, own), None):
        summary = f"is {summary.removeprefix(subject)}"
    elif verdict in ("working", "busy", "starved"):
        summary = "is stopped" if rank.state == "stopped" else f"is {verdict}: {summary}"
    else:
        summary = f"is held up: {summary}"
    # How long a worker needs for its task says little about the rank's loop.
    is_own = position and all(member.pid == rank.pid for member in conclusion.subjects)
    # A rank that polls or sleeps may well wait for what the others would do after the collective.
    end = conclusion.chain.end
    wait = end.node.wait if end.node.member is job.root else None
    idles = end.step.kind == "poll" or (wait and wait.kind in ("sleep", "signal"))
    return replace(
        rank,
        verdict=verdict,
        seconds_left=position.seconds_left if position and is_own else None,
        account=(summary, *(places or ([place(rank.where)] if rank.where else []))),
        advice="" if idles else "; ".join(jobs.advice(job, conclusion)[:2]),
    )
