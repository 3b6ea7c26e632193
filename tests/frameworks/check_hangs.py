"""Hangs in real libraries, and what `unstuck why` says of them."""

import re
from pathlib import Path

from why_targets import linux_only, needs_ptrace, running, side_by_side, unstuck

pytestmark = [linux_only, needs_ptrace]
JOB = Path(__file__).parent / "jobs" / "real_hangs.py"
ANSWERS = {
    "fsspec_file": "^deadlocked: .* stuck in fsspec.*skip_instance_cache.*spawn",
    "grpc_channel": "^deadlocked: .* stuck in gRPC.*native code: cygrpc.*channel.*spawn",
    "polars_frame": "^deadlocked: .* stuck in polars.*native code: .*polars.*spawn",
    "opencv_resize": r"^deadlocked: .* stuck in OpenCV.*setNumThreads\(0\)",
    "hub_cache_lock": r"^waiting: .*weights\.safetensors\.lock, held by process.*kill",
    "joblib_task": "^waiting: executor worker .* the other worker is idle",
}


def test_real_hangs_are_named(subtests):
    def check(name):
        with running(f"job.{name}", script=JOB) as target:
            target.let_run(2)  # Some of these poll, so they never come to rest.
            paragraph = unstuck("why", target.pid).stdout.partition("\n\n")[0]
        assert re.search(ANSWERS[name], paragraph, re.S), paragraph
        assert re.search(r"at real_hangs\.py:\d+ .*# here", paragraph), paragraph

    side_by_side(check, ANSWERS, subtests, at_once=3)
