"""`unstuck run --on-stuck`, with real jobs and real commands."""

import json

import pytest
import support
from watched_jobs import SOCKET, all_of, started

from unstuck._watchdog import on_stuck

pytestmark = support.linux_only
# A shell would run this, if the name of the thread ever became part of the command.
NAMED = SOCKET.replace(
    "ours.recv(1)",
    "t = threading.Thread(target=lambda: ours.recv(1), name='$(touch run)'); t.start(); t.join()",
)


def it_gets_the_answer_and_the_users_surroundings(folder):
    command = 'cat >in; printf %s "$UNSTUCK_EVENT" >json; echo "$PYTHONPATH" >path; echo sent'
    # The command of a second notice must not write into the files of the first.
    flags = "--notice-after=2s", f"--on-stuck=mkdir first || exit 0; {command}"
    with started(folder, NAMED, *flags, prefix=["env", "PYTHONPATH=own"]) as job:
        event = job.told()
        support.wait_until(lambda: "\nsent\n" in job.stderr)
        assert job.finish() == 0
    assert "$(touch run)" in event["message"]
    assert not (folder / "run").exists()
    given = json.loads((folder / "json").read_text())
    assert given["kind"] == "job_stall"
    assert given.keys() == event.keys()
    assert (folder / "in").read_text() == f"unstuck: {given['message']}\n"
    assert (folder / "path").read_text() == "own\n"


def it_runs_before_the_job_is_ended(folder):
    command = 'sleep 1; kill -0 "$(cat pid)" && echo $UNSTUCK_EVENT_KIND >kind; exit 3 # hunter2'
    source = f"import os, pathlib; pathlib.Path('pid').write_text(str(os.getpid()))\n{SOCKET}"
    with started(folder, source, "--exit-if-stuck=2", "--quiet", f"--on-stuck={command}") as job:
        assert job.process.wait(support.PATIENCE) == 124
    assert (folder / "kind").read_text() == "job_exit\n"
    assert job.told("on_stuck_failed")["message"].endswith("--on-stuck failed with exit code 3")
    assert "hunter2" not in (folder / "events").read_text()


def one_that_hangs_holds_up_nobody(folder):
    flags = "--notice-after=2", "--exit-if-stuck=12", "--on-stuck=sleep 999 & echo $! >>pids; wait"
    with started(folder, SOCKET, *flags) as job:
        assert job.process.wait(support.PATIENCE) == 124
    pids = list(map(int, (folder / "pids").read_text().split()))
    assert len(pids) == len(job.events("job_stall")) + 1 == len(job.events("on_stuck_failed")) > 1
    assert "--on-stuck had not finished after" in job.stderr
    assert not any(map(support.is_running, pids))


def test_real_commands(tmp_path, subtests):
    cases = [
        it_gets_the_answer_and_the_users_surroundings,
        it_runs_before_the_job_is_ended,
        one_that_hangs_holds_up_nobody,
    ]
    all_of(cases, tmp_path, subtests)


@pytest.mark.parametrize("ranks", [3, 100_000])
def test_an_event_too_large_for_a_variable_loses_its_largest_field(ranks):
    event = {"kind": "rank_stall", "ranks": list(range(ranks)), "message": "stuck"}
    kept = json.loads(on_stuck._as_json(event))
    assert kept == (event if ranks == 3 else {"kind": "rank_stall", "message": "stuck"})
