"""`unstuck.Pool`."""

from __future__ import annotations

import itertools
import multiprocessing
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing import pool as stock
from typing import Any, TypeVar

from unstuck._ipc.failure import Failure, RemoteTraceback
from unstuck._ipc.protocol import Stage
from unstuck._os import interrupts
from unstuck._pools.call_order import CallOrder
from unstuck._pools.engine import TaskPool
from unstuck._pools.options import pool_options, remark_on_default, stocks_count, worker_count
from unstuck._pools.quick_results import MapResult, QuickResult
from unstuck._pools.task import Task, made_safe
from unstuck._report.output import Event
from unstuck._settings import setting
from unstuck._worker.tasks import PoolProgram, run_all
from unstuck.errors import OptionError, TransferError, WorkerError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Stock: Any = stock  # Its result classes are used as they are, through their private setters.
_OnError = Callable[[BaseException], object] | None


class _Terminated(WorkerError, multiprocessing.TimeoutError):
    """In stock, a wait with a timeout times out, and one without hangs."""


class _NotEncoded(TransferError, _Stock.MaybeEncodingError):  # type: ignore[misc]
    __init__ = Exception.__init__
    __str__ = Exception.__str__
    __repr__ = Exception.__repr__


class _Part(Task):
    """One task of a result, which may have many."""

    __slots__ = ("index", "result")

    def __init__(self, request: Any, result: Any, index: int) -> None:
        Task.__init__(self, request)
        self.result, self.index = result, index

    def succeed(self, value: Any, seconds: float) -> None:
        self._set(True, value)

    def fail(self, error: BaseException, offset: int | None = None) -> None:
        if isinstance(error, _Terminated):  # Stock calls no callback after terminate().
            self.result._error_callback, self.result.is_cut_off = None, True
        self._set(False, error)

    def _set(self, ok: bool, outcome: Any) -> None:
        result, self.result, self.request = self.result, None, None
        result._set(self.index, (ok, outcome))

    def raised(self, failure: Failure) -> BaseException:
        error = made_safe(failure, self.describe(), isinstance(self.result, stock.IMapIterator))
        if isinstance(error.__cause__, RemoteTraceback):  # Some programs read stock's `tb`.
            error.__cause__ = _Stock.RemoteTraceback(str(error.__cause__))
        return error

    def error_for(self, stage: Stage, failure: Failure) -> BaseException:
        if stage != Stage.SENDING:
            return super().error_for(stage, failure)
        result, is_explained = f"the result {self.describe()}", failure.name == "TransferError"
        text = failure.message if is_explained else f"{result} was not sent: {failure.summary()}"
        error: BaseException = _NotEncoded(text)
        vars(error).update(exc=failure.summary(), value=result)
        error.__cause__ = RemoteTraceback(failure.trace)
        return error


class _PartWithCallback(_Part):
    __slots__ = ()
    has_callback = True


class Pool(stock.Pool):
    """multiprocessing's Pool, except that a dead worker fails its task, where stock hangs.

    The keyword arguments from `retries` on are described in docs/settings.md.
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
        count = stocks_count() if processes is None else processes
        self._processes = worker_count(count, "processes")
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
        if processes is None:
            options.remark = remark_on_default(count)
        options.abort_error = _Terminated
        self._ctx, self._maxtasksperchild = options.context, maxtasksperchild
        self._initializer, self._initargs = initializer, initargs
        self._cache: dict[int, Any] = {}  # unfinished results; each keeps its pool alive
        program = PoolProgram(initializer, initargs, None, setting("max_memory", max_memory))
        with interrupts.deferred():
            self._engine = TaskPool(program, options)
            self._engine.when_dropped(self, _terminate)
        self._calls = CallOrder(self._engine, options)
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
        part = _PartWithCallback if callback or error_callback else _Part
        self._calls.submit(part((func, args, kwds), result, 0))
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
        if chunksize is None:
            # This uses the count that was asked for, so a cap on workers changes no chunk.
            chunksize = max(1, -(-len(items) // (4 * self._processes)))
        if chunksize < 1 and len(items):
            raise OptionError(f"chunksize must be 1 or more, not {chunksize}")
        length = len(items)
        chunksize = chunksize if length else 0
        result: Any = MapResult(
            self,
            chunksize,
            length,
            callback and _guarded(callback),
            error_callback and _guarded(error_callback),
        )
        part = _PartWithCallback if callback or error_callback else _Part
        if length:
            count, drawn = -(-length // chunksize), 0

            def counted(request: Any) -> Any:
                nonlocal drawn
                drawn += len(request[1][1])
                return request

            def end(sent: int) -> None:
                """The input may have raised, or been shorter than it said."""
                if sent < count and isinstance(values := result._value, list):
                    del values[drawn:]
                for _ in range(sent, count):
                    result._set(sent, (True, []))

            chunks = _chunks(func, items, chunksize, mapper is _Stock.starmapstar)
            self._feed(map(counted, itertools.islice(chunks, count)), result, end, part)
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
        requests = _calls(func, iterable) if chunksize == 1 else _chunks(func, iterable, chunksize)
        self._feed(requests, result, result._set_length, _Part)
        return result if chunksize == 1 else (item for chunk in result for item in chunk)

    def _feed(
        self, requests: Iterator[Any], result: Any, end: Callable[[int], None], kind: type[_Part]
    ) -> None:
        engine = self._engine

        def feed() -> None:
            """Each task is pickled before the next is drawn: the input may reuse what it yields."""
            sent = 0
            try:
                while (error := engine.broken) is None and (request := next(requests, None)):
                    part = kind(request, result, sent)
                    part.item, sent = sent, sent + 1
                    del request
                    engine.feed(part)
                    del part
            except BaseException as raised:
                error = raised
            if error is not None:  # The reader must not take an error for the input's end.
                kind(None, result, sent).fail(error)
                sent += 1
            end(sent)

        self._calls.add(feed)

    def close(self) -> None:
        if self._state == stock.RUN:
            self._state = stock.CLOSE
            self._calls.close()

    def terminate(self) -> None:
        self._state = stock.TERMINATE
        _terminate(self._engine)
        self._engine.wait()
        self._calls.join()

    def join(self) -> None:
        if self._state == stock.RUN:
            raise ValueError("Pool is still running")
        self._engine.wait()
        self._calls.join()  # A broken pool ends before its later calls have failed.


def _terminate(engine: TaskPool) -> None:
    text = (
        "the pool was terminated before this task finished\n  help: read the results inside the"
        " `with` block, or call close() and join() before it ends"
    )
    engine.abort(_Terminated(text), "terminate")


def _calls(function: Any, iterable: Iterable[Any]) -> Iterator[Any]:
    for item in iterable:
        yield function, (item,), {}
        del item  # Otherwise it would stay in memory while the next is made.


def _chunks(
    function: Any, iterable: Iterable[Any], size: int, spread: bool = False
) -> Iterator[Any]:
    items, first = iter(iterable), 0
    while chunk := tuple(itertools.islice(items, size)):
        yield run_all, (function, chunk, spread, first), {}
        del chunk
        first += size


def _guarded(callback: Callable[[Any], object]) -> Callable[[Any], None]:
    """In stock, a callback that raises stops every result that comes after it."""

    def call(value: Any) -> None:
        try:
            callback(value)
        except BaseException as error:
            # This is where stock's error goes, as it ends the thread that runs callbacks.
            facts = type(error), error, error.__traceback__, threading.current_thread()
            threading.excepthook(threading.ExceptHookArgs(facts))

    return call
