"""The labels and the scorer of benchmarks/hangs. Running its cases is the benchmark's job."""

import dataclasses
import importlib
import re
from pathlib import Path

import pytest

pytest.importorskip("tomllib")
FOLDER = Path(__file__).parents[1] / "benchmarks/hangs"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(FOLDER)
    labels, scoring = map(importlib.import_module, ["labels", "scoring"])
CASES = {case.name: case for case in labels.cases()}


def test_each_program_has_a_label_that_points_at_its_lines():
    assert set(CASES) == {path.stem for path in FOLDER.glob("cases/*.py")}
    assert len({case.report for case in CASES.values()}) == len(CASES) >= 30
    for case in CASES.values():
        assert re.fullmatch(r"https://github.com/[\w.-]+/[\w.-]+/(issues|pull)/\d+", case.report)
        assert {case.bug, case.control or case.bug} <= labels.ENVIRONMENTS.keys()
        assert (case.control is None) == ("CONTROL" in case.program.read_text()), case.name
        assert case.line_numbers() and case.cause and case.facts
        assert not any(re.search(fact, "") for fact in case.facts)
    with pytest.raises(ValueError, match="just once"):
        dataclasses.replace(case, lines=["no_such_line()"]).line_numbers()


def test_the_scorer_refuses_each_kind_of_wrong_answer():
    case = CASES["child_stderr_never_read"]
    (line,) = case.line_numbers()
    right = f"deadlocked: its stderr is a full pipe\n  at job.py:{line} in main\n"
    assert scoring.mark(case, "why", right, "working") == (True, True, True)
    assert not scoring.mark(case, "why", right.replace(f":{line}", f":{line}0"), "working").line
    assert not scoring.mark(case, "why", right.replace("stderr", "stdin"), "working").cause
    assert not scoring.mark(case, "why", right, "unknown").apart
    assert not scoring.mark(case, "why", "working", "working").apart

    notice = f"unstuck: {right}"
    assert scoring.mark(case, "run", notice, "") == (True, True, True)
    assert not scoring.mark(case, "run", notice, notice).apart
    assert scoring.mark(case, "run", "", "") == (False, False, False)

    here, later = (f'  File "/a/job.py", line {line}, in main\n    turn: {n}\n' for n in (0, 1))
    assert scoring.mark(case, "pystack", [here, here], [here, later]) == (True, False, True)
    assert not scoring.mark(case, "pystack", [here, later], [here, later]).apart
    assert not scoring.mark(case, "pystack", [here, here], [here.replace("/a/", "/b/")] * 2).apart
