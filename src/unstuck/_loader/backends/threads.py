"""Runs lanes on threads."""

from __future__ import annotations

import contextlib
import copy
import queue
import threading
from typing import Any

import torch
from torch.utils.data import Dataset

from unstuck._inspect.walk import family
from unstuck._ipc import slot
from unstuck._loader import private, raising
from unstuck._loader.backends.local import LocalLanes, answer
from unstuck._loader.config import LaneConfig
from unstuck._loader.meter import Meter
from unstuck._loader.options import Options
from unstuck._loader.request import BatchRequest
from unstuck._loader.worker.lane import Lane
from unstuck._os import threads
from unstuck._report.trace import Track
from unstuck._supervisor.group import GRACE
from unstuck._supervisor.watcher import ThreadWatch


def _shallow_copy(thing: Any, copies: dict[int, Any]) -> Any:
    """Of a dataset and those that it wraps: a worker may set attributes, as to pick its shard."""
    if id(thing) not in copies:
        copies[id(thing)] = thing
        # One that refuses is shared. So is one with a finalizer, which would close what both hold.
        if hasattr(thing, "__dict__") and not (family(type(thing)) or hasattr(thing, "__del__")):
            with contextlib.suppress(Exception):
                twin = copy.copy(thing)
                if vars(twin) is vars(thing):
                    return thing
                for name, value in list(vars(twin).items()):
                    if isinstance(value, Dataset):
                        vars(twin)[name] = _shallow_copy(value, copies)
                    elif type(value) in (list, tuple) and value and isinstance(value[0], Dataset):
                        vars(twin)[name] = type(value)(_shallow_copy(v, copies) for v in value)
                copies[id(thing)] = twin
    return copies[id(thing)]


class ThreadLanes(LocalLanes):
    """A thread for each lane. They share the dataset's contents and the random state."""

    def __init__(self, config: LaneConfig, options: Options, meter: Meter) -> None:
        super().__init__(config, options, meter, config.lanes)
        for lane in self.lanes:
            lane.dataset = _shallow_copy(config.dataset, {})
        self._orders = [queue.SimpleQueue[BatchRequest | None]() for _ in self.lanes]
        self._answered = threading.Event()
        self._current: list[BatchRequest | None] = [None] * config.lanes
        self._closed = False
        self._starting = set(range(config.lanes))
        self._threads = [
            threading.Thread(
                target=self._run, args=(lane,), name=f"worker {lane.number}", daemon=True
            )
            for lane in self.lanes
        ]
        self._watch = ThreadWatch(options.reporter, options.notice_after)
        self.width = config.lanes

    def _track_for(self, number: int) -> Track | None:
        return self._config.trace.track(f"worker {number}") if self._config.trace else None

    def start(self) -> None:
        for thread in self._threads:
            threads.start(thread)

    def _run(self, lane: Lane) -> None:
        fields = self._fields[lane.number]
        private.allocate_batches_with(torch.UntypedStorage)
        lane.owns_random_state = False
        with self._sampled(fields):
            self._serve(lane, fields)

    def _serve(self, lane: Lane, fields: slot.Fields) -> None:
        lane.become_worker(private.set_thread_worker_info)
        lane.begin_epoch()
        self._starting.discard(lane.number)
        self._answered.set()
        while (request := self._orders[lane.number].get()) and not self._closed:
            self._current[lane.number] = request
            request.outcome = answer(lane, fields, request)
            self._current[lane.number] = request = None
            self._answered.set()

    def submit(self, request: BatchRequest) -> None:
        self._orders[request.lane].put(request)

    def wait(self, wanted: BatchRequest | None, timeout: float) -> None:
        is_starting = self._starting and wanted and wanted.lane in self._starting
        self.is_waiting = True
        self._answered.wait(min(timeout, self._watch.tick))
        self._answered.clear()
        if is_starting:
            self._meter.blame("start_up")
        if self._watch.is_due():
            for lane, thread in zip(self.lanes, self._threads, strict=True):
                self._watch.look(thread, self._fields[lane.number], self._doing(lane))
        self.is_waiting = False

    def _doing(self, lane: Lane) -> str | None:
        request = self._current[lane.number]
        if request and request.kind == "fetch":
            return raising.describe(self._config, request, lane.place_of_error())
        return None if self._orders[lane.number].empty() else "in its set-up"

    def explain_wait(self, request: BatchRequest, limit: float) -> list[str]:
        thread, doing = self._threads[request.lane], self._doing(self.lanes[request.lane])
        where = self._watch.location_lines(thread)
        return [*super().explain_wait(request, limit), f"{thread.name} is {doing}", *where]

    def close(self, at_once: bool, wait: bool) -> None:
        self._closed = True
        for orders in self._orders:
            orders.put(None)
        for thread in self._threads if wait and not at_once else ():
            if thread.ident and thread is not threading.current_thread():
                thread.join(GRACE)
        super().close(at_once, wait)
