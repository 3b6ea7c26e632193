"""`unstuck why`, which diagnoses a running job, and `unstuck doctor`, which checks the machine."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from unstuck._cli import screen
from unstuck._diagnose.job_watch import JobWatch
from unstuck._diagnose.probes import machine, process_tree, pyspy, ranks
from unstuck._diagnose.render import doctor, jobs
from unstuck._diagnose.rules.activity import PROOF_SECONDS
from unstuck._diagnose.rules.conclusion import conclude
from unstuck._diagnose.rules.job import Job
from unstuck._watchdog import relay

_DEFAULT_SECONDS = 2.5
_LISTING_SECONDS = 0.3


def register_why(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "why",
        help="say whether a running Python job is working or hung",
        description="Watch a Python process and its descendants, and say whether to wait."
        " The job is only read, never stopped, and needs no import or restart.",
    )
    parser.add_argument("pid", type=int, nargs="?", help="leave it out to list Python programs")
    parser.add_argument("--watch", action="store_true", help="keep a live view until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print JSON, one object a line")
    parser.add_argument("--locals", action="store_true", help="also print local variables")
    parser.add_argument(
        "--seconds",
        type=_seconds,
        default=_DEFAULT_SECONDS,
        help="how long to watch before answering (default: %(default)s)",
    )
    # A job's watchdog runs this command for an asker who may not read the job.
    parser.add_argument("--relay", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(run=_why)


def _seconds(text: str) -> float:
    try:
        if PROOF_SECONDS <= float(text) <= 3600:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"give a number from {PROOF_SECONDS:g} to 3600")


def _why(options: argparse.Namespace) -> int:
    if options.pid is None:
        return _list_candidates(options.json)
    pid = relay.past_parent(process_tree.past_launcher(options.pid))
    pid = ranks.past_launcher(pid)
    if refusal := process_tree.refusal(pid):
        below = process_tree.entries(pid)[1:] if refusal == "not python" else []
        python = next((r.pid for r in below if not r.dead and process_tree.is_python(r.pid)), None)
        command = process_tree.short_command(pid) if refusal == "not python" else ""
        screen.write(f"unstuck: {jobs.refused(pid, refusal, command, python)}", sys.stderr)
        return 1
    answered = False
    for view in _views(pid, options):
        answered = True
        if options.json or options.relay:
            screen.write(json.dumps(view), sys.stdout)
        else:
            screen.show([*view, jobs.LIVE_HINT] if options.watch else view, options.watch)
        if not options.watch:
            return 0
    screen.write(f"unstuck: {jobs.ended(pid)}", sys.stderr)
    return 0 if answered else 1


def _views(pid: int, options: argparse.Namespace) -> Iterator[Any]:
    """The JSON's data or the screen's lines, for each look until the process ends."""
    if not options.relay and (address := relay.address_if_needed(pid)):
        switches = [name for name in relay.SWITCHES if getattr(options, name)]
        with contextlib.suppress(relay.Unanswered):
            yield from relay.ask(address, pid, options.seconds, switches)
            return
    watch = JobWatch(pid, options.seconds, ranks.peers(pid))
    while job := watch.look():
        variables = _variables(job) if options.locals else {}
        yield (jobs.as_data if options.json else jobs.screen)(job, conclude(job), variables)


def _list_candidates(as_json: bool) -> int:
    candidates = process_tree.candidates(_LISTING_SECONDS)
    if as_json:
        screen.write(json.dumps({"candidates": list(map(asdict, candidates))}), sys.stdout)
    else:
        screen.show(jobs.candidate_table(candidates))
    return 0


def _variables(job: Job) -> jobs.Variables:
    return {
        member.pid: pyspy.variables(member.pid, member.finding.where, timeout=10)
        for member in job.members
        if member.finding.where
    }


def register_doctor(subcommands: Any) -> None:
    summary = "show what limits workers on this machine, and how to lift it"
    parser = subcommands.add_parser("doctor", help=summary, description=summary.capitalize() + ".")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_doctor)


def _doctor(options: argparse.Namespace) -> int:
    facts = machine.examine()
    checks = doctor.checks(facts)
    if options.json:
        data = {**asdict(facts), "checks": [asdict(check) for check in checks]}
        screen.write(json.dumps(data), sys.stdout)
    else:
        screen.show(doctor.table(checks))
    return 0
