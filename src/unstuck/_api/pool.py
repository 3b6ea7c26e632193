"""`unstuck.Pool`."""

from __future__ import annotations

import itertools
import multiprocessing
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import pool as stock
from typing import Any, TypeVar

from unstuck._api.options import pool_options, worker_count
from unstuck._api.quick_result import QuickResult
from unstuck._child.tasks import NOT_SENT, PoolProgram, run_all
from unstuck._os import interrupts, threads
from unstuck._report.output import Event, write
from unstuck._report.text import harmless
from unstuck._runtime.pool import TaskPool
from unstuck._runtime.settings import setting
from unstuck._runtime.task import Task, made_safe
from unstuck._wire.failure import Failure, RemoteTraceback
from unstuck.errors import OptionError, TransferError, WorkerError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Stock: Any = stock  # its result classes are used as they are, through their private setters
_OnError = Callable[[BaseException], object] | None


class _Terminated(WorkerError):
    pass


class _NotEncoded(TransferError, _Stock.MaybeEncodingError):  # type: ignore[misc]
    __init__ = Exception.__init__
    __str__ = Exception.__str__
    __repr__ = Exception.__repr__


class _Part(Task):
    """One task of a result, which may have many."""

    __slots__ = ("after", "index", "result")

    def __init__(
        self, request: Any, result: Any, index: int, after: Callable[[], None] | None = None
    ) -> None:
        Task.__init__(self, request)
        self.result, self.index, self.after = result, index, after

    def succeed(self, value: Any, seconds: float) -> None:
        self._set(True, value)

    def fail(self, error: BaseException, offset: int | None = None) -> None:
        if isinstance(error, _Terminated):  # stock calls no callback then
            self.result._error_callback = None
        self._set(False, error)

    def _set(self, ok: bool, outcome: Any) -> None:
        result, self.result, self.request = self.result, None, None
        result._set(self.index, (ok, outcome))
        if self.after:
            self.after()

    def raised(self, failure: Failure) -> BaseException:
        error = made_safe(failure, self.describe(), isinstance(self.result, stock.IMapIterator))
        if isinstance(error.__cause__, RemoteTraceback):  # some programs read stock's `tb`
            error.__cause__ = _Stock.RemoteTraceback(str(error.__cause__))
        return error

    def error_for(self, stage: int, failure: Failure) -> BaseException:
        if stage != NOT_SENT:
            return super().error_for(stage, failure)
        result, is_explained = f"the result {self.describe()}", failure.name == "TransferError"
        text = failure.message if is_explained else f"{result} was not sent: {failure.summary()}"
        error: BaseException = _NotEncoded(text)
        vars(error).update(exc=failure.summary(), value=result)
        error.__cause__ = RemoteTraceback(failure.trace)
        return error


class Pool(stock.Pool):
    """multiprocessing's Pool, except that a dead worker fails its task, where stock hangs.

    The keyword arguments from `retries` on are described in docs/pools.md.
    """

    _state = stock.INIT

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: multiprocessing.context.BaseContext | None = None,
        *,
        retries: int | None = None,
        task_timeout: float | None = None,
        max_memory: int | str | None = None,
        notice_after: float | None = None,
        quiet: bool | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        self._processes = worker_count(processes, "processes")
        if maxtasksperchild is not None and not (
            isinstance(maxtasksperchild, int) and maxtasksperchild > 0
        ):
            raise OptionError("maxtasksperchild must be a positive int or None")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        options = pool_options(
            "Pool", self._processes, context, retries, task_timeout, notice_after, quiet, on_event
        )
        options.max_tasks, options.daemon = maxtasksperchild, True
        self._ctx, self._maxtasksperchild = options.context, maxtasksperchild
        self._initializer, self._initargs = initializer, initargs
        self._cache: dict[int, Any] = {}  # unfinished results; each keeps its pool alive
        self._feeders = 0
        self._feeders_lock = threading.RLock()
        program = PoolProgram(initializer, initargs, None, setting("max_memory", max_memory))
        with interrupts.held():
            self._engine = TaskPool(program, options)
            self._engine.when_dropped(self, _terminate)
        self._state = stock.RUN

    def __del__(self, warn: Any = warnings.warn, running: str = stock.RUN) -> None:
        if self._state == running:
            warn(f"unclosed running multiprocessing pool {self!r}", ResourceWarning, source=self)

    @property
    def _pool(self) -> list[Any]:
        """Private in stock, and widely used to count or find the workers."""
        return self._engine.handles()

    def __repr__(self) -> str:
        return f"<unstuck.Pool state={self._state} pool_size={self._processes}>"

    def _check_running(self) -> None:
        if self._state != stock.RUN:
            raise ValueError("Pool not running")

    def apply_async(
        self,
        func: Callable[..., _Result],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = {},
        callback: Callable[[_Result], object] | None = None,
        error_callback: _OnError = None,
    ) -> stock.AsyncResult[_Result]:
        self._check_running()
        result: stock.AsyncResult[_Result] = QuickResult(
            self, callback and _guarded(callback), error_callback and _guarded(error_callback)
        )
        self._engine.submit(_Part((func, args, kwds), result, 0))
        return result

    def _map_async(
        self,
        func: Callable[..., Any],
        iterable: Any,
        mapper: object,
        chunksize: int | None = None,
        callback: Callable[[Any], object] | None = None,
        error_callback: _OnError = None,
    ) -> Any:
        """Stock's map, starmap and their async forms all come here."""
        self._check_running()
        items = iterable if hasattr(iterable, "__len__") else list(iterable)
        if chunksize is None:  # the asked-for count, so that a cap leaves the chunks as they were
            chunksize = max(1, -(-len(items) // (4 * self._processes)))
        if chunksize < 1 and len(items):
            raise OptionError(f"chunksize must be 1 or more, not {chunksize}")
        try:
            chunks, error = list(_chunks(items, chunksize)), None
        except Exception as raised:  # as in stock, it is the result's error
            chunks, error = [()], raised
        result = _Stock.MapResult(
            self,
            chunksize if chunks else 0,
            1 if error else sum(map(len, chunks)),
            callback and _guarded(callback),
            error_callback and _guarded(error_callback),
        )
        for index, chunk in enumerate(chunks):
            part = _Part((run_all, (func, chunk, mapper is _Stock.starmapstar), {}), result, index)
            if error:
                part.fail(error)
            else:
                self._engine.submit(part)
        return result

    def imap(
        self, func: Callable[[_Item], _Result], iterable: Iterable[_Item], chunksize: int | None = 1
    ) -> stock.IMapIterator[_Result]:
        return self._imap(_Stock.IMapIterator, func, iterable, chunksize)  # type: ignore[no-any-return]

    def imap_unordered(
        self, func: Callable[[_Item], _Result], iterable: Iterable[_Item], chunksize: int | None = 1
    ) -> stock.IMapIterator[_Result]:
        return self._imap(_Stock.IMapUnorderedIterator, func, iterable, chunksize)  # type: ignore[no-any-return]

    def _imap(self, kind: Any, func: Any, iterable: Iterable[Any], chunksize: int | None) -> Any:
        self._check_running()
        if chunksize is None or chunksize < 1:
            raise OptionError(f"chunksize must be 1 or more, not {chunksize}")
        result = kind(self)
        if chunksize == 1:
            requests: Iterable[Any] = ((func, (item,), {}) for item in _lazily(iterable))
        else:
            requests = (
                (run_all, (func, chunk, False), {}) for chunk in _chunks(iterable, chunksize)
            )
        with self._feeders_lock:
            self._feeders += 1
        # Its own thread, since the input may block or never end.
        feed = threading.Thread(target=self._feed, args=(requests, result), daemon=True)
        feed.name = "unstuck-imap"
        threads.start(feed)
        return result if chunksize == 1 else (item for chunk in result for item in chunk)

    def _feed(self, requests: Iterable[Any], result: Any) -> None:
        engine, room = self._engine, threading.Event()
        sent = finished = 0

        def after() -> None:
            nonlocal finished
            finished += 1
            if sent - finished <= engine.appetite() // 2 + engine.size:
                room.set()

        try:
            for request in requests:
                engine.submit(_Part(request, result, sent, after))
                sent += 1
                while sent - finished > engine.appetite() + engine.size and not engine.broken:
                    room.wait(0.5)
                    room.clear()
                if engine.broken:  # its loop must not take this for the end of the input
                    raise engine.broken
        except BaseException as error:
            _Part(None, result, sent).fail(error)
            sent += 1
        result._set_length(sent)
        with self._feeders_lock:
            self._feeders -= 1
            self._close_if_fed()

    def _close_if_fed(self) -> None:
        if self._state == stock.CLOSE and not self._feeders:
            self._engine.close()

    def close(self) -> None:
        with self._feeders_lock:
            if self._state == stock.RUN:
                self._state = stock.CLOSE
                self._close_if_fed()

    def terminate(self) -> None:
        self._state = stock.TERMINATE
        _terminate(self._engine)
        self._engine.join()

    def join(self) -> None:
        if self._state == stock.RUN:
            raise ValueError("Pool is still running")
        self._engine.join()


def _terminate(engine: TaskPool) -> None:
    text = (
        "the pool was terminated before this task finished\n  help: read the results inside the"
        " `with` block, or call close() and join() before it ends"
    )
    engine.abort(_Terminated(text), "terminate")


def _lazily(iterable: Iterable[Any]) -> Iterable[Any]:
    yield from iterable


def _chunks(iterable: Iterable[Any], size: int) -> Iterable[tuple[Any, ...]]:
    items = iter(iterable)
    while chunk := tuple(itertools.islice(items, size)):
        yield chunk


def _guarded(callback: Callable[[Any], object]) -> Callable[[Any], None]:
    """In stock, a callback that raises stops every result that comes after it."""

    def call(value: Any) -> None:
        try:
            callback(value)
        except BaseException:
            write(f"unstuck: a pool's callback raised\n{harmless(traceback.format_exc())}")

    return call
