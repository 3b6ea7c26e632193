"""The watchdog's sentences. The answer itself is worded in `_diagnose/render`."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import Any

from unstuck._diagnose.judge.position import JobPosition
from unstuck._diagnose.render import position
from unstuck._report.text import duration
from unstuck._watchdog import EXIT_CODE


def _now() -> str:
    return time.strftime("%H:%M:%S")


def _headed(head: str, lines: list[str]) -> list[str]:
    first, *rest = lines or [""]
    return [f"{_now()} {head}" + (f": {first}" if first else ""), *rest]


def stalled(verdict: str, lines: list[str], seconds: float) -> list[str]:
    heads = {"waiting": "stuck", "deadlocked": "stuck", "working": "held up"}
    return _headed(f"{heads.get(verdict, 'no visible progress')} for {duration(seconds)}", lines)


def resumed(seconds: float, who: str = "the job") -> list[str]:
    return [f"{_now()} {who} goes on again, after {duration(seconds)}"]


def ending(verdict: str, lines: list[str], seconds: float) -> list[str]:
    return [
        *stalled(verdict, lines, seconds),
        f"--exit-if-stuck ends the job with exit code {EXIT_CODE}",
    ]


def ended(how: str, lines: list[str], seconds: float) -> list[str]:
    return _headed(f"the job {how} after {duration(seconds)} without progress", lines)


def cut_short(how: str, found: JobPosition, age: float) -> list[str]:
    head = f"the job {how} after {duration(age)}"
    lines = _headed(head, [position.headline(found)])
    if not found.seconds_left:
        return [*lines, *filter(None, [position.covers(found, is_running=False)])]
    minutes = math.ceil((age + found.seconds_left.high) / 60)
    whole = duration(60 * minutes) if minutes > 1 else "1 min"
    limit = f"--time={minutes // 60}:{minutes % 60:02}:00 in Slurm"
    return [*lines, f"help: a run from the start needs up to {whole} ({limit})"]


def same_rows(ranks: str, batches: int, stream: Mapping[str, Any]) -> list[str]:
    return [
        f"{ranks} got the same first {batches} batches from the streamed {stream['dataset']}, and"
        f" {stream['wrapper']} averages their gradients: unless your loop shares the rows out, each"
        " rank repeats the others' work",
        stream["loop"],
        f"help: {stream['fix'] or 'split the dataset by rank'}",
    ]


def failed(error: BaseException) -> list[str]:
    return [f"the watchdog failed ({type(error).__name__}: {error}); the job goes on without it"]


def installed_apart(command: str) -> str:
    return (
        "with unstuck beside the job, notices also name a worker's item, the cause of its death,"
        f" wrong data and the rank that others wait for: {command}"
    )
