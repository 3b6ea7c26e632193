"""A lane: what torch calls a worker. Reads items and collates them, in any process or thread."""

from __future__ import annotations

import heapq
import itertools
import random
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import Subset

from unstuck._inspect import generators
from unstuck._inspect.walk import ObjectWalk
from unstuck._ipc import slot
from unstuck._ipc.failure import Failure
from unstuck._ipc.packer import Packer, Peer
from unstuck._ipc.slot import COLLATING, WORKING
from unstuck._loader import private
from unstuck._loader.config import IN_BATCH, IN_COLLATE, IN_SETUP, LaneConfig, Order
from unstuck._loader.protocol import Notes
from unstuck._wrong_data.evidence import Sighting
from unstuck.errors import TooManyErrors

SLOWEST_KEPT = 5
_SLOW_NS = 1_000_000
_clock = time.perf_counter_ns


class Exhausted(Exception):
    """A lane's stream has ended."""


class Lane:
    def __init__(self, number: int, config: LaneConfig, fields: slot.Fields) -> None:
        self.number, self.config, self._fields = number, config, fields
        self._ticks = fields.ticks_view()
        self._is_careful = config.detailed or bool(config.retry_on)
        self.dataset = config.dataset
        self.stream: Any = None
        self.ended = False
        self.notes: Notes | None = None  # what the parent should hear with the next answer
        self.after_item: Callable[[], bool] | None = None  # called until it returns False
        self.owns_random_state = True  # Threads share theirs with the program.
        self.is_inline = False  # Inline, the globals and the random state are the whole program's.
        self.setup_error: Exception | None = None
        self._by_batch = False
        self._fetcher: Any = None  # torch's own, if the program has changed it
        self._generators: list[Any] = []  # those that a retry winds back
        self._slowest = [_SLOW_NS] * SLOWEST_KEPT

    def become_worker(self, publish: Callable[[Any], None]) -> None:
        config = self.config
        self.dataset = private.seed_datapipe(self.dataset, config.shared_seed)
        seed = config.base_seed + self.number
        self.info = private.worker_info(self.number, config.lanes, seed, self.dataset)
        publish(self.info)
        try:
            if config.worker_init_fn is not None:
                config.worker_init_fn(self.number)
        except Exception as error:
            self.setup_error = error

    def begin_epoch(self, shared_seed: int | None = None) -> None:
        self.ended = False
        try:
            self.dataset = private.seed_datapipe(self.dataset, shared_seed)
            if self.setup_error is None:
                self._begin_reading()
            if self.config.retry_on:
                own = [p.value for p in ObjectWalk({"dataset": self.dataset}).generators()]
                self._generators = [*generators.global_generators().values(), *own]
            self._by_batch = self.config.batched and _reads_whole_batches(self.dataset)
        except Exception as error:
            self.setup_error = error

    def _begin_reading(self) -> None:
        config = self.config
        self._fetcher = private.patched_fetcher(
            config.iterable, self.dataset, config.batched, config.collate_fn, config.drop_last
        )
        if self._fetcher is not None:
            self.stream = getattr(self._fetcher, "dataset_iter", None)
        elif config.iterable:
            self.stream = iter(self.dataset)

    def drop_stream(self) -> None:
        self.stream = self.after_item = self._fetcher = None

    def fetch(self, order: Order) -> Any:
        config, fields = self.config, self._fields
        fields.task_ticks, fields.phase = fields.ticks, WORKING
        if self.setup_error is not None:
            raise self.setup_error
        started = _clock()
        try:
            if self._fetcher is not None:
                batch = self._attempt(self._fetcher.fetch, order.indices, order, 0)
                fields.read_ns += _clock() - started
                return batch
            if config.iterable:
                items = self._read_stream(order.indices)
            elif self._is_careful or self.after_item:
                items = self._read_carefully(order)
            elif self._by_batch:
                items = self.dataset.__getitems__(order.indices)
            elif config.batched:
                items = self._read(order.indices, started)
            else:
                items = self._read([order.indices], started)[0]
            read, paused = _clock(), fields.pause_ns
            fields.phase = COLLATING
            batch = config.collate_fn(items)
        except StopIteration:
            if not config.iterable:
                raise
            self.ended = True
            raise Exhausted from None
        fields.read_ns += read - started
        fields.collate_ns += _clock() - read - (fields.pause_ns - paused)
        return batch

    def note(self) -> Notes:
        self.notes = self.notes or Notes()
        return self.notes

    def note_sighting(self, sighting: Sighting) -> None:
        self.note().sightings[sighting.path] = sighting

    def place_of_error(self) -> int:
        if self.setup_error is not None:
            return IN_SETUP
        if self._fields.phase == COLLATING:
            return IN_COLLATE
        return max(IN_BATCH, self._fields.offset_in_task())

    def _read(self, indices: Any, started: int) -> list[Any]:
        dataset, ticks, clock = self.dataset, self._ticks, _clock
        items, times = [], [started]
        for ticks[0], index in enumerate(indices, self._fields.ticks + 1):
            items.append(dataset[index])
            times.append(clock())
        if times[-1] - started > self._slowest[0]:
            for index, (before, after) in zip(indices, itertools.pairwise(times), strict=False):
                if after - before > self._slowest[0]:
                    self._note_slow(index, after - before)
        return items

    def _note_slow(self, index: Any, nanoseconds: int) -> None:
        heapq.heapreplace(self._slowest, nanoseconds)
        self.note().slow.append((nanoseconds / 1e9, index))

    def _read_stream(self, references: Any) -> Any:
        if self.ended:
            raise StopIteration
        fields, items = self._fields, []
        for _ in references if self.config.batched else [None]:
            fields.ticks += 1
            try:
                items.append(next(self.stream))
            except StopIteration:
                self.ended = True
                break
            if self.after_item and not self.after_item():
                self.after_item = None
        if not items or (self.ended and self.config.drop_last):
            raise StopIteration
        return items if self.config.batched else items[0]

    def _read_carefully(self, order: Order) -> Any:
        """Read a batch under the options that act on single items."""
        config = self.config
        indices = list(order.indices) if config.batched else [order.indices]
        if self._by_batch and not order.singly:
            try:
                return self._attempt(self.dataset.__getitems__, order.indices, order, 0)
            except Exception:
                if not config.skip:
                    raise
        good: dict[int, Any] = {}
        candidates = [*indices, *order.spare]
        for offset, index in enumerate(candidates):
            if offset >= len(indices) and good:
                break
            self._fields.ticks += 1
            if offset in order.dropped:
                continue
            read = self._read_alone if self._by_batch else self.dataset.__getitem__
            started = _clock()
            try:
                good[offset] = self._attempt(read, index, order, offset)
            except Exception as error:
                if not config.skip:
                    raise
                if offset < len(indices):
                    failure = _failure_of(error)
                    self.note().skipped.append((offset, failure.summary(), failure.where))
            if _clock() - started > self._slowest[0]:
                self._note_slow(index, _clock() - started)
        if indices and not good:
            raise TooManyErrors("every item of this batch failed, and so did each of its stand-ins")
        if good and min(good) >= len(indices):
            self.note().stand_in = min(good)
        if self._by_batch:
            return self._read_together([candidates[at] for at in good], [*good.values()], order)
        return list(good.values()) if config.batched else good.popitem()[1]

    def _read_alone(self, index: Any) -> Any:
        return self.dataset.__getitems__([index])

    def _read_together(self, indices: list[Any], singles: list[Any], order: Order) -> Any:
        """What __getitems__ returns may depend on the whole batch, and need not be a list."""
        self._fields.task_ticks = self._fields.ticks
        try:
            return self._attempt(self.dataset.__getitems__, indices, order, 0)
        except Exception:
            # Each item has just been read alone, so this failure is a matter of chance.
            if not (self.config.skip and all(type(single) is list for single in singles)):
                raise
        return [item for single in singles for item in single]

    def _attempt(self, read: Callable[[Any], Any], index: Any, order: Order, offset: int) -> Any:
        """A retry draws the random numbers that the first attempt drew."""
        config = self.config
        if config.seed_per_item:
            seed_item(order.seed, order.first + offset)
        rewinds = config.retry_on and self.owns_random_state
        states = [(g, generators.get_state(g)) for g in self._generators] if rewinds else []
        for attempt in itertools.count():
            try:
                item = read(index)
                break
            except config.retry_on as error:
                if attempt >= config.retries:
                    raise
                self.note().retried.append((offset, _failure_of(error).summary()))
                time.sleep(min(0.05 * 2**attempt, 5.0))
                for generator, state in states:
                    generators.set_state(generator, state)
        if self.after_item and not self.after_item():
            self.after_item = None
        return item


def _failure_of(error: BaseException) -> Failure:
    return Failure.of(error, Packer(Peer(), copy_tensors=True))


def _reads_whole_batches(dataset: Any) -> bool:
    """A Subset has __getitems__ even if all that it does is to read item by item."""
    methods = ("__getitem__", "__getitems__")
    while all(getattr(type(dataset), n, None) is getattr(Subset, n, None) for n in methods):
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def seed_lane(base: int, number: int) -> None:
    random.seed(base + number)
    _seed_torch(base + number)
    if numpy := sys.modules.get("numpy"):
        entropy = [number, base & 0xFFFFFFFF, base >> 32, 0]
        numpy.random.seed(numpy.random.SeedSequence(entropy).generate_state(4))


def _seed_torch(seed: int) -> None:
    """Seeding a device formats the stack, for an error that may come later. That reads every
    source file on it, which costs a new worker 6 ms and more than a megabyte."""
    limit = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    try:
        torch.manual_seed(seed)
    finally:
        if limit is None:
            del sys.tracebacklimit
        else:
            sys.tracebacklimit = limit


def seed_item(base_seed: int, position: int) -> None:
    # The finalizer of SplitMix64: neighbouring places get unrelated seeds.
    mask = (1 << 64) - 1
    seed = base_seed + (position + 1) * 0x9E3779B97F4A7C15 & mask
    seed = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9 & mask
    seed = (seed ^ seed >> 27) * 0x94D049BB133111EB & mask
    seed ^= seed >> 31
    # The three are all Mersenne Twisters, so each gets other bits, or they would draw alike.
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed >> 32)
