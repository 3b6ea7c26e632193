from pathlib import Path

import pytest
from why_targets import linux_only, running

from unstuck._diagnose.collect.linux_waits import decode


@linux_only
@pytest.mark.parametrize(
    ("program", "kind"),
    [
        ("reads_stdin", "pipe"),
        ("child_sleeps", "child"),
        ("no_client", "listener"),
        ("lock_with_timeout", "lock"),
    ],
)
def test_under_yama_the_kernel_function_still_names_the_wait(program, kind):
    with running(f"stock_waiting.{program}") as target:
        target.settle()
        wchan = Path(f"/proc/{target.pid}/wchan").read_text()
    if wchan == "0":
        pytest.skip("this kernel does not name its functions")
    wait = decode(target.pid, "", wchan)
    assert (wait.kind, wait.timed) == (kind, None)
