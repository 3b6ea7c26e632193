"""`unstuck.ProcessPoolExecutor`."""

from __future__ import annotations

import contextlib
import itertools
import logging
import multiprocessing
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import process
from typing import Any, ParamSpec, TypeVar

from unstuck._ipc.failure import Failure
from unstuck._ipc.protocol import Stage
from unstuck._os import interrupts
from unstuck._pools import messages
from unstuck._pools.engine import TaskPool
from unstuck._pools.options import pool_options, remark_on_default, stocks_count, worker_count
from unstuck._pools.quick_results import QuickFuture
from unstuck._pools.task import Task
from unstuck._report.output import Event
from unstuck._settings import setting
from unstuck._supervisor.surroundings import Surroundings
from unstuck._worker.tasks import PoolProgram, run_all
from unstuck.errors import OptionError, TransferError, WorkerError

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_MOST_BY_DEFAULT = 61 if sys.platform == "win32" else None  # stock's limit


class _NotUnpickled(TransferError, process.BrokenProcessPool):
    """Stock's pool breaks when something will not unpickle, so programs catch that type."""


class _Future(QuickFuture):
    """Can be cancelled for as long as stock's, though its task may be posted long before."""

    _sent: _Call | None = None

    def cancel(self) -> bool:
        if not (sent := self._sent):
            return super().cancel()
        if not sent.pool.withdraw(sent, self._reserve):
            return False
        try:
            return super().cancel()  # It runs callbacks, so the pool's lock must not be held.
        finally:
            self.set_running_or_notify_cancel()

    def _reserve(self) -> bool:
        sent, self._sent = self._sent, None
        if sent:
            sent.request = None
        return bool(sent)

    def _invoke_callbacks(self) -> None:
        """SystemExit in a callback would end the pool's thread, and strand every other future."""
        for callback in self._done_callbacks:
            try:
                callback(self)
            except BaseException as error:
                is_main = threading.current_thread() is threading.main_thread()
                if is_main and not isinstance(error, Exception):
                    raise
                logger = logging.getLogger("concurrent.futures")
                logger.exception("exception calling callback for %r", self)

    def running(self) -> bool:
        sent = self._sent
        return sent is not None and sent.pool.is_running(sent)


class _Call(Task):
    __slots__ = ("future", "pool")
    stocks_words = (messages.BROKEN_POOL,)
    future: _Future
    pool: TaskPool

    def is_cancelled(self) -> bool:
        return self.request is None

    def succeed(self, value: Any, seconds: float) -> None:
        future = self.future
        self.request = future._sent = None
        try:  # noqa: SIM105 (suppress() costs as much as all the rest)
            future.set_result(value)
        except futures.InvalidStateError:  # Its owner has just cancelled it or set its result.
            pass

    def fail(self, error: BaseException, offset: int | None = None) -> None:
        from_worker = isinstance(error.__cause__, process._RemoteTraceback)
        # A task that has been sent gets this error only if its result could not be unpickled.
        if type(error) is TransferError and self.serial and not from_worker:
            error, cause = _NotUnpickled(*error.args), error.__cause__
            error.__cause__ = cause
        self.request = self.future._sent = None
        with contextlib.suppress(futures.InvalidStateError):
            self.future.set_exception(error)

    def error_for(self, stage: Stage, failure: Failure) -> BaseException:
        error = super().error_for(stage, failure)
        if stage == Stage.RECEIVING:
            error, cause = failure.blend(_NotUnpickled, str(error)), error.__cause__
            error.__cause__ = cause
        return error

    def raised(self, failure: Failure) -> BaseException:
        error = failure.rebuild()
        # The cause has stock's own type, since some programs read its `tb`.
        error.__cause__ = process._RemoteTraceback(str(error.__cause__))  # type: ignore[arg-type]
        return error


class _StartingCall(_Call):
    """A program may set CUDA_VISIBLE_DEVICES before each submit(), for the worker it starts."""

    __slots__ = ("surroundings",)

    def __init__(self, request: Any) -> None:
        super().__init__(request)
        self.surroundings = Surroundings.now()


class ProcessPoolExecutor(process.ProcessPoolExecutor):
    """The standard executor, except that a dead worker fails only the task that it was running.

    The keyword arguments from `retries` on are described in docs/settings.md.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: multiprocessing.context.BaseContext | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        *,
        max_tasks_per_child: int | None = None,
        retries: int | None = None,
        task_timeout: float | None = None,
        max_memory: int | str | None = None,
        notice_after: float | None = None,
        quiet: bool | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if max_tasks_per_child is not None:
            if not isinstance(max_tasks_per_child, int):
                raise TypeError("max_tasks_per_child must be an integer")
            if max_tasks_per_child < 1:
                raise OptionError("max_tasks_per_child must be 1 or more")
            mp_context = mp_context or multiprocessing.get_context("spawn")  # Stock does the same.
        count = stocks_count(_MOST_BY_DEFAULT) if max_workers is None else max_workers
        self._max_workers = worker_count(count, "max_workers")
        self._options = options = pool_options(
            "ProcessPoolExecutor",
            self._max_workers,
            mp_context,
            retries,
            task_timeout,
            notice_after,
            quiet,
            on_event,
        )
        if max_workers is None:
            options.remark = remark_on_default(count)
        self._mp_context = options.context
        self._initializer, self._initargs = initializer, initargs  # type: ignore[assignment]
        options.max_tasks, options.finish_at_exit = max_tasks_per_child, True
        options.on_demand = options.context.get_start_method() != "fork"
        self._program = PoolProgram(initializer, initargs, None, setting("max_memory", max_memory))
        self._program.is_executor = True
        self._pool: TaskPool | None = None
        self._is_shut = False
        self._submit_lock = threading.RLock()

    def submit(
        self,
        fn: Callable[_Parameters, _Result],
        /,
        *args: _Parameters.args,
        **kwargs: _Parameters.kwargs,
    ) -> futures.Future[_Result]:
        with self._submit_lock:
            pool = self._pool
            if pool is None or self._is_shut or not pool.accepts_work:
                pool = self._open()
            request = fn, args, kwargs
            may_start = self._options.on_demand and pool.may_start_for_next_task()
            call = _StartingCall(request) if may_start else _Call(request)
            call.future = future = _Future()
            call.pool, future._sent = pool, call
            pool.submit(call)
        if may_start:
            pool.wait_for_starts()
        return future  # type: ignore[no-any-return]

    def _open(self) -> TaskPool:
        if self._is_shut:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self._pool and self._pool.broken is not None:
            raise self._pool.broken.with_traceback(None)
        if self._pool or getattr(threading, "_SHUTTING_DOWN", False):
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")
        with interrupts.deferred():
            self._pool = TaskPool(self._program, self._options)
            self._pool.when_dropped(self, TaskPool.close)
        return self._pool

    def map(
        self,
        fn: Callable[..., _Result],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[_Result]:
        if chunksize < 1:
            raise OptionError("chunksize must be 1 or more")
        if buffersize is not None and not isinstance(buffersize, int):
            raise TypeError("buffersize must be an integer or None")
        if buffersize is not None and buffersize < 1:
            raise OptionError("buffersize must be None or > 0")
        deadline = None if timeout is None else time.monotonic() + timeout
        rows = zip(*iterables, strict=False)
        chunks = iter(lambda: tuple(itertools.islice(rows, chunksize)), ())
        numbered, owner = zip(itertools.count(0, chunksize), chunks), weakref.ref(self)

        def submit(count: int | None) -> list[futures.Future[list[_Result]]]:
            # This goes through submit(), since tqdm and others replace that to count progress.
            executor = owner()
            if executor is None:
                return []
            wanted = itertools.islice(numbered, count)
            return [executor.submit(run_all, fn, chunk, True, first) for first, chunk in wanted]

        return _in_order(deque(submit(buffersize)), submit if buffersize else None, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._submit_lock:
            self._is_shut = True
        if pool := self._pool:
            if cancel_futures:
                _cancel_waiting(pool)
            pool.close()
            if wait:
                pool.wait()

    def terminate_workers(self) -> None:
        """End the workers with SIGTERM, now, and shut down."""
        self._force("terminate")

    def kill_workers(self) -> None:
        """End the workers with SIGKILL, now, and shut down."""
        self._force("kill")

    def _force(self, how: str) -> None:
        self.shutdown(wait=False, cancel_futures=True)
        if self._pool:
            self._pool.abort(WorkerError(f"the task was ended by {how}_workers()"), how)

    # These are private in stock, and widely used to find the workers or to watch the backlog.

    @property
    def _processes(self) -> dict[int, Any]:  # type: ignore[override]
        if not (pool := self._pool):
            return {}
        pool.wait_for_starts()
        return {handle.pid: handle for handle in pool.handles()}

    @property
    def _executor_manager_thread(self) -> threading.Thread | None:  # type: ignore[override]
        return self._pool._thread if self._pool else None

    @property
    def _pending_work_items(self) -> dict[int, Any]:  # type: ignore[override]
        calls = self._pool.unfinished() if self._pool else []
        return {call.number: call for call in calls if not call.is_cancelled()}

    @property
    def _broken(self) -> str | bool:  # type: ignore[override]
        error = self._pool.broken if self._pool else None
        return error is not None and str(error)

    @property
    def _shutdown_thread(self) -> bool:  # type: ignore[override]
        return self._is_shut


def _cancel_waiting(pool: TaskPool) -> None:
    """Stock first fills its queue, which takes one more task than it has workers."""
    calls = [call for call in pool.unfinished() if not call.is_cancelled()]
    # The last is cancelled first, since a worker that loses its task would start the next one.
    for call in reversed(calls[pool.size + 1 :]):
        if isinstance(call, _Call):
            call.future.cancel()


def _in_order(
    pending: deque[futures.Future[list[_Result]]],
    submit_more: Callable[[int], list[futures.Future[list[_Result]]]] | None,
    deadline: float | None,
) -> Iterator[_Result]:
    try:
        while pending:
            if submit_more:
                pending += submit_more(1)
            results = pending[0].result(None if deadline is None else deadline - time.monotonic())
            pending.popleft()
            results.reverse()
            while results:  # Popping leaves no reference to a result that has been yielded.
                yield results.pop()
    finally:
        while pending:
            pending.pop().cancel()
