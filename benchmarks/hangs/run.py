"""Scores unstuck, py-spy, pystack and faulthandler on real hangs. See docs/score.md."""

import argparse
import contextlib
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

import environments
import jobs
import labels
import scoring

CHECKOUT = labels.HERE.parents[1]
ONE_SPINNER = threading.Lock()


def answers_of(case, work):
    """The answers for the bug and for the control."""

    def one(step, control):
        with ONE_SPINNER if case.kind == "spin" and not control else contextlib.nullcontext():
            return step(case, work, control)

    with ThreadPoolExecutor(4) as pool:
        sides = [[pool.submit(one, s, c) for s in (jobs.ask, jobs.watch)] for c in (False, True)]
        return [asked.result() | watched.result() for asked, watched in sides]


def measure(cases, options):
    names = {"tools", *(name for case in cases for name in (case.bug, case.control) if name)}
    for name in sorted(names):
        environments.build(name, options.work)
    environments.install_unstuck(options.source, names, options.work)

    def keep(case):
        path = options.answers / f"{case.name}.json"
        path.unlink(missing_ok=True)
        try:
            path.write_text(json.dumps(answers_of(case, options.work), indent=1))
            print(case.name, file=sys.stderr)
        except jobs.NotShown as error:
            print(f"{case.name}: {error}", file=sys.stderr)

    # Spinning bugs take turns, so they have a lane of their own.
    with ThreadPoolExecutor(options.at_once) as sleepers, ThreadPoolExecutor(1) as spinners:
        for future in [(spinners if c.kind == "spin" else sleepers).submit(keep, c) for c in cases]:
            future.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", default=["*"], help="patterns for the cases' names")
    add("--source", type=Path, default=CHECKOUT, help="the checkout of unstuck to score")
    add("--work", type=Path, default=CHECKOUT / "build/hangs", help="where environments are kept")
    add("--answers", type=Path, help="where answers are kept; WORK/answers by default")
    add("--at-once", type=int, default=4, help="how many cases run side by side")
    add("--stored", action="store_true", help="mark the stored answers, and run nothing")
    add("--show", choices=scoring.TOOLS, help="print what this tool said")
    options = parser.parse_args()
    options.work, options.source = options.work.resolve(), options.source.resolve()
    options.answers = options.answers or options.work / "answers"
    cases = [c for c in labels.cases() if any(fnmatch(c.name, only) for only in options.only)]
    if not cases:
        parser.error(f"no case has such a name; see {labels.HERE / 'labels.toml'}")
    if not options.stored:
        if sys.platform != "linux":
            parser.error("the cases and pystack need Linux")
        options.answers.mkdir(parents=True, exist_ok=True)
        measure(cases, options)

    answers = {path.stem: json.loads(path.read_text()) for path in options.answers.glob("*.json")}
    shown = [case for case in cases if case.name in answers]
    for case in shown if options.show else []:
        for side, said in zip(["bug", "control"], answers[case.name], strict=True):
            print(f"# {case.name}, {side}\n{''.join(said[options.show])}")
    if shown:
        print(scoring.tables(shown, answers))
    if left_out := [case.name for case in cases if case not in shown]:
        sys.exit(f"not scored, since no hang or no healthy control was seen: {' '.join(left_out)}")


if __name__ == "__main__":
    main()
