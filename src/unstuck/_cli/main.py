"""Parses the `unstuck` command line and runs the subcommand."""

from __future__ import annotations

import os
import sys

_INTERRUPTED = 130
_DESCRIPTION = """\
ask whether a running job works or hangs; it is only read:
  unstuck why
  unstuck why 4310
watch a job, so that its log says why it hangs or why a worker died:
  unstuck run train.py
  pytest --stuck-after 60
run it on the engine, which is faster and can survive a worker's death:
  unstuck run --engine train.py
  unstuck run --retries 2 train.py"""


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:
        _put_users_folders_last()
    import argparse

    from unstuck import __version__
    from unstuck._cli import run

    parser = argparse.ArgumentParser(
        prog="unstuck",
        description=_DESCRIPTION,
        epilog="`unstuck COMMAND --help` has each command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"unstuck {__version__}")
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    run.register(subcommands)
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments[:1]) != ["run"]:  # These imports would hold up the start of every job.
        from unstuck._cli import diagnose

        diagnose.register_why(subcommands)
        diagnose.register_doctor(subcommands)
    if not arguments:
        parser.print_help(sys.stderr)
        return 2
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        advice = run.PYTHONS_OPTIONS if options.run is run.run else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")
    try:
        return int(options.run(options))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # The reader has gone, as in `unstuck why | head`.
        # Python flushes stdout once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _put_users_folders_last() -> None:
    """The current folder or PYTHONPATH may hold a file that is named like a standard module."""
    if (standard := os.path.dirname(os.__file__)) in sys.path:
        start = sys.path.index(standard)
        has_first = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
        sys.path[:] = sys.path[start:] + sys.path[has_first:start]
