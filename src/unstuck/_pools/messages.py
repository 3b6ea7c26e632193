"""Sentences about a pool's tasks and map's items."""

from __future__ import annotations

import functools
from typing import Any

from unstuck._core.events import Death
from unstuck._core.frames import Frame
from unstuck._report.progress import progress_text
from unstuck._report.text import duration, escape_controls, location, plural, short_name, size
from unstuck._supervisor import messages


def _unwrapped(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def name_of(function: object) -> str:
    function = _unwrapped(function)
    name = str(getattr(function, "__qualname__", type(function).__qualname__))
    return escape_controls(name.rpartition("<locals>.")[2])


def defined_at(name: str, file: str, line: int) -> str:
    return f"in {name}, defined at {short_name(file)}:{line}"


def definition_of(function: object) -> str:
    code = getattr(_unwrapped(function), "__code__", None)
    return defined_at(name_of(function), code.co_filename, code.co_firstlineno) if code else ""


def task_died(name: str, death: Death, doing: str, times: int, definition: str) -> list[str]:
    return [
        messages.died(name, death, doing, times),
        messages.place_of(death) or definition,
        messages.cause_advice(death) or "help: run that call on its own to reproduce it",
    ]


def replaced(name: str, death: Death, doing: str, again: bool) -> list[str]:
    where = f" ({location(death.where)})" if death.where else ""
    sequel = "that is run again" if again else "no task was lost"
    return [f"{messages.died(name, death, doing)}{where}; {sequel}"]


def too_many_workers(workers: int, cores: int) -> str:
    return (
        f"help: the default of {workers} workers is far above the {plural(cores, 'core')} that this"
        " job may use; give a count, or cap it with --max-workers"
    )


def initializer_failed(function: object, error: str) -> str:
    return f"{error}\n  It was raised by the initializer {name_of(function)}, so no task can run."


def exited(doing: str, code: object, where: Frame | None) -> list[str]:
    at = f" at {location(where)}" if where else ""
    shown = code if code is None or type(code) is int else "..."
    return [
        f"sys.exit({shown}) was called {doing}{at}",
        "help: return or raise an exception instead",
    ]


def stop_iteration(doing: str) -> str:
    return f"StopIteration was raised {doing}; a loop over the results would take it for their end"


def input_outlives(seconds: float, where: Frame | None) -> list[str]:
    at = f" ({location(where)})" if where else ""
    return [
        f"the Pool ended {duration(seconds)} ago, and waits for an input's next item{at}",
        "help: have the input end before the Pool does; to stop waiting, press Ctrl-C",
    ]


def not_unpickled(what: str, doing: str, error: str) -> list[str]:
    return [
        f"the {what} could not be unpickled, {doing}: {error}",
        "help: pickle.loads(pickle.dumps(x)) has to work for it; check its __reduce__ and __init__",
    ]


def fewer_workers(count: int, cause: str) -> list[str]:
    return [f"going on with {count} workers: {cause}", f"help: for more, {messages.MORE_MEMORY}"]


def recycled(name: str, memory: int) -> list[str]:
    return [f"{name} holds {size(memory)}, over max_memory, and is recycled"]


def chunk_progress(
    name: str, pid: int, doing: str, done: int, total: int, seconds: float
) -> list[str]:
    return [
        f"{messages.who(name, pid)}, {doing}, is working: {progress_text(done, total, seconds)}"
    ]


BROKEN_POOL = (
    "A process in the process pool was terminated abruptly while the future was running or pending."
)
RETRIES_GO_ON = "help: if running it again is harmless, retries=2 (or --retries 2) goes on"
