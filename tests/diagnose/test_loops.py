"""Reading another interpreter's memory: exact answers, on each version."""

import os
import subprocess
from pathlib import Path

import pytest
from why_targets import VERSIONS, find_python, needs_ptrace, running

import unstuck
from unstuck._diagnose.probes import own_python, pyspy
from unstuck._diagnose.probes.cpython import Interpreter
from unstuck._diagnose.probes.loops import read_loops

HELD_LOOPS = Path(__file__).with_name("held_loops.py")

pytestmark = needs_ptrace


@pytest.mark.parametrize("version", VERSIONS)
def test_every_kind_of_loop_is_found_at_its_exact_item(version):
    with running("held_loops.all", python=find_python(version), script=HELD_LOOPS) as target:
        idents, pid = list(map(int, target.output[0].split())), int(target.output[1])
        dump = own_python.dump(pid, [pid]) or pyspy.dump(pid, [pid], timeout=60)
        assert "{}.{}".format(*dump.interpreter.version) == version
        loops = read_loops(pid, dump.interpreter)
    assert {loop.function for loop in loops if loop.thread == idents[-2]} == {"<lambda>"}
    found = [[(x.done, x.left) for x in loops if x.thread == ident] for ident in idents]
    assert found == [[(7, 93)]] * 13


@pytest.mark.parametrize("version", VERSIONS[3:])
def test_stacks_of_our_own_interpreter_without_py_spy(version):
    python = find_python(version)
    reader = (
        "import sys; from unstuck._diagnose.probes.own_python import dump; pid = int(sys.argv[1])\n"
        "main, first, *others = dump(pid, [pid]).stacks\n"
        "print(main.frames[0].line, len(others), *(f.function for f in first.frames[2:4]))"
    )
    environment = {**os.environ, "PYTHONPATH": str(Path(unstuck.__file__).parent.parent)}
    with running("held_loops.all", python=python, script=HELD_LOOPS) as target:
        target.settle()
        command = [python, "-B", "-c", reader, target.output[1]]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
    last_line = len(HELD_LOOPS.read_text().splitlines())
    assert result.stdout.split() == [str(last_line), "12", "step", "loop_over"], result.stderr


def test_another_interpreter_or_a_wrong_address_gives_nothing():
    with running("stock_waiting.sleeps", python=find_python("3.8")) as target:
        assert own_python.dump(target.pid, [target.pid]) is None
        assert read_loops(target.pid, Interpreter((3, 8), 8)) is None
