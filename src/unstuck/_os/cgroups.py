"""Finds the control groups of a process, v1 or v2, and reads their files."""

from __future__ import annotations

import functools
import re
import sys
from pathlib import Path, PurePosixPath

PROC = Path("/proc")


def folders(controller: str, pid: int | str = "self", proc: Path = PROC) -> list[Path]:
    """The group that `controller` puts the process in, then its visible ancestors.

    Empty where there are no cgroups, as on Windows and macOS.
    """
    if sys.platform != "linux":  # Wine shows the host's /proc, which must not be used.
        return []
    return list(_folders(controller, read(proc / str(pid) / "cgroup"), proc))


@functools.lru_cache(maxsize=32)
def _folders(controller: str, memberships: str, proc: Path) -> list[Path]:
    """Every start of a worker asks, and a machine may have thousands of mounts."""
    paths = {}
    for line in memberships.splitlines():
        _, names, path = line.split(":", 2)
        paths.update(dict.fromkeys(names.split(","), path))
    # A controller belongs to one hierarchy. Version 2, which has no name, has those that version 1
    # lacks.
    is_v1 = controller in paths
    group = paths.get(controller if is_v1 else "")
    if group is None:
        return []
    for line in read(proc / "self" / "mountinfo").splitlines():
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        if is_v1:
            found = filesystem[0] == "cgroup" and controller in filesystem[-1].split(",")
        else:
            found = filesystem[0] == "cgroup2"
        # A container sees only a subtree, mounted as if it were the whole.
        if found and PurePosixPath(group).is_relative_to(root := _unescape(mount[3])):
            below = PurePosixPath(group).relative_to(root)
            # The group is outside our namespace, so the visible limits do not apply to it.
            if ".." in below.parts:
                continue
            return [Path(_unescape(mount[4]), part) for part in (below, *below.parents)]
    return []


def is_imitated(pid: int | str = "self") -> bool:
    """Whether /proc is a sandbox's imitation, such as gVisor's, which makes some figures up.

    It shows no page faults, though no process can start without them.
    """
    return read(PROC / str(pid) / "stat").rpartition(")")[2].split()[7:8] == ["0"]


def read(file: Path) -> str:
    try:
        with open(file, "rb", buffering=0) as opened:
            return opened.read().decode(errors="surrogateescape")
    except OSError:
        return ""


def number(file: Path) -> int | None:
    """None for a missing file, and for "max" and -1, which mean no limit."""
    text = read(file).strip()
    return int(text) if text.isdigit() else None


def counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(?m)^(\S+) (\d+)$", read(file))}


def cpu_quota(groups: list[Path]) -> float | None:
    """The tightest quota among the groups, in cores."""
    quotas = []
    for group in groups:
        quota, period = read(group / "cpu.max").split() or (
            read(group / "cpu.cfs_quota_us").strip(),
            read(group / "cpu.cfs_period_us").strip(),
        )
        if quota.isdigit() and period.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def throttled_periods(groups: list[Path]) -> int:
    return sum(counters(group / "cpu.stat").get("nr_throttled", 0) for group in groups)


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
