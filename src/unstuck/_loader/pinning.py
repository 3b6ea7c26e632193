"""Pins batches that have arrived, in a thread, while the consumer trains on an earlier one."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import torch

from unstuck._loader.request import BatchRequest, Lanes
from unstuck._os import threads


class Pinner:
    def __init__(self, lanes: Lanes, pin: Callable[[Any], Any]) -> None:
        self._lanes, self._pin = lanes, pin
        self._queue = queue.SimpleQueue[tuple[BatchRequest, Future[Any]] | None]()
        self._closed = False
        # Not an executor: those refuse work once the main thread has returned.
        device = _current_device()
        threads.start(
            threading.Thread(target=self._run, args=(device,), name="unstuck-pin", daemon=True)
        )

    def begin(self, requests: Iterable[BatchRequest]) -> None:
        for request in requests:
            if request.outcome == "batch" and not request.pinned and request.kind == "fetch":
                request.pinned = Future()
                self._queue.put((request, request.pinned))

    def _run(self, device: int | None) -> None:
        while (job := self._queue.get()) and not self._closed:
            try:
                _use_device(device)
                device = None
                job[1].set_result(self._pin(self._lanes.batch_of(job[0])))
            except BaseException as error:
                job[1].set_exception(error)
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
