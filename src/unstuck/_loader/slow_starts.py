"""Says, once, when starting spawned workers has become a large part of the run."""

from __future__ import annotations

import time

from unstuck._report.output import Reporter

_WORTH_A_NOTICE = 30.0  # seconds, if they are also a fifth of the run
_ADVICE = (
    "keep a loader's workers with persistent_workers=True, or let them serve later epochs and"
    " loaders with reuse_workers=True (--reuse-workers), if what they cache stays valid"
)
_spent = 0.0  # over all epochs and loaders
_has_said = False


def count(seconds: float, reporter: Reporter, advice: str = "") -> None:
    """Add the time that one start has taken."""
    global _spent, _has_said
    _spent += seconds
    if _spent <= _WORTH_A_NOTICE or _has_said:
        return
    import psutil

    run = max(_spent, time.time() - psutil.Process().create_time())
    if _spent > run / 5:
        _has_said = True
        lines = [
            f"starting DataLoader workers has taken {_spent:.0f} s, {_spent / run:.0%} of this run:"
            " each new worker imports your modules again",
            f"help: {advice or _ADVICE}",
        ]
        reporter.say("slow_start", lines, seconds=_spent)
