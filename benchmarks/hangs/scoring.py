"""Marks the tools' answers. docs/score.md gives the rules and their reasons."""

import re
from statistics import median
from typing import NamedTuple

TOOLS = ["why", "run", "py-spy", "pystack", "faulthandler"]


class Marks(NamedTuple):
    line: bool
    cause: bool
    apart: bool


def mark(case, tool, bug, control):
    """Ours answer with one text for each job, and the dumpers with a list of dumps."""
    text = bug if isinstance(bug, str) else "".join(bug)
    return Marks(
        line=all(re.search(_place(number), text) for number in case.line_numbers()),
        cause=all(re.search(fact, text, re.I) for fact in case.facts),
        apart=_told_apart(case, tool, bug, control),
    )


def _place(number):
    return rf'job\.py"?(:|, line ){number}\b'


def _told_apart(case, tool, bug, control):
    if tool == "why":
        return bool(re.match("deadlocked|waiting|busy", bug)) and control.startswith("working")
    if tool == "run":
        return _alarms(bug) and not _alarms(control)
    # A dump gives no verdict, so it gets the reader who knows where the bug stands.
    if not bug[0] or _own_frames(bug[0]) != _own_frames(bug[1]):
        return False
    return any(_own_frames(dump) != _own_frames(bug[0]) for dump in control)


def _alarms(notices):
    return bool(re.search(r"^(?!.* is working).*unstuck:", notices, re.M))


def _own_frames(dump):
    """The program's own frames with their variables, less what differs from process to process."""
    frames = re.finditer(r"^( +).*\b(?:job|scene)\.py.*\n(?:\1 .*\n)*", dump, re.M)
    return sorted(re.sub(r'0x[0-9a-f]+|"/\S*/', "", frame[0]) for frame in frames)


def tables(cases, answers):
    """The totals and each case's marks, in Markdown."""
    marks = {
        (case.name, tool): mark(case, tool, *(side[tool] for side in answers[case.name]))
        for case in cases
        for tool in TOOLS
    }
    rows = [[f"Of {len(cases)}", "Line shown", "Cause named", "Told apart", "Lines to read"]]
    for tool in TOOLS:
        totals = map(sum, zip(*(marks[case.name, tool] for case in cases), strict=True))
        texts = [answers[case.name][0][tool] for case in cases]
        lengths = [(text if isinstance(text, str) else text[0]).count("\n") for text in texts]
        rows.append([tool, *totals, round(median(lengths))])
    each = [["Case", "Kind", *TOOLS]]
    for case in cases:
        cells = [_letters(marks[case.name, tool]) for tool in TOOLS]
        each.append([f"[{case.name}]({case.report})", case.kind, *cells])
    return f"{_markdown(rows)}\n\n{_markdown(each)}"


def _letters(marks):
    return "".join(letter if held else "·" for letter, held in zip("LCA", marks, strict=True))


def _markdown(rows):
    head, *body = rows
    lines = [head, ["---"] * len(head), *body]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
