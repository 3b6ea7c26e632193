"""Jobs on a real FUSE mount that is slow, or that has stopped answering."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import support
from why_targets import needs_ptrace

pytestmark = [support.linux_only, needs_ptrace]
PIPE = subprocess.PIPE


@contextlib.contextmanager
def mounted(folder, delay):
    """Gives a function that starts Python in the server's own mount namespace."""
    if os.geteuid() or not os.path.exists("/dev/fuse"):
        pytest.skip("needs root and /dev/fuse")
    folder.mkdir()
    server = [sys.executable, Path(__file__).with_name("slow_mount.py"), folder, str(delay)]
    with contextlib.ExitStack() as stack:
        served = stack.enter_context(subprocess.Popen(["unshare", "-m", *server], stdout=PIPE))
        if not served.stdout.readline():
            pytest.skip("needs the right to mount")

        def start(*words):
            command = ["nsenter", "-m", f"-t{served.pid}", sys.executable, "-B", *map(str, words)]
            process = stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE))
            stack.callback(process.kill)
            return process

        try:
            yield start
        finally:
            served.kill()  # This ends every wait for it.


def why(start, pid):
    asker = start("-m", "unstuck", "why", pid, "--json")
    return json.loads(asker.communicate(timeout=support.PATIENCE)[0])


def test_a_dead_mount_is_named_and_holds_neither_why_nor_the_watchdog(tmp_path):
    folder, log = tmp_path / "data", tmp_path / "events"
    with mounted(folder, 0) as start:
        job = start("-m", "unstuck", "run", "--notice-after=1", f"--log={log}", folder / "job.py")
        assert job.stdout.readline()
        (tmp_path / "data-silent").touch()
        job.stdin.write(b"x"), job.stdin.flush()
        named = f"on the mount {folder} (fuse), which does not answer"
        support.wait_until(lambda: log.exists() and named in log.read_text(), "the notice")
        answer = why(start, job.pid)
    assert named in answer["summary"] and answer["chain"][0]["where"]["line"] == 4


def test_one_call_over_a_mapped_file_on_slow_storage_is_working(tmp_path):
    pytest.importorskip("numpy")
    rows = tmp_path / "data" / "rows"
    program = f"import numpy; a = numpy.memmap({str(rows)!r}, mode='r'); print(flush=True); a.max()"
    with mounted(rows.parent, 0.1) as start:
        job = start("-c", program)
        assert job.stdout.readline()
        answer = why(start, job.pid)
        (tmp_path / "data-silent").touch()
        later = support.wait_until(lambda: (a := why(start, job.pid))["verdict"] != "working" and a)
    assert (answer["verdict"], answer["summary"]) == (
        "working",
        "the pages of a file keep arriving",
    )
    assert f"on the mount {rows.parent}" in later["summary"]
