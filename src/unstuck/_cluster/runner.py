"""In the user's process: hands map's chunks to Dask, and turns what becomes of them into outcomes.

All that waits for Dask runs on the client's event loop. Unpickling, saving and the user's callbacks
run in a thread of ours, so that they cannot hold up the client.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import sys
import time
import uuid
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from distributed import Client, KilledWorker

from unstuck._api.chunks import Chunk, Fault, MapJob, Outcome
from unstuck._api.runners import describe, fault_from
from unstuck._cluster import inquiry, pickling, work
from unstuck._cluster.registry import Claim, Registry
from unstuck._cluster.sizing import ClusterSizer
from unstuck._core.stall import Stall
from unstuck._report import cluster as words
from unstuck._report import pool as pool_words
from unstuck._report.output import paragraph
from unstuck._runtime import settings
from unstuck._wire import blame
from unstuck._wire.failure import RemoteTraceback
from unstuck.errors import StartError, Timeout, TransferError, WorkerDied, WorkerError

_PARTING = 1.0  # seconds that leaving waits for the scheduler to hear of it


@dataclass
class _Flight:
    chunk: Chunk
    due: float  # the age of its claim at which it deserves a notice
    task: asyncio.Task[None] | None = None
    examined: bool = False  # at this moment


class ClusterRunner:
    def __init__(self, client: Client, job: MapJob) -> None:
        self._client, self._job = client, job
        job.sizer = ClusterSizer()
        self._scheduler: Any = client.scheduler
        self._loop: asyncio.AbstractEventLoop = client.loop.asyncio_loop  # type: ignore[union-attr]
        self._name = uuid.uuid4().hex
        self._label = "".join(filter(str.isidentifier, pool_words.name_of(job.fn))) or "map"
        with blame.explaining(job.fn, "fn"):
            function = pickling.dumps(job.fn)
        self._cap = settings.worker_count(job.workers or sys.maxsize)
        self._room = asyncio.Semaphore(self._cap)
        self._threads = self._submitted = 0
        self._flights: dict[str, _Flight] = {}  # whoever pops one answers for it
        self._tasks: set[asyncio.Task[None]] = set()
        self._broken: BaseException | None = None
        self._heard = 0.0  # when the scheduler last answered
        self._any_running = False
        self._silence, self._standstill = Stall(job.notice_after), Stall(job.notice_after)
        self._courier = ThreadPoolExecutor(1, "unstuck-cluster")
        self._opened = asyncio.Event()
        self._start(self._watch, function)

    # The consumer's thread calls these.

    @property
    def workers(self) -> int:
        return min(self._threads, self._cap)

    def submit(self, chunk: Chunk) -> None:
        try:
            with blame.explaining(chunk.items[0], f"item {chunk.start}"):
                data = pickling.dumps(chunk.items)
        except Exception as error:
            self._job.deliver(Outcome(chunk, fault=Fault("transfer", error)))
            return
        self._submitted += 1
        key = f"{self._label}-{self._name}{self._submitted:08x}"
        self._flights[key] = _Flight(chunk, self._job.notice_after)
        if self._broken:
            self._break(self._broken)
        else:
            self._start(self._fly, key, data)

    def look(self, done: int, total: int | None) -> None:
        if self._client.status != "running":
            self._lose_scheduler()
            return
        now, address = time.monotonic(), self._scheduler.address
        self._silence.see(now, self._heard if self._flights else None)
        is_idle = self._flights and not self._any_running and self._silence.seconds < 1.0
        self._standstill.see(now, done if is_idle else None)
        if self._silence.seconds >= self._silence.due:
            self._notice(self._silence, words.silent(address, self._silence.seconds))
        elif self._heard and self._standstill.seconds >= self._standstill.due:
            seconds = self._standstill.seconds
            self._notice(self._standstill, words.standstill(address, self._threads, seconds))

    def _notice(self, stall: Stall, lines: list[str]) -> None:
        stall.noticed()
        self._job.reporter.say("stall", lines, verdict="waiting", seconds=stall.seconds)

    def close(self, finished: bool) -> None:
        self._flights.clear()
        parting = self._part()
        try:
            told = asyncio.run_coroutine_threadsafe(parting, self._loop)
        except RuntimeError:  # the client has been closed
            parting.close()
        else:
            if self._client.status == "running" and not self._client.asynchronous:
                with contextlib.suppress(Exception):
                    told.result(_PARTING)
        self._courier.shutdown(wait=False)

    # Any thread may call these.

    def _start(self, routine: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> None:
        async def guarded() -> None:
            try:
                await routine(*arguments)
            except Exception as error:
                if self._client.status != "running" or isinstance(error, OSError):
                    self._lose_scheduler()
                else:
                    failure = WorkerError(paragraph(words.dask_failed(error)))
                    failure.__cause__ = error
                    self._break(failure)

        def begin() -> None:
            task = self._loop.create_task(guarded())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        try:
            self._loop.call_soon_threadsafe(begin)
        except RuntimeError:
            self._lose_scheduler()

    def _later(self, function: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the map has been left
            self._courier.submit(function, *arguments, **keywords)

    def _fail(self, key: str, fault: Fault) -> None:
        if flight := self._flights.pop(key, None):
            self._later(self._job.deliver, Outcome(flight.chunk, fault=fault))
            if flight.task:
                with contextlib.suppress(RuntimeError):
                    self._loop.call_soon_threadsafe(flight.task.cancel)

    def _break(self, error: BaseException) -> None:
        self._broken = self._broken or error
        for key in list(self._flights):
            self._fail(key, Fault("fatal", self._broken))

    def _lose_scheduler(self) -> None:
        self._break(WorkerError(paragraph(words.lost_scheduler(self._scheduler.address))))

    # These run on the client's event loop.

    async def _watch(self, function: bytes) -> None:
        job, client = self._job, self._client
        try:
            await client.register_plugin(Registry())
        except ImportError as error:
            self._break(StartError(paragraph(words.not_installed(error))))
            return
        await self._scheduler.unstuck_open(
            job=self._name, client=client.id, function=function, may_repeat=job.may_repeat
        )
        while not self._broken:
            for key, claim in (await self._survey()).items():
                self._judge(key, claim)
            self._opened.set()
            await asyncio.sleep(min(0.25, job.notice_after / 8, (job.timeout or 2) / 8))

    async def _survey(self) -> dict[str, Claim]:
        survey = await self._scheduler.unstuck_survey(job=self._name)
        self._threads, self._heard = survey["threads"], time.monotonic()
        claims = {key: Claim(**facts) for key, facts in survey["claims"].items()}
        self._any_running = any(not claim.finished for claim in claims.values())
        return claims

    def _judge(self, key: str, claim: Claim) -> None:
        flight = self._flights.get(key)
        if flight is None or flight.examined or claim.finished:
            return
        if claim.lost:
            self._mourn(key, flight.chunk, claim)
        elif _on_item(claim) >= flight.due or self._is_overdue(claim):
            flight.examined = True
            self._start(self._examine, key, flight, claim)

    def _is_overdue(self, claim: Claim) -> bool:
        return self._job.timeout is not None and _on_item(claim) > self._job.timeout

    async def _fly(self, key: str, data: bytes) -> None:
        await self._opened.wait()
        async with self._room:
            if (flight := self._flights.get(key)) is None:
                return
            flight.task, chunk = asyncio.current_task(), flight.chunk
            suspect = chunk.deaths > 0
            # Dask takes tasks that came close together in any order, unless fifo_timeout is 0.
            order: dict[str, Any] = {"key": key, "fifo_timeout": 0, "priority": int(suspect)}
            future: Any = self._client.submit(
                work.run_chunk, self._name, key, data, suspect, **order
            )
            # Dask joins fetches into one request: cancelling ours would break the client's others.
            fetching = asyncio.ensure_future(self._fetch(future))
            try:
                answer = await asyncio.shield(fetching)
                claim = None if answer else (await self._survey()).get(key)
            finally:
                fetching.add_done_callback(lambda _: _release(future, fetching))
                if future.status != "finished":
                    future.release()
        if claim and not claim.is_blameless:
            self._mourn(key, chunk, claim)
        elif self._flights.pop(key, None):
            self._later(self._unpack, chunk, answer, len(data))

    async def _fetch(self, future: Any) -> bytes | None:
        """None if a worker was lost with it."""
        try:
            answer: bytes | None = await future
        except KilledWorker:
            return None
        return answer

    def _mourn(self, key: str, chunk: Chunk, claim: Claim) -> None:
        doing = describe(chunk, -1 if claim.offset is None else claim.offset, self._job.fn)
        lines = words.lost_worker(_who(claim), doing, chunk.deaths + 1, claim.alone, claim.finished)
        self._fail(key, Fault("died", WorkerDied(paragraph(lines)), claim.offset))

    async def _examine(self, key: str, flight: _Flight, claim: Claim) -> None:
        job, seconds = self._job, _on_item(claim)
        seen = await inquiry.locate(self._client, self._name, key, claim)
        latest = (await self._survey()).get(key)
        flight.examined = False
        if seen.ended or key not in self._flights or not latest or latest.finished or latest.lost:
            return
        if latest.offset != claim.offset:
            return
        doing = describe(flight.chunk, -1 if seen.offset is None else seen.offset, job.fn)
        if job.timeout and self._is_overdue(latest):
            del self._flights[key]  # or the death that follows would be reported in its place
            if flight.task:
                flight.task.cancel()
            restarted = await inquiry.restart(self._client, claim)
            lines = words.timed_out(_who(claim), doing, job.timeout, seen.where, restarted)
            fault = Fault("timeout", Timeout(paragraph(lines)), seen.offset, seen.where)
            self._later(job.deliver, Outcome(flight.chunk, fault=fault))
            return
        flight.due = seconds + max(job.notice_after, seconds)
        self._later(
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

    async def _part(self) -> None:
        """Releasing a future cancels its task; ending the job stops those that are on their way."""
        for task in list(self._tasks):
            task.cancel()
        if self._client.status == "running":
            await self._scheduler.unstuck_end(job=self._name)

    # This runs in our thread.

    def _unpack(self, chunk: Chunk, data: bytes | None, sent: int) -> None:
        """With no `data`, it only stood in line on workers that were lost, and is handed back."""
        outcome, function = Outcome(chunk), self._job.fn
        try:
            answer = pickle.loads(data) if data else work.Answer([])
        except BaseException as error:
            outcome.fault = Fault("transfer", self._unreadable("result", chunk, repr(error)))
            outcome.fault.error.__cause__ = error
        else:
            if answer.failure and answer.trouble:
                refusal = self._unreadable(answer.trouble, chunk, answer.failure.summary())
                refusal.__cause__ = RemoteTraceback(answer.failure.trace)
                outcome.fault = Fault("transfer" if answer.trouble == "item" else "fatal", refusal)
            else:
                fault = fault_from(answer.failure, chunk, len(answer.results), function)
                size = sent + len(data or b"")
                outcome = Outcome(chunk, answer.results, answer.seconds, size, fault)
        self._job.deliver(outcome)

    def _unreadable(self, what: str, chunk: Chunk, cause: str) -> TransferError:
        if what == "function":
            return TransferError(paragraph(words.function_not_loaded(self._job.fn, cause)))
        doing = describe(chunk, -1, self._job.fn)
        return TransferError(paragraph(pool_words.not_unpickled(what, doing, cause)))


def _release(future: Any, fetching: asyncio.Future[Any]) -> None:
    future.release()
    if not fetching.cancelled():
        fetching.exception()  # or asyncio would log that nobody asked for it


def _on_item(claim: Claim) -> float:
    """At least how long it has been on one item: after that many seconds, it begins no other."""
    return claim.seconds - (work.LAST_START if claim.offset is None else 0.0)


def _who(claim: Claim) -> str:
    return words.who(claim.address, claim.host, claim.pid)
