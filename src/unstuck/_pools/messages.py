"""Sentences about a pool's tasks and map's items."""

from __future__ import annotations

import functools
from typing import Any

from unstuck._core.events import Death
from unstuck._core.frames import Frame
from unstuck._report.progress import progress_text
from unstuck._report.text import escape_controls, location, short_name, size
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


def overtaken(seconds: float) -> list[str]:
    return [
        f"a call to a Pool has waited {seconds:.0f} s for the input of an earlier imap to end,"
        " and now goes ahead of it (Python's own Pool would wait)",
        "help: if their order matters, give imap a list; otherwise use a pool for each",
    ]


def initializer_failed(function: object, error: str) -> str:
    return f"{error}\n  It was raised by the initializer {name_of(function)}, so no task can run."


def exited(doing: str, code: object, where: Frame | None) -> list[str]:
    at = f" at {location(where)}" if where else ""
    return [
        f"sys.exit({code!r}) was called {doing}{at}",
        "help: return or raise an exception instead",
    ]


def stop_iteration(doing: str) -> str:
    return f"StopIteration was raised {doing}; a loop over the results would take it for their end"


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


def other_function(path: str, function: object) -> list[str]:
    return [
        f"{path} holds results of other code than {name_of(function)} has now, or of another"
        " resume_key, so this run starts from the beginning; the old results stay in the file"
    ]


QUEUE_LEFT_LOCKED = (
    "it died in the middle of a message, with the lock of the pool's queue, so the pool may"
    " never go on or end; if so, press Ctrl-C"
)
