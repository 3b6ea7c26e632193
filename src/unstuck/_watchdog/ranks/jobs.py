"""Passes on what helpers say. One `unstuck run` may hold several distributed jobs."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Callable

from unstuck._core import launch
from unstuck._core.stalls import Stall
from unstuck._report.output import Reporter
from unstuck._report.ranks import own_rank
from unstuck._watchdog.look import Answer
from unstuck._watchdog.ranks.watch import RankWatch


class DistributedJobs:
    """For the watchdog's main thread. No method blocks."""

    def __init__(self, root: int, limits: Stall, reporter: Reporter) -> None:
        self._new_watch = functools.partial(RankWatch, root, limits, reporter)
        self._watches: dict[str, RankWatch] = {}

    def _living(self) -> dict[str, RankWatch]:
        self._watches = {job: w for job, w in self._watches.items() if not w.has_ended}
        return self._watches

    def hear(self, text: str) -> None:
        with contextlib.suppress(ValueError):
            job, note = json.loads(text)
            if note and job not in self._living():
                self._watches[job] = self._new_watch()
            if note and own_rank() != note["rank"]["number"]:
                # Under `srun unstuck run torchrun`, SLURM's rank is only that of the machine.
                for name in launch.RANK_VARIABLES:
                    os.environ.pop(name, None)
            if watch := self._watches.get(job):
                watch.hear(note)

    def amend(self, answer: Answer) -> Answer:
        for watch in self._living().values():
            answer = watch.amend(answer)
        return answer

    def unless_ranks_wait(self, tell: Callable[[], None]) -> None:
        """Each job in turn may take a stall for its own, and tell it in terms of ranks."""
        for watch in self._living().values():
            tell = watch.deferred(tell)
        tell()

    def end(self) -> None:
        for watch in self._watches.values():
            watch.end()
