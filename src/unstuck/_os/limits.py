"""How many cores and how much memory this process may really use."""

from __future__ import annotations

import enum
import functools
import math
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from unstuck._os import cgroups

_NO_LIMIT = 1 << 60  # cgroup v1 and sandboxes write a huge number for "none".
# The kernel drops cached files before it kills. Shared memory is not on these lists.
_V1_CACHE = ["total_active_file", "total_inactive_file"]
_V2_CACHE = ["active_file", "inactive_file", "slab_reclaimable"]
_WRITTEN_AFTER_FORK = 8 << 20


class Effect(str, enum.Enum):
    """What happens at a memory limit."""

    KILLS_ONE = "kills one"
    KILLS_ALL = "kills all"  # memory.oom.group, which Kubernetes sets for each container
    THROTTLES = "throttles"
    REFUSES = "refuses"


@dataclass(frozen=True)
class MemoryRoom:
    available: int  # bytes that can still be taken
    limit: int
    source: str  # what sets the limit, as a noun phrase
    hard: bool  # whether passing it fails, stalls or kills, rather than growing a page file
    effect: Effect = Effect.KILLS_ONE


UNKNOWN_ROOM = MemoryRoom(_NO_LIMIT, _NO_LIMIT, "an unknown limit", hard=False)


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
        return MemoryRoom(available, limit, "the Windows commit limit", hard, Effect.REFUSES)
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
    groups = cgroups.folders("memory", proc=proc)
    swap_free = min(
        [info.get("SwapFree", 0)]
        + [_left(group, "memory.swap.max", "memory.swap.current") for group in groups]
    )
    rooms, effect = list[MemoryRoom](), Effect.KILLS_ONE
    for group in groups:
        # This counts for the limits of the group and of its ancestors, and for the machine's.
        if cgroups.number(group / "memory.oom.group"):
            effect = Effect.KILLS_ALL
        rooms += _cgroup_rooms(group, swap_free, effect)
    rooms += _machine_rooms(info, effect)
    if cgroups.number(proc / "sys/vm/overcommit_memory") == 2 and "Committed_AS" in info:
        limit, source = info.get("CommitLimit", 0), "the commit limit (vm.overcommit_memory=2)"
        left = max(0, limit - info["Committed_AS"])
        rooms.append(MemoryRoom(left, limit, source, True, Effect.REFUSES))
    plausible = (room for room in rooms if 0 < room.limit < _NO_LIMIT)
    return min(plausible, key=lambda room: room.available, default=UNKNOWN_ROOM)


def _machine_rooms(info: dict[str, int], effect: Effect) -> Iterator[MemoryRoom]:
    free = info.get("MemFree")
    available, total = info.get("MemAvailable", free), info.get("MemTotal", 0)
    if free is not None and available == free:  # gVisor and old kernels do not count the cache.
        available = free + info.get("Active(file)", 0) + info.get("Inactive(file)", 0)
    if available is not None and available <= total:
        swap = info.get("SwapTotal", 0)
        source = "the machine's memory and swap" if swap else "the machine's memory"
        yield MemoryRoom(available + info.get("SwapFree", 0), total + swap, source, True, effect)


def _cgroup_rooms(group: Path, swap_free: int, effect: Effect) -> Iterator[MemoryRoom]:
    for file, usage_file, source, its_effect in (
        ("memory.max", "memory.current", "the cgroup's memory limit", effect),
        ("memory.high", "memory.current", "the cgroup's memory.high", Effect.THROTTLES),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "the cgroup's memory limit", effect),
    ):
        limit = cgroups.number(group / file) or _NO_LIMIT
        if limit >= _NO_LIMIT or (usage := cgroups.number(group / usage_file)) is None:
            continue
        left, cache = limit - usage + swap_free, _V2_CACHE
        if file == "memory.limit_in_bytes":
            both = _left(group, "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes")
            left, cache = min(left, both), _V1_CACHE
        stat = cgroups.counters(group / "memory.stat")
        available = max(0, left + sum(stat.get(name, 0) for name in cache))
        yield MemoryRoom(available, limit, source, True, its_effect)


def _left(group: Path, limit_file: str, usage_file: str) -> int:
    limit = cgroups.number(group / limit_file)
    return sys.maxsize if limit is None else limit - (cgroups.number(group / usage_file) or 0)


@functools.cache
def dies_with_its_workers() -> bool:
    return any(cgroups.number(group / "memory.oom.group") for group in cgroups.folders("memory"))


def fork_cost(room: MemoryRoom) -> int:
    """The least that a forked copy of this process takes from the room, before it reads an item."""
    status = _kilobyte_fields(cgroups.PROC / "self/status") if sys.platform == "linux" else {}
    if room.effect is Effect.REFUSES:  # All that it could write to is charged at the fork.
        return status.get("VmData", 0)
    return status.get("VmPTE", 0) + _WRITTEN_AFTER_FORK


def oom_kills(pid: int | str = "self") -> int | None:
    """How many processes of this one's cgroup the kernel has killed for memory, if it counts."""
    for group in cgroups.folders("memory", pid):
        for name in ("memory.events", "memory.oom_control"):
            if (count := cgroups.counters(group / name).get("oom_kill")) is not None:
                return count
    return None


def private_memory(pid: int) -> int | None:
    """The bytes that this process alone costs, or None if it is gone or they are unknown."""
    if sys.platform == "linux":
        # Clean pages are left out: they are cached files, which the kernel can drop.
        rollup = _kilobyte_fields(cgroups.PROC / str(pid) / "smaps_rollup")
        if "Private_Dirty" in rollup:
            return rollup["Private_Dirty"] + rollup.get("SwapPss", 0)
        if cgroups.is_imitated(pid):  # gVisor calls every resident page private.
            return None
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
        return (int(fields[1]) * os.sysconf("SC_PAGE_SIZE") or None) if fields[1:] else None
    else:  # noqa: RET505
        import psutil

        try:
            return int(psutil.Process(pid).memory_info().rss) or None
        except (psutil.Error, OSError):
            return None


def faulted_memory() -> int:
    """The bytes that this process has faulted in so far, copies of its parent's pages included."""
    if sys.platform == "win32":  # It has no fork, so resident memory shows all growth.
        return 0
    else:  # noqa: RET505
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()


def own_memory() -> int:
    """What this Linux process holds, less mapped files. Unlike the private part, forks leave it."""
    status = _kilobyte_fields(cgroups.PROC / "self/status")
    return status.get("RssAnon", 0) + status.get("RssShmem", 0)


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
