"""Reading another interpreter's memory: exact answers, on each version."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest
from why_targets import VERSIONS, find_python, linux_only, needs_ptrace, running

import unstuck
from unstuck._diagnose.collect import own_python
from unstuck._diagnose.collect.job import Collector

HELD_LOOPS = Path(__file__).with_name("held_loops.py")

pytestmark = needs_ptrace


@pytest.mark.parametrize("version", VERSIONS)
def test_every_kind_of_loop_is_found_at_its_exact_item(version):
    with running("held_loops.all", python=find_python(version), script=HELD_LOOPS) as target:
        target.settle()  # The last thread may still be on its way into its wait.
        idents, pid = list(map(int, target.output[0].split())), int(target.output[1])
        collector = Collector(pid)
        assert collector.read([])
        assert "{}.{}".format(*collector.recorders[pid].interpreter.version) == version
        strands = {s.id: s for s in collector.snapshot(0, closely=False).processes[0].strands}
    assert {tally.function for tally in strands[idents[-2]].tallies} == {"<lambda>"}
    found = [[(x.done, x.left) for x in strands[ident].tallies] for ident in idents]
    assert found == [[(7, 93)]] * 13


@pytest.mark.parametrize("version", VERSIONS[3:])
def test_stacks_of_our_own_interpreter_without_py_spy(version):
    python = find_python(version)
    reader = (
        "import sys; from unstuck._diagnose.collect import job, pyspy; pyspy.dump = None\n"
        "collector = job.Collector(int(sys.argv[1])); collector.read([])\n"
        "strands = collector.snapshot(0, False).processes[0].strands\n"
        "main, first, *others = (strand.sightings[0].frames for strand in strands)\n"
        "print(main[0].line, len(others), *(f.function for f in first[2:4]))"
    )
    homes = (str(Path(package.__file__).parent.parent) for package in (unstuck, psutil))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(homes)}
    with running("held_loops.all", python=python, script=HELD_LOOPS) as target:
        target.settle()
        command = [python, "-B", "-c", reader, target.output[1]]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
    last_line = len(HELD_LOOPS.read_text().splitlines())
    assert result.stdout.split() == [str(last_line), "12", "step", "loop_over"], result.stderr


@linux_only
def test_the_main_thread_is_found_among_hundreds(tmp_path):
    (script := tmp_path / "crowd.py").write_text(
        "import threading\n"
        "for _ in range(300):\n"
        "    threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
        "print('ready', flush=True); input()\n"
    )
    with running("crowd.main", script=script) as target:
        target.settle()
        recorder = Collector(target.pid).recorder(target.pid)
        assert recorder.read()
        with recorder.heap() as (_, (main, *others)):
            assert (main.frames[0].place.function, len(others)) == ("<module>", 300)


def test_another_interpreter_is_left_to_py_spy():
    with running("stock_waiting.sleeps", python=find_python("3.8")) as target:
        assert own_python.find(target.pid) is None
