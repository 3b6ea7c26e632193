"""Prints a loader's statistics once for each epoch, however that ends."""

from __future__ import annotations

import time
from dataclasses import asdict

from unstuck._loader.meter import Meter
from unstuck._loader.options import Options
from unstuck._report import hot_lines
from unstuck._settings import setting
from unstuck._supervisor import exits


class Summary:
    def __init__(self, meter: Meter, options: Options) -> None:
        self._meter, self._reporter = meter, options.reporter
        self._is_due = False

    def expect(self) -> None:
        """Call as an epoch begins. After a break or Ctrl-C, its iterator may live to the exit."""
        self._is_due = bool(setting("stats"))
        if self._is_due:
            from unstuck._loader import rank_stats

            exits.register(self.give, exits.POOLS)
            self._before = rank_stats.collectives_made(), time.time(), self._meter.waited()

    def give(self, compares_ranks: bool = False) -> None:
        self._meter.end_epoch()
        if not self._is_due:
            return
        self._is_due = False
        exits.cancel(self.give)
        stats = self._meter.stats()
        facts = asdict(stats) | {"advice": stats.advice}
        facts["hot_lines"] = facts.pop("lines")
        del facts["conditions"], facts["for_workers"], facts["largest_list"], facts["open_epochs"]
        self._reporter.say("stats", [repr(stats)], shown=True, **facts)
        if compares_ranks:
            from unstuck._loader import rank_stats

            made, began, waited = self._before
            share = min(1.0, (stats.waited - waited) / max(1e-9, time.time() - began))
            line = "".join(hot_lines.shown(stats.lines, "its wait")[:1])
            rank_stats.compare(made, began, share, line, self._reporter)
