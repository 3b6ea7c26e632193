"""Real hangs of real gloo jobs."""

import psutil
import pytest
import support
from ranks import answers
from ranks.rank_jobs import RUN, SCENES, line_of, started
from why_targets import needs_ptrace

from unstuck._diagnose.collect import published
from unstuck._watchdog.ranks import machine

pytest.importorskip("torch")
pytestmark = [support.linux_only, needs_ptrace]


def test_run_names_the_rank_and_the_cause(tmp_path, subtests):
    answers.check_run(tmp_path, subtests, answers.QUICK_RUN)


def test_why_needs_no_import_and_takes_any_rank(tmp_path, subtests):
    answers.check_why(tmp_path, subtests, answers.QUICK_WHY)


def test_a_look_that_misses_its_deadline_serves_the_next_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_SHORTEST_LOOK", 0)
    with started(tmp_path, [*RUN, SCENES, "timed_wait"]) as job:
        launcher, late = job.fault("timed_wait")
        stuck = psutil.Process(late)
        job.wait_for(lambda: stuck.children() and stuck.status() == "sleeping", "the late line")
        ours = machine.Machine(launcher)
        for rank in psutil.Process(launcher).children():
            ours.announce(published.rank_note(rank.pid))

        def account():
            ours.follow_look()
            return next(rank.account for rank in ours.ranks() if rank.pid == late)

        job.wait_for(lambda: any(rank.call for rank in ours.ranks()), "the other rank's wait")
        ours.start_look(0)
        assert not ours.is_looking() and not account()
        assert line_of("timed: late") in "\n".join(job.wait_for(account, "the look"))
