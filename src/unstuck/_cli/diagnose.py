"""`unstuck why`, which diagnoses a running job, and `unstuck doctor`, which checks the machine."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from unstuck import _settings as settings
from unstuck._cli import jobs, screen
from unstuck._diagnose import saved
from unstuck._diagnose.collect import process_tree, pyspy, ranks
from unstuck._diagnose.doctor import checks as doctor
from unstuck._diagnose.doctor import machine
from unstuck._diagnose.judge.activity import PROOF_SECONDS
from unstuck._diagnose.judge.report import Report, judge
from unstuck._diagnose.render import listing, stacks
from unstuck._diagnose.render import report as render
from unstuck._diagnose.snapshot import Snapshot
from unstuck._diagnose.watch import RuleFailed, Watch, rules_on
from unstuck._report.text import escape_controls
from unstuck._watchdog import history, relay

_DEFAULT_SECONDS = 2.5
_DESCRIPTION = """\
examples:
  unstuck why
  unstuck why train.py
  unstuck why 4310 --stack --save hang.json
  unstuck why --load hang.json

Watch a Python process and its descendants, and say whether to wait.
The job is only read, never stopped, and needs no import or restart."""


def register_why(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "why",
        help="say whether a running Python job is working or hung",
        usage="unstuck why [JOB | --load FILE] [options]",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "job", nargs="?", help="a pid or a script's name; leave it out to list Python programs"
    )
    parser.add_argument("--watch", action="store_true", help="keep a live view until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print JSON, one object a line")
    parser.add_argument("--locals", action="store_true", help="also print local variables")
    parser.add_argument(
        "--seconds",
        type=_seconds,
        metavar="TIME",
        help=f"how long to watch, like 10s or 5m (default: as needed, up to {_DEFAULT_SECONDS})",
    )
    parser.add_argument("--stack", action="store_true", help="also print every thread's stack")
    parser.add_argument("--save", metavar="FILE", help="also keep what was seen, with no values")
    parser.add_argument("--load", metavar="FILE", help="answer from a file that --save wrote")
    # A job's watchdog runs this command for an asker who may not read the job.
    parser.add_argument("--relay", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--snapshot", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(run=_why, refuse=parser.error)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if PROOF_SECONDS <= (seconds := settings.seconds(text)) <= 3600:
            return seconds
    raise argparse.ArgumentTypeError(f"give a number from {PROOF_SECONDS:g} to 3600, or like 5m")


def _why(options: argparse.Namespace) -> int:
    about_a_live_job = options.job, options.watch, options.locals, options.seconds, options.save
    if options.load is not None and any(about_a_live_job):
        options.refuse("--load takes no job, and of the other options only --json and --stack")
    options.snapshot |= options.save is not None
    if options.job is None and options.load is None and (options.snapshot or options.stack):
        flag = "--save" if options.snapshot else "--stack"
        options.refuse(f"{flag} needs a job, as in: unstuck why 4310 --stack --save hang.json")
    try:
        if options.load is not None:
            _show(_view_of_saved(saved.load(options.load), options), options)
            return 0
        if options.save is not None:
            saved.check_target(options.save)
        return _why_live(options)
    except saved.Unusable as error:
        file = options.load or options.save or "''"
        screen.write(escape_controls(f"unstuck: {file} {error}"), sys.stderr)
        return 1


def _why_live(options: argparse.Namespace) -> int:
    pid: int | None
    if options.job and options.job.isdecimal():
        pid = int(options.job)
    else:
        found = jobs.candidates(options.job)
        if options.job is not None and not found:
            screen.write(f"unstuck: {listing.no_such_job(options.job)}", sys.stderr)
            return 1
        if not (pid := jobs.the_one(found) if options.job else None):
            _list(found, options)
            if options.save is not None:
                raise saved.Unusable("was not written, as several jobs have that name: give a pid")
            return 0
    pid = relay.past_parent(process_tree.past_launcher(pid))
    pid = ranks.past_launcher(pid)
    if refusal := process_tree.refusal(pid):
        below = process_tree.family(pid)[1:] if refusal == "not python" else []
        python = next(filter(process_tree.is_python, below), None)
        command = process_tree.short_command(pid) if refusal == "not python" else ""
        screen.write(f"unstuck: {listing.refused(pid, refusal, command, python)}", sys.stderr)
        return 1
    answered, document = False, None
    for view in _views(pid, options):
        if isinstance(view, dict) and view.get("format") == saved.FORMAT:
            document = view
            if options.relay:
                _show(view, options)
            continue
        answered = True
        _show(view, options)
        if options.save and document is None:
            raise saved.Unusable("was not written, as the job's watchdog is too old: use sudo")
        if options.save and document:
            saved.save(options.save, document)
        if not options.watch:
            return 0
    screen.write(f"unstuck: {listing.ended(pid)}", sys.stderr)
    return 0 if answered else 1


def _views(pid: int, options: argparse.Namespace) -> Iterator[Any]:
    """The JSON's data or the screen's lines, for each look until the process ends.

    With `options.snapshot`, each comes after the document that `--save` writes.
    """
    if not options.relay and (address := relay.address_if_needed(pid)):
        switches = [name for name in relay.SWITCHES if getattr(options, name)]
        with contextlib.suppress(relay.Unanswered):
            yield from relay.ask(address, pid, options.seconds, switches)
            return
    watch = Watch(pid, ranks.peers(pid), history.ask(pid))
    for count in itertools.count():
        try:
            may_hurry = not (options.seconds or count)
            report = watch.look(options.seconds or _DEFAULT_SECONDS, may_hurry=may_hurry)
            if report is None:
                return
            snapshot, view = report.job.snapshot, _view(report, options)
        except RuleFailed as failure:
            snapshot, view = failure.snapshot, _view_of_failure(pid, failure, options)
        if options.snapshot:
            yield saved.document(snapshot)
        yield view


def _view(report: Report, options: argparse.Namespace) -> Any:
    variables = _variables(report) if options.locals else {}
    with rules_on(report.job.snapshot):
        if options.json:
            data = render.as_data(report, variables)
            return {**data, "stacks": stacks.as_data(report)} if options.stack else data
        return render.screen(report, variables) + (stacks.lines(report) if options.stack else [])


def _view_of_failure(pid: int, failure: RuleFailed, options: argparse.Namespace) -> Any:
    lines = render.failure(failure.snapshot, failure.__cause__)
    return render.failure_data(pid, lines) if options.json else [f"unknown: {lines[0]}", *lines[1:]]


def _view_of_saved(snapshot: Snapshot, options: argparse.Namespace) -> Any:
    try:
        with rules_on(snapshot):
            report = judge(snapshot)
        return _view(report, options)
    except RuleFailed as failure:
        return _view_of_failure(snapshot.processes[0].pid, failure, options)


def _show(view: Any, options: argparse.Namespace) -> None:
    if options.json or options.relay:
        screen.write(json.dumps(view), sys.stdout)
    else:
        screen.show([*view, render.LIVE_HINT] if options.watch else view, options.watch)


def _list(found: list[jobs.Candidate], options: argparse.Namespace) -> None:
    off = dict.fromkeys(relay.SWITCHES, False)
    once = argparse.Namespace(**{**vars(options), **off, "json": True})
    rows = jobs.with_answers(
        found, options.seconds or _DEFAULT_SECONDS, lambda pid: next(_views(pid, once), None)
    )
    if options.json:
        screen.write(json.dumps({"candidates": rows}), sys.stdout)
    else:
        screen.show(listing.candidate_table(rows))


def _variables(report: Report) -> render.Variables:
    places = {member.pid: report.hop_in(member).node.where for member in report.job.members}
    return {pid: pyspy.variables(pid, where, timeout=10) for pid, where in places.items() if where}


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
