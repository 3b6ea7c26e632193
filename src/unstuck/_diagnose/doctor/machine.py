"""Measures what limits workers on this machine."""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from unstuck._diagnose import known
from unstuck._diagnose.collect import pyspy
from unstuck._diagnose.snapshot import Obstacle
from unstuck._os import cgroups, limits

# Each child says when it is ready, then stays until its input closes, so that it can be measured.
_IDLE = "import os, sys; print(os.getpid(), flush=True); sys.stdin.read()"
_IMPORT_TORCH = """
import os, sys, time
start = time.perf_counter()
try:
    import torch
except BaseException as error:
    print("unstuck: failed", ascii(f"{type(error).__name__}: {error}")[1:-1], flush=True)
else:
    seconds = time.perf_counter() - start
    print("unstuck:", os.getpid(), seconds, torch.__version__, torch.version.cuda, flush=True)
    sys.stdin.read()
"""


@dataclass(frozen=True)
class TorchImport:
    version: str = ""
    seconds: float = 0.0
    memory: int | None = None  # private bytes of a process that has done nothing else
    cuda: bool = False
    error: str | None = None


@dataclass(frozen=True)
class Machine:
    platform: str
    cores: int
    allowed_cores: int
    cpu_quota: float | None
    usable_cores: int
    max_workers: str | None  # UNSTUCK_MAX_WORKERS, as it is set
    memory: limits.MemoryRoom | None
    descriptors: tuple[int | None, int | None] | None  # soft and hard; None for unlimited
    tasks_left: int | None  # processes and threads that the cgroup still allows
    shared_memory: int | None  # free bytes in /dev/shm
    start_method: str
    torch: TorchImport | None  # None if it is not installed
    why_obstacle: Obstacle | None
    ptrace_scope: int | None
    recorder_variables: dict[str, str] = field(default_factory=dict)  # torch's, as they are set


def examine() -> Machine:
    return Machine(
        platform=sys.platform,
        cores=os.cpu_count() or 1,
        allowed_cores=limits.allowed_cores(),
        cpu_quota=cgroups.cpu_quota(cgroups.folders("cpu")),
        usable_cores=limits.usable_cores(),
        max_workers=os.environ.get("UNSTUCK_MAX_WORKERS") or None,
        memory=None if (room := limits.memory_room()) is limits.UNKNOWN_ROOM else room,
        descriptors=_descriptor_limits(),
        tasks_left=_tasks_left(),
        shared_memory=_shared_memory(),
        start_method=multiprocessing.get_all_start_methods()[0],
        torch=_import_torch(),
        why_obstacle=_why_obstacle(),
        ptrace_scope=cgroups.number(Path("/proc/sys/kernel/yama/ptrace_scope")),
        recorder_variables={
            n: v
            for n in (*known.RECORDERS[-1].variables, *known.RECORDER_SPOILERS)
            if (v := os.getenv(n))
        },
    )


def _descriptor_limits() -> tuple[int | None, int | None] | None:
    if sys.platform == "win32":
        return None
    import resource

    soft, hard = (
        None if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    return soft, hard


def _tasks_left() -> int | None:
    return min(
        (
            limit - (cgroups.number(group / "pids.current") or 0)
            for group in cgroups.folders("pids")
            if (limit := cgroups.number(group / "pids.max")) is not None
        ),
        default=None,
    )


def _shared_memory() -> int | None:
    if sys.platform != "linux":
        return None
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    return free if free < 1 << 50 else None  # gVisor claims exabytes.


def _python(program: str) -> subprocess.Popen[bytes]:
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    return subprocess.Popen(
        [sys.executable, "-c", program], stdin=pipe, stdout=pipe, stderr=nowhere
    )


def _import_torch() -> TorchImport | None:
    """Import torch in a new process, as a spawned worker would, and measure the cost."""
    if importlib.util.find_spec("torch") is None:
        return None
    with _python(_IMPORT_TORCH) as child:
        lines = (line.decode(errors="replace") for line in child.stdout or ())
        report = next((line.split()[1:] for line in lines if line.startswith("unstuck: ")), None)
        if report is None:
            return TorchImport(error=f"the interpreter died, with exit code {child.wait()}")
        if report[0] == "failed":
            return TorchImport(error=" ".join(report[1:]))
        # The child reports its own pid, since in a Windows virtual environment `child` is only a
        # launcher.
        pid, seconds, version, cuda = report
        return TorchImport(version, float(seconds), limits.private_memory(int(pid)), cuda != "None")


def _why_obstacle() -> Obstacle | None:
    """Try py-spy on a child. The two are siblings, so Yama treats it like any other job."""
    with _python(_IDLE) as child:
        pid = child.stdout.readline().strip() if child.stdout else b""
        dump = pyspy.dump(int(pid), timeout=30) if pid.isdigit() else "unreadable"
    return dump if isinstance(dump, str) else None
