"""Starts real jobs under `unstuck run`, and reads what their watchdogs say."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap

import psutil
import support
from why_targets import side_by_side

# It waits until the test closes its stdin. The line of the wait is 4.
WAITS = """\
import os, sys
print(os.getpid(), os.environ.get("_UNSTUCK_WATCHDOG", "0").split()[0], flush=True)
{before}
sys.stdin.read()
{after}
"""
PARENT = "--exit-if-stuck=3600"


def waits(before="", after=""):
    return WAITS.format(before=before, after=after)


class Job:
    def __init__(self, folder, process):
        self.folder, self.process = folder, process
        self.pid, self.watchdog = map(int, process.stdout.readline().split())

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    def events(self, kind):
        log = self.folder / "events"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [event for event in map(json.loads, lines) if event["kind"] == kind]

    def told(self, kind="job_stall", times=1):
        support.wait_until(lambda: len(self.events(kind)) >= times, f"{kind} in {self.folder}")
        return self.events(kind)[times - 1]

    def watchdog_is_ready(self):
        def catches_signals():
            with open(f"/proc/{self.watchdog}/status") as status:
                caught = int(re.search(r"SigCgt:\s+(\w+)", status.read())[1], 16)
            return caught >> (signal.SIGTERM - 1) & 1

        support.wait_until(catches_signals, "the watchdog's start")

    def finish(self):
        self.process.communicate(timeout=support.PATIENCE)
        support.wait_until(lambda: not self.watchdog or not support.is_running(self.watchdog))
        return self.process.returncode


@contextlib.contextmanager
def started(folder, source, *flags, prefix=(), program=("job.py",), stderr=None):
    folder.mkdir(exist_ok=True)
    (folder / "job.py").write_text(textwrap.dedent(source))
    with open(folder / "stderr", "w") as file:
        process = psutil.Popen(
            [*prefix, sys.executable, "-m", "unstuck", "run", "--log=events", *flags, *program],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr or file,
            start_new_session=True,
            preexec_fn=None if support.WINDOWS else lambda: signal.signal(2, signal.SIG_DFL),
        )
    with process:
        try:
            yield Job(folder, process)
        finally:
            with contextlib.suppress(psutil.Error, OSError):
                process.kill() if support.WINDOWS else os.killpg(process.pid, signal.SIGKILL)


def all_of(cases, tmp_path, subtests):
    by_name = {case.__name__: case for case in cases}
    side_by_side(lambda name: by_name[name](tmp_path / name), by_name, subtests)


SOCKET = """\
import os, socket, sys, threading, time
print(os.getpid(), os.environ.get("_UNSTUCK_WATCHDOG", "0").split()[0], flush=True)
ours, theirs = socket.socketpair()
threading.Thread(target=lambda: (sys.stdin.read(), theirs.send(b"x")), daemon=True).start()
print("50%|##  |", end="", file=sys.stderr, flush=True)
ours.recv(1)
for _ in range(5):
    time.sleep(0.1)
"""
