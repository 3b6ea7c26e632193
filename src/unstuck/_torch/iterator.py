"""The loader's iterator: draws indices exactly when torch would, and hands batches over in order."""

from __future__ import annotations

import itertools
import math
import multiprocessing
import os
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from unstuck._child import generators
from unstuck._core.rotation import ReadAhead, Rotation
from unstuck._report import loader as words
from unstuck._report.output import paragraph
from unstuck._runtime.settings import setting
from unstuck._runtime.skips import Skip, check_skips, record_skip
from unstuck._torch import foresight, private, raising
from unstuck._torch.auto import AutoLanes
from unstuck._torch.local import InlineLanes, ThreadLanes
from unstuck._torch.options import Options
from unstuck._torch.processes import ProcessLanes
from unstuck._torch.recipe import Order, Recipe, index_at
from unstuck._torch.stats import Meter
from unstuck._torch.ticket import Lanes, Ticket
from unstuck._wire import frames
from unstuck.errors import Timeout, WorkerError

# With seed_per_item, indices are drawn this far ahead whatever the count of workers, so that a
# sampler which shares a generator with training gives the same ones.
_FIXED_LOOKAHEAD = 64
_STAND_INS = 8
_REPORT_EVERY = 0.25
_clock = time.perf_counter


class Journal:
    """What a loader remembers across its iterators."""

    def __init__(self, may_read_ahead: bool = False) -> None:
        self.meter = Meter()
        self.skipped: list[Skip] = []
        self.may_read_ahead = may_read_ahead
        self.auto_count: int | None = None


def context_of(loader: Any) -> Any:
    context = loader.multiprocessing_context
    if isinstance(context, multiprocessing.context.BaseContext):
        return context.get_context()
    return multiprocessing.get_context()  # fastai gives the module itself


class LoaderIterator(private.StockIterator):
    _lanes: Lanes | None = None
    _pinner: ThreadPoolExecutor | None = None
    stateful = False

    def __init__(self, loader: Any, options: Options, journal: Journal) -> None:
        self._options, self._journal, self._meter = options, journal, journal.meter
        self._pid = os.getpid()
        self._start(loader)

    def _start(self, loader: Any) -> None:
        self._failure: BaseException | None = None
        self._interrupted = False
        self._epoch = 0
        self._inline = not loader.num_workers
        if self._inline and loader.timeout:
            raise AssertionError("timeout needs num_workers > 0")
        if not self._inline and getattr(loader, "prefetch_factor", 2) <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        self.open(loader)
        self._persistent = bool(loader.persistent_workers)
        self._in_order = getattr(loader, "in_order", True) or self._options.seed_per_item
        self._recipe = self._make_recipe(max(1, loader.num_workers))
        self._meter.workers = loader.num_workers
        generators.global_generators()  # or each forked worker would import numpy.random
        try:
            self._open_lanes(loader)
            if not self._inline or self._options.seed_per_item:
                self.restart_sampler(loader)
            self._begin_epoch(loader)
        except BaseException:
            self.close(at_once=True)
            raise

    def _make_recipe(self, lanes: int) -> Recipe:
        options = self._options
        return Recipe(
            self.dataset,
            self.collate_fn,
            self.worker_init_fn,
            self.is_iterable,
            self.is_batched,
            self.drops_last,
            lanes,
            self.base_seed,
            self.shared_seed,
            options.skip,
            options.retries,
            options.retry_on,
            options.seed_per_item,
            options.max_memory,
            self.stateful,
        )

    def _open_lanes(self, loader: Any) -> None:
        recipe, options, meter = self._recipe, self._options, self._meter
        if self._inline:
            self.shard_in_process()
            self._lanes = inline = InlineLanes(recipe, options, meter)
            self._begin_inline(inline)
        elif options.threads:
            self._lanes = ThreadLanes(recipe, options, meter)
        elif options.auto:
            self._lanes = AutoLanes(recipe, options, context_of(loader), self._journal)
        else:
            self._lanes = lanes = ProcessLanes(recipe, options, context_of(loader), meter)
            self._before_start(lanes)
            lanes.start(recipe.lanes)
        if self.pins and not self._inline:
            self._pinner = ThreadPoolExecutor(1, "unstuck-pin", _use_device, (_current_device(),))

    def _begin_inline(self, lanes: InlineLanes) -> None:
        lanes.lanes[0].begin_epoch()

    def _before_start(self, lanes: ProcessLanes) -> None:
        """A resumed epoch says here where each lane was."""

    def _begin_epoch(self, loader: Any) -> None:
        options, lanes = self._options, self._recipe.lanes
        self._draws = self.indices
        window = 0 if self._inline else options.prefetch * lanes
        self._rotation = Rotation(lanes, None if self._in_order else window)
        self._read_ahead = ReadAhead(window, lanes) if self._can_read_ahead(loader) else None
        self._pending: deque[Ticket] = deque()
        self._drawn: deque[Ticket] = deque()
        self._count = self._items = self._skips = 0
        self._spare: tuple[Any, ...] = ()
        self._total: int | None = None
        self._last = self._reported = self._began = _clock()
        self._epoch_ended = False
        self._skip_ahead()
        self._draw_ahead(_FIXED_LOOKAHEAD if options.seed_per_item else window)
        if foresight.is_predictable(self.index_sampler):  # other samplers may be endless
            self._total = len(self.index_sampler)
        for _ in range(window):
            self._order(draw=False)
        assert self._lanes
        self._lanes.flush()
        self._lanes.report(0, self._total)

    def _skip_ahead(self) -> None:
        """A resumed epoch passes here over the batches that were delivered."""

    def _can_read_ahead(self, loader: Any) -> bool:
        if self._inline or not self._journal.may_read_ahead or self._options.prefetch != 2:
            return False
        if self._persistent or self.is_iterable or not self._in_order or self._options.threads:
            return False
        if not (self._options.seed_per_item or foresight.is_predictable(self.index_sampler)):
            return False
        forked = context_of(loader).get_start_method() == "fork"
        return not foresight.hears_from_outside(self.dataset, self.collate_fn, forked)

    def _draw(self) -> bool:
        try:
            indices = next(self._draws)
        except StopIteration:
            return False
        if not self._recipe.detailed:
            order = Order(indices)
        else:
            members = list(indices) if self.is_batched else [indices]
            own = list(members) if type(indices) is list and self.is_batched else indices
            order = Order(own, self._epoch, self._items, self._spare)
            self._items += len(members)
            if self._options.skip:
                self._spare = (*members[:2], *self._spare)[:_STAND_INS]
        self._drawn.append(Ticket(frames.FETCH, 0, self._count, order))
        self._count += 1
        return True

    def _draw_ahead(self, count: int) -> None:
        """Each is packed as soon as it is drawn, if it can be: a sampler may reuse its list."""
        for _ in range(count):
            if self._draw() and not self._recipe.detailed:
                self._order(draw=False)
        if self._options.skip and self._drawn and self._drawn[0].number == 0:
            # The first batches have none before them to lend a stand-in.
            later = [index_at(t.order, self.is_batched, 0) for t in self._drawn if _has_items(t)]
            for ticket in itertools.islice(self._drawn, _STAND_INS):
                spare = (*ticket.order.spare, *later[ticket.number + 1 :][:_STAND_INS])
                ticket.order = ticket.order._replace(spare=spare)

    def _order(self, draw: bool = True) -> bool:
        """Draw one more batch, and give the oldest that was drawn to its lane."""
        if draw:
            self._draw()
        if not self._drawn:
            return False
        ticket = self._drawn.popleft()
        lane = self._rotation.choose()
        if lane is None:  # every stream has ended
            return False
        ticket.lane = lane
        assert self._lanes
        self._lanes.submit(ticket)
        self._pending.append(ticket)
        return True

    def next_batch(self) -> Any:
        if self._failure:
            raise self._failure
        started = _clock()
        try:
            lanes, ticket = self._lanes, self._take(started)
        except BaseException as error:
            self._after_interruption(error)
            raise
        meter = self._meter
        if lanes is None or ticket is None:
            meter.looping += started - self._last
            self._last = _clock()
            self._end_epoch()
            raise StopIteration
        if ticket.notes:
            self._heed(ticket, ticket.notes)
        arrived = _clock()
        if ticket.pinned:
            batch, ticket.pinned = ticket.pinned.result(), None
        else:
            batch = self.pin(lanes.batch_of(ticket)) if self.pins else lanes.batch_of(ticket)
        now = _clock()
        meter.batches += 1
        meter.unpacking += now - arrived
        meter.waiting += now - started
        meter.looping += now - self._last
        self._last = now
        if now > self._reported + _REPORT_EVERY:
            self._reported = now
            lanes.report(ticket.number + 1, self._total)
        return batch

    def _take(self, started: float) -> Ticket | None:
        """The next answered ticket, with the order that replaces it already sent."""
        lanes, pending = self._lanes, self._pending
        if lanes is None:
            return None
        if self._inline and not pending:
            self._order(draw=not self._options.seed_per_item)
        while pending:
            waited = not pending[0].outcome
            ticket = self._await(lanes, started) if waited or self._pinner else pending[0]
            pending.remove(ticket)
            self._rotation.delivered(ticket.lane)
            self._delivered(ticket)
            if ticket.outcome != frames.END:
                self._replace(ticket, waited)
                lanes.flush()
                return ticket
            if self._rotation.end(ticket.lane) and not self._inline:
                self._order()
                lanes.flush()
        return None

    def _delivered(self, ticket: Ticket) -> None:
        """A resumable iterator notes here how far it has come."""

    def _replace(self, ticket: Ticket, waited: bool) -> None:
        per_item, ahead = self._options.seed_per_item, self._read_ahead
        if per_item:
            self._draw()
        if ahead:
            ahead.see(ticket.size, waited)
            if len(self._pending) <= ahead.refill_at:
                while len(self._pending) < ahead.window and self._order(draw=not per_item):
                    pass
        elif not self._inline:
            self._order(draw=not per_item)

    def _await(self, lanes: Lanes, started: float) -> Ticket:
        pending, limit = self._pending, self._options.timeout
        if self._pinner:
            lanes.wait(None, 0)
        while True:
            if self._pinner:
                self._pin_arrivals(lanes, self._pinner)
            for ticket in (pending[0],) if self._in_order else pending:
                if ticket.outcome:
                    return ticket
            left = limit - (_clock() - started) if limit else math.inf
            if left <= 0:
                raise Timeout(paragraph(lanes.explain_wait(pending[0], limit)))
            answered = limit and sum(bool(ticket.outcome) for ticket in pending)
            try:
                lanes.wait(pending[0], left)
            except Exception as error:
                self._fail(error)
                raise
            if limit and answered != sum(bool(ticket.outcome) for ticket in pending):
                started = _clock()  # as in torch, the limit is on the wait for any batch

    def _pin_arrivals(self, lanes: Lanes, pinner: ThreadPoolExecutor) -> None:
        """Later batches are pinned while the consumer trains on this one."""
        for ticket in itertools.islice(self._pending, self._options.prefetch * self._recipe.lanes):
            if ticket.outcome == frames.RESULT and not ticket.pinned:
                ticket.pinned = pinner.submit(self._pinned, lanes, ticket)

    def _pinned(self, lanes: Lanes, ticket: Ticket) -> Any:
        return self.pin(lanes.batch_of(ticket))

    def _heed(self, ticket: Ticket, notes: dict[str, Any]) -> None:
        reporter, order = self._options.reporter, ticket.order
        for seconds, index in notes.get("slow", ()):
            self._meter.note_slow(seconds, raising.shown(index))
        for offset, failure in notes.get("retried", ()):
            index = index_at(order, self.is_batched, offset)
            reporter.say(
                "retry", words.retried(raising.shown(index), failure.summary()), index=index
            )
        raised = [(at, failure.summary(), failure.where) for at, failure in notes.get("skips", ())]
        for offset, cause, where in sorted(
            [*raised, *notes.get("crashes", ())], key=lambda s: s[0]
        ):
            if offset < (len(order.indices) if self.is_batched else 1):
                index = index_at(order, self.is_batched, offset)
                label = raising.shown(index)
                record_skip(self._journal.skipped, Skip(index, cause), label, where, reporter)
                self._skips += 1
                check_skips(self._skips, self._options.max_errors, f"item {label}, {cause}")
        if "stand_in" in notes:
            index = index_at(order, self.is_batched, notes["stand_in"])
            reporter.say(
                "stand_in", words.stood_in(ticket.number, raising.shown(index)), index=index
            )

    def _after_interruption(self, error: BaseException) -> None:
        if isinstance(error, WorkerError):
            self._fail(error)
        elif not isinstance(error, Exception) and self._lanes:
            self._interrupted = True
            if not self._lanes.is_waiting:  # a message may be half read
                self._fail(WorkerError(f"this epoch was ended by {type(error).__name__}"))

    def _fail(self, error: BaseException) -> None:
        """Going on must raise again: StopIteration would pass for a finished epoch."""
        self._failure = error
        self.close(at_once=True)

    def _end_epoch(self) -> None:
        if self._lanes and not self._epoch_ended:
            self._epoch_ended = True
            # Reading a process's pages takes milliseconds, which a short epoch would feel.
            if self._last - self._began > 1.0:
                self._meter.weigh_workers()
            if setting("stats"):
                stats = self._meter.stats()
                self._options.reporter.say("stats", [repr(stats)], **vars(stats))
        if not self._persistent:
            self.close(patient=True)

    def next_epoch(self, loader: Any) -> None:
        """For persistent workers."""
        lanes = self._lanes
        if lanes is None:
            self._start(loader)
            return
        try:
            self.restart_sampler(loader)
            self._epoch += 1
            self._interrupted = False
            # What was ordered before a break still runs: it moves the lanes' random streams.
            for lane in range(self._recipe.lanes):
                ticket = Ticket(frames.NEW_EPOCH, lane, self._count, Order(self.shared_seed))
                self._pending.append(ticket)
                lanes.submit(ticket)
            lanes.flush()
            while self._pending:
                ticket = self._await(lanes, _clock())
                self._pending.remove(ticket)
                self._delivered(ticket)
            self._begin_epoch(loader)
        except BaseException as error:
            self._fail(error if isinstance(error, Exception) else WorkerError("it was interrupted"))
            raise

    def worker_handles(self) -> list[Any]:
        return [_WorkerHandle(self, pid) for pid in (self._lanes.pids() if self._lanes else [])]

    def close(self, at_once: bool = False, patient: bool = False) -> None:
        lanes, self._lanes = self._lanes, None
        if lanes and os.getpid() == self._pid:
            if self._pinner:
                self._pinner.shutdown(wait=False, cancel_futures=True)
            self._pending = deque()
            lanes.close(at_once or self._interrupted, patient)


class _WorkerHandle:
    """What frameworks expect to find among an iterator's workers."""

    def __init__(self, iterator: LoaderIterator, pid: int) -> None:
        self._iterator, self.pid = iterator, pid

    def is_alive(self) -> bool:
        return any(handle.pid == self.pid for handle in self._iterator.worker_handles())

    def terminate(self) -> None:
        """Its owner is done with the iterator: this is no crash to recover from."""
        self._iterator.close(at_once=True)

    def join(self, timeout: float | None = None) -> None:
        """terminate() has waited."""


def _has_items(ticket: Ticket) -> bool:
    return not isinstance(ticket.order.indices, list) or bool(ticket.order.indices)


def _current_device() -> int | None:
    accelerator = getattr(torch, "accelerator", None)
    if accelerator and accelerator.current_accelerator():
        return int(accelerator.current_device_index())
    return torch.cuda.current_device() if torch.cuda.is_available() else None


def _use_device(index: int | None) -> None:
    """Or pinning would make a context on device 0."""
    torch.set_num_threads(1)
    if index is not None:
        accelerator = getattr(torch, "accelerator", None)
        (accelerator.set_device_index if accelerator else torch.cuda.set_device)(index)
