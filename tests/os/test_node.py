"""A rank's share of the cores, under the variables and bindings that launchers give."""

import os

import pytest
import support

from unstuck._os import cgroups, node

pytestmark = support.linux_only
STEP = {"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "32"}


@pytest.mark.parametrize(
    ("variables", "own", "launchers", "share"),
    [
        ({}, 8, 64, 8),
        (STEP, 8, 64, 8),  # srun binds each task
        (STEP, 32, 64, 8),  # --cpu-bind=none
        (STEP, 16, 64, 8),  # --cpu-bind=sockets
        ({"SLURM_NTASKS_PER_NODE": "4", "SLURM_CPUS_PER_TASK": "8"}, 8, 8, 8),
        ({**STEP, "LOCAL_WORLD_SIZE": "4"}, 8, 64, 8),  # submitit sets both
        ({**STEP, "SLURM_STEP_TASKS_PER_NODE": "1", "LOCAL_WORLD_SIZE": "8"}, 32, 32, 4),
        ({**STEP, "SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": "2"}, 32, 64, 16),
        ({"LOCAL_WORLD_SIZE": "8"}, 64, 64, 8),  # torchrun
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 8, 64, 8),  # mpirun binds too
        ({"LOCAL_WORLD_SIZE": "many", "SLURM_STEP_TASKS_PER_NODE": "0"}, 2, 2, 2),
    ],
)
def test_cores_are_divided_among_the_ranks_once(monkeypatch, variables, own, launchers, share):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launchers if pid else own))
    monkeypatch.setattr(cgroups, "cpu_quota", lambda _: None)
    assert node.cores_of_rank() == share
