"""On the client's event loop: reads the scheduler's claims, and acts on deaths and slow items."""

from __future__ import annotations

import functools
import time
from typing import Any

from distributed import Client

from unstuck._core.events import Cause
from unstuck._core.lifecycle import Decision, after_lost_work
from unstuck._core.map_scheduler import Fault
from unstuck._map.backend import MapJob, describe
from unstuck._map.cluster import inspect_chunk, messages, work
from unstuck._map.cluster.pending import PendingChunk, PendingChunks
from unstuck._map.cluster.registry import Claim
from unstuck._report.output import paragraph
from unstuck.errors import Timeout, WorkerDied, WorkerError

_START_RETRIES = 1  # of a chunk whose workers are lost before it begins


class ChunkMonitor:
    def __init__(self, client: Client, name: str, job: MapJob, pending: PendingChunks) -> None:
        self._client, self._name, self._job, self._pending = client, name, job, pending
        self._scheduler: Any = client.scheduler
        self.threads = 0
        self.heard = 0.0  # when the scheduler last answered
        self.any_running = False
        self._begun = 0  # claims so far
        self._dropped: dict[int, tuple[int, int]] = {}  # by a chunk's start: `_begun`, and losses

    async def survey(self) -> dict[str, Claim]:
        """The claims of the chunks that are still out."""
        survey = await self._scheduler.unstuck_survey(job=self._name)
        if survey is None:
            raise ConnectionError("the scheduler dropped the client, and its maps with it")
        self.threads, self._begun = survey["threads"], survey["begun"]
        self.heard, facts = time.monotonic(), survey["claims"]
        claims = {key: Claim(**facts[key]) for key in facts if self._pending.get(key)}
        self.any_running = any(not claim.finished for claim in claims.values())
        return claims

    def check(self, key: str, claim: Claim) -> PendingChunk | None:
        """Acts on a death, or returns the chunk if it is slow enough to be examined."""
        sent = self._pending.get(key)
        if sent is None or sent.examined or sent.timed_out or claim.finished:
            return None
        if claim.lost:
            self._on_death(key, sent, claim)
        elif _on_item(claim) >= sent.due or self._is_overdue(claim):
            sent.examined = True
            return sent
        return None

    async def explain(self, key: str, sent: PendingChunk) -> None:
        """Fails a chunk that came back without an answer, unless it may just be sent again."""
        claim, start = (await self.survey()).get(key), sent.chunk.start
        if sent.timed_out:
            return
        # Losses add up only while no chunk begins, which suggests that this one kills on arrival.
        begun, losses = self._dropped.get(start, (-1, 0))
        losses = losses + 1 if begun == self._begun else 1
        self._dropped[start] = self._begun, losses
        if claim and not claim.is_blameless:
            self._on_death(key, sent, claim)
        elif after_lost_work(Cause.CRASH, losses, _START_RETRIES) is not Decision.RETRY:
            lines = messages.never_begun(describe(sent.chunk, -1, self._job.fn))
            self._pending.fail_all(WorkerError(paragraph(lines)))

    async def examine(self, key: str, sent: PendingChunk, claim: Claim) -> None:
        job, seconds = self._job, _on_item(claim)
        seen = await inspect_chunk.locate(self._client, self._name, key, claim)
        latest = (await self.survey()).get(key)
        sent.examined = False
        if seen.ended or not latest or latest.finished or latest.lost:
            return
        # A later claim means that the worker has moved on to another item.
        if latest.number != claim.number:
            return
        doing = describe(sent.chunk, -1 if seen.offset is None else seen.offset, job.fn)
        if job.timeout and self._is_overdue(latest):
            sent.timed_out = True
            restarted = await inspect_chunk.restart(self._client, claim)
            if not restarted:
                await inspect_chunk.abandon(self._client, self._name, key, claim)
            lines = messages.timed_out(_who(claim), doing, job.timeout, seen.where, restarted)
            fault = Fault(Cause.TIMEOUT, Timeout(paragraph(lines)), seen.offset, seen.where)
            self._pending.fail(key, fault)
            return
        sent.due = seconds + max(job.notice_after, seconds)
        doing = messages.loading(job.fn) if claim.loading else doing
        notice = functools.partial(
            job.reporter.say,
            "stall",
            messages.stalled(_who(claim), doing, _on_item(latest), seen.where, seen.answered),
            worker=claim.address,
            host=claim.host,
            pid=claim.pid,
            doing=doing,
            seconds=_on_item(latest),
            where=seen.where and vars(seen.where),
            verdict="unknown",
        )
        self._pending.later(notice)

    def _is_overdue(self, claim: Claim) -> bool:
        timeout = self._job.timeout
        return timeout is not None and not claim.loading and _on_item(claim) > timeout

    def _on_death(self, key: str, sent: PendingChunk, claim: Claim) -> None:
        chunk = sent.chunk
        doing = describe(chunk, -1 if claim.offset is None else claim.offset, self._job.fn)
        lines = messages.lost_worker(
            _who(claim), doing, chunk.deaths + 1, claim.alone, claim.finished
        )
        self._pending.fail(key, Fault(Cause.CRASH, WorkerDied(paragraph(lines)), claim.offset))


def _on_item(claim: Claim) -> float:
    """At least how long it has been on one item: after that many seconds, it begins no other."""
    return claim.seconds - (work.LAST_START if claim.offset is None else 0.0)


def _who(claim: Claim) -> str:
    return messages.who(claim.address, claim.host, claim.pid)
