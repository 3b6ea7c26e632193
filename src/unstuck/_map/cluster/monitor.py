"""On the client's event loop: reads the scheduler's claims, and acts on deaths and slow items."""

from __future__ import annotations

import functools
import time
from typing import Any

from distributed import Client

from unstuck._map.backend import Fault, MapJob, describe
from unstuck._map.cluster import inspect_chunk, work
from unstuck._map.cluster import messages as words
from unstuck._map.cluster.pending import Flight, Flights
from unstuck._map.cluster.registry import Claim
from unstuck._report.output import paragraph
from unstuck.errors import Timeout, WorkerDied, WorkerError


class Overseer:
    def __init__(self, client: Client, name: str, job: MapJob, flights: Flights) -> None:
        self._client, self._name, self._job, self._flights = client, name, job, flights
        self._scheduler: Any = client.scheduler
        self.threads = 0
        self.heard = 0.0  # when the scheduler last answered
        self.any_running = False
        self._begun = 0  # claims so far
        self._dropped: dict[int, int] = {}  # `_begun` when Dask gave up on a chunk, by its start

    async def survey(self) -> dict[str, Claim]:
        """The claims of the chunks that are still out."""
        survey = await self._scheduler.unstuck_survey(job=self._name)
        if survey is None:
            raise ConnectionError("the scheduler dropped the client, and its maps with it")
        self.threads, self._begun, self.heard = survey["threads"], survey["begun"], time.monotonic()
        claims = {
            k: Claim(**facts) for k, facts in survey["claims"].items() if self._flights.get(k)
        }
        self.any_running = any(not claim.finished for claim in claims.values())
        return claims

    def judge(self, key: str, claim: Claim) -> Flight | None:
        """The flight, if it is to be examined."""
        flight = self._flights.get(key)
        if flight is None or flight.examined or flight.condemned or claim.finished:
            return None
        if claim.lost:
            self._mourn(key, flight, claim)
        elif _on_item(claim) >= flight.due or self._is_overdue(claim):
            flight.examined = True
            return flight
        return None

    async def explain(self, key: str, flight: Flight) -> None:
        """Fails a chunk that came back without an answer, unless it may just be sent again."""
        claim, start = (await self.survey()).get(key), flight.chunk.start
        if flight.condemned:
            return
        if claim and not claim.is_blameless:
            self._mourn(key, flight, claim)
        elif self._dropped.get(start) == self._begun:  # or it would go on killing workers for ever
            lines = words.never_begun(describe(flight.chunk, -1, self._job.fn))
            self._flights.fail_all(WorkerError(paragraph(lines)))
        self._dropped[start] = self._begun

    async def examine(self, key: str, flight: Flight, claim: Claim) -> None:
        job, seconds = self._job, _on_item(claim)
        seen = await inspect_chunk.locate(self._client, self._name, key, claim)
        latest = (await self.survey()).get(key)
        flight.examined = False
        if seen.ended or not latest or latest.finished or latest.lost:
            return
        if latest.number != claim.number:  # it has moved on
            return
        doing = describe(flight.chunk, -1 if seen.offset is None else seen.offset, job.fn)
        if job.timeout and self._is_overdue(latest):
            flight.condemned = True
            restarted = await inspect_chunk.restart(self._client, claim)
            if not restarted:
                await inspect_chunk.abandon(self._client, self._name, key, claim)
            lines = words.timed_out(_who(claim), doing, job.timeout, seen.where, restarted)
            fault = Fault("timeout", Timeout(paragraph(lines)), seen.offset, seen.where)
            self._flights.fail(key, fault)
            return
        flight.due = seconds + max(job.notice_after, seconds)
        doing = words.loading(job.fn) if claim.loading else doing
        notice = functools.partial(
            job.reporter.say,
            "stall",
            words.stalled(_who(claim), doing, _on_item(latest), seen.where, seen.answered),
            worker=claim.address,
            host=claim.host,
            pid=claim.pid,
            doing=doing,
            seconds=_on_item(latest),
            where=seen.where and vars(seen.where),
            verdict="unknown",
        )
        self._flights.later(notice)

    def _is_overdue(self, claim: Claim) -> bool:
        timeout = self._job.timeout
        return timeout is not None and not claim.loading and _on_item(claim) > timeout

    def _mourn(self, key: str, flight: Flight, claim: Claim) -> None:
        chunk = flight.chunk
        doing = describe(chunk, -1 if claim.offset is None else claim.offset, self._job.fn)
        lines = words.lost_worker(_who(claim), doing, chunk.deaths + 1, claim.alone, claim.finished)
        self._flights.fail(key, Fault("died", WorkerDied(paragraph(lines)), claim.offset))


def _on_item(claim: Claim) -> float:
    """At least how long it has been on one item: after that many seconds, it begins no other."""
    return claim.seconds - (work.LAST_START if claim.offset is None else 0.0)


def _who(claim: Claim) -> str:
    return words.who(claim.address, claim.host, claim.pid)
