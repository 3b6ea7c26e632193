"""Divides a loop's wait among its causes, and among the lines that the workers were on."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

PARTS = ("start_up", "reading", "collating", "transfer", "pinning", "sampler", "recovery", "pause")


def divide(
    waited: float, timed: Mapping[str, float], work: Mapping[str, float]
) -> dict[str, float]:
    """The parts of a wait, which add up to it.

    Those in `timed` were measured in the loop. For the rest of the time it waited for workers,
    and that is divided as their `work` was.
    """
    parts = dict.fromkeys(PARTS, 0.0)
    known, worked = sum(timed.values()), sum(work.values())
    for name, seconds in timed.items():
        parts[name] += seconds * min(1.0, waited / known) if known else 0.0
    for name, share in work.items() if worked else [("reading", 1.0)]:
        parts[name] += max(0.0, waited - known) * share / (worked or 1.0)
    return parts


@dataclass(frozen=True)
class HotLine:
    """A line of the user's code, and the time that samples found there."""

    file: str
    line: int
    function: str
    call: str  # the library call under it that took longest, if it has one
    caller: str  # the user's line that led here, as "file.py:12", if there is one
    part: str  # one of PARTS
    seconds: float
    blocked: float | None  # of which, off the CPU and not ready to run; None if that is unknown
    share: float = 0.0  # of a loader's wait, or of a pool's work


def hottest(
    rows: Iterable[HotLine], sampled: Mapping[str, float], shares: Mapping[str, float]
) -> list[HotLine]:
    """Merge the rows of each line, largest share first.

    `sampled` is all the time that samples found in each part. The lines of a part divide that
    part's share among them.
    """
    by_line = defaultdict[tuple[str, int], list[HotLine]](list)
    for row in rows:
        by_line[row.file, row.line].append(row)
    lines = []
    for group in by_line.values():
        calls = Counter[str]()
        for row in group:
            calls[row.call] += round(row.seconds * 1e6)
        known = [row.blocked for row in group if row.blocked is not None]
        lines.append(
            replace(
                max(group, key=lambda row: row.seconds),
                call=calls.most_common(1)[0][0],
                seconds=sum(row.seconds for row in group),
                blocked=sum(known) if known else None,
                share=sum(
                    shares.get(row.part, 0.0) * row.seconds / max(row.seconds, sampled[row.part])
                    for row in group
                    if row.seconds
                ),
            )
        )
    return sorted(lines, key=lambda line: (-line.share, -line.seconds))
