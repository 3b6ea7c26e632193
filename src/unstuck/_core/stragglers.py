"""Finds the rank that the others keep waiting for, from when each entered its collectives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

_SMALLEST_DELAY = 0.1  # of the time
_FEWEST_COLLECTIVES = 3


@dataclass(frozen=True)
class RankEpoch:
    waited_share: float  # of the epoch, for data
    arrivals: dict[str, float]  # when it entered each of its latest collectives
    line: str = ""  # where its loader spent most


@dataclass(frozen=True)
class Straggler:
    rank: int
    delay: float  # the share of the time in which the others waited for it
    cause: Literal["data", "step"]
    others_waited: float  # their usual share for data


def find(ranks: Sequence[RankEpoch]) -> Straggler | None:
    """Collectives make all ranks' steps equally long, so only their arrivals tell them apart."""
    shares = [rank.waited_share for rank in ranks]
    # Without a record of arrivals, only a wait for data can be seen.
    delays = _delays(ranks) or [share - min(shares) for share in shares]
    slowest = max(range(len(ranks)), key=delays.__getitem__)
    delay, others = delays[slowest], [n for n in range(len(ranks)) if n != slowest]
    # Where the ranks take turns at being late, none is to blame.
    if delay < _SMALLEST_DELAY or delay < 2 * median(delays[n] for n in others):
        return None
    usual = median(shares[n] for n in others)
    is_data = shares[slowest] - usual >= delay / 2
    return Straggler(slowest, delay, "data" if is_data else "step", usual)


def _delays(ranks: Sequence[RankEpoch]) -> list[float]:
    entered = defaultdict[str, list[tuple[float, int]]](list)
    for number, rank in enumerate(ranks):
        for collective, at in rank.arrivals.items():
            entered[collective].append((at, number))
    shared = sorted(sorted(times) for times in entered.values() if len(times) > 1)
    if len(shared) < _FEWEST_COLLECTIVES:
        return []
    late, counted_to = [0.0] * len(ranks), [0.0] * len(ranks)
    for *others, (last, number) in shared:
        # Collectives overlap, as the buckets of one backward pass do. Each moment counts once.
        since = max(median(at for at, _ in others), counted_to[number])
        late[number] += max(0.0, last - since)
        counted_to[number] = max(last, counted_to[number])
    span = max(counted_to) - shared[0][0][0]
    return [seconds / span for seconds in late] if span else []
