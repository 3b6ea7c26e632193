"""Picks the count of workers for `num_workers="auto"` from what the loop has just done."""

from __future__ import annotations

import math
from dataclasses import dataclass

_FIRST_SPELL, _LONGEST_SPELL = 0.08, 2.0
_QUICK_BATCH = 0.001  # seconds; only such a one can cost more to send than to read


@dataclass(frozen=True)
class Spell:
    """A stretch of the loop. Times are seconds for each batch."""

    period: float
    waiting: float  # of which, in the loader
    work: float  # reading and collating, wherever that ran
    cores_used: float  # by the workers and the loop together
    start_up: float = 0.0  # the workers', spread over the epoch


class Tuner:
    """One for each loader, over all its epochs. A count of 0 means the main process."""

    def __init__(self, cores: float) -> None:
        """`cores` is this rank's share."""
        self.count, self._cores = max(1, int(cores)), cores
        self._to_beat: tuple[float, int] | None = None  # the period that a count of workers gave
        self._inline_lost = False
        self.spell_seconds = _FIRST_SPELL  # how long to watch before the next see()

    def see(self, spell: Spell, most: int, may_go_inline: bool) -> None:
        self.spell_seconds = min(1.5 * self.spell_seconds, _LONGEST_SPELL)
        if self.count == 0:
            self.count = self._after_inline(spell)
        elif may_go_inline and not self._inline_lost and _may_be_quicker_inline(spell):
            self._to_beat, self.count = (spell.period + spell.start_up, self.count), 0
        elif spell.waiting > 0.1 * spell.period:
            room = self._cores / max(spell.cores_used, 0.01)  # above 1 when workers wait for I/O
            gain = spell.period / max(spell.period - spell.waiting, 1e-9)
            if room > 1.5:
                self.count = max(self.count, min(most, math.ceil(self.count * min(room, gain, 8))))
        else:
            self.count = max(1, min(self.count, math.ceil(1.5 * spell.work / spell.period)))

    def _after_inline(self, spell: Spell) -> int:
        to_beat, self._to_beat = self._to_beat, None
        if to_beat and spell.period > to_beat[0]:
            self._inline_lost = True
            return to_beat[1]
        # A batch that costs so much more than it did will pay for a worker.
        return int(spell.work > 2 * _QUICK_BATCH and spell.waiting > 0.2 * spell.period)


def _may_be_quicker_inline(spell: Spell) -> bool:
    """Generous, since workers slow each other, and a trial costs little."""
    inline = spell.period - spell.waiting + spell.work
    return spell.work < _QUICK_BATCH and inline < 1.3 * (spell.period + spell.start_up)
