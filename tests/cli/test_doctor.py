from __future__ import annotations

import json
import os
import sys

import pytest
from why_targets import linux_only, unstuck

WORKING_TORCH = """
import time, types
print("a banner on stdout")
__version__, version = "9.9", types.SimpleNamespace(cuda=None)
ballast = b"x" * 60_000_000
time.sleep(0.2)
"""


def doctor(tmp_path, torch: str, *arguments: str, prefix=(), **variables: str):
    """With a torch of known cost first on the path."""
    (tmp_path / "torch.py").write_text(torch)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    result = unstuck("doctor", *arguments, env=environment, prefix=prefix)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_it_measures_the_import_and_the_limits(tmp_path):
    report = json.loads(doctor(tmp_path, WORKING_TORCH, "--json"))
    assert report["torch"]["version"] == "9.9"
    assert report["torch"]["seconds"] >= 0.19
    assert 60e6 < report["torch"]["memory"] < 160e6
    assert 1 <= report["usable_cores"] <= os.cpu_count()
    assert 0 < report["memory"]["available"] <= report["memory"]["limit"]
    names = {check["name"] for check in report["checks"]}
    assert names >= {
        "cores",
        "memory",
        "descriptors",
        "start method",
        "import torch",
        "unstuck why",
    }


@pytest.mark.parametrize(
    ("torch", "says"),
    [
        ("raise OSError('[WinError 1455] The paging file is too small')", "page file is too small"),
        ("import os; os._exit(7)", "died, with exit code 7"),
    ],
)
def test_an_import_that_fails(tmp_path, torch, says):
    screen = doctor(tmp_path, torch, UNSTUCK_MAX_WORKERS="many")
    assert "problem  import torch  fails: " in screen and says in screen
    assert "problem  worker cap    UNSTUCK_MAX_WORKERS=many" in screen


@linux_only
def test_each_real_limit_gets_its_fix(tmp_path):
    if os.cpu_count() < 2:
        pytest.skip("needs two cores, to take one away")
    limited = (
        "import os, resource, sys; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024));"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    output = doctor(tmp_path, WORKING_TORCH, "--json", prefix=[sys.executable, "-c", limited])
    checks = {check["name"]: check for check in json.loads(output)["checks"]}
    assert checks["cores"]["found"] == f"1 usable of {os.cpu_count()}, because of CPU affinity"
    assert "OMP_NUM_THREADS=1" in checks["cores"]["fix"]
    assert checks["descriptors"]["fix"] == "raise it: ulimit -n 1024"
