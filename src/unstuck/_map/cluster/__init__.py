"""Runs the chunks of `map` on Dask distributed, which is imported only for a real client."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from unstuck._core.sizing import ChunkSizer
from unstuck._map.backend import MapJob, Runner
from unstuck._map.cluster import messages
from unstuck._map.resume.states import Looker, Read
from unstuck._report.output import Reporter
from unstuck.errors import OptionError

_SECONDS = 0.4
_LEAST_SECONDS = 0.08  # at the end of the input, where chunks shrink so that all finish together
_BYTES = 4 << 20  # Dask warns of a task above 10 MB
_MOST_ITEMS = 65_536
_GROWTH = 32


def starter(client: Any) -> Callable[[MapJob], Runner]:
    # Whoever has a real client has imported Dask already.
    distributed = sys.modules.get("distributed")
    if distributed is None or not isinstance(client, distributed.Client):
        raise OptionError(messages.not_a_client(client))
    if client.asynchronous:
        raise OptionError(messages.ASYNCHRONOUS)
    if client.status != "running":
        raise OptionError(messages.not_running(client.status))
    from unstuck._map.cluster.runner import ClusterRunner

    return functools.partial(ClusterRunner, client)


def look_on_workers(
    client: Any, reporter: Reporter, looker: Looker, reads: list[Read]
) -> list[str]:
    """The workers' digests. A file may lie on one node alone, so one that agrees is enough."""
    while not (answers := client.run(_look, looker, reads)):
        reporter.warn_once("resume", messages.NOBODY_TO_LOOK)
        client.wait_for_workers(1)
    found = zip(reads, zip(*answers.values(), strict=True), strict=True)
    return [read.digest if read.digest in digests else min(digests) for read, digests in found]


async def _look(looker: Looker, reads: list[Read]) -> list[str]:
    import asyncio  # A local map is spared this import.

    return await asyncio.to_thread(looker.at_all, reads)


class ClusterSizer(ChunkSizer):
    """Makes longer chunks than for local workers, since each task costs Dask milliseconds."""

    _least = 1

    def saw_chunk(self, count: int, seconds: float, size: int) -> None:
        if count:
            rate = count / max(seconds, 1e-9)
            fits = int(min(_SECONDS * rate, _BYTES * count / max(size, 1), _MOST_ITEMS))
            self._size = max(1, min(fits, max(self._size, _GROWTH * count)))
            self._least = int(_LEAST_SECONDS * rate)

    def next_size(self, remaining: int | None, workers: int) -> int:
        least = min(self._least, super().next_size(None, workers))
        return max(least, super().next_size(remaining, workers))
