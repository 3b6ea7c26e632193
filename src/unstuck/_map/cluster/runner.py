"""In the user's process: hands map's chunks to Dask, and waits for them on the client's loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import pickle
import pkgutil
import sys
import time
import uuid
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from dask.task_spec import Task
from dask.utils import apply
from distributed import Client, Future, KilledWorker

from unstuck import _settings as settings
from unstuck._core.map_scheduler import Chunk, Fault, Outcome
from unstuck._core.stalls import Stall
from unstuck._ipc import blame
from unstuck._ipc.failure import RemoteTraceback
from unstuck._map.backend import MapJob, describe, fault_from
from unstuck._map.cluster import messages, pickling, work
from unstuck._map.cluster.monitor import ChunkMonitor
from unstuck._map.cluster.pending import PendingChunk, PendingChunks
from unstuck._map.cluster.registry import Registry
from unstuck._map.cluster.work import Answer
from unstuck._pools import messages as pool_messages
from unstuck._report.output import paragraph
from unstuck.errors import StartError, TransferError, WorkerError

_Result = TypeVar("_Result")
_LEAVING = 1.0  # seconds that leaving waits for the scheduler to hear of it
# The task imports our code when it runs, since a worker that cannot unpickle a task shuts down.
_RUN_CHUNK = Task(None, pkgutil.resolve_name, f"{work.__name__}:{work.run_chunk.__name__}")


class ClusterRunner:
    def __init__(self, client: Client, job: MapJob) -> None:
        self._client, self._job = client, job
        self._scheduler: Any = client.scheduler
        self._loop: asyncio.AbstractEventLoop = client.loop.asyncio_loop  # type: ignore[union-attr]
        self._name = uuid.uuid4().hex
        self._label = "".join(filter(str.isidentifier, pool_messages.name_of(job.fn))) or "map"
        with blame.explaining(job.fn, "fn"):
            function = pickling.dumps(job.call)
        self._cap = settings.worker_count(job.workers or sys.maxsize)
        self._room = asyncio.Semaphore(self._cap)
        self._submitted = 0
        self._pending = PendingChunks(job.deliver)
        self._monitor = ChunkMonitor(client, self._name, job, self._pending)
        self._tasks: set[asyncio.Task[None]] = set()
        self._overdue: list[Any] = []  # the futures of chunks that timed out
        self._silence, self._standstill = Stall(job.notice_after), Stall(job.notice_after)
        self._opening: asyncio.Future[None] | None = None
        self._opened = asyncio.Event()
        self._start(self._watch, function)

    # The consumer's thread calls these.

    @property
    def workers(self) -> int:
        return min(self._monitor.threads, self._cap)

    def submit(self, chunk: Chunk) -> None:
        try:
            with blame.explaining(chunk.items[0], f"item {chunk.start}"):
                data = pickling.dumps(chunk.items)
        except Exception as error:
            self._job.deliver(Outcome(chunk, fault=Fault("unsent", error)))
            return
        self._submitted += 1
        key = f"{self._label}-{self._name}{self._submitted:08x}"
        self._pending.add(key, PendingChunk(chunk, self._job.notice_after))
        if self._pending.broken is None:
            self._start(self._run_chunk, key, data)

    def look(self, done: int, total: int | None) -> None:
        if self._client.status != "running":
            self._lose_scheduler()
            return
        now, address, monitor = time.monotonic(), self._scheduler.address, self._monitor
        self._silence.see(now, monitor.heard if self._pending else None)
        is_idle = self._pending and not monitor.any_running and self._silence.seconds < 1.0
        self._standstill.see(now, done if is_idle else None)
        if self._silence.seconds >= self._silence.due:
            self._notice(self._silence, messages.silent(address, self._silence.seconds))
        elif monitor.heard and self._standstill.seconds >= self._standstill.due:
            seconds = self._standstill.seconds
            self._notice(self._standstill, messages.standstill(address, monitor.threads, seconds))

    def _notice(self, stall: Stall, lines: list[str]) -> None:
        stall.noticed()
        self._job.reporter.say("stall", lines, verdict="waiting", seconds=stall.seconds)

    def close(self, is_broken: bool) -> None:
        self._pending.close()
        leaving = self._leave()
        try:
            told = asyncio.run_coroutine_threadsafe(leaving, self._loop)
        except RuntimeError:
            # The client has been closed, and its loop with it.
            leaving.close()
        else:
            if self._client.status == "running" and not self._client.asynchronous:
                with contextlib.suppress(Exception):
                    told.result(_LEAVING)

    # Any thread may call these.

    def _start(self, routine: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> None:
        async def guarded() -> None:
            try:
                await routine(*arguments)
            except Exception as error:
                if self._client.status != "running" or isinstance(error, OSError):
                    self._lose_scheduler()
                else:
                    failure = WorkerError(paragraph(messages.dask_failed(error)))
                    failure.__cause__ = error
                    self._pending.fail_all(failure)

        def begin() -> None:
            task = self._loop.create_task(guarded())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        try:
            self._loop.call_soon_threadsafe(begin)
        except RuntimeError:
            self._lose_scheduler()

    def _lose_scheduler(self) -> None:
        self._pending.fail_all(
            WorkerError(paragraph(messages.lost_scheduler(self._scheduler.address)))
        )

    # These run on the client's event loop.

    async def _watch(self, function: bytes) -> None:
        job, client = self._job, self._client
        try:
            await client.register_plugin(Registry())
        except ImportError as error:
            self._pending.fail_all(
                StartError(paragraph(messages.not_installed("scheduler", error)))
            )
            return
        self._opening = asyncio.ensure_future(
            self._scheduler.unstuck_open(
                job=self._name, client=client.id, function=function, may_repeat=job.may_repeat
            )
        )
        await _shielded(self._opening)
        while self._pending.broken is None:
            for key, claim in (await self._monitor.survey()).items():
                if sent := self._monitor.check(key, claim):
                    self._start(self._monitor.examine, key, sent, claim)
            self._opened.set()
            await asyncio.sleep(min(0.25, job.notice_after / 8, (job.timeout or 2) / 8))

    async def _run_chunk(self, key: str, data: bytes) -> None:
        await self._opened.wait()
        async with self._room:
            if (sent := self._pending.get(key)) is None:
                return
            sent.task, suspect = asyncio.current_task(), sent.chunk.deaths > 0
            # Dask takes tasks that came close together in any order, unless fifo_timeout is 0.
            order: dict[str, Any] = {"key": key, "fifo_timeout": 0, "priority": int(suspect)}
            arguments = self._name, key, data, suspect
            future: Any = self._client.submit(apply, _RUN_CHUNK, arguments, **order)
            # Dask joins fetches into one request: cancelling ours would break the client's others.
            fetching = asyncio.ensure_future(self._fetch(future))
            try:
                answer = await _shielded(fetching)
                if not answer:
                    await self._monitor.explain(key, sent)
            finally:
                fetching.add_done_callback(lambda _: _release(future, fetching))
                if future.status == "cancelled":
                    # A restart makes the client forget a task that may still reach the scheduler.
                    Future(key, self._client).release()  # type: ignore[no-untyped-call]
                elif sent.timed_out:
                    # Dask would take its thread for free, and line up chunks behind it for good.
                    self._overdue.append(future)
                elif future.status != "finished":
                    future.release()
        if not sent.timed_out:
            unpack = functools.partial(_outcome_from, self._job.fn, answer, len(data))
            self._pending.complete(key, unpack)

    async def _fetch(self, future: Any) -> bytes | None:
        """Returns None if a worker was lost with the chunk."""
        try:
            answer: bytes | None = await future
        except KilledWorker:
            return None
        except ImportError as error:
            # This is about unstuck itself, since the user's errors come back inside the answer.
            self._pending.fail_all(StartError(paragraph(messages.not_installed("worker", error))))
            return None
        return answer

    async def _leave(self) -> None:
        """Releasing a future cancels its task; ending the job stops those that are on their way."""
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for future in self._overdue:
            future.release()
        if self._opening:
            # The opening has its own connection, so the end could otherwise overtake it.
            await self._opening
            if self._client.status == "running":
                await self._scheduler.unstuck_end(job=self._name)


async def _shielded(future: asyncio.Future[_Result]) -> _Result:
    """Cancelling the waiter leaves it running. shield() would log its error, from Python 3.14."""
    await asyncio.wait([future])
    return future.result()


def _release(future: Any, fetching: asyncio.Future[Any]) -> None:
    future.release()
    if not fetching.cancelled():
        # asyncio logs an exception that nobody has asked for.
        fetching.exception()


def _outcome_from(function: object, data: bytes | None, sent: int, chunk: Chunk) -> Outcome:
    """With no `data`, the chunk was only queued on workers that were lost, and is handed back."""
    try:
        answer = pickle.loads(data) if data else Answer([])
    except BaseException as error:
        refusal = _unreadable("result", function, chunk, repr(error))
        refusal.__cause__ = error
        return Outcome(chunk, fault=Fault("transfer", refusal))
    if answer.failure and answer.trouble:
        refusal = _unreadable(answer.trouble, function, chunk, answer.failure.summary())
        refusal.__cause__ = RemoteTraceback(answer.failure.trace)
        is_item = answer.trouble == "item"
        return Outcome(chunk, fault=Fault("unsent" if is_item else "fatal", refusal))
    fault = fault_from(answer.failure, chunk, len(answer.results), function)
    return Outcome(chunk, answer.results, answer.seconds, sent + len(data or b""), fault)


def _unreadable(what: str, function: object, chunk: Chunk, cause: str) -> TransferError:
    if what == "function":
        return TransferError(paragraph(messages.function_not_loaded(function, cause)))
    doing = describe(chunk, -1, function)
    return TransferError(paragraph(pool_messages.not_unpickled(what, doing, cause)))
