"""Picks the count of workers for `num_workers="auto"` from what the loop has just done."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Spell:
    """A stretch of the loop. Times are seconds for each batch."""

    period: float
    waiting: float  # of which, in the loader
    work: float  # reading and collating, wherever that ran
    cores_used: float  # by the workers and the loop together


def first_count(cores: int, ranks: int) -> int:
    return max(1, cores // ranks)


def next_count(count: int, spell: Spell, cores: float, most: int, may_go_inline: bool) -> int:
    """`cores` is this rank's share. 0 means the main process."""
    consumer = spell.period - spell.waiting
    if count == 0:  # a batch that costs so much more than it did will pay for a worker
        return 1 if spell.work > 0.002 and spell.waiting > 0.2 * spell.period else 0
    if may_go_inline and spell.work < 0.001 and consumer + spell.work < 0.9 * spell.period:
        return 0
    if spell.waiting > 0.1 * spell.period:
        room = cores / max(spell.cores_used, 0.01)  # above 1 when workers wait for I/O
        grown = math.ceil(count * min(room, 8.0, spell.period / max(consumer, 1e-9)))
        return max(count, min(most, grown)) if room > 2 else count
    return max(1, min(count, math.ceil(1.5 * spell.work / spell.period)))
