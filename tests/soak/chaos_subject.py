"""The chaos command's hold on the program that it hurts, which has a session to itself."""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from unstuck._diagnose.collect.published import read_status
from unstuck._os import cgroups

PATIENCE = 300.0  # seconds. A starved program needs minutes to import torch, and its keeper too.


class Failed(Exception):
    pass


@dataclass
class Report:
    errors: list = field(default_factory=list)
    lost_tasks: int = 0
    workers: int = 0
    printed: str = ""


def _read(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def _state_and_parent(pid):
    state, parent, *_ = _read(pid, "stat").rpartition(")")[2].split() or ("X", 0)
    return state, int(parent)


_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_libc = ctypes.CDLL(None, use_errno=True)


def _system_call(*arguments):
    """Interpreters built against an old glibc, as conda's are, lack os.pidfd_open."""
    if (result := _libc.syscall(*map(ctypes.c_long, arguments))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Victim:
    """Held by a pidfd, so that no signal can reach a stranger who was given the same pid."""

    handle = None

    def __init__(self, pid, session):
        self.pid, self.handle = pid, _system_call(_PIDFD_OPEN, pid, 0)
        if os.getsid(pid) != session:
            raise ProcessLookupError

    def send(self, number):
        try:
            _system_call(_PIDFD_SEND_SIGNAL, self.handle, number, 0, 0)
        except ProcessLookupError:
            return False
        return True

    def state(self):
        return _state_and_parent(self.pid)[0]

    def __del__(self):
        if self.handle is not None:
            os.close(self.handle)


class MemoryGroup:
    """A cgroup beneath our own. Only version 1 lets a group that has processes make one."""

    def __init__(self, folder):
        self.folder = folder

    @classmethod
    def around(cls, pid):
        for own in cgroups.folders("memory")[:1]:
            if (own / "memory.limit_in_bytes").exists() and os.access(own, os.W_OK):
                group = cls(own / f"chaos-{pid}")
                group.folder.mkdir()
                (group.folder / "cgroup.procs").write_text(str(pid))
                return group
        return None

    def kills(self):
        return cgroups.counters(self.folder / "memory.oom_control")["oom_kill"]

    def tighten(self):
        used = cgroups.number(self.folder / "memory.usage_in_bytes")
        with contextlib.suppress(OSError):  # it has grown meanwhile
            (self.folder / "memory.limit_in_bytes").write_text(str(used))

    def loosen(self):
        (self.folder / "memory.limit_in_bytes").write_text("-1")


class Subject:
    def __init__(self, folder, with_torch):
        self._stderr = tempfile.TemporaryFile("ab+", 0, dir=folder)  # noqa: SIM115
        self._printed = 0
        self._process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("chaos_program.py"), folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.pid, self._with_torch = self._process.pid, with_torch
        self.cgroup = MemoryGroup.around(self.pid)

    def _tell(self, *message):
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def _hear(self, timeout):
        """The kind of its next message: None if there is none, "gone" if it has died."""
        if not select.select([self._process.stdout], [], [], max(0, timeout))[0]:
            return None
        kind, detail = json.loads(self._process.stdout.readline() or '["gone", null]')
        if kind == "wrong":
            raise Failed(detail)
        if kind == "error":
            self._report.errors.append(detail)
        elif kind == "begun":
            self._report.workers = detail
        self._report.lost_tasks += kind == "lost"
        return kind

    def _await(self, wanted):
        deadline = time.monotonic() + PATIENCE
        while (kind := self._hear(deadline - time.monotonic())) not in (wanted, "gone"):
            if kind is None:
                self._process.send_signal(signal.SIGUSR2)  # it prints its stacks
                time.sleep(1)
                raise Failed(f"it hangs, with the processes {self._describe()}")
        return kind == wanted

    def begin(self, job, method, retries, seed):
        self._report, self._method = Report(), method
        is_direct = method == "fork" and not retries
        self._has_keeper = (method != "spawn" or self._with_torch) and not is_direct
        self._tell(job, method, retries, seed)
        if not self._await("begun"):
            raise Failed("it died before the round began")

    def hears_trouble(self, seconds):
        deadline = time.monotonic() + seconds
        kinds = {self._hear(seconds)}
        while kinds.isdisjoint((None, "gone")):
            kinds.add(self._hear(min(0.005, deadline - time.monotonic())))
        return kinds != {None}

    def finish(self, may_die):
        self._tell("enough")
        if not self._await("clean"):
            code = self._process.wait()
            if not (may_die and code == -signal.SIGKILL):
                raise Failed(f"it died, with code {code}")
            self._await_orphans()
        self._report.printed = self._take_printed()
        return self._report

    def members(self):
        found = []
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if os.getsid(int(name)) == self.pid:
                    found.append(int(name))
        return found

    def _living(self):
        return [pid for pid in self.members() if _state_and_parent(pid)[0] not in "ZX"]

    def _describe(self):
        return [(p, *_state_and_parent(p), _read(p, "wchan")) for p in self._living()]

    def _having(self, role):
        if role == "parent":
            return [self.pid]
        mark = "chaos_program.py" if self._method == "fork" else "unstuck._worker.spawned"
        found = []
        for pid in self.members():
            state, parent = _state_and_parent(pid)
            if pid != self.pid and state not in "ZX" and mark in _read(pid, "cmdline"):
                is_keeper = self._has_keeper and parent == self.pid
                found += [pid] * (is_keeper == (role == "keeper"))
        return found

    def find(self, role, pick, started, pause):
        """A process in that role, as soon as there is one. `started`: a worker past its start."""
        deadline = time.monotonic() + 10.0
        while time.monotonic() < deadline and self._process.poll() is None:
            pids = self._having(role)
            if role == "worker" and started:
                pids = [p for p in pids if (s := read_status(p)) and s.phase != "starting"]
            with contextlib.suppress(ProcessLookupError, IndexError):
                return Victim(pids[int(pick * len(pids))], self.pid)
            pause(0.004)
        return None

    def _await_orphans(self):
        deadline = time.monotonic() + PATIENCE
        while self._living():
            if time.monotonic() > deadline:
                raise Failed(f"it left the orphans {self._describe()}")
            time.sleep(0.005)
        self._remove_cgroup()

    def _remove_cgroup(self):
        group, self.cgroup = self.cgroup, None
        deadline = time.monotonic() + PATIENCE
        while group and group.folder.exists() and time.monotonic() < deadline:
            with contextlib.suppress(OSError):  # its last thread is still on the way out
                group.folder.rmdir()
            time.sleep(0.005)

    def _take_printed(self):
        data = os.pread(self._stderr.fileno(), 1 << 24, self._printed)
        self._printed += len(data)
        self._last_printed = data.decode(errors="replace")
        return self._last_printed

    def has_ended(self):
        return self._process.returncode is not None

    def retire(self):
        if not self.has_ended():
            self._process.stdin.close()
            self._await_orphans()
            if code := self._process.wait():
                raise Failed(f"it exited with code {code}\n{self._take_printed()}")

    def abandon(self):
        """End all of it. Returns the end of what it has printed."""
        if self.cgroup or not self.has_ended():
            for pid in self._living():
                with contextlib.suppress(ProcessLookupError):
                    Victim(pid, self.pid).send(signal.SIGKILL)
            self._process.wait()
            self._remove_cgroup()
        return (getattr(self, "_last_printed", "") + self._take_printed())[-5000:]
