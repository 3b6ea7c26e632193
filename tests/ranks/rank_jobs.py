"""Starts distributed jobs, and ends them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import support

SCENES = Path(__file__).with_name("scenes.py")
RUN = [sys.executable, "-m", "unstuck", "run"]


def line_of(marker, script=SCENES):
    """The place of the line whose comment is `marker`, as an answer gives it."""
    lines = enumerate(script.read_text().splitlines(), 1)
    (number,) = (number for number, line in lines if line.endswith(f"# {marker}"))
    return f"{script.name}:{number}"


@dataclass
class Started:
    process: subprocess.Popen
    folder: Path

    @property
    def stdout(self):
        return (self.folder / "out").read_text()

    @property
    def stderr(self):
        return (self.folder / "err").read_text()

    def events(self, kind):
        log = self.folder / "log"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [event for event in map(json.loads, lines) if event["kind"] == kind]

    def wait_for(self, condition, what):
        def holds():
            ended = self.process.poll() is not None
            found = condition()
            assert found or not ended, f"it ended before {what}:\n{self.stderr}"
            return found

        try:
            return support.wait_until(holds, what)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.stderr}") from None

    def fault(self, scene):
        """The pids of the scene's launcher and of a process that has reached the fault."""

        def find():
            said = (json.loads(line) for line in self.stdout.split("\n")[:-1] if line[:2] == '["')
            return next((pids for name, *pids in said if name == scene), None)

        return self.wait_for(find, f"the fault of {scene}")


@contextlib.contextmanager
def started(folder, command, **variables):
    folder.mkdir(exist_ok=True)
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **variables}
    with open(folder / "out", "w") as out, open(folder / "err", "w") as err:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=support.script_environment(UNSTUCK_LOG=str(folder / "log"), **variables),
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
    try:
        yield Started(process, folder)
    finally:
        family = []
        with contextlib.suppress(psutil.Error):  # torchrun gives each rank a session of its own.
            family = psutil.Process(process.pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        process.wait()
