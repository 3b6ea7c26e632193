"""Starts the spawned keeper that a crew's workers will be forked from, and waits for it."""

from __future__ import annotations

import time

from unstuck._core.events import Death
from unstuck._os import interrupts
from unstuck._supervisor.group import Crew
from unstuck._supervisor.launchers import SpawnLauncher
from unstuck._supervisor.start_errors import explaining_limits, start_error


def start_keeper(crew: Crew, deadline: float | None = None) -> None:
    """It is one of the crew while it imports, so that a slow or stuck import is reported."""
    launcher = crew.launcher
    if not isinstance(launcher, SpawnLauncher) or not launcher.needs_keeper():
        return
    with interrupts.held(), explaining_limits():
        importer = crew.add(launcher.importer(), "the first worker")
    while importer in crew.workers:
        if deadline and time.monotonic() > deadline:
            importer.kill()
            return
        for _, news in crew.pump(crew.tick):
            if not isinstance(news, Death):
                if not importer.doomed:
                    with interrupts.held():
                        crew.remove(importer)
                        launcher.adopt(importer, news[0][3])
            elif launcher.is_served or importer.verdict or importer.failure:
                raise start_error(importer, news)
            # Otherwise each worker does its own imports, and says what is wrong with them.
