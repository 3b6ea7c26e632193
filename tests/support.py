"""What tests of real processes share. Importable in workers, under every start method."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

WINDOWS = sys.platform == "win32"
METHODS = [
    m for m in ("fork", "spawn", "forkserver") if m in multiprocessing.get_all_start_methods()
]
if sys.platform == "darwin":
    METHODS.remove("fork")  # offered there, but its system libraries do not survive it
PATIENCE = int(os.environ.get("UNSTUCK_TEST_PATIENCE", 300 if WINDOWS else 180))
CRASH = "access violation" if WINDOWS else "SIGSEGV"
KILLED = "exited with code 137" if WINDOWS else "SIGKILL"

_SKIPS = {
    "linux_only": (sys.platform != "linux", "needs Linux"),
    "needs_fork": ("fork" not in METHODS, "needs the fork start method"),
    "needs_signals": (WINDOWS, "needs POSIX signals"),
}


def __getattr__(name):
    """The marks above. Spawned workers import this module, and need not import pytest."""
    if name not in _SKIPS:
        raise AttributeError(name)
    import pytest

    return pytest.mark.skipif(_SKIPS[name][0], reason=_SKIPS[name][1])


class Fuse:
    """Blows a given number of times across all processes, and can show that it did."""

    def __init__(self, folder, times=1, name="fuse"):
        self.stem, self.times = str(Path(folder) / name), times

    def blow(self):
        for number in range(self.times):
            try:
                os.mkdir(f"{self.stem}-{number}")
            except FileExistsError:
                continue
            return True
        return False

    @property
    def blown(self):
        return sum(os.path.exists(f"{self.stem}-{number}") for number in range(self.times))


class Tally:
    """Lines that any process may add."""

    def __init__(self, folder, name="tally"):
        self.folder = Path(folder) / name
        self.folder.mkdir(exist_ok=True)

    def add(self, line):
        with open(self.folder / str(os.getpid()), "a") as file:
            file.write(f"{line}\n")

    def lines(self):
        return [line for file in self.folder.iterdir() for line in file.read_text().splitlines()]


def kill(pid=None):
    os.kill(pid or os.getpid(), 137 if WINDOWS else signal.SIGKILL)


def crash():
    if WINDOWS:  # ctypes would turn the fault into an OSError
        faulthandler._read_null()
    ctypes.string_at(0)


def wait_until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return found


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def script_environment(**variables):
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}


def start_script(folder, source, *arguments, prefix=(), python=(sys.executable,), **variables):
    """Run `source` as job.py, in a session of its own, with this module importable."""
    (Path(folder) / "job.py").write_text(textwrap.dedent(source), encoding="utf-8")
    return subprocess.Popen(
        [*prefix, *python, "job.py", *map(str, arguments)],
        cwd=folder,
        env=script_environment(**variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    )


def finish(process):
    """Its pipes close only when every process that it started has ended too."""
    try:
        stdout, stderr = process.communicate(timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        if WINDOWS:
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
        printed = process.communicate()[1]
        raise AssertionError(f"the script, or a process that it left, hangs:\n{printed}") from None
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_script(folder, source, *arguments, check=True, **options):
    done = finish(start_script(folder, source, *arguments, **options))
    assert done.returncode == 0 or not check, done.stderr
    return done


def run_with_torch(folder, source, *arguments, **options):
    """As `run_script`, for a script that imports torch and whose start does not matter."""
    import warm

    return run_script(folder, source, *arguments, python=warm.python("torch"), **options)
