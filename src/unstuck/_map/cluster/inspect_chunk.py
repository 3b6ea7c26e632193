"""Finds the item and the line of a chunk that is slow, and ends one that is overdue."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from distributed import Client, Nanny

from unstuck._core.frames import Frame
from unstuck._diagnose.worker_watch import WorkerWatch
from unstuck._map.cluster import work
from unstuck._map.cluster.registry import Claim
from unstuck._os.native import processes
from unstuck._os.stacks import users_running_frame

# The seconds for an answer. A nanny's first look takes imports, on a node that may be crowded.
_WORKER_WITHIN, _NANNY_WITHIN = 3.0, 30.0


@dataclass
class Sighting:
    answered: bool = False  # false while the worker is stopped, or an item holds the GIL
    ended: bool = False  # the chunk is no longer running
    offset: int | None = None
    where: Frame | None = None


async def locate(client: Client, name: str, key: str, claim: Claim) -> Sighting:
    answer = await _ask(client, claim, _from_inside, claim.address, name, key, claim.thread)
    answer = answer or await _ask(client, claim, _from_outside, claim.pid, claim.thread, nanny=True)
    sighting: Sighting = pickle.loads(answer) if answer else Sighting()
    if sighting.offset is None:
        sighting.offset = claim.offset
    return sighting


async def restart(client: Client, claim: Claim) -> bool:
    """Returns False, and leaves the worker alone, if it has no nanny to start it again."""
    return bool(await _ask(client, claim, _kill, claim.pid, nanny=True))


async def abandon(client: Client, name: str, key: str, claim: Claim) -> None:
    await _ask(client, claim, work.abandon, claim.address, name, key)


async def _ask(
    client: Client, claim: Claim, function: Callable[..., Any], *arguments: Any, nanny: bool = False
) -> Any:
    # Whatever goes wrong here must not fail the job.
    with contextlib.suppress(Exception):
        asking = client.run(function, *arguments, workers=[claim.address], nanny=nanny)
        answers = await asyncio.wait_for(asking, _NANNY_WITHIN if nanny else _WORKER_WITHIN)
        return answers[claim.address]
    return None


# These run in the worker, and in its nanny.


def _from_inside(address: str, name: str, key: str, thread: int) -> bytes:
    innermost = sys._current_frames().get(thread)
    where = users_running_frame(innermost) if innermost else None
    offset = work.offset_of(address, name, key)
    known = offset if offset is not None and offset >= 0 else None
    return pickle.dumps(Sighting(True, offset is None, known, where))


async def _from_outside(pid: int, thread: int) -> bytes:
    finding = await asyncio.to_thread(WorkerWatch(pid).finding)
    return pickle.dumps(Sighting(where=finding.threads.get(thread)))


def _kill(pid: int, dask_worker: Nanny) -> bool:
    # Another pid means that the worker has been replaced already.
    if dask_worker.pid == pid:
        processes.kill(pid)
    return True
