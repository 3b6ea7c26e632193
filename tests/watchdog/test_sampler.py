"""The cheap sampler sees a job advance, and is not fooled by what only looks alive."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import support
from why_targets import needs_ptrace, side_by_side

from unstuck._diagnose.rules.activity import Wait
from unstuck._watchdog.readings import ThreadReading
from unstuck._watchdog.sampler import Sampler, _Thread

pytestmark = [support.linux_only, needs_ptrace]


@contextlib.contextmanager
def sampled(folder, name):
    command = [sys.executable, Path(__file__).with_name("jobs.py"), name]
    if "pool" in name:
        command[1:1] = ["-m", "unstuck", "run", "--no-watchdog", "--quiet"]
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, start_new_session=True
    ) as job:
        try:
            assert job.stdout.readline()
            yield Sampler(job.pid)
        finally:
            os.killpg(job.pid, signal.SIGKILL)


def moves(sampler, samples):
    count = 0
    for _ in range(samples):
        time.sleep(0.08)
        count += sampler.sample().moved
    return count


def test_what_advances(tmp_path, subtests):
    def check(name):
        with sampled(tmp_path, name) as sampler:
            # Starting up gives a few signs too, so ask for more than that.
            moves(sampler, 10)
            support.wait_until(lambda: moves(sampler, 12) >= 6, "signs of progress")

    names = """short_steps children_advance a_program_advances a_shell_runs_one_tool_after_another
        tasks_of_a_pool threads_of_a_pool a_download a_queue_is_served a_queue_is_polled
        short_tasks_on_threads a_download_with_a_timeout a_queue_is_worked_off"""
    side_by_side(check, names.split(), subtests)


@pytest.mark.parametrize(("answered_after", "is_served"), [(10, True), (15, False)])
def test_a_slow_answer_is_told_from_a_timeout(monkeypatch, answered_after, is_served):
    thread, wait, served = _Thread(), Wait("socket", timed=True, timeout=15.0), []
    for now in range(0, 300, 2):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        served.append(thread.was_served(ThreadReading(str(now // answered_after), wait), True))
    assert any(served) == is_served


def test_what_only_looks_alive(tmp_path, subtests):
    def check(name):
        with sampled(tmp_path, name) as sampler:
            support.wait_until(lambda: moves(sampler, 20) == 0, "a time without any sign")
            assert sampler.has_python

    names = """beside_a_heartbeat_thread joins_beside_a_heartbeat_thread counts_its_retries
        joins_beside_a_heartbeat_process a_pool_beside_a_metrics_agent polls_a_lock_and_says_so
        a_shell_pipes_a_heartbeat polls_a_managers_queue is_woken_by_an_alarm
        times_out_again_and_again"""
    side_by_side(check, names.split(), subtests)
