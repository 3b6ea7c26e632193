"""`unstuck.map`."""

from __future__ import annotations

import functools
import multiprocessing
import os
from collections.abc import Callable, Iterable, Sized
from typing import Any, Literal, TypeVar

from unstuck._api.chunks import MapJob, Runner
from unstuck._api.ledger import Ledger
from unstuck._api.mapping import MapIterator, Mapping, Policy
from unstuck._api.options import check_context, worker_count
from unstuck._api.process_runner import ProcessRunner
from unstuck._api.thread_runner import ThreadRunner
from unstuck._child.digests import digest_of
from unstuck._child.tasks import PoolProgram
from unstuck._report import pool as words
from unstuck._report.output import Event
from unstuck._runtime import settings
from unstuck._runtime.settings import setting
from unstuck.errors import OptionError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# The package wires its cluster back end in here: given a client, it makes what starts a runner.
back_ends: dict[str, Callable[[Any], Callable[[MapJob], Runner]]] = {}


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
        raise TypeError(f"map() takes a function first and then the items, not {fn!r:.60}")
    worker_count(workers, "workers")
    check_context(mp_context, "mp_context")
    if resume is not None:
        settings.checked("log", resume, "resume")
    if resume_key is not None and resume is None:
        raise OptionError("resume_key has no effect without resume=, the file to keep results in")
    job = MapJob(
        fn,
        workers,
        None if timeout is None else settings.checked("item_timeout", timeout, "timeout"),
        settings.notice_after(notice_after),
        settings.reporter("map", quiet, on_event),
    )
    policy = Policy(
        ordered,
        setting("retries", retries, 2),
        setting("on_error", on_error) == "skip",
        setting("max_errors", max_errors),
        progress,
        None if total is None else settings.checked("max_errors", total, "total"),
    )
    start_runner: Callable[[MapJob], Runner]
    if client is not None:
        _refuse(
            "a cluster", worker_method=worker_method, mp_context=mp_context, max_memory=max_memory
        )
        start_runner = back_ends["cluster"](client)
    elif setting("worker_method", worker_method) == "thread":
        _refuse("threads", mp_context=mp_context, max_memory=max_memory)
        start_runner = ThreadRunner
    else:
        program = PoolProgram(fn=fn, max_memory=setting("max_memory", max_memory))
        start_runner = functools.partial(ProcessRunner, context=mp_context, program=program)
    iterator = iter(items)
    policy.total = policy.total or (len(items) if isinstance(items, Sized) else None)
    ledger = None if resume is None else Ledger(resume, digest_of((fn, resume_key)))
    if ledger and ledger.other_rows and not ledger.own_rows:
        job.reporter.say("resume", words.other_function(ledger.path, fn), path=ledger.path)
    return MapIterator(Mapping(job, iterator, policy, start_runner, ledger))


def _refuse(where: str, **options: object) -> None:
    for name in [name for name, value in options.items() if value is not None]:
        raise OptionError(f"{name} has no meaning for a map that runs on {where}")
