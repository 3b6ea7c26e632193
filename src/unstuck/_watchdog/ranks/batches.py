"""Counts the batches that this rank takes from each loader, to tell uneven counts."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from unstuck._diagnose.snapshot import Batches
from unstuck._watchdog.ranks.streams import Streams

_MOST_LOADERS = 16
# Ranks meet their datasets in the same order, so a loader's place here names it on all of them.
_tallies: dict[int, list[Any]] = {}  # the fields of Batches, by the dataset's id
_latest = 0
_streams: Streams | None = None
_ITERABLE = 1  # torch's kind of dataset


def counts() -> tuple[Batches, ...]:
    return tuple(Batches(e, n, t, p, key == _latest) for key, (e, n, t, p) in [*_tallies.items()])


def start(streams: Streams) -> None:
    global _streams
    _streams = streams
    if module := sys.modules.get("torch.utils.data.dataloader"):
        kinds = [base := module._BaseDataLoaderIter]
        for kind in kinds:
            kinds += kind.__subclasses__()
            _count_in(kind)

        # Our own iterators, and those of libraries, may be imported later.
        def __init_subclass__(kind: Any, /, **options: Any) -> None:
            super(base, kind).__init_subclass__(**options)
            with contextlib.suppress(Exception):
                _count_in(kind)

        base.__init_subclass__ = classmethod(__init_subclass__)


def _count_in(kind: Any) -> None:
    if (take := vars(kind).get("__next__")) and not hasattr(take, "counts_batches"):
        kind.__next__ = _counting(take)


def _counting(take: Callable[[Any], Any]) -> Callable[[Any], Any]:
    from unstuck._loader import draws  # It imports torch, which is whole by now.

    @functools.wraps(take)
    def counting(iterator: Any) -> Any:
        global _latest
        _latest = key = id(getattr(iterator, "_dataset", None))
        tally = _tallies.get(key) or [0, None, 0, None]
        if len(_tallies) < _MOST_LOADERS:
            _tallies[key] = tally
        try:
            batch = take(iterator)
        except StopIteration:
            if tally[2]:
                tally[:3] = tally[0] + 1, tally[2], 0
            raise
        tally[2] = getattr(iterator, "_num_yielded", 0)
        if tally[2] == 1:
            with contextlib.suppress(Exception):
                # Any other sampler may be endless, or costly to measure.
                sampler = iterator._index_sampler
                tally[3] = len(sampler) if draws.is_predictable(sampler) else None
        if _streams and getattr(iterator, "_dataset_kind", None) == _ITERABLE:
            with contextlib.suppress(Exception):
                _streams.see(iterator._dataset, tally[2], batch)
        return batch

    counting.counts_batches = True  # type: ignore[attr-defined]
    return counting
