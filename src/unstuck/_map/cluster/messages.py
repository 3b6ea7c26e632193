"""Sentences about a map that runs on a Dask cluster."""

from __future__ import annotations

from unstuck._core.frames import Frame
from unstuck._pools.messages import name_of
from unstuck._report.text import duration, place, plural

ASYNCHRONOUS = "client must not be asynchronous: waiting for a result would block its event loop"
NOBODY_TO_LOOK = ["waiting for a Dask worker, to check the inputs of the saved results"]
_SAME_SOFTWARE = "help: the scheduler and the workers need the modules that this program has"


def not_a_client(given: object) -> str:
    return (
        f"client must be a distributed.Client, not a {type(given).__name__}\n"
        "  help: pass Client(address) or cluster.get_client(); the extra [dask] installs them"
    )


def not_running(status: str) -> str:
    return f"client must be connected to its scheduler, but it is {status}"


def who(address: str, host: str, pid: int) -> str:
    return f"the Dask worker {address} (pid {pid} on {host})"


def not_installed(role: str, error: ImportError) -> list[str]:
    return [f"the Dask {role} cannot import unstuck: {error}", _SAME_SOFTWARE]


def never_begun(doing: str) -> list[str]:
    return [
        f"Dask's workers keep being lost before they begin to work {doing}",
        "help: their logs have the cause; it may be an item too large for them, or other tasks",
    ]


def loading(function: object) -> str:
    return f"loading {name_of(function)}"


def function_not_loaded(function: object, cause: str) -> list[str]:
    return [f"{name_of(function)} could not be unpickled on a Dask worker: {cause}", _SAME_SOFTWARE]


def dask_failed(error: BaseException) -> list[str]:
    return [f"Dask could not run the map: {type(error).__name__}: {error}"]


def lost_scheduler(address: str) -> list[str]:
    return [
        f"the connection to the Dask scheduler {address} was lost, or its client was closed",
        "help: with resume=, the same call goes on from here, on any cluster or on none",
    ]


def silent(address: str, seconds: float) -> list[str]:
    return [f"the Dask scheduler {address} has not answered for {duration(seconds)}"]


def standstill(address: str, threads: int, seconds: float) -> list[str]:
    cause = (
        f"its {plural(threads, 'worker thread')} may be taken by other work, or not answer"
        if threads
        else "it has no workers; the map goes on when one joins"
    )
    return [f"the Dask scheduler {address} has run none of this map for {duration(seconds)}", cause]


def lost_worker(worker: str, doing: str, times: int, alone: bool, finished: bool) -> list[str]:
    if finished:
        return [f"{worker} was lost with its results, after it had worked {doing}"]
    return [
        f"{worker} was lost {doing}",
        f"{times} workers were lost with it in all" if times > 1 else "",
        ""
        if alone
        else "its other threads may have been on other items, and one of those at fault",
        "help: run that call on its own to reproduce it; the worker's log has the cause",
    ]


def stalled(
    worker: str, doing: str, seconds: float, where: Frame | None, answered: bool
) -> list[str]:
    return [
        f"{worker} has spent {duration(seconds)} {doing}",
        place(where) if where else "",
        ""
        if answered
        else "it does not answer: native code holds the GIL, or it is stopped or gone",
    ]


def timed_out(
    worker: str, doing: str, limit: float, where: Frame | None, restarted: bool
) -> list[str]:
    return [
        f"{doing.removeprefix('on ')} timed out after {limit:g} seconds (timeout), on {worker}",
        place(where) if where else "",
        "that worker was restarted"
        if restarted
        else "that worker has no nanny to restart it, so the item keeps one of its threads",
    ]
