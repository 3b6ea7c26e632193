"""Parses the `unstuck` command line and runs the subcommand."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from unstuck._cli import run

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="unstuck", description="Worker processes that finish, or say why not."
    )
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    run.register(subcommands)
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments[:1]) != ["run"]:  # These imports would hold up the start of every job.
        from unstuck._cli import diagnose

        diagnose.register_why(subcommands)
        diagnose.register_doctor(subcommands)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # The reader has gone, as in `unstuck why | head`.
        # Python flushes stdout once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
