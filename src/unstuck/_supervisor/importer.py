"""Starts the spawned keeper that a group's workers will be forked from, and waits for it."""

from __future__ import annotations

import time

from unstuck._core.events import Death
from unstuck._os import interrupts
from unstuck._supervisor.group import WorkerGroup
from unstuck._supervisor.launchers import SpawnLauncher
from unstuck._supervisor.start_errors import explaining_limits, start_error


def start_keeper(group: WorkerGroup, deadline: float | None = None) -> None:
    """It is one of the group while it imports, so that a slow or stuck import is reported."""
    launcher = group.launcher
    if not isinstance(launcher, SpawnLauncher) or not launcher.needs_keeper():
        return
    with interrupts.held(), explaining_limits():
        importer = group.add(launcher.importer(), "the first worker")
    while importer in group.workers:
        if deadline and time.monotonic() > deadline:
            importer.kill()
            return
        for _, news in group.pump(group.tick):
            if not isinstance(news, Death):
                if not importer.killed_by_us:
                    with interrupts.held():
                        group.remove(importer)
                        launcher.adopt(importer, news[0])
            elif launcher.is_served or importer.verdict or importer.failed:
                raise start_error(importer, news)
            # Otherwise each worker does its own imports, and says what is wrong with them.
