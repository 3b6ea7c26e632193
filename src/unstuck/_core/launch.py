"""What the launcher of a distributed job tells each process through its environment."""

from __future__ import annotations

from collections.abc import Mapping

# torchrun comes first, since it is often started by one of the others, once on each machine.
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
RANK_VARIABLES = {rank for rank, _ in _RANK_AND_SIZE}
_JOB = (
    ("MASTER_PORT", "MASTER_ADDR"),
    ("PMIX_NAMESPACE",),
    ("OMPI_MCA_ess_base_jobid",),
    ("SLURM_JOB_ID", "SLURM_STEP_ID"),
)


def rank_and_size(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """None unless the job has several ranks."""
    for names in _RANK_AND_SIZE:
        rank, size = (environment.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and len(rank + size) < 20:
            return (int(rank), int(size)) if int(size) > max(1, int(rank)) else None
    return None


def job_name(environment: Mapping[str, str]) -> str | None:
    """Equal for the ranks of one job, and for no other job that runs beside it."""
    for names in _JOB:
        if environment.get(names[0]):
            return " ".join(f"{name}={environment.get(name, '')}" for name in names)
    return None
