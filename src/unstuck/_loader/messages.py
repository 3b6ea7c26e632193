"""Sentences about a loader's lanes, datasets and items."""

from __future__ import annotations

import signal
import sys

from unstuck._core.events import Death
from unstuck._core.paths import without_keys
from unstuck._report.text import location, plural, size, without_text
from unstuck._supervisor import messages

_RETRIES = (
    "help: if reading items again is harmless, retries=2 (--retries 2) replaces the worker and"
    " goes on"
)
FEWER_PROCESSES = (
    'help: max_processes="auto" (--max-workers auto) gives the same batches from as many processes'
    " as fit"
)


def process_name(lanes: list[int]) -> str:
    return f"worker {lanes[0]}" if len(lanes) == 1 else f"workers {'+'.join(map(str, lanes))}"


def replaced(name: str, death: Death, doing: str) -> list[str]:
    where = f" ({location(death.where)})" if death.where else ""
    return [f"{messages.died(name, death, doing)}{where}; a replacement takes over where it was"]


def in_torchs_words(death: Death, lines: list[str]) -> list[str]:
    """Add both sentences that torch raises, since scripts and log alerts match them."""
    if death.code < 0 and sys.platform != "win32":
        how = f"is killed by signal: {signal.strsignal(-death.code)}"
    else:
        how = f"exited unexpectedly with exit code {death.code}"
    first, *rest = lines
    return [
        f"DataLoader worker (pid(s) {death.pid}) exited unexpectedly: {first}",
        *rest,
        f"in torch's words: DataLoader worker (pid {death.pid}) {how}.",
    ]


def after_death(death: Death, index: str | None, could_shrink: bool, retried: bool) -> list[str]:
    """The advice for a death that ends the epoch."""
    advice = messages.cause_advice(death)
    if index and not death.out_of_memory and (retried or not advice):
        advice = f'help: run dataset[{index}] on its own to reproduce it, or pass on_error="skip"'
    return [
        advice or "help: num_workers=0 runs the same code in this process, under a debugger",
        FEWER_PROCESSES if death.out_of_memory and could_shrink else "",
        "" if retried else _RETRIES,
    ]


def may_not_fit(workers: int, reason: str, limit: str) -> list[str]:
    return [
        f"{workers} worker processes may not fit in memory; all are started",
        f"{reason}, under {limit}",
        FEWER_PROCESSES,
    ]


def crash_cause(death: Death, timeout: float | None) -> str:
    return (
        f"timed out after {timeout:g} s"
        if timeout
        else f"its worker {messages.how_it_ended(death)}"
    )


def lanes_share(lanes: int, processes: int) -> list[str]:
    return [
        f"{lanes} workers share {plural(processes, 'process')}, as max_processes or"
        " --max-workers asks",
        "each has its own dataset and random streams. Native state and that of installed libraries"
        " is shared and unchecked; so is large data that your code only seems to read",
    ]


def recycled(name: str, memory: int, limit: int) -> list[str]:
    return [f"{name} holds {size(memory)}, over max_memory ({size(limit)}), and is recycled"]


def cannot_recycle(name: str, memory: int, limit: int) -> list[str]:
    return [
        f"{name} holds {size(memory)} as soon as it is restored, over max_memory ({size(limit)});"
        " it is no longer recycled, since that cannot help without changing results",
        "help: raise max_memory, or pass seed_per_item=True, which leaves nothing to restore",
    ]


def cannot_share(reason: str) -> list[str]:
    return [
        f"these workers cannot share a process without changing results: {without_keys(reason)}",
        "help: allow a process for each with max_processes (--max-workers), or lower num_workers",
    ]


def wrote_shared_data(path: str) -> list[str]:
    return [
        *cannot_share(f"one has written to {path}, which is large, and which they share"),
        "help: if reading items again is harmless, retries=2 starts them again with a copy each",
    ]


def retried(index: str, cause: str) -> list[str]:
    return [f"read item {index} again after {without_text(cause)}"]


def stood_in(batch: int, index: str) -> list[str]:
    return [f"batch {batch} has no good item, so it holds item {index} of another batch instead"]
