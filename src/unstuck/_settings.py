"""Our options: checked at once, and read from `UNSTUCK_*` variables where code gives none."""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Callable
from typing import Any

from unstuck._report import trace
from unstuck._report.output import Event, Reporter

MOST_WORKERS = 4096
AUTO = "auto"  # as a cap: as many processes as fit in memory
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_TIME_UNITS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _refusal(text: str) -> Exception:
    # This loads multiprocessing, which the watchdog has no memory to spare for.
    from unstuck.errors import OptionError

    return OptionError(text)


def _count(least: int, most: float = math.inf) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        number = int(value) if isinstance(value, str) else operator.index(value)
        if not least <= number <= most or isinstance(value, bool):
            raise ValueError
        return number

    return check


def _cap(value: Any) -> int | str:
    is_auto = isinstance(value, str) and value.strip().lower() == AUTO
    return AUTO if is_auto else _count(1, MOST_WORKERS)(value)


def seconds(value: Any) -> float:
    """From a number, or from a text such as "90", "10s", "5m" or "1h30m"."""
    part = r"([\d.]+) *([a-z]+) *"
    if isinstance(value, str) and re.fullmatch(f"(?:{part})+", value.strip()):
        parts = re.findall(part, value)
        value = sum(float(number) * _TIME_UNITS.get(unit, math.nan) for number, unit in parts)
    if not float(value) > 0:
        raise ValueError
    return float(value)


def _switch(value: Any) -> bool:
    return ("0", "false", "no", "off", "1", "true", "yes", "on").index(str(value).lower()) >= 4


def _bytes(value: Any) -> int:
    if isinstance(value, str):
        match = re.fullmatch(r"([\d.]+) *([kmgt]?)(i?)b?", value.strip().lower())
        if not match:
            raise ValueError
        value = float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]]
    if value < 1e6:
        raise ValueError
    return int(value)


def _command(value: Any) -> str:
    if not str(value).strip():
        raise ValueError
    return str(value)


def _choice(*allowed: str) -> Callable[[Any], str]:
    return lambda value: allowed[allowed.index(value)]


_SECONDS = seconds, "a number of seconds above 0, or a time like 10s, 5m or 2h"
_SWITCH = _switch, "1 or 0"
_COUNT = _count(0), "a whole number, 0 or more"
OPTIONS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "engine": _SWITCH,
    "notice_after": _SECONDS,
    "exit_if_stuck": _SECONDS,
    "on_stuck": (_command, "a command for the shell"),
    "no_watchdog": _SWITCH,
    "max_workers": (_cap, f"a whole number from 1 to {MOST_WORKERS}, or 'auto'"),
    "quiet": _SWITCH,
    "log": (os.fspath, "a file's path"),
    "stats": _SWITCH,
    "profile": _SWITCH,
    "trace": (os.fspath, "a file's path"),
    "verbose": _SWITCH,
    "retries": _COUNT,
    "on_error": (_choice("raise", "skip"), "'raise' or 'skip'"),
    "max_errors": _COUNT,
    "item_timeout": _SECONDS,
    "task_timeout": _SECONDS,
    "max_memory": (_bytes, "a size of at least 1 MB, in bytes or like '2GB'"),
    "seed_per_item": _SWITCH,
    "read_ahead": _SWITCH,
    "reuse_workers": _SWITCH,
    "worker_method": (_choice("process", "thread"), "'process' or 'thread'"),
}


def checked(option: str, value: Any, name: str | None = None) -> Any:
    """`name` is what the user called it, if not `option`."""
    check, expected = OPTIONS[option]
    try:
        return check(value)
    except (ValueError, TypeError, KeyError, OverflowError):
        raise _refusal(f"{name or option} must be {expected}, not {value!r}") from None


def setting(option: str, given: Any = None, default: Any = None) -> Any:
    """The value that code gave, or else that of the environment, or else `default`."""
    if given is not None:
        return checked(option, given)
    variable = f"UNSTUCK_{option.upper()}"
    text = os.environ.get(variable, "").strip()
    return checked(option, text, variable) if text else default


def check_environment() -> None:
    """Refuse a bad or misspelt variable now, rather than when it would first have mattered."""
    for variable in [name for name in os.environ if name.startswith("UNSTUCK_")]:
        option = variable.removeprefix("UNSTUCK_").lower()
        if option in OPTIONS:
            setting(option)
            continue
        import difflib

        if meant := difflib.get_close_matches(option, OPTIONS, 1, 0.8):
            raise _refusal(f"{variable} is not a setting: did you mean UNSTUCK_{meant[0].upper()}?")


def worker_count(wanted: int) -> int:
    """The processes to start now. The cap is read here, so that setting it late still works."""
    cap = setting("max_workers", default=AUTO)
    return wanted if cap == AUTO else min(wanted, int(cap))


def notice_after(given: float | None) -> float:
    return float(setting("notice_after", given, 30.0))


def profiles(given: bool | None = None) -> bool:
    """Whether to sample the lines that workers are on."""
    return bool(setting("profile", given, setting("stats")))


def trace_file(name: str = "UNSTUCK_TRACE", replace: bool = False) -> trace.Trace | None:
    if not (path := setting("trace")):
        return None
    try:
        trace.check(path, replace)
    except OSError as error:
        why = error.strerror or error
        raise _refusal(f"{name} cannot be {path!r}: {why}. Name another file") from None
    return trace.Trace(os.path.abspath(path))


def reporter(job: str, quiet: bool | None, on_event: Callable[[Event], object] | None) -> Reporter:
    check_environment()
    if on_event is not None and not callable(on_event):
        raise _refusal(f"on_event must be a function that takes one dict, not {on_event!r}")
    log = setting("log")
    quiet = setting("quiet", quiet, False)
    return Reporter(job, bool(quiet), log and os.path.abspath(log), on_event, trace=trace_file())
