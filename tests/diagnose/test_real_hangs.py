"""Answers that the cases of benchmarks/hangs have shown to be wrong.

The files in real_hangs/ are what `unstuck why --save` wrote for those cases.
"""

import json
import lzma
import subprocess
import sys
from pathlib import Path

import pytest
from why_targets import PATIENCE, linux_only, needs_ptrace, running, wait_until

from unstuck._cli.main import main
from unstuck._diagnose.watch import Watch

HERE = Path(__file__).parent
# What the first paragraph must say, and what it must not.
ANSWERS = {
    "exception_does_not_unpickle": ("thread that reads results has died", "was killed"),
    "pool_worker_dies": ("its worker was killed or exited", "reads results"),
    "crash_during_large_send": ("look for a crash", "drain the queue"),
    "retired_worker_not_replaced": ("the executor has no worker left", "a pipe"),
    "shutdown_after_cancel": ("for the executor's manager thread", "no worker left"),
    "wakeup_pipe_full": ("holds a lock that the executor's manager thread waits for", "Thread-"),
    "flush_under_logging_lock": ("holds a lock that thread Thread-1 of logtail waits", "help:"),
    "fork_while_log_queue_is_full": ("held by thread Thread-1 (chatter)", "communicate()"),
    "collector_closes_stream_under_lock": ("likely held by itself", "no living thread"),
    "event_set_in_signal_handler": ("which it already holds", "killed"),
    "inner_group_loses_cancel": ("though it was cancelled", "end marker"),
    "server_waits_for_client": ("all its connections to close", "locks"),
}
CONDA = """
import os, sys, time
vars(time).pop("CLOCK_BOOTTIME", None)
for name in "pidfd_open", "memfd_create":
    vars(os).pop(name, None)
import unstuck._watchdog.companion
from unstuck._cli.main import main
main(["why", "--json", "--seconds", "2", sys.argv[1]])
"""


@pytest.mark.parametrize("case", ANSWERS)
def test_a_recorded_hang_is_named(tmp_path, capsys, case):
    saved = tmp_path / "saved"
    saved.write_bytes(lzma.decompress((HERE / f"real_hangs/{case}.json.xz").read_bytes()))
    assert main(["why", "--load", str(saved)]) == 0
    paragraph, (right, wrong) = capsys.readouterr().out.split("\n\n")[0], ANSWERS[case]
    assert right in paragraph and wrong not in paragraph


@linux_only
@needs_ptrace
@pytest.mark.skipif(sys.version_info < (3, 11), reason="tasks count their cancellations from 3.11")
def test_holders_and_cancelled_tasks_are_read_from_a_live_process():
    def have_all_blocked():
        process = Watch(target.pid).look(0.2).job.root.process
        strands.update((strand.name, strand) for strand in process.strands)
        waiters = map(strands.get, ["behind a wrapper", "behind a generator"])
        return {"stubborn", "retakes"} <= strands.keys() and (
            all(s and s.awaited and s.awaited.kind == "lock" and s.awaited.strands for s in waiters)
            and strands["retakes"].semaphores
        )

    strands = {}
    with running("holders.main", script=HERE / "holders.py") as target:
        wait_until(have_all_blocked)
    for kind in "wrapper", "generator":
        assert strands[f"behind a {kind}"].awaited.strands == (strands[f"in a {kind}"].id,)
    assert [name for name, strand in strands.items() if strand.was_cancelled] == ["stubborn"]


@linux_only
@needs_ptrace
def test_why_works_on_a_python_that_was_built_against_an_old_glibc():
    with running("holders.main", script=HERE / "holders.py") as target:
        # The names must be gone before our first import, so this needs a fresh interpreter.
        command = [sys.executable, "-c", CONDA, str(target.pid)]
        answer = json.loads(subprocess.check_output(command, timeout=PATIENCE))
    assert target.pid in [process["pid"] for process in answer["processes"]], answer
