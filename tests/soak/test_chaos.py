"""The soaks notice what they look for. `.ci/run` plays a short chaos soak."""

import subprocess
import sys
from pathlib import Path

import support

pytestmark = support.linux_only


def chaos(*rounds, **variables):
    command = [sys.executable, Path(__file__).with_name("chaos.py"), "--longest=10", "--round"]
    environment = support.script_environment(**variables)
    return subprocess.run(
        [*command, *map(str, rounds)], capture_output=True, text=True, env=environment, check=False
    )


def test_a_lost_item_fails_the_round(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import unstuck\n"
        "real = unstuck.map\n"
        "unstuck.map = lambda fn, items, **options: real(fn, list(items)[:-1], **options)\n"
    )
    done = chaos(5, PYTHONPATH=str(tmp_path))
    assert done.returncode == 1
    assert "items were lost or doubled" in done.stdout


def test_the_simulations_run_until_enough_faults_have_fallen():
    command = [sys.executable, Path(__file__).with_name("simulate.py"), "--faults=500"]
    printed = subprocess.check_output(command, text=True, env=support.script_environment())
    *each, total = (int(line.split()[0]) for line in printed.splitlines())
    assert len(each) == 3 and all(each) and sum(each) == total >= 500
