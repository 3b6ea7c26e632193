"""What is said about the time that workers take to start."""

from __future__ import annotations


def slow_starts(seconds: float, of: float) -> list[str]:
    return [
        f"starting DataLoader workers has taken {seconds:.0f} s, {seconds / of:.0%} of this run:"
        " each new worker imports your modules again",
        "help: keep a loader's workers with persistent_workers=True, or let them serve later epochs"
        " and loaders with reuse_workers=True (--reuse-workers), if what they cache stays valid",
    ]
