"""Draws an epoch's batches of indices from the sampler."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import data

from unstuck._loader.config import LaneConfig, Order
from unstuck._loader.request import BatchRequest

_STAND_INS = 8


class Draws:
    """Draws only when asked: a sampler may share a generator with training."""

    def __init__(self, indices: Iterator[Any], config: LaneConfig, seed: int) -> None:
        self.indices, self._config, self._seed = indices, config, seed
        self._is_detailed = config.detailed
        self.count = self.items = 0
        self.spare: tuple[Any, ...] = ()
        self.after_draw: Callable[[BatchRequest], None] | None = None
        self.timed: Callable[[float], None] | None = None  # takes the time of each draw
        self._drawn: deque[BatchRequest] = deque()

    def take(self) -> BatchRequest | None:
        if not self.count:
            self.draw_up_to(1)
        return self._drawn.popleft() if self._drawn else self._draw() if self.count else None

    def draw_up_to(self, count: int) -> None:
        needs_later_stand_ins = self._config.skip and not self.count
        count = max(count, needs_later_stand_ins * _STAND_INS)
        while self.count < count and (request := self._draw()):
            self._drawn.append(request)
        # The first batches have no earlier ones to take stand-ins from, so they use later ones.
        if needs_later_stand_ins:
            first = list(self._drawn)[:_STAND_INS]
            for place, request in enumerate(first):
                later = [i for other in first[place + 1 :] for i in self._members(other.order)[:1]]
                request.order = request.order._replace(spare=(*request.order.spare, *later))

    def _members(self, order: Order) -> list[Any]:
        return list(order.indices) if self._config.batched else [order.indices]

    def _draw(self) -> BatchRequest | None:
        began = time.perf_counter() if self.timed else 0.0
        try:
            indices = next(self.indices)
        except StopIteration:
            return None
        if self.timed:
            self.timed(time.perf_counter() - began)
        # A copy, since a sampler may reuse its list.
        order = Order(indices[:] if type(indices) is list else indices)
        if self._is_detailed:
            members = self._members(order)
            order = Order(order.indices, self._seed, self.items, self.spare)
            self.items += len(members)
            if self._config.skip:
                self.spare = (*members[:2], *self.spare)[:_STAND_INS]
        request = BatchRequest("fetch", 0, self.count, order)
        self.count += 1
        if self.after_draw:
            self.after_draw(request)
        return request


_PREDICTABLE = (data.SequentialSampler, data.DistributedSampler, range)


def is_predictable(index_sampler: Any) -> bool:
    """Whether its indices are fixed once the first has been drawn, and drawing touches nothing."""
    sampler = index_sampler.sampler if type(index_sampler) is data.BatchSampler else index_sampler
    if type(sampler) is data.RandomSampler:
        # With the user's generator it draws again as it runs out, which must not happen sooner.
        return sampler.generator is None
    return type(sampler) in _PREDICTABLE
