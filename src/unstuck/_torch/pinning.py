"""Pins batches that have arrived, in a thread, while the consumer trains on an earlier one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from unstuck._torch.ticket import Lanes, Ticket
from unstuck._wire import frames


class Pinner:
    def __init__(self, lanes: Lanes, pin: Callable[[Any], Any]) -> None:
        self._lanes, self._pin = lanes, pin
        self._thread = ThreadPoolExecutor(1, "unstuck-pin", _use_device, (_current_device(),))

    def begin(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            if (
                ticket.outcome == frames.RESULT
                and not ticket.pinned
                and ticket.kind == frames.FETCH
            ):
                ticket.pinned = self._thread.submit(self._run, ticket)

    def _run(self, ticket: Ticket) -> Any:
        return self._pin(self._lanes.batch_of(ticket))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _current_device() -> int | None:
    if torch.cuda.is_available():
        return torch.cuda.current_device()
    accelerator = getattr(torch, "accelerator", None)  # torch 2.6 added it
    if accelerator and accelerator.current_accelerator() and accelerator.device_count():
        return int(accelerator.current_device_index())
    return None


def _use_device(index: int | None) -> None:
    """Or pinning would make a context on device 0."""
    if index is not None:
        torch.set_num_threads(1)
        cuda = torch.cuda.is_available()
        (torch.cuda.set_device if cuda else torch.accelerator.set_device_index)(index)
