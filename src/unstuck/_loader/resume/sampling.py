"""Saves and restores what decides an epoch's indices: generators, and the sampler's own state."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler

from unstuck._inspect import generators
from unstuck._inspect.walk import family
from unstuck._loader import private
from unstuck._loader.resume.epoch_position import Own
from unstuck._loader.worker.looks import has_state


class _Batches:
    """What torch's BatchSampler yields, but with the sampler's own iterator in reach."""

    def __init__(self, batch_sampler: Any) -> None:
        self._source = batch_sampler
        self.inner: Iterator[Any] | None = None

    def begin(self) -> Iterator[Any]:
        if self.inner is None:
            self.inner = iter(self._source.sampler)
        return self.inner

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> list[Any]:
        size = self._source.batch_size
        batch = list(itertools.islice(self.begin(), size))
        if len(batch) < size:
            self.inner = iter(())  # Some iterators start again if they are asked again.
            if not batch or self._source.drop_last:
                raise StopIteration
        return batch


class Sampling:
    def __init__(self, loader: Any) -> None:
        self._outer = outer = private.index_sampler(loader)
        self._samplers = [outer, *([outer.sampler] if hasattr(outer, "sampler") else [])]
        attributes = [getattr(sampler, "__dict__", {}) for sampler in self._samplers]
        self._generators = {
            f"{depth}.{name}": value
            for depth, found in enumerate([{"generator": loader.generator}, *attributes])
            for name, value in found.items()
            if family(type(value)) == "generator"
        }

    def random_state(self) -> dict[str, bytes]:
        own = {name: generators.get_state(value) for name, value in self._generators.items()}
        return generators.get_global_state() | own

    def set_random_state(self, states: dict[str, bytes]) -> None:
        generators.set_global_state(states)
        for name in states.keys() & self._generators.keys():
            generators.set_state(self._generators[name], states[name])

    def epochs(self) -> list[int | None]:
        """Return the epoch that set_epoch() has given each sampler."""
        found = [hasattr(s, "set_epoch") and getattr(s, "epoch", None) for s in self._samplers]
        return [epoch if type(epoch) is int else None for epoch in found]

    def set_epochs(self, epochs: list[int | None]) -> None:
        for sampler, epoch in zip(self._samplers, epochs, strict=False):
            if epoch is not None:
                sampler.set_epoch(epoch)

    def reachable(self, indices: Iterator[Any]) -> Iterator[Any]:
        return _Batches(self._outer) if type(self._outer) is BatchSampler else indices

    def own_state(self, indices: Iterator[Any] | None = None) -> dict[str, Own]:
        owners = {str(depth): sampler for depth, sampler in enumerate(self._samplers)}
        iterator = indices.inner if isinstance(indices, _Batches) else indices
        if not any(iterator is sampler for sampler in self._samplers):
            owners["iterator"] = iterator
        return {
            name: Own(copy.deepcopy(owner.state_dict()))
            for name, owner in owners.items()
            if has_state(owner)
        }

    def load_samplers(self, states: dict[str, Own]) -> None:
        for depth, sampler in enumerate(self._samplers):
            if str(depth) in states:
                sampler.load_state_dict(copy.deepcopy(states[str(depth)].state))

    def load_iterator(self, states: dict[str, Own], indices: Any) -> None:
        if "iterator" in states:
            iterator: Any = indices.begin() if isinstance(indices, _Batches) else indices
            iterator.load_state_dict(copy.deepcopy(states["iterator"].state))
