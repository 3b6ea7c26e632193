"""Prints a loader's statistics once for each epoch, however that ends."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import asdict

from unstuck._loader.meter import Meter
from unstuck._loader.options import Options
from unstuck._loader.stats import Stats
from unstuck._report import hot_lines
from unstuck._report.output import lines_of
from unstuck._settings import setting
from unstuck._supervisor import exits


class Summary:
    """`last_line` may add a line. Under UNSTUCK_PROFILE alone, the figures go only to the log."""

    def __init__(
        self, meter: Meter, options: Options, last_line: Callable[[Stats], str] | None = None
    ) -> None:
        self._meter, self._reporter, self._last_line = meter, options.reporter, last_line
        self._is_due = False

    def expect(self) -> None:
        """Call as an epoch begins. After a break or Ctrl-C, its iterator may live to the exit."""
        self._is_due = bool(setting("stats") or (setting("profile") and self._reporter.log))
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
        lines = [*lines_of(repr(stats)), self._last_line(stats) if self._last_line else ""]
        is_shown = bool(setting("stats"))
        self._reporter.say("stats", lines, shown=is_shown, **facts)
        if compares_ranks and is_shown:
            from unstuck._loader import rank_stats

            made, began, waited = self._before
            share = min(1.0, (stats.waited - waited) / max(1e-9, time.time() - began))
            line = "".join(hot_lines.shown(stats.lines, "its wait")[:1])
            rank_stats.compare(made, began, share, line, self._reporter)
