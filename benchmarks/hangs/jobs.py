"""Starts one case, shows that it hangs or goes on, and asks the tools about it."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from environments import has_unstuck
from labels import HERE

QUIET = 8  # A bug has hung once it has finished no turn for so many seconds.
NOTICE_AFTER = 10
PATIENCE = 180
# Starts and tools take turns, so that no job is short of CPU while it is asked about.
CORES = threading.Semaphore(os.cpu_count())


class NotShown(Exception):
    """The bug did not hang, or the control did not go on."""


class Job:
    def __init__(self, process, folder, control):
        self.process, self.folder, self.control = process, folder, control

    def read(self, name):
        return (self.folder / name).read_text(errors="replace")

    def wait_until(self, condition, what):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise NotShown(f"it never {what}\n{self.read('stderr')[-2000:]}")
            time.sleep(0.2)

    def quiet_for(self):
        return time.time() - (self.folder / "stdout").stat().st_mtime

    @contextlib.contextmanager
    def shown(self):
        """Shows that the job is as its label says, both before and after the block."""
        if self.control:
            self.wait_until(lambda: "finished" in self.read("stdout"), "finished a turn")
            yield
            log = self.read("stdout")
            self.wait_until(lambda: self.read("stdout") != log, "finished another turn")
            return
        self.wait_until(lambda: self.quiet_for() > QUIET, "hung")
        log = self.read("stdout")
        yield
        if self.read("stdout") != log or self.process.poll() is not None:
            raise NotShown("it went on after all")

    def pythons(self):
        top = psutil.Process(self.process.pid)
        for process in [top, *top.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                if "python" in Path(process.exe()).name:
                    yield process.pid

    def notices(self):
        return "".join(re.findall(r"^.*unstuck:.*\n(?:[ \t].*\n)*", self.read("stderr"), re.M))


@contextlib.contextmanager
def started(case, work, control, watched=False):
    """The case as `job.py` in a folder of its own, so that no name gives the cause away."""
    name = (control and case.control) or case.bug
    programs = work / name / "bin"
    command = [programs / "python", *_torchrun(case.ranks), "job.py"]
    if watched:
        ours = (programs if has_unstuck(name) else work / "tools/bin") / "unstuck"
        command = [ours, "run", "--notice-after", str(NOTICE_AFTER), *command]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        stack.callback(_end_all_in, folder)
        shutil.copy(case.program, folder / "job.py")
        shutil.copy(HERE / "scene.py", folder)
        variables = {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "TMPDIR": str(folder),
            "CONTROL": str(int(control)),
            "SERVER": stack.enter_context(_server()) if case.server else "",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
        }
        with CORES:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(open(folder / "stdout", "w")),
                stderr=stack.enter_context(open(folder / "stderr", "w")),
            )
            job = Job(process, folder, control)
            job.wait_until(lambda: "begun" in job.read("stdout"), "began")
        yield job


def ask(case, work, control):
    """What `why` and the three dumpers say of one job, which runs under plain `python`."""
    tools = work / "tools/bin"
    with started(case, work, control) as job, job.shown():
        # The dumpers pause or signal the job, so they come after the tool that only reads.
        answers = {"why": _output(tools / "unstuck", "why", job.process.pid)}
        answers |= {name: [] for name in DUMPERS}
        for native in [False, False] if control else [False, False, True]:
            for name, dump in DUMPERS.items():
                answers[name].append(
                    "".join(dump(job, pid, tools, native) for pid in job.pythons())
                )
            time.sleep(1.5)
        return answers


def watch(case, work, control):
    """What `unstuck run` writes to the log of one job."""
    with started(case, work, control, watched=True) as job, job.shown():
        if control:
            time.sleep(2.5 * NOTICE_AFTER)
        else:
            job.wait_until(lambda: job.notices() or job.quiet_for() > 3 * NOTICE_AFTER, "stayed")
            time.sleep(NOTICE_AFTER)
        return {"run": job.notices()}


def _py_spy(job, pid, tools, native):
    return _output(tools / "py-spy", "dump", "--pid", pid, "--locals", *["--native"] * native)


def _pystack(job, pid, tools, native):
    options = ["--no-color", "--locals", *["--native-all"] * native]
    return _output(tools / "pystack", "remote", *options, pid)


def _faulthandler(job, pid, tools, native):
    path = job.folder / f"{pid}.stack"
    if not path.exists():
        return ""
    path.write_text("")
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGURG)
    # It writes piece by piece, and marks no end.
    seen, deadline = "", time.monotonic() + 5
    while time.monotonic() < deadline and (not seen or seen != job.read(path)):
        seen = job.read(path)
        time.sleep(0.3)
    return seen


DUMPERS = {"py-spy": _py_spy, "pystack": _pystack, "faulthandler": _faulthandler}


def _output(*command):
    with CORES:
        try:
            done = subprocess.run(list(map(str, command)), capture_output=True, timeout=PATIENCE)
        except subprocess.TimeoutExpired:
            return "no answer in time"
    return (done.stdout + done.stderr).decode(errors="replace")


def _torchrun(ranks):
    if not ranks:
        return []
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = ["--master-addr=127.0.0.1", f"--master-port={spare.getsockname()[1]}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]


@contextlib.contextmanager
def _server():
    command = [sys.executable, HERE / "server.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def _end_all_in(folder):
    """Ends a job's processes. Orphans and ranks leave its tree and session, but keep its HOME."""
    while ours := [process for process in psutil.process_iter() if _home(process) == str(folder)]:
        for process in ours:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.2)


def _home(process):
    with contextlib.suppress(psutil.Error):
        return process.environ().get("HOME")
