"""`unstuck run`: starts a program that is watched, and on request runs on our engine."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
from collections.abc import Callable
from typing import Any

from unstuck import _settings as settings
from unstuck._cli import environments
from unstuck._os.native import processes
from unstuck._watchdog import launcher
from unstuck.errors import OptionError

_USAGE = "unstuck run [options] (SCRIPT | -m MODULE | -c CODE | - | COMMAND) [ARGUMENT ...]"
PYTHONS_OPTIONS = "\nhelp: Python's own options follow its name: unstuck run python -u SCRIPT"
_DESCRIPTION = """\
examples:
  unstuck run train.py
  unstuck run torchrun --nproc-per-node=2 train.py
  unstuck run --exit-if-stuck 30m --on-stuck 'mail -s stuck me' train.py
  unstuck run --stats train.py
  unstuck run --retries 2 train.py

Run a program unchanged, and say in its log why it hangs or why a worker died.
A TIME is like 90, 10s, 5m or 2h. Each option sets its UNSTUCK_* variable."""
# Each setting maps to the name of its value (None for a switch) and its help text.
_FLAGS = {
    "engine": (None, "run torch's loader and the standard pools on unstuck's engine"),
    "max_workers": (
        "N|auto",
        "start at most N processes for each loader or pool, or for a loader as many as fit",
    ),
    "notice_after": (
        "TIME",
        "report a job or a worker that shows no progress for so long"
        " (default: 5 minutes or more for the job, 30 for a worker)",
    ),
    "exit_if_stuck": ("TIME", "end a job that only waits for so long, with exit code 124"),
    "on_stuck": (
        "COMMAND",
        "run this shell command when the job is stuck, and before it is ended; it gets the answer"
        " on stdin, and JSON in $UNSTUCK_EVENT",
    ),
    "no_watchdog": (None, "do not watch the job as a whole"),
    "retries": ("N", "redo the work of a dead worker N times (default 0)"),
    "on_error": ("raise|skip", "what a loader does with an item that fails (default raise)"),
    "max_errors": ("N", "items that may be skipped in an epoch (default 100)"),
    "item_timeout": ("TIME", "end a loader's item that takes longer"),
    "task_timeout": ("TIME", "end a pool's task that takes longer"),
    "max_memory": ("SIZE", "replace a worker that grows beyond this, such as 2GB"),
    "seed_per_item": (None, "seed each item, so that batches do not depend on the worker count"),
    "read_ahead": (None, "let loaders read further ahead than torch does when the loop waits"),
    "reuse_workers": (
        None,
        "let spawned workers serve later epochs, keeping their state",
    ),
    "worker_method": ("process|thread", "what a loader's workers are (default process)"),
    "stats": (None, "say where the time of each epoch, pool and map went, and what to try"),
    "profile": (None, "sample loaders' lines for the log and for stats(), and print nothing"),
    "trace": ("FILE", "write a timeline of the loop and the workers, for ui.perfetto.dev"),
    "log": ("FILE", "append every event to this file, as JSON lines"),
    "quiet": (None, "print no notices"),
    "verbose": (None, "list what is watched, taken over or left to stock, and why"),
}
# Only the engine can honour these options, unless they have the value beside them.
_NEED_THE_ENGINE = {
    "engine": False,
    "max_workers": None,
    "retries": 0,
    "on_error": "raise",
    "item_timeout": None,
    "task_timeout": None,
    "max_memory": None,
    "seed_per_item": False,
    "read_ahead": False,
    "reuse_workers": False,
    "worker_method": "process",
}


def register(subcommands: Any) -> None:
    summary = "run a program unchanged, and say in its log why it hangs or why a worker died"
    parser = subcommands.add_parser(
        "run",
        help=summary,
        usage=_USAGE,
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    watch = parser.add_argument_group("watching", "The job runs on its own loaders and pools.")
    engine = parser.add_argument_group(
        "the engine", "It runs on ours, with the same results. These imply --engine."
    )
    for option in settings.OPTIONS:
        value, text = _FLAGS.get(option, ("VALUE", None))
        form = {"metavar": value} if value else {"action": "store_const", "const": "1"}
        (engine if option in (*_NEED_THE_ENGINE, "max_errors") else watch).add_argument(
            _flag(option), help=text, **form
        )
    for flag, text in (("-m", "run a module, as python -m"), ("-c", "run code, as python -c")):
        parser.add_argument(flag, nargs=argparse.REMAINDER, help=text)
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=run, refuse=parser.error)


def run(options: argparse.Namespace) -> int:
    try:
        _set_variables(options)
        command = _command(options)
        apart = environments.python_without_unstuck(command[0])
        _choose_level(apart)
        if options.trace:
            settings.trace_file("--trace", replace=True)
    except OptionError as error:
        options.refuse(str(error))

    def start_program(on_start: Callable[[int], None] | None = None) -> int:
        environments.reach_interpreters(lacks_unstuck=bool(apart))
        try:
            return processes.exec_program(command, on_start)
        except OSError as error:
            return int(options.refuse(f"cannot run {command[0]}: {error.strerror}"))

    return launcher.launch(start_program, environments.install_command(apart) if apart else "")


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _set_variables(options: argparse.Namespace) -> None:
    for option in settings.OPTIONS:
        if (value := getattr(options, option)) is not None:
            settings.checked(option, value, _flag(option))
            # The program, or a child of it, may change its directory.
            value = os.path.abspath(value) if option in ("log", "trace") else value
            os.environ[f"UNSTUCK_{option.upper()}"] = value
    settings.check_environment()
    for option in ("exit_if_stuck", "on_stuck"):
        if settings.setting(option) and settings.setting("no_watchdog"):
            raise OptionError(f"{_flag(option)} needs the watchdog: leave out --no-watchdog")
    if (command := settings.setting("on_stuck")) and os.name == "posix":
        _check_syntax(command)


def _check_syntax(command: str) -> None:
    """A typo would otherwise show only when the job is stuck."""
    import subprocess

    with contextlib.suppress(OSError):
        check = ["/bin/sh", "-n", "-c", command]
        if subprocess.run(check, stdin=subprocess.DEVNULL, capture_output=True).returncode:
            raise OptionError("--on-stuck is no valid command for /bin/sh: check its quotes")


def _choose_level(python_without_unstuck: str | None) -> None:
    asked = [
        _flag(option)
        for option, neutral in _NEED_THE_ENGINE.items()
        if settings.setting(option, default=neutral) != neutral
    ]
    if asked and settings.setting("engine") is False:
        raise OptionError(f"{asked[0]} needs the engine, which UNSTUCK_ENGINE turns off")
    if python_without_unstuck:
        # These measure from inside the job too.
        asked += [
            _flag(option) for option in ("stats", "profile", "trace") if settings.setting(option)
        ]
        if asked:
            raise OptionError(
                f"{asked[0]} needs unstuck in the job's own environment. Install it there:\n"
                f"  {environments.install_command(python_without_unstuck)}"
            )
    elif asked:
        os.environ["UNSTUCK_ENGINE"] = "1"


def _command(options: argparse.Namespace) -> list[str]:
    # At a "--", argparse ends the arguments of -m or -c and gives the rest to `program`.
    arguments: list[str] = options.program
    if options.m is not None or options.c is not None:
        flag, first = ("-m", options.m) if options.m is not None else ("-c", options.c)
        if not first:
            raise OptionError(f"{flag} needs a value")
        return [*environments.python(), flag, *first, *arguments]
    arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
    if not arguments:
        raise OptionError("give a script, a module or a command to run")
    if _is_for_python(arguments[0]) or not (found := shutil.which(arguments[0])):
        return [
            *environments.python(),
            *arguments,
        ]  # Python itself reports a file that does not exist.
    return [found, *arguments[1:]]


def _is_for_python(name: str) -> bool:
    if name == "-" or name.lower().endswith((".py", ".pyw", ".pyc", ".pyz", ".zip")):
        return True
    if os.path.isdir(name):
        return os.path.isfile(os.path.join(name, "__main__.py"))
    return False
