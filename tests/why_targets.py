"""Starts real programs, and asks `unstuck why` about them."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import warm

PROGRAMS = Path(__file__).parent / "cli" / "programs"
VERSIONS = ["3.7", "3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
PATIENCE = 300  # seconds; reached only if something is broken

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")


def _ptrace_is_restricted() -> bool:
    if sys.platform == "win32" or os.getuid() == 0:
        return False
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    return sys.platform == "darwin" or (scope.exists() and scope.read_text().strip() != "0")


needs_ptrace = pytest.mark.skipif(
    _ptrace_is_restricted(), reason="needs root, or on Linux kernel.yama.ptrace_scope=0"
)


@dataclass
class Target:
    process: psutil.Popen
    script: Path
    output: list[str]

    @property
    def pid(self) -> int:
        return self.process.pid

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def is_marked(self, where: dict | None) -> bool:
        """Whether a report's place is a line of the program that says "# here"."""
        if where is None or os.path.realpath(where["file"]) != os.path.realpath(self.script):
            return False
        return self.script.read_text().splitlines()[where["line"] - 1].endswith("# here")

    def settle(self) -> None:
        """Returns once the program has got from its "ready" to the call that blocks."""
        deadline, quiet, last = time.monotonic() + PATIENCE, 0, None
        while quiet < 3:
            assert time.monotonic() < deadline, "the program never came to rest"
            time.sleep(0.1)
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                family = [p for p in self.family() if p.status() != psutil.STATUS_ZOMBIE]
                now = [(p.pid, [t.user_time + t.system_time for t in p.threads()]) for p in family]
                quiet = quiet + 1 if now == last and not any(map(_wants_to_run, family)) else 0
                last = now

    def let_run(self, seconds: float) -> None:
        """For a program that polls or spins. Time in which it waits for a core does not count."""
        spent, asleep, deadline = {}, 0.0, time.monotonic() + PATIENCE
        while asleep + sum(now - first for first, now in spent.values()) < seconds:
            assert time.monotonic() < deadline, "the program never got to run"
            time.sleep(0.1)
            with contextlib.suppress(psutil.Error, FileNotFoundError, ProcessLookupError):
                family = self.family()
                asleep += 0.1 * (not any(map(_wants_to_run, family)))
                for process in family:
                    now = sum(process.cpu_times()[:2])
                    spent.setdefault(process.pid, [now, now])[1] = now


def _wants_to_run(process: psutil.Process) -> bool:
    states = (path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/stat"))
    return sys.platform == "linux" and any(s.rpartition(") ")[2][0] in "RD" for s in states)


@contextlib.contextmanager
def running(
    program: str, readies: int = 1, python: str = sys.executable, script: Path | None = None
) -> Iterator[Target]:
    """`program` is "file.function". Ends the whole process tree afterwards."""
    file, function = program.split(".")
    script = script or PROGRAMS / f"{file}.py"
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        psutil.Popen(
            [python, "-B", str(script), function],
            cwd=folder,
            env={**os.environ, "TMPDIR": folder},
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as process,
    ):
        target = Target(process, script, [])
        try:
            while target.output.count("ready") < readies:
                line = process.stdout.readline()
                assert line, f"{program} ended early, with {process.wait()}"
                target.output.append(line.decode().strip())
            yield target
        finally:
            _end(target)


def _end(target: Target) -> None:
    with contextlib.suppress(psutil.Error, ProcessLookupError):
        if sys.platform != "win32":
            os.killpg(target.pid, 9)  # its own group: a Pool would replace single workers
            return
        for process in target.family():
            with contextlib.suppress(psutil.Error):
                process.kill()


def unstuck(*arguments: object, prefix: Iterable[str] = (), **options):
    command = [*prefix, sys.executable, "-m", "unstuck", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def unstuck_python(*arguments: object) -> str:
    """What a Python that has imported `why` prints. Looks in threads would slow each other."""
    command = [*warm.python("unstuck._cli.main", "unstuck._cli.diagnose"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, ""), done
    return done.stdout


def without_ptrace_rights() -> list[str]:
    """A command prefix. Root can read any process until it gives up CAP_SYS_PTRACE."""
    drop = "ctypes.CDLL(None).prctl(24, 19)"  # PR_CAPBSET_DROP; fails harmlessly for others
    run = "os.execv(sys.argv[1], sys.argv[1:])"
    return [sys.executable, "-c", f"import ctypes, os, sys; {drop}; {run}"]


def wait_until(condition: Callable[[], object]):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def why(pid: int, *arguments: str, **options) -> dict:
    words = "why", pid, "--json", "--seconds", 2, *arguments
    if not options:
        return json.loads(unstuck_python("-m", "unstuck", *words))
    result = unstuck(*words, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def side_by_side(check: Callable, cases: Iterable, subtests, at_once: int = 8) -> None:
    """One subtest for each case. They mostly wait, but too many at once starve one another."""
    with ThreadPoolExecutor(at_once) as threads:
        outcomes: list[tuple[object, Future]] = [(c, threads.submit(check, c)) for c in cases]
    for case, outcome in outcomes:
        with subtests.test(str(case)):
            outcome.result()


@functools.cache
def find_python(version: str) -> str:
    """Skips the test if there is none in UNSTUCK_TEST_PYTHONS, on PATH or in pyenv."""
    named = os.environ.get("UNSTUCK_TEST_PYTHONS", "").split(os.pathsep)
    pyenv = Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"))
    installed = [] if os.name == "nt" else sorted(pyenv.glob(f"versions/{version}.*/bin/python"))
    ours = [sys.executable] if version == "{}.{}".format(*sys.version_info) else []
    ask = "import sys; print('%d.%d' % sys.version_info[:2], sys.executable)"
    for candidate in filter(None, [*ours, *named, *installed, shutil.which(f"python{version}")]):
        with contextlib.suppress(OSError):
            answer = subprocess.run([candidate, "-c", ask], capture_output=True, text=True).stdout
            found, _, executable = answer.strip().partition(" ")
            if found == version:
                return executable
    pytest.skip(f"no Python {version} in UNSTUCK_TEST_PYTHONS, on PATH or in pyenv")
