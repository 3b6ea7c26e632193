"""Our messages carry the rank, and a warning that all ranks have is printed once."""

import json
import uuid

import pytest
import support

from unstuck._core import launch

PROGRAM = """
    import sys
    from unstuck._settings import reporter

    ours = reporter("test", None, None)
    ours.warn_once("common", ["all ranks have this"])
    ours.say("own", ["a worker died"])
    print("said", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"RANK": "3", "WORLD_SIZE": "8", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, (3, 8)),
        ({"SLURM_PROCID": "5", "SLURM_NTASKS": "16"}, (5, 16)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "16", "SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, (1, 2)),
        ({"RANK": "0", "WORLD_SIZE": "1"}, None),
        ({"RANK": "-1", "WORLD_SIZE": "2"}, None),
        ({"RANK": "16"}, None),  # LoRA has a rank too.
    ],
)
def test_the_launchers_variables(environment, expected):
    assert launch.rank_and_size(environment) == expected


@support.linux_only
def test_a_common_warning_is_printed_once_for_each_job_and_logged_by_each_rank(tmp_path):
    jobs, log = [uuid.uuid4().hex, uuid.uuid4().hex], tmp_path / "log"
    ranks = []
    for job, rank in [(jobs[0], 0), (jobs[0], 1), (jobs[0], 2), (jobs[1], 1)]:
        variables = {"SLURM_JOB_ID": job, "SLURM_PROCID": str(rank), "SLURM_NTASKS": "3"}
        ranks.append(support.start_script(tmp_path, PROGRAM, UNSTUCK_LOG=str(log), **variables))
        assert ranks[-1].stdout.readline() == "said\n"
    assert [support.finish(rank).stderr for rank in ranks] == [
        "unstuck: [rank 0] all ranks have this\nunstuck: [rank 0] a worker died\n",
        "unstuck: [rank 1] a worker died\n",
        "unstuck: [rank 2] a worker died\n",
        "unstuck: [rank 1] all ranks have this\nunstuck: [rank 1] a worker died\n",
    ]
    events = map(json.loads, log.read_text().splitlines())
    assert [event["rank"] for event in events if event["kind"] == "common"] == [0, 1, 2, 1]
