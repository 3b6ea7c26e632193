"""Working or hung: recorded snapshots replayed, and the same programs live under other names."""

import ast
import itertools
import json
import random
from dataclasses import replace

import pytest
from diagnose import recordings
from diagnose.recordings import EXPECTED
from hypothesis import given, settings
from hypothesis import strategies as st
from why_targets import linux_only, needs_ptrace, side_by_side

from unstuck._core.frames import Frame
from unstuck._diagnose import codec
from unstuck._diagnose.judge import loops
from unstuck._diagnose.judge.report import judge
from unstuck._diagnose.render import report as render
from unstuck._diagnose.snapshot import (
    Loop,
    Process,
    ProcessSample,
    Sighting,
    Snapshot,
    Strand,
    Tally,
    ThreadSample,
    Track,
)

STORED = recordings.stored()
# Words that suggest a log, a retry, a clock, a pause or a progress bar, and some that suggest work.
WORDS = """log flush sleep wait retry attempt tries elapsed timer tick bar tqdm poll debug refresh
    info delay now error backoff barcodes heartbeat step train save process upload lock"""


def check(case, text):
    report = judge(codec.loads(text))
    verdict, fate, words = EXPECTED[case]
    lines = render.screen(report, {})
    # On a crowded machine, what computes is starved too.
    assert (report.verdict.replace("starved", "busy"), report.fate) == (verdict, fate), lines
    assert words in lines[0] or report.verdict == "starved", lines
    assert ("help: let it run" in "".join(lines)) == (verdict == "working")


@pytest.mark.parametrize("case", EXPECTED)
def test_a_recorded_snapshot(case):
    check(case, STORED[case])


def test_only_a_job_that_plainly_advances_gets_an_early_answer():
    plain = {case for case in EXPECTED if judge(codec.loads(STORED[case])).is_plain(2)}
    assert {EXPECTED[case][0] for case in plain} == {"working"}
    assert {"descends-healthy", "retries-healthy", "orders_work-healthy"} <= plain
    assert "takes_slow_turns-healthy" not in plain


def test_a_retry_is_seen_by_what_its_except_sets_though_no_reading_catches_it_there():
    main, read = Frame("/project/job.py", 9, "<module>"), Frame("/project/job.py", 4, "read")
    times = [n / 10 for n in range(1, 26)]
    samples = tuple(ProcessSample(t, t, (ThreadSample(7, "running", t, 1),)) for t in times)
    draws = Track("failure", "scalar", tuple((t, n) for n, t in enumerate(times)), 2.5)
    loop = Loop(replace(read, line=2), 6, 1, retries=True, catches="OSError", tracks=(draws,))
    for moved, fails in ((0, True), (25, False)):  # Each new item gives the variable a value too.
        strand = Strand(
            1,
            thread=7,
            sightings=tuple(Sighting(time, (read, main)) for time in times),
            loops=(replace(loop, attempts=((4, 4),), handlers=((5, 6),)),),
            tallies=(Tally(0.1, 2.5, moved, 900, moved=moved, moved_at=moved / 10, readings=25),),
        )
        report = judge(Snapshot((Process(7, samples=samples, strands=(strand,)),), 2.5, 2.5))
        assert ("ends in `except OSError`" in render.summary(report)) == fails
        assert loops.fails(report.job.root.main, strand.loops[0]) == fails


def renamed(source, seed):
    """The source with a new name for all that it defines or imports, and those names."""
    tree, chance = ast.parse(source), random.Random(seed)
    own = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(node, ast.arg):
            own.add(node.arg)
        elif isinstance(node, ast.alias):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
    attributes = {"pending", "visits", "unfinished", "advance", "filled"}
    own = sorted((own | attributes) - {"__init__", "__reduce__"})
    names = {name: f"{chance.choice(WORDS.split())}_{n}" for n, name in enumerate(own)}
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            node.asname = names[node.name]
        elif not isinstance(node, ast.keyword):
            for field in ("name", "arg", "id", "attr"):
                old = getattr(node, field, None)
                if old in (attributes if field == "attr" else names):
                    setattr(node, field, names[old])
    return ast.unparse(tree), names


@linux_only
@needs_ptrace
def test_no_verdict_depends_on_how_a_name_is_spelt(tmp_path, subtests):
    def check_renamed(case):
        name, _, state = case.partition("-")
        source, names = sources[case]
        (script := tmp_path / f"{case}.py").write_text(source)
        assert f"def {name}(" not in source
        check(case, recordings.record(f"{names[name]}-{state}", script))

    spellings = [renamed(recordings.TWINS.read_text(), seed) for seed in range(5)]
    sources = dict(zip(EXPECTED, itertools.cycle(spellings)))
    side_by_side(check_renamed, EXPECTED, subtests)


def test_a_snapshot_holds_none_of_the_users_values():
    text = STORED["polls_a_server-hung"]
    data = json.loads(text)
    del data["lines"]
    assert "RUNNING" not in json.dumps(data) and codec.dumps(codec.loads(text)) == text.strip()


def test_another_version_is_refused():
    with pytest.raises(ValueError, match="no snapshot of version 1"):
        codec.loads('{"version": 2}')


_NEEDED = {"version", "processes", "pid", "id", "time", "cpu", "threads", "state", "kind", "part"}
_NEEDED |= {"file", "line", "function", "frames", "header", "last_line", "depth", "parent"}
_NEEDED |= {
    "since",
    "until",
    "done",
    "left",
    "unreaped",
    "name",
    "error",
    "where",
    "level",
    "counts",
}
_FIXED = ("seen", "ends", "attempts", "handlers")


def _thinned(data, chance, share):
    """Leaves out fields and items at random, as when things come and go during a look."""
    if isinstance(data, list):
        return [_thinned(item, chance, share) for item in data if chance.random() > share]
    if not isinstance(data, dict):
        return data
    kept = {key: value for key, value in data.items() if key in _NEEDED or chance.random() > share}
    return {k: v if k in _FIXED else _thinned(v, chance, share) for k, v in kept.items()}


@settings(max_examples=300)
@given(st.sampled_from(list(EXPECTED)), st.integers(), st.sampled_from([0.02, 0.1, 0.3, 0.7]))
def test_any_part_may_be_missing(case, seed, share):
    whole = json.loads(STORED[case])
    data = _thinned(whole, random.Random(seed), share)
    data["processes"] = data["processes"] or [{"pid": 1}]
    report = judge(codec.loads(json.dumps(data)))
    assert render.screen(report, {})[0].startswith(f"{report.verdict}: ")
    assert json.dumps(render.as_data(report, {})) and render.notice(report)
    assert report.advanced_at <= whole["time"] >= report.graph.stirred_at()
