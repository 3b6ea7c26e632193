"""The counts of real trainers and searches are read, with their true totals."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import support
from why_targets import needs_ptrace, wait_until

from unstuck._diagnose.watch import Watch

JOBS = Path(__file__).parents[2] / "benchmarks" / "time_left_jobs"
LEVELS = {
    "transformers": ("hf_trainer", [("step", 1750)]),
    "lightning": ("lightning_fit", [("epoch", 8), ("batch", 625)]),
    "keras": ("keras_fit", [("epoch", 14), ("batch", 500)]),
    "datasets": ("datasets_map", [("item", 60_000)]),
    "sklearn": ("grid_search", [("task", 60)]),
}

pytestmark = [needs_ptrace, support.linux_only]


@pytest.mark.parametrize("library", LEVELS, ids=lambda name: name.replace("sk", "scikit_"))
def test_the_whole_time_comes_from_the_librarys_counts(tmp_path, library):
    name, levels = LEVELS[library]
    command = [sys.executable, JOBS / f"{name}.py"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True) as job:
        watch = Watch(job.pid)

        def has_a_time():
            report = watch.look(1)
            assert report, "the job has ended, and no look gave a time"
            return report.position and report.position.seconds_left and report.position

        try:
            stages = wait_until(has_a_time).stages
        finally:
            os.killpg(job.pid, 9)
    assert [(stage.level.name, stage.total) for stage in stages[: len(levels)]] == levels
