"""The faults. Each says whether it landed."""

import contextlib
import os
import resource
import select
import signal
import time

from chaos_subject import PATIENCE

_SQUEEZE = 0.4  # seconds that a limit stays if nothing runs into it


def stop(victim):
    """True once it is seen standing still; False if it had ended by itself."""
    deadline = time.monotonic() + 5.0
    while victim.send(signal.SIGSTOP) and (state := victim.state()) not in "ZX":
        if state == "T":
            return True
        if time.monotonic() > deadline:  # it waits, in vfork, for a child that we have stopped
            victim.send(signal.SIGCONT)
            break
        time.sleep(0.0002)
    return False


def end(victim, number):
    """It is stopped first: that proves that it was alive, and so that the signal ended it."""
    if not stop(victim):
        return False
    victim.send(number)
    victim.send(signal.SIGCONT)
    # A worker keeps signals blocked until it has been told who it is, which may not happen.
    patience = PATIENCE if number == signal.SIGKILL else 0.5
    if select.select([victim.handle], [], [], patience)[0]:
        return True
    victim.send(signal.SIGKILL)
    return True


class Stops:
    """Processes that stand still while other faults fall."""

    def __init__(self):
        self._held = {}

    def add(self, victim, seconds):
        if victim.pid in self._held or not stop(victim):
            return False
        self._held[victim.pid] = victim, time.monotonic() + seconds
        return True

    def pause(self, seconds):
        time.sleep(seconds)
        for victim, until in list(self._held.values()):
            if time.monotonic() >= until:
                self._held.pop(victim.pid)[0].send(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        while self._held:
            self.pause(0.002)


def finale(kind, subject, rng):
    role, _, what = kind.partition(" ")
    if role == "cgroup":
        return _fill_cgroup(subject, rng)
    if role == "group":  # as a terminal does
        os.killpg(subject.pid, signal.SIGINT)
        return True
    victim = subject.find(role, rng.random(), True, time.sleep)
    if victim is None:
        return False
    if what == "SIGINT":
        return victim.send(signal.SIGINT)
    if what == "SIGKILL":
        return end(victim, signal.SIGKILL)
    try:
        if what == "descriptors":
            used = {int(name) for name in os.listdir(f"/proc/{victim.pid}/fd")}
            free = sorted(set(range(len(used) + 8)) - used)
            limit = resource.RLIMIT_NOFILE, free[rng.choice([0, 0, 1, 2, 3])]
        else:
            with open(f"/proc/{victim.pid}/statm") as file:
                mapped = int(file.read().split()[0]) * resource.getpagesize()
            limit = resource.RLIMIT_AS, mapped + rng.choice([0, 0, 1 << 18, 1 << 21])
        return _squeeze(subject, victim, *limit)
    except (FileNotFoundError, ProcessLookupError):
        return False


def _squeeze(subject, victim, kind, limit):
    """It has landed if the job then meets an error, or loses a worker."""
    subject.hears_trouble(0.02)  # that is from the faults before
    before = resource.prlimit(victim.pid, kind)
    resource.prlimit(victim.pid, kind, (limit, before[1]))
    try:
        return subject.hears_trouble(_SQUEEZE)
    finally:
        for member in _with_heirs(victim, subject):
            with contextlib.suppress(ProcessLookupError):
                resource.prlimit(member, kind, before)


def _with_heirs(victim, subject):
    yield victim.pid
    for _ in range(2):  # one that inherited the limit may be forking at this moment
        yield from subject.members()


def _fill_cgroup(subject, rng):
    """Leave the job no more memory than it has, until the kernel kills a part of it."""
    group = subject.cgroup
    victim = group and subject.find("worker", rng.random(), True, time.sleep)
    if not victim:
        return False
    kills, deadline = group.kills(), time.monotonic() + _SQUEEZE
    try:
        with contextlib.suppress(OSError), open(f"/proc/{victim.pid}/oom_score_adj", "w") as file:
            file.write("1000")
        while group.kills() == kills and time.monotonic() < deadline:
            group.tighten()
            time.sleep(0.002)
    finally:
        group.loosen()
    return group.kills() > kills
