"""`unstuck doctor`: what limits workers on this machine."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict
from typing import Any

from unstuck._cli import screen
from unstuck._diagnose.probes import machine
from unstuck._diagnose.render import checkup


def register(subcommands: Any) -> None:
    summary = "show what limits workers on this machine, and how to lift it"
    parser = subcommands.add_parser("doctor", help=summary, description=summary.capitalize() + ".")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    facts = machine.examine()
    checks = checkup.checks(facts)
    if options.json:
        data = {**asdict(facts), "checks": [asdict(check) for check in checks]}
        screen.write(json.dumps(data), sys.stdout)
    else:
        screen.show(checkup.table(checks))
    return 0
