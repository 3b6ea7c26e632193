"""Jobs of ordinary users, who have none of root's rights and exemptions."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import support
from watched_jobs import PARENT, Job, waits

import unstuck

pytestmark = support.linux_only
OWNER, STRANGER, LIMITED = 54321, 54322, 54323
# It skips the checks that `why` makes on the asker's side, so the answer is the kernel's.
ASKS = """\
import json, sys
from unstuck._watchdog import relay
try:
    print(json.dumps(next(relay.ask(sys.argv[1], int(sys.argv[2]), 2.0, ["json"]))))
except relay.Unanswered:
    print("null")
"""


@pytest.fixture(scope="module")
def python():
    """Starts a Python as the given user, with a copy of the package that anybody can read."""
    if os.geteuid():
        pytest.skip("only root can act as other users")

    def start(user, *arguments, program=None, **options):
        return psutil.Popen(
            [program or readable, *arguments],
            user=user,
            group=user,
            extra_groups=[],
            cwd=folder,
            env={"PATH": os.defpath, "PYTHONPATH": folder},
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            **options,
        )

    def works(program):
        try:
            check = "import sys, psutil, ctypes; sys.exit(sys.version_info < (3, 10))"
            with start(OWNER, "-c", check, program=program) as process:
                return process.wait() == 0
        except (OSError, ValueError):
            return False

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for package in (unstuck, psutil):
            shutil.copytree(package.__path__[0], Path(folder, package.__name__))
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        if not (readable := next(filter(works, [sys.executable, "/usr/bin/python3"]), None)):
            pytest.skip("needs a Python that other users can run")
        yield start


def test_only_the_jobs_own_user_can_ask_its_watchdog(python, tmp_path):
    def view(user):
        with python(user, "-c", ASKS, address, str(job.pid)) as asker:
            return json.loads(asker.stdout.read())

    with python(OWNER, "-m", "unstuck", "run", "-c", waits()) as process:
        job = Job(tmp_path, process)
        job.watchdog_is_ready()
        address = process.environ()["_UNSTUCK_WATCHDOG"]
        assert [entry["pid"] for entry in view(OWNER)["processes"]] == [job.pid]
        assert view(STRANGER) is None
        why = ["-m", "unstuck", "why", str(job.pid)]
        with python(STRANGER, *why, stderr=subprocess.PIPE) as asker:
            output, error = asker.communicate()
        assert (asker.returncode, output) == (1, "") and "sudo" in error
        assert job.finish() == 0


@pytest.mark.parametrize("flags", [[], [PARENT]])
def test_a_job_runs_where_there_is_room_for_no_other_process(python, flags):
    limited = (
        "import os, resource, sys; resource.setrlimit(resource.RLIMIT_NPROC, (1, 1));"
        " os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    )
    words = ["-c", limited, "-m", "unstuck", "run", *flags, "-c", "raise SystemExit(7)"]
    with python(LIMITED, *words, stderr=subprocess.PIPE) as process:
        error = process.communicate()[1]
    assert process.returncode == 7
    assert "will not end this job" in error if flags else error == ""
