"""Takes one full look at a job, and prints the answer as JSON.

The watchdog runs this as a child, which Yama lets read the job too. The memory that a look takes
goes with the child, and a look that fails or blocks does not take the watchdog with it.
"""

from __future__ import annotations

import json
import os
import sys
from dataclasses import asdict

from unstuck._diagnose.job_watch import JobWatch
from unstuck._diagnose.render import jobs
from unstuck._diagnose.rules.activity import PROOF_SECONDS
from unstuck._diagnose.rules.conclusion import conclude
from unstuck._watchdog.stalls import Answer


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
    return Answer(
        conclusion.verdict,
        at_rest=conclusion.at_rest or is_hidden,
        place=repr(conclusion.place),
        lines=jobs.notice(job, conclusion),
        pids=[member.pid for member in conclusion.subjects],
        is_outside=not any(map(job.has, conclusion.subjects)),
        cost=sum(os.times()[:4]),
        facts={key: data[key] for key in ("summary", "chain", "help") if key in data},
        ranks=data["ranks"],
    )


if __name__ == "__main__":
    answer = look(int(sys.argv[1]))
    print(json.dumps(answer and asdict(answer), default=repr))
