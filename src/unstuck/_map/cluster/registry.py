"""On the scheduler: keeps each map's function, and which worker has begun which chunk.

When a worker dies, Dask runs its tasks again on its own, whether they had begun or not, and so
lets one bad item kill four workers. Here a chunk must be claimed before it runs, and can be claimed
once: what follows a death is for `map` to decide.
"""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import WorkerState

_MOST_REPEATS = 8  # of a chunk whose results are lost on their way


@dataclass
class Claim:
    worker: str  # its id: a restarted worker may have the same address
    address: str
    host: str
    pid: int
    thread: int
    alone: bool  # whether no other chunk could run in that process
    offset: int | None  # the item that it is on, if it is claimed item by item
    loading: bool  # still unpickling the function, which no timeout covers
    number: int = 0  # among its map's claims
    seconds: float = 0.0  # since it was made
    finished: bool = False  # with its results still on the worker
    lost: bool = False  # the worker is gone
    repeats_left: int = 0

    @property
    def is_blameless(self) -> bool:
        """If it is lost, it just runs again."""
        return self.finished and self.repeats_left > 0


@dataclass
class _Job:
    client: str
    function: bytes
    may_repeat: bool
    begun: int = 0
    claims: dict[str, tuple[Claim, float]] = field(default_factory=dict)


class Registry(SchedulerPlugin):
    """Its methods are called as `scheduler.unstuck_<name>`, with plain data both ways."""

    name = "unstuck-map"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._jobs: dict[str, _Job] = {}
        for method in (self.open, self.jobs, self.function, self.claim, self.survey, self.end):
            scheduler.handlers[f"unstuck_{method.__name__}"] = method

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self._jobs = {name: job for name, job in self._jobs.items() if job.client != client}

    def open(self, job: str, client: str, function: bytes, may_repeat: bool) -> None:
        # The client may have gone while the function was on its way.
        if client in self._scheduler.clients:
            self._jobs[job] = _Job(client, function, may_repeat)

    def jobs(self) -> list[str]:
        return list(self._jobs)

    def end(self, job: str) -> None:
        self._jobs.pop(job, None)

    def function(self, job: str) -> bytes | None:
        return self._jobs[job].function if job in self._jobs else None

    async def claim(self, job: str, key: str, facts: dict[str, Any], finished: list[str]) -> bool:
        """Returns whether the worker may run the chunk.

        The worker names what it has `finished`, since Dask batches that news and a death loses it.
        """
        new = Claim(**facts)
        while (found := self._jobs.get(job)) and key in self._scheduler.tasks:
            # A worker that died while it waited here has begun nothing.
            if self._worker(new) is None:
                return False
            claims = self._claims(found)
            own = {name: claim for name, claim in claims.items() if claim.worker == new.worker}
            for name in own.keys() & finished:
                own[name].finished = True
            if (old := claims.get(key)) is None:
                new.repeats_left = _MOST_REPEATS * found.may_repeat
            elif key in own and (new.offset or old.loading):
                new.repeats_left = old.repeats_left
            elif old.is_blameless:
                new.repeats_left = old.repeats_left - 1
            else:
                return False
            # Results that may not be made again must be fetched before an item can kill them.
            if found.may_repeat or not any(claim.finished for claim in own.values()):
                new.number = found.begun = found.begun + 1
                found.claims[key] = new, time.monotonic()
                return True
            await asyncio.sleep(0.002)
        return False

    def survey(self, job: str) -> dict[str, Any] | None:
        if (found := self._jobs.get(job)) is None:
            return None
        return {
            "threads": sum(worker.nthreads for worker in self._scheduler.workers.values()),
            "begun": found.begun,
            "claims": {key: vars(claim) for key, claim in self._claims(found).items()},
        }

    def _worker(self, claim: Claim) -> WorkerState | None:
        worker = self._scheduler.workers.get(claim.address)
        return worker if worker and worker.server_id == claim.worker else None

    def _claims(self, job: _Job) -> dict[str, Claim]:
        """Brings the claims up to date, and returns them."""
        tasks, now = self._scheduler.tasks, time.monotonic()
        job.claims = {key: entry for key, entry in job.claims.items() if key in tasks}
        for key, (claim, since) in job.claims.items():
            worker = self._worker(claim)
            claim.seconds = now - since
            claim.lost = worker is None
            claim.finished |= not claim.lost and worker in (tasks[key].who_has or ())
        return {key: claim for key, (claim, _) in job.claims.items()}
