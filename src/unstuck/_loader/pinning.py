"""Pins batches that have arrived, in a thread, while the consumer trains on an earlier one."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import torch

from unstuck._ipc import slot
from unstuck._loader.options import Options
from unstuck._loader.request import BatchRequest, Lanes
from unstuck._os import threads
from unstuck._report.output import paragraph
from unstuck._supervisor.messages import timed_out
from unstuck._supervisor.watcher import ThreadWatch
from unstuck.errors import Timeout


class Pinner:
    def __init__(self, lanes: Lanes, pin: Callable[[Any], Any], options: Options) -> None:
        self._lanes, self._pin, self._timeout = lanes, pin, options.timeout
        self._watch = ThreadWatch(options.reporter, options.notice_after)
        self._progress = slot.Fields()
        self.is_waiting = False
        self._queue = queue.SimpleQueue[tuple[BatchRequest, Future[Any]] | None]()
        self._closed = False
        # Not an executor: those refuse work once the main thread has returned.
        device = _current_device()
        self._thread = threading.Thread(None, self._run, "unstuck-pin", (device,), daemon=True)
        threads.start(self._thread)

    def begin(self, requests: Iterable[BatchRequest]) -> None:
        for request in requests:
            if request.outcome == "batch" and not request.pinned and request.kind == "fetch":
                request.pinned = Future()
                self._queue.put((request, request.pinned))

    def wait(self, request: BatchRequest) -> None:
        """As in torch, `timeout` covers pinning, and the batch still comes if it is asked again."""
        self.begin([request])
        if not request.pinned or request.pinned.done():
            return
        self.is_waiting, doing = True, f"pinning batch {request.number}"
        since, task = time.monotonic(), self._progress.task
        while not futures.wait([request.pinned], min(self._watch.tick, self._timeout or 1)).done:
            self._watch.look(self._thread, self._progress, doing)
            if task != self._progress.task:
                since, task = time.monotonic(), self._progress.task
            elif self._timeout and time.monotonic() - since > self._timeout:
                self.is_waiting = False
                lines = timed_out("DataLoader", self._timeout, "timeout", None)
                lines += [f"batch {request.number} has arrived, and waits to be pinned"]
                raise Timeout(paragraph(lines + self._watch.location_lines(self._thread)))
        self.is_waiting = False

    def _run(self, device: int | None) -> None:
        while (job := self._queue.get()) and not self._closed:
            try:
                _use_device(device)
                device = None
                job[1].set_result(self._pin(self._lanes.batch_of(job[0])))
            except BaseException as error:
                job[1].set_exception(error)
            self._progress.task += 1
            del job  # The variable would otherwise keep the last batch alive.

    def close(self) -> None:
        self._closed = True
        self._queue.put(None)


def _current_device() -> int | None:
    if torch.cuda.is_available():
        return torch.cuda.current_device()
    accelerator = getattr(torch, "accelerator", None)  # torch before 2.6 does not have this.
    if accelerator and accelerator.current_accelerator() and accelerator.device_count():
        return int(accelerator.current_device_index())
    return None


def _use_device(index: int | None) -> None:
    """A new thread starts on device 0, where pinning would make a context."""
    if index is not None:
        torch.set_num_threads(1)
        cuda = torch.cuda.is_available()
        (torch.cuda.set_device if cuda else torch.accelerator.set_device_index)(index)
