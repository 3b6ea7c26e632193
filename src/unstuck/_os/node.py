"""How the ranks of a distributed job share this machine's cores."""

from __future__ import annotations

import contextlib
import os
import re
import sys

from unstuck._os import cgroups, limits


def ranks_on_node() -> int:
    return (
        _number("LOCAL_WORLD_SIZE") or _slurm_tasks() or _number("OMPI_COMM_WORLD_LOCAL_SIZE") or 1
    )


def cores_of_rank() -> float:
    """This rank's share. Its affinity may be that already, since SLURM and MPI bind each task."""
    own = limits.allowed_cores()
    shared: float = max(own, _cores_of_all_ranks())
    if (quota := cgroups.cpu_quota(cgroups.folders("cpu"))) is not None:
        shared = min(shared, quota)
    return max(1.0, min(own, shared / ranks_on_node()))


def _cores_of_all_ranks() -> int:
    asked = _number("SLURM_CPUS_PER_TASK") * max(1, _slurm_tasks())
    if allotted := _number("SLURM_CPUS_ON_NODE") or asked:
        return allotted
    with contextlib.suppress(OSError):
        if sys.platform == "linux":  # A launcher that binds its ranks has all their cores itself.
            return len(os.sched_getaffinity(os.getppid()))
    return 0


def _slurm_tasks() -> int:
    """The step's list has a count for each node: "4(x2),3" stands for 4, 4 and 3."""
    node = _number("SLURM_NODEID")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    for count, repeats in runs:
        if (node := node - int(repeats or 1)) < 0:
            return int(count)
    return _number("SLURM_NTASKS_PER_NODE")


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
