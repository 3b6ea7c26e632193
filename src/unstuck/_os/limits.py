"""How many cores and how much memory this process may really use."""

from __future__ import annotations

import math
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from unstuck._os import cgroups


@dataclass(frozen=True)
class MemoryRoom:
    available: int  # bytes that can still be taken
    limit: int
    source: str  # what sets the limit, as a noun phrase
    hard: bool  # whether passing it fails or kills, rather than growing a page file


def usable_cores() -> int:
    quota = cgroups.cpu_quota(cgroups.folders("cpu"))
    cores = allowed_cores()
    return cores if quota is None else max(1, min(cores, math.ceil(quota)))


def allowed_cores() -> int:
    """The cores that the affinity mask allows, whatever the quota."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    count = os.cpu_count() or 1
    if sys.platform == "win32" and count <= 64:  # A mask covers only one group of 64 cores.
        import psutil

        return len(psutil.Process().cpu_affinity()) or count
    return count


def memory_room() -> MemoryRoom:
    """The limit that would be met first."""
    if sys.platform == "win32":
        from unstuck._os.windows import api

        available, limit = api.commit_room()
        hard = not api.page_file_may_grow()
        return MemoryRoom(available, limit, "the Windows commit limit", hard)
    elif sys.platform == "linux":  # noqa: RET505 (mypy follows platforms only through else)
        return linux_memory_room(cgroups.PROC)
    else:
        import psutil

        # The limit is soft, since macOS compresses memory and adds swap files while the disk has
        # room.
        memory = psutil.virtual_memory()
        return MemoryRoom(memory.available, memory.total, "the machine's memory", hard=False)


def linux_memory_room(proc: Path) -> MemoryRoom:
    info = _kilobyte_fields(proc / "meminfo")
    swap_free, swap_total = info.get("SwapFree", 0), info.get("SwapTotal", 0)
    rooms = [
        MemoryRoom(
            info.get("MemAvailable", info.get("MemFree", 0)) + swap_free,
            info.get("MemTotal", 0) + swap_total,
            "the machine's memory and swap" if swap_total else "the machine's memory",
            hard=True,
        )
    ]
    groups = cgroups.folders("memory", proc=proc)
    for group in groups:
        swap_free = min(swap_free, _left(group, "memory.swap.max", "memory.swap.current"))
    rooms += filter(None, (_cgroup_room(group, swap_free) for group in groups))
    return min(rooms, key=lambda room: room.available)


def _cgroup_room(group: Path, swap_free: int) -> MemoryRoom | None:
    stat = cgroups.counters(group / "memory.stat")
    if (limit := cgroups.number(group / "memory.max")) is not None:
        left = _left(group, "memory.max", "memory.current") + swap_free
        cache = ["active_file", "inactive_file", "slab_reclaimable"]
    elif (limit := cgroups.number(group / "memory.limit_in_bytes")) is not None:
        left = min(
            _left(group, "memory.limit_in_bytes", "memory.usage_in_bytes") + swap_free,
            _left(group, "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"),
        )
        cache = ["total_active_file", "total_inactive_file"]
    else:
        return None
    # The kernel drops cached files before it kills. Shared memory is not on these lists.
    available = max(0, left + sum(stat.get(name, 0) for name in cache))
    return MemoryRoom(available, limit, "the cgroup's memory limit", hard=True)


def _left(group: Path, limit_file: str, usage_file: str) -> int:
    limit = cgroups.number(group / limit_file)
    return sys.maxsize if limit is None else limit - (cgroups.number(group / usage_file) or 0)


def oom_kills(pid: int | str = "self") -> int | None:
    """How many processes of this one's cgroup the kernel has killed for memory, if it counts."""
    for group in cgroups.folders("memory", pid):
        for name in ("memory.events", "memory.oom_control"):
            if (count := cgroups.counters(group / name).get("oom_kill")) is not None:
                return count
    return None


def private_memory(pid: int) -> int | None:
    """The bytes that this process alone costs, or None if it is gone or unreadable."""
    if sys.platform == "linux":
        # Clean pages are left out: they are cached files, which the kernel can drop.
        rollup = _kilobyte_fields(cgroups.PROC / str(pid) / "smaps_rollup")
        if "Private_Dirty" in rollup:
            return rollup["Private_Dirty"] + rollup.get("SwapPss", 0)
    import psutil

    try:
        process = psutil.Process(pid)
        if sys.platform == "win32":
            from unstuck._os.windows import api

            memory = process.memory_info()
            return int(memory.rss if api.under_wine() else memory.private)
        try:
            return int(process.memory_full_info().uss) or None
        except psutil.AccessDenied:  # On macOS, only root can read the private part.
            return int(process.memory_info().rss) or None
    except (psutil.Error, OSError):
        return None


def resident_memory(pid: int) -> int | None:
    """Resident bytes, shared ones included. Cheap enough to poll."""
    if sys.platform == "linux":
        fields = cgroups.read(cgroups.PROC / str(pid) / "statm").split()
        return (int(fields[1]) * os.sysconf("SC_PAGE_SIZE") or None) if fields else None
    else:  # noqa: RET505
        import psutil

        try:
            return int(psutil.Process(pid).memory_info().rss) or None
        except (psutil.Error, OSError):
            return None


def _kilobyte_fields(file: Path) -> dict[str, int]:
    pairs = re.findall(r"(?m)^(\w+):\s+(\d+) kB$", cgroups.read(file))
    return {name: int(value) * 1024 for name, value in pairs}


def cpu_demand(pid: int) -> float:
    """Seconds that a process has run and, on Linux, that its main thread has queued for a core."""
    if sys.platform == "linux":  # Importing psutil would hold up the user's loop for 20 ms.
        ticks = cgroups.read(cgroups.PROC / str(pid) / "stat").rpartition(")")[2].split()[11:13]
        queued = cgroups.read(cgroups.PROC / str(pid) / "schedstat").split()[1:2]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(map(int, queued)) / 1e9
    else:  # noqa: RET505
        import psutil

        try:
            return float(sum(psutil.Process(pid).cpu_times()[:2]))
        except psutil.Error:
            return 0.0
