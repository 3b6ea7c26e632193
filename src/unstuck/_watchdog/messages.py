"""The watchdog's sentences. The answer itself is worded in `_diagnose/render`."""

from __future__ import annotations

import time

from unstuck._report.text import duration
from unstuck._watchdog import EXIT_CODE
from unstuck._watchdog.stalls import Answer


def _now() -> str:
    return time.strftime("%H:%M:%S")


def _headed(head: str, lines: list[str]) -> list[str]:
    first, *rest = lines or [""]
    return [f"{_now()} {head}" + (f": {first}" if first else ""), *rest]


def stalled(answer: Answer, seconds: float) -> list[str]:
    is_stuck = answer.verdict in ("waiting", "deadlocked")
    head = f"{'stuck' if is_stuck else 'no visible progress'} for {duration(seconds)}"
    return _headed("a look was asked for" if answer.verdict == "working" else head, answer.lines)


def ranks_wait(verdict: str, lines: list[str], seconds: float) -> list[str]:
    if verdict == "working":
        return _headed(f"held up for {duration(seconds)}", lines)
    return stalled(Answer(verdict, lines=lines), seconds)


def resumed(seconds: float) -> list[str]:
    return [f"{_now()} the job goes on again, after {duration(seconds)}"]


def ending(answer: Answer, seconds: float) -> list[str]:
    return [*stalled(answer, seconds), f"--exit-if-stuck ends the job with exit code {EXIT_CODE}"]


def ended(how: str, lines: list[str], seconds: float) -> list[str]:
    return _headed(f"the job {how} after {duration(seconds)} without progress", lines)


def could_not_look(reason: str, pid: int) -> list[str]:
    return [f"the watchdog could not look at the job ({reason})", f"help: try `unstuck why {pid}`"]


def failed(error: BaseException) -> list[str]:
    return [f"the watchdog failed ({type(error).__name__}: {error}); the job goes on without it"]
