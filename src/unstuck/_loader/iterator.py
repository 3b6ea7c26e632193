"""The loader's iterator: orders batches when torch would, and hands them over in turn."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import multiprocessing
import os
import sys
import time
import weakref
from collections import deque
from typing import Any

from unstuck._core.rotation import ReadAhead, Rotation
from unstuck._ipc.parcel import Parcel
from unstuck._loader import draws as samplers
from unstuck._loader import epochs, persistent, private
from unstuck._loader.backends.auto import MOST_PROCESSES, AutoLanes
from unstuck._loader.backends.local import InlineLanes
from unstuck._loader.backends.processes import ProcessLanes
from unstuck._loader.backends.threads import ThreadLanes
from unstuck._loader.config import LaneConfig, Order
from unstuck._loader.draws import Draws
from unstuck._loader.history import LoaderHistory
from unstuck._loader.options import Options
from unstuck._loader.pinning import Pinner
from unstuck._loader.request import BatchRequest, Lanes
from unstuck._loader.summary import Summary
from unstuck._os import alarms, interrupts
from unstuck._report.output import paragraph
from unstuck._supervisor.worker import Worker, WorkerHandle
from unstuck.errors import Error, Timeout, TransferError, WorkerError

# With seed_per_item, indices are drawn this far ahead whatever the count of workers, so that a
# sampler which shares a generator with training gives the same ones.
_FIXED_LOOKAHEAD = 64
_REPORT_EVERY = 0.25
_clock = time.perf_counter


def _is_answered(request: BatchRequest) -> bool:
    return bool(request.outcome)


def context_of(loader: Any) -> Any:
    context = loader.multiprocessing_context
    if isinstance(context, multiprocessing.context.BaseContext):
        return context.get_context()
    # The module is a context too, and gives processes the names that torch's workers have.
    return multiprocessing


class LoaderIterator(private.StockIterator):
    _lanes: Lanes | None = None
    _closing: Lanes | None = None  # those of a failed epoch, which may still be finishing items
    _pinner: Pinner | None = None
    _is_handing_over = False  # whether a batch has left the queue, and not yet been returned
    stateful = False
    dataset_watch: persistent.DatasetWatch | None = None

    def __init__(self, loader: Any, options: Options, history: LoaderHistory) -> None:
        self._options, self._history, self._meter = options, history, history.meter
        options.reporter.heard = history.warned
        self._pid = os.getpid()
        self._summary = Summary(history.meter, options)
        self._start(loader)

    def _start(self, loader: Any) -> None:
        private.warn_of_worker_count(loader)
        began = self._meter.begin_epoch(loader, self._options, context_of(loader))
        self._summary.expect()
        self._failure: BaseException | None = None
        self._interrupted = False
        self._epoch = 0
        self._inline = not loader.num_workers
        if self._inline and loader.timeout:
            raise AssertionError("timeout needs num_workers > 0")
        if not self._inline and getattr(loader, "prefetch_factor", 2) <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        self._persistent = bool(loader.persistent_workers)
        must_repeat = self._options.seed_per_item or self.stateful
        self._in_order = must_repeat or getattr(loader, "in_order", True)
        self._meter.workers = loader.num_workers
        self._is_starting = True
        try:
            try:
                self._open(loader)
            finally:
                self._meter.add_wait(began, "start_up")
        except BaseException:
            self.shut_down(at_once=True)
            raise
        epochs.check_sampler(loader, self._options.reporter)
        if self._persistent and isinstance(self._lanes, ProcessLanes):
            self.dataset_watch = persistent.DatasetWatch(self.dataset)
            persistent.count_in(self, loader, self._options.reporter)

    def _open(self, loader: Any) -> None:
        self.open(loader)
        self._start_lanes(self._make_lanes(loader))
        if not self._inline or self._options.seed_per_item:
            self._restart_sampler(loader)
        self._begin_epoch(self._new_draws())

    def _restart_sampler(self, loader: Any) -> None:
        self.restart_sampler(loader)

    def _new_draws(self) -> Draws:
        self._history.skips_this_epoch = 0
        return Draws(self.indices, self._config, self.base_seed)

    def _make_config(self, loader: Any) -> LaneConfig:
        options = self._options
        return LaneConfig(
            self.dataset,
            self.collate_fn,
            self.worker_init_fn,
            self.is_iterable,
            self.is_batched,
            self.drops_last,
            MOST_PROCESSES if options.auto else max(1, loader.num_workers),
            self.base_seed,
            self.shared_seed,
            options.skip,
            options.retries,
            options.retry_on,
            options.seed_per_item,
            options.max_memory,
            self.stateful,
            options.auto and not options.needs_a_worker and self.worker_init_fn is None,
            replays=options.replays or self.stateful,
            persistent=self._persistent,
            profile=options.profile,
            trace=options.reporter.trace,
        )

    @interrupts.deferred()
    def _make_lanes(self, loader: Any) -> Lanes:
        self._config = config = self._make_config(loader)
        options, meter = self._options, self._meter
        if self._inline:
            self.shard_in_process()
            self._lanes = InlineLanes(config, options, meter)
        elif options.threads:
            self._lanes = ThreadLanes(config, options, meter)
        elif options.auto:
            self._lanes = AutoLanes(config, options, context_of(loader), self._history)
        else:
            self._lanes = ProcessLanes(config, options, context_of(loader), meter)
        if self.pins and not self._inline:
            # Weakly: dropping the iterator must end its workers at once.
            me: Any = weakref.proxy(self)
            pin = functools.partial(LoaderIterator.pin, me)
            self._pinner = Pinner(self._lanes, pin, options)
        return self._lanes

    def _start_lanes(self, lanes: Lanes) -> None:
        lanes.start()

    def _begin_epoch(self, draws: Draws, rotation: Rotation | None = None) -> None:
        lanes, options = self._lanes, self._options
        assert lanes
        self._window = window = options.prefetch * lanes.width
        self._draws = draws
        draws.timed = self._meter.add_draw if options.profile else None
        self._rotation = rotation or Rotation(
            self._config.lanes, None if self._in_order else window
        )
        is_predictable = samplers.is_predictable(self.index_sampler)
        is_possible = self._can_read_ahead(is_predictable)
        self._meter.could_read_ahead = is_possible and not options.read_ahead
        self._read_ahead = (
            ReadAhead(options.prefetch) if is_possible and options.read_ahead else None
        )
        self._pending: deque[BatchRequest] = deque()
        self._last = self._reported = self._began = _clock()
        self._held: list[Any] = []  # a batch whose return an alarm has interrupted
        self._epoch_ended = False
        self._meter.begin_loop(self._began)
        is_bound = options.seed_per_item and not is_predictable
        self._most_pending = _FIXED_LOOKAHEAD if is_bound else math.inf
        if options.seed_per_item:
            draws.draw_up_to(self.yielded + _FIXED_LOOKAHEAD)
        for _ in range(window):
            self._order()
        lanes.flush()
        # Any other sampler may be endless, or costly to measure.
        self._meter.length = self._total = len(self.index_sampler) if is_predictable else None
        lanes.report(self.yielded, self._total)

    def _can_read_ahead(self, is_predictable: bool) -> bool:
        options = self._options
        if self._inline or options.threads or not self._in_order:
            return False
        # A saved state must tell how far its sampler had drawn, so timing may not decide that.
        return not self.stateful or is_predictable or options.seed_per_item or self.is_iterable

    def _order(self) -> bool:
        """Give the next batch to its lane."""
        request = self._draws.take() if len(self._pending) < self._most_pending else None
        lane = self._rotation.choose() if request else None
        if request is None or lane is None:  # The sampler has ended, or every stream has.
            return False
        request.lane = lane
        assert self._lanes
        self._lanes.submit(request)
        self._pending.append(request)
        return True

    def next_batch(self) -> Any:
        if self._failure is not None:
            raise copy.copy(self._failure)
        try:
            if self._inline or not alarms.is_handled_here():
                return self._held.pop() if self._held else self._next_batch()
            with alarms.put_off(self._is_waiting):
                self._held = self._held or [self._next_batch()]
                # The alarm may ring as the block ends. A saved state would count a held batch.
                self._is_handing_over = self.stateful
            return self._held.pop()
        except BaseException as error:
            # Going on would leave that batch out, and nobody would know.
            if self._is_handing_over and alarms.came_from_a_handler(error):
                self._fail(error)
            raise
        finally:
            self._is_handing_over = False

    def _is_waiting(self) -> bool:
        waits = (self._lanes and self._lanes.is_waiting, self._pinner and self._pinner.is_waiting)
        return any(waits) and not self._is_handing_over

    def _next_batch(self) -> Any:
        started = _clock()
        try:
            lanes, request = self._lanes, self._take(started)
        except BaseException as error:
            self._meter.add_wait(started)
            self._after_interruption(error)
            raise
        meter = self._meter
        if lanes is None or request is None:
            self._end_epoch(started)
            raise StopIteration
        if request.notes:
            self._history.enter(request, request.notes, self.is_batched, self._options)
        arrived = _clock()
        try:
            batch = self._pinned(lanes, request) if self.pins else lanes.batch_of(request)
        except BaseException:
            meter.add_wait(started)
            raise
        now = _clock()
        if self._is_starting:
            self._is_starting = False
            meter.first_waits += now - started
        meter.batches += 1
        meter.unpacking += now - arrived
        meter.waiting += now - started
        meter.looping += now - self._last
        if meter.track:
            meter.trace_step(self._last, started, now, batch=request.number, worker=request.lane)
        self._last = now
        if now > self._reported + _REPORT_EVERY:
            self._reported = now
            lanes.report(request.number + 1, self._total)
        return batch

    def _pinned(self, lanes: Lanes, request: BatchRequest) -> Any:
        pinned, request.pinned = request.pinned, None
        batch, began = None if pinned else lanes.batch_of(request), _clock()
        batch = pinned.result() if pinned else self.pin(batch)
        self._meter.timed["pinning"] += _clock() - began
        return batch

    def _take(self, started: float) -> BatchRequest | None:
        """The next answered request, with the order that replaces it already sent."""
        lanes = self._lanes
        if lanes is None:
            return None
        pending = self._pending
        # With no workers, a batch is ordered only when it is wanted.
        if not pending and (self._inline or self._options.auto):
            self._order()
            lanes.flush()
        while pending:
            waited = not pending[0].outcome
            request = self._await(lanes, started) if waited or self._pinner else pending[0]
            if self._pinner:
                self._pinner.wait(request)
            self._is_handing_over = request.outcome == "batch"
            pending.remove(request)
            if not self._in_order:
                self._rotation.delivered(request.lane)
            if self.stateful:
                self._delivered(request)
            if request.outcome != "end":
                self._replace(lanes, request, waited)
                return request
            if self._rotation.end(request.lane) and not self._inline:
                self._order()
                lanes.flush()
        return None

    def _delivered(self, request: BatchRequest) -> None:
        """A resumable iterator notes here how far it has come."""

    def _replace(self, lanes: Lanes, request: BatchRequest, waited: bool) -> None:
        if type(answer := request.answer) is Parcel and answer.blocks:
            answer.note_opened()  # The worker must see this before the order.
        if self._options.seed_per_item:
            self._draws.draw_up_to(request.number + 1 + _FIXED_LOOKAHEAD)
        if ahead := self._read_ahead:
            for _ in range(ahead.wanted(len(self._pending), lanes.width, request.size, waited)):
                if not self._order():
                    break
        elif not self._inline:
            self._order()
        lanes.flush()

    def _await(self, lanes: Lanes, started: float) -> BatchRequest:
        pending, limit = self._pending, self._options.timeout
        # Even if the batch has come, later ones are collected so that pinning them can begin.
        first, timeout, self._meter.wait_began = pending[0], 0.0, started
        while True:
            answered = limit and sum(map(_is_answered, pending))
            if not first.outcome and (self._in_order or not any(map(_is_answered, pending))):
                timeout = limit - (_clock() - started) if limit else math.inf
            try:
                lanes.wait(first, timeout if timeout > 0 else 0.0)
            except Exception as error:
                if not lanes.is_waiting:  # Otherwise a signal's handler has raised it.
                    self._fail(error)
                raise
            if self._pinner:
                self._pinner.begin(itertools.islice(pending, max(2, self._window)))
            if first.outcome:
                return first
            if not self._in_order and (request := next(filter(_is_answered, pending), None)):
                return request
            if limit and answered != sum(map(_is_answered, pending)):
                started = _clock()  # As in torch, the limit applies to the wait for any batch.
            elif timeout < 0:
                raise Timeout(paragraph(lanes.explain_wait(first, limit)))

    def _after_interruption(self, error: BaseException) -> None:
        if isinstance(error, WorkerError):
            self._fail(error)
        elif not isinstance(error, Exception) and self._lanes:
            self._interrupted = True
            # A message may have been half read, so the epoch cannot go on.
            if not self._is_waiting():
                self._fail(error)

    def _fail(self, error: BaseException) -> None:
        """Going on must raise again: StopIteration would pass for a finished epoch."""
        # A traceback would hold this iterator, whose workers are waited for when it is dropped.
        is_ours = isinstance(error, Error) and not isinstance(error, TransferError)
        kind = type(error).__name__
        self._failure = copy.copy(error) if is_ours else WorkerError(f"{kind} ended this epoch")
        self._interrupted = True
        self.shut_down(wait=False)

    def _end_epoch(self, now: float) -> None:
        if self._lanes and not self._epoch_ended:
            self._epoch_ended = True
            self._meter.looping += now - self._last
            self._meter.whole_epochs += 1
            self._lanes.report(self.yielded, self._total)
            # Reading a process's pages takes milliseconds, which a short epoch would feel.
            if now - self._began > 2.0 or not self._meter.has_measured_memory():
                self._meter.measure_memory()
            self._meter.add_wait(now, "pause")
        if not self._persistent:
            self.shut_down()
        self._summary.give(compares_ranks=True)

    def next_epoch(self, loader: Any) -> None:
        """Begin another epoch on the same workers, as `persistent_workers` asks."""
        lanes = self._lanes
        if lanes is None:
            self.shut_down()
            self._start(loader)
            return
        epochs.check_sampler(loader, self._options.reporter)
        if self.dataset_watch:
            self.dataset_watch.compare(self.dataset, self._options.reporter)
        self._summary.give(compares_ranks=True)  # A break may have ended the last epoch.
        began = self._meter.begin_epoch(loader, self._options, context_of(loader))
        self._summary.expect()
        try:
            # Each epoch gets a new seed, as it does without persistent workers.
            if self._options.seed_per_item:
                self.open(loader)
            self._restart_sampler(loader)
            self._epoch += 1
            self._interrupted = False
            # What was ordered before a break still runs: it moves the lanes' random streams.
            for lane in range(self._config.lanes):
                request = BatchRequest(
                    "new_epoch", lane, self._draws.count, Order(self.shared_seed)
                )
                self._pending.append(request)
                lanes.submit(request)
            lanes.flush()
            while self._pending:
                request = self._await(lanes, _clock())
                self._pending.remove(request)
                self._delivered(request)
            self._begin_epoch(self._new_draws())
            self._meter.add_wait(began, "pause")
        except BaseException as error:
            self._fail(error)
            if not isinstance(error.__cause__, KeyboardInterrupt):
                raise
            self.next_epoch(loader)  # Ctrl-C ended a worker in the last epoch, as in a notebook.

    def workers_idle_since(self, moment: float) -> int:
        """How many it has, if it gave its last batch before that moment."""
        is_idle = self._pid == os.getpid() and not self._is_starting and self._last < moment
        return self._lanes.width if self._lanes and is_idle else 0

    def worker_handles(self) -> list[Any]:
        return [_WorkerHandle(self, w) for w in (self._lanes.workers() if self._lanes else [])]

    def shut_down(self, at_once: bool = False, wait: bool = True) -> None:
        """Not named close(), which `yield from` would call when its generator is dropped."""
        lanes = self._lanes or self._closing
        if lanes is None or sys.is_finalizing() or os.getpid() != self._pid:
            return
        is_whole = not (at_once or self._interrupted)
        with interrupts.deferred():
            self._lanes, self._closing, began = None, None if wait else lanes, _clock()
            if self._pinner:
                self._pinner.close()
            self._pending, self._pinner = deque(), None
            lanes.close(at_once, wait)
            if is_whole:
                self._meter.add_wait(began, "pause")
        self._summary.give(compares_ranks=is_whole)


class _WorkerHandle(WorkerHandle):
    """What frameworks expect to find among an iterator's workers."""

    def __init__(self, iterator: LoaderIterator, worker: Worker) -> None:
        super().__init__(worker)
        # The reference is weak, since dropping the iterator must end its workers.
        self._iterator = weakref.ref(iterator)

    def terminate(self) -> None:
        """Its owner is done with the iterator, so this is no crash to recover from."""
        if (iterator := self._iterator()) is not None:
            iterator.shut_down(at_once=True)
