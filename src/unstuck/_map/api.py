"""`unstuck.map`."""

from __future__ import annotations

import functools
import multiprocessing
import os
from collections.abc import Callable, Iterable, Sized
from typing import Any, Literal, TypeVar

from unstuck import _settings as settings
from unstuck._core.map_scheduler import MapScheduler, Rules
from unstuck._core.sizing import ChunkSizer
from unstuck._ipc.frozen import Freezer
from unstuck._map import cluster
from unstuck._map.backend import MapJob, Runner
from unstuck._map.inputs import Input
from unstuck._map.iterator import MapIterator, Mapping
from unstuck._map.processes import ProcessRunner
from unstuck._map.resume.matching import Resume
from unstuck._map.resume.reads import Look
from unstuck._map.resume.states import Looker
from unstuck._map.threads import ThreadRunner
from unstuck._pools.options import check_context, worker_count
from unstuck._report.output import Event
from unstuck._settings import setting
from unstuck._worker.tasks import PoolProgram
from unstuck.errors import OptionError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map(
    fn: Callable[[_Item], _Result],
    items: Iterable[_Item],
    *,
    workers: int | None = None,
    ordered: bool = True,
    retries: int | None = None,
    on_error: Literal["raise", "skip"] | None = None,
    max_errors: int | None = None,
    timeout: float | None = None,
    progress: bool | None = None,
    total: int | None = None,
    resume: str | os.PathLike[str] | None = None,
    resume_key: object = None,
    on_change: Literal["keep", "recompute"] | None = None,
    worker_method: Literal["process", "thread"] | None = None,
    mp_context: multiprocessing.context.BaseContext | str | None = None,
    max_memory: int | str | None = None,
    client: Any = None,
    notice_after: float | None = None,
    quiet: bool | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> MapIterator[_Result]:
    """Yield `fn(item)` for each item, computed in parallel. docs/map.md describes the options.

    The input is read lazily and chunked for you. Workers start at the first `next()`.
    """
    if not callable(fn):
        kind = type(fn).__name__
        raise TypeError(f"map() takes a function first and then the items, not a {kind}")
    worker_count(workers, "workers")
    check_context(mp_context, "mp_context")
    if resume is not None:
        settings.checked("log", resume, "resume")
    for name, value in {"resume_key": resume_key, "on_change": on_change}.items():
        if value is not None and resume is None:
            raise OptionError(f"{name} has no effect without resume=, the file to keep results in")
    if on_change not in (None, "keep", "recompute"):
        raise OptionError(f"on_change must be 'keep' or 'recompute', not {on_change!r}")
    job = MapJob(
        fn,
        workers,
        None if timeout is None else settings.checked("item_timeout", timeout, "timeout"),
        settings.notice_after(notice_after),
        settings.reporter("map", quiet, on_event),
        progress,
        setting("max_errors", max_errors),
    )
    # A resume file and a cluster each say already that work may be repeated.
    most_retries = setting("retries", retries, 0 if resume is None and client is None else 2)
    skips = setting("on_error", on_error) == "skip"
    total = None if total is None else settings.checked("max_errors", total, "total")
    start_runner: Callable[[MapJob], Runner]
    look: Look = Looker.at_all
    freezer, sizer = None, ChunkSizer()
    if client is not None:
        _refuse(
            "a cluster", worker_method=worker_method, mp_context=mp_context, max_memory=max_memory
        )
        start_runner, sizer = cluster.starter(client), cluster.ClusterSizer()
        freezer = Freezer(shares_tensors=False)
        look = functools.partial(cluster.look_on_workers, client, job.reporter)
    elif setting("worker_method", worker_method) == "thread":
        _refuse("threads", mp_context=mp_context, max_memory=max_memory)
        start_runner = ThreadRunner
    else:
        cap = setting("max_memory", max_memory)
        start_runner = functools.partial(_start_processes, mp_context, cap)
        freezer = Freezer(shares_tensors=True)
    source = Input(items, freezer)
    total = total or (len(items) if isinstance(items, Sized) else None)
    job.call = fn
    if resume is not None:
        source.resume = Resume(
            resume, job, resume_key, on_change, source.sequence, freezer is not None, look
        )
        job.call = source.resume.call
    may_lose_chunks = start_runner is not ThreadRunner or job.timeout is not None
    scheduler = MapScheduler(Rules(most_retries, ordered, skips, total, may_lose_chunks), sizer)
    return MapIterator(Mapping(job, source, scheduler, start_runner))


def _start_processes(context: Any, max_memory: int | None, job: MapJob) -> Runner:
    return ProcessRunner(job, context, PoolProgram(fn=job.call, max_memory=max_memory))


def _refuse(where: str, **options: object) -> None:
    for name in [name for name, value in options.items() if value is not None]:
        raise OptionError(f"{name} has no meaning for a map that runs on {where}")
