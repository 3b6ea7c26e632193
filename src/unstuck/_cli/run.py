"""`unstuck run`: starts a program so that stock's loaders and pools run on our engine."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from unstuck import _install
from unstuck import _settings as settings
from unstuck._os.native import processes
from unstuck._watchdog import launcher
from unstuck.errors import OptionError

_BOOT = os.path.join(os.path.dirname(os.path.abspath(_install.__file__)), "boot")
_USAGE = "unstuck run [options] (SCRIPT | -m MODULE | -c CODE | - | COMMAND) [ARGUMENT ...]"
# Each setting maps to the name of its value (None for a switch) and its help text.
_FLAGS = {
    "max_workers": ("N", "start at most N processes for each loader or pool"),
    "notice_after": (
        "SECONDS",
        "report a job or a worker that shows no progress for so long"
        " (default: 5 minutes or more for the job, 30 for a worker)",
    ),
    "exit_if_stuck": ("SECONDS", "end a job that only waits for so long, with exit code 124"),
    "no_watchdog": (None, "do not watch the job as a whole"),
    "retries": ("N", "redo the work of a dead worker N times (default: loaders 2, pools 0)"),
    "on_error": ("raise|skip", "what a loader does with an item that fails (default raise)"),
    "max_errors": ("N", "items that may be skipped in an epoch (default 100)"),
    "item_timeout": ("SECONDS", "end a loader's item that takes longer"),
    "task_timeout": ("SECONDS", "end a pool's task that takes longer"),
    "max_memory": ("SIZE", "replace a worker that grows beyond this, such as 2GB"),
    "seed_per_item": (None, "seed each item, so that batches do not depend on the worker count"),
    "read_ahead": (None, "let loaders read further ahead than torch does when the loop waits"),
    "reuse_workers": (
        None,
        "let spawned workers serve later epochs, keeping their state",
    ),
    "worker_method": ("process|thread", "what a loader's workers are (default process)"),
    "stats": (None, "say where the time of each epoch, pool and map went, and what to try"),
    "profile": (None, "sample the workers' lines for stats(), and print nothing"),
    "trace": ("FILE", "write a timeline of the loop and the workers, for ui.perfetto.dev"),
    "log": ("FILE", "append every event to this file, as JSON lines"),
    "quiet": (None, "print no notices"),
    "verbose": (None, "list what is taken over, what is left to stock, and why"),
}


def register(subcommands: Any) -> None:
    summary = "run a program with its loaders and pools on unstuck's engine"
    parser = subcommands.add_parser(
        "run",
        help=summary,
        usage=_USAGE,
        description=summary.capitalize() + ". Each option sets its UNSTUCK_* variable.",
        allow_abbrev=False,
    )
    for option in settings.OPTIONS:
        value, text = _FLAGS.get(option, ("VALUE", None))
        form = {"metavar": value} if value else {"action": "store_const", "const": "1"}
        parser.add_argument(_flag(option), help=text, **form)
    for flag, text in (("-m", "run a module, as python -m"), ("-c", "run code, as python -c")):
        parser.add_argument(flag, nargs=argparse.REMAINDER, help=text)
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=run, refuse=parser.error)


def run(options: argparse.Namespace) -> int:
    try:
        _set_variables(options)
        command = _command(options)
        if options.trace:
            settings.trace_file("--trace", replace=True)
    except OptionError as error:
        options.refuse(str(error))

    def start_program(on_start: Callable[[int], None] | None = None) -> int:
        others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        others = [] if others == [""] else [entry for entry in others if entry != _BOOT]
        os.environ["PYTHONPATH"] = os.pathsep.join([_BOOT, *others])
        # boot/sitecustomize.py reads this, to leave interpreters of other environments alone.
        prefix = os.path.realpath(sys.prefix)
        os.environ["_UNSTUCK_RUN"] = f"{os.getpid()} {sys.hexversion} {prefix}"
        try:
            return processes.exec_program(command, on_start)
        except OSError as error:
            return int(options.refuse(f"cannot run {command[0]}: {error.strerror}"))

    return launcher.launch(start_program)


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
    if settings.setting("exit_if_stuck") and settings.setting("no_watchdog"):
        raise OptionError("--exit-if-stuck needs the watchdog: leave out --no-watchdog")


def _command(options: argparse.Namespace) -> list[str]:
    # At a "--", argparse ends the arguments of -m or -c and gives the rest to `program`.
    arguments: list[str] = options.program
    if options.m is not None or options.c is not None:
        flag, first = ("-m", options.m) if options.m is not None else ("-c", options.c)
        if not first:
            raise OptionError(f"{flag} needs a value")
        return [*_python(), flag, *first, *arguments]
    arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
    if not arguments:
        raise OptionError("give a script, a module or a command to run")
    if _is_for_python(arguments[0]) or not (found := shutil.which(arguments[0])):
        return [*_python(), *arguments]  # Python itself reports a file that does not exist.
    return [found, *arguments[1:]]


def _is_for_python(name: str) -> bool:
    if name == "-" or name.lower().endswith((".py", ".pyw", ".pyc", ".pyz", ".zip")):
        return True
    if os.path.isdir(name):
        return os.path.isfile(os.path.join(name, "__main__.py"))
    return False


def _python() -> list[str]:
    """This interpreter, with the flags that it was given."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise OptionError("Python's -E, -I and -S keep unstuck out: call unstuck.install() instead")
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    unbuffered = getattr(sys.stdout, "write_through", False)
    return [sys.executable, *flags, *["-u"] * unbuffered]
