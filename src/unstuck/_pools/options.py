"""A pool's settings, and the checks of the arguments that the pools have in common."""

from __future__ import annotations

import multiprocessing
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from unstuck import _settings as settings
from unstuck._os import limits
from unstuck._pools import messages
from unstuck._report.output import Event, Reporter
from unstuck.errors import OptionError, WorkerError

if TYPE_CHECKING:
    from unstuck._pools.meter import PoolMeter


@dataclass
class PoolOptions:
    size: int
    context: Any
    reporter: Reporter
    notice_after: float
    retries: int = 0
    timeout: float | None = None  # for a task, or for each item of one of map's chunks
    max_tasks: int | None = None
    keeper: bool = False  # whether forked workers come from a snapshot, as they do with `retries`
    remark: str = ""  # for stall notices and statistics
    daemon: bool = False
    on_demand: bool = False  # whether a worker is started only when a task finds none free
    finish_at_exit: bool = False
    abort_error: type[WorkerError] = WorkerError  # for the tasks that the exit cuts off
    variables: dict[str, str] = field(default_factory=dict)  # added for spawned workers


def meter_if_wanted(reporter: Reporter, unit: str, are_threads: bool = False) -> PoolMeter | None:
    if not settings.setting("stats"):
        return None
    from unstuck._pools.meter import PoolMeter  # Other runs are spared this import.

    return PoolMeter(reporter, unit, are_threads)


def worker_count(given: int | None, name: str) -> int:
    if given is None:
        return limits.usable_cores()
    if not hasattr(given, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {given!r}")
    if not 0 < operator.index(given) <= settings.MOST_WORKERS:
        most = settings.MOST_WORKERS
        raise OptionError(f"{name} must be greater than 0 and at most {most}, not {given}")
    return given


def stocks_count(most: int | None = None) -> int:
    """Stock's default count of workers. It decides chunks, and so may decide results."""
    count = getattr(os, "process_cpu_count", os.cpu_count)() or 1
    return min(count, most or count)


def remark_on_default(size: int) -> str:
    workers, cores = settings.worker_count(size), limits.usable_cores()
    is_far_above = workers >= max(2 * cores, cores + 4)
    return messages.too_many_workers(workers, cores) if is_far_above else ""


def check_context(given: Any, name: str) -> None:
    methods = multiprocessing.get_all_start_methods()
    if not (given is None or given in methods or hasattr(given, "get_context")):
        raise OptionError(f"{name} must be a context or one of {methods}, not {given!r}")


def context_from(given: Any) -> Any:
    if given is None or isinstance(given, str):
        return multiprocessing.get_context(given)
    return given.get_context()


def pool_options(
    job: str,
    size: int,
    context: Any,
    retries: int | None,
    task_timeout: float | None,
    notice_after: float | None,
    quiet: bool | None,
    on_event: Callable[[Event], object] | None,
) -> PoolOptions:
    check_context(context, "context" if job == "Pool" else "mp_context")
    return PoolOptions(
        size,
        context_from(context),
        settings.reporter(job, quiet, on_event),
        settings.notice_after(notice_after),
        settings.setting("retries", retries, 0),
        settings.setting("task_timeout", task_timeout),
    )
