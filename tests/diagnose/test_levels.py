"""The levels of a thread's work are read exactly, on each version."""

import sys
from pathlib import Path

import pytest
from why_targets import VERSIONS, find_python, linux_only, needs_ptrace, running, wait_until

from unstuck._diagnose.collect.job import Collector

HELD = Path(__file__).with_name("held_levels.py")

pytestmark = [needs_ptrace, linux_only]


def worded(count):
    level = count.level
    if level.unit == "byte":
        assert 0 < count.done < count.left
        return level.name
    numbers = ("?" if number is None else str(number) for number in (count.done, count.left))
    flags = [name for name in ("before", "after", "early") if getattr(level, name)]
    return " ".join([level.name, *numbers, *flags, *["timed"] * bool(count.began)])


def check(cases, python):
    with running(f"held_levels.{cases}", python=python, script=HELD) as target:
        target.settle()
        collector = Collector(target.pid)
        assert collector.read([])
        strands = collector.snapshot(0, closely=False).processes[0].strands
    expected = dict(line.split(" ", 1) for line in target.output[:-1])
    found = {s.name: ", ".join(map(worded, s.marks[-1].counts)) for s in strands if s.marks}
    assert len(expected) > 5
    assert {name: found.get(name) for name in expected} == expected


@pytest.mark.parametrize("version", VERSIONS)
def test_plain_python(version):
    check("plain", find_python(version))


def test_bars_loaders_and_joblib():
    pytest.importorskip("torch")
    pytest.importorskip("joblib")
    check("libraries", sys.executable)


COUNTS_FAST = """
def main(count=1000):
    print("ready", flush=True)
    while count < 1_000_000_000_000:
        count += 1
main()
"""


def test_a_number_that_is_freed_while_it_is_read_does_not_hide_the_count(tmp_path):
    script = tmp_path / "fast.py"
    script.write_text(COUNTS_FAST)
    with running("fast.main", script=script) as target:
        target.let_run(0.2)
        collector, was_dropped = Collector(target.pid), []

        def has_seen_both():
            assert collector.read([])
            (strand,) = collector.snapshot(0, closely=False).processes[0].strands
            assert all(mark.counts[0].left for mark in strand.marks)
            was_dropped.append(strand.sightings[-1].time not in [m.time for m in strand.marks])
            return was_dropped.count(True) > 2 and False in was_dropped

        wait_until(has_seen_both)
