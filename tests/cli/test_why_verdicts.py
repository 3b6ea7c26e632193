"""Real stock programs, and the verdict that each must get."""

from __future__ import annotations

import importlib.util
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from why_targets import (
    VERSIONS,
    find_python,
    linux_only,
    needs_ptrace,
    running,
    side_by_side,
    wait_until,
    why,
)

from unstuck._diagnose.collect.job import Collector
from unstuck._diagnose.judge.dead_ends import may_be_respawning
from unstuck._diagnose.watch import Watch

ITEMS = 1_000_000

pytestmark = needs_ptrace
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


@dataclass(frozen=True)
class Case:
    program: str
    verdict: str
    says: str = ""
    dead_end: str | None = None
    total: int | None = None
    readies: int = 1
    marked: bool = True  # whether some process must be placed on a line that says "# here"
    version: str = "{}.{}".format(*sys.version_info)

    def __str__(self) -> str:
        return f"{self.program} on {self.version}"


def check(case: Case) -> dict:
    with running(case.program, case.readies, find_python(case.version)) as target:
        if case.verdict in ("waiting", "deadlocked"):
            target.settle()
        else:
            target.let_run(0.2)
        answer = why(target.pid)
        assert target.process.poll() is None
    processes = answer["processes"]
    if (case.verdict, answer["verdict"]) == ("busy", "starved") and not case.dead_end:
        # Just as true, on a machine that is this crowded.
        assert processes[0]["starved_by"] in ("crowded", "throttled")
        assert processes[0]["cpu_share"] < 0.5
    else:
        assert answer["verdict"] == case.verdict, answer["summary"]
        assert case.says in answer["summary"]
    assert answer["dead_end"] == case.dead_end
    if case.marked:
        assert any(target.is_marked(process["where"]) for process in processes), processes
    if case.total:
        position = answer["position"]
        assert 0 < position["done"] < position["total"] == case.total
        assert 0 < position["seconds_left"][0] < position["seconds_left"][1]
    elif case.verdict != "working":
        assert (answer["position"] or {}).get("seconds_left") is None
    return answer


def working(name: str, total: int | None = ITEMS, **options) -> Case:
    return Case(f"stock_working.{name}", "working", total=total, **options)


def waiting(name: str, says: str, **options) -> Case:
    return Case(f"stock_waiting.{name}", "waiting", says, **options)


def deadlocked(name: str, dead_end: str | None = None, says: str = "", **options) -> Case:
    return Case(f"stock_stuck.{name}", "deadlocked", says, dead_end, **options)


def test_the_reports_own_shape():
    """Python 3.7, the standard executor, one giant chunk for each core."""
    case = working("giant_chunks", 2 * ITEMS, readies=2, marked=False, version="3.7")
    answer = check(case)
    parent, *workers = answer["processes"]
    assert (parent["verdict"], parent["summary"]) == ("waiting", "only waiting for its workers")
    assert [(w["verdict"], w["position"]["total"]) for w in workers] == [("working", ITEMS)] * 2
    assert answer["position"]["done"] > max(worker["position"]["done"] for worker in workers)


def test_loops_have_a_position(subtests):
    names = ["for_over_list", "comprehension", "nested_ranges", "wrapped_iterators"]
    names += ["for_over_array", "under_tqdm", "in_a_thread"]
    side_by_side(check, [*map(working, names), working("pool_chunks", readies=2)], subtests)


@linux_only
def test_progress_shows_without_a_loop(subtests):
    cases = [
        working("reads_a_file", ITEMS * 100),
        working("pool_small_tasks", 50_000, readies=2, says="task "),
        working("pool_chunks_as_they_come", ITEMS // 10, readies=2, says="task "),
        working("executor_small_tasks", None, marked=False, says="tasks to go; "),
        working("thread_pool", None, marked=False, says="tasks to go; "),
        working("recycled_workers", None, marked=False, says="task "),
        working("executor_is_left", None, marked=False, says="tasks to go; "),
        working("thread_pool_chunks", 1000, marked=False),
        working("joins_a_queue", None, marked=False),
        working("one_child_after_another", None, marked=False),
        working("children_with_a_timeout", None, marked=False),
    ]
    side_by_side(check, cases, subtests)


@linux_only
def test_progress_is_that_of_whoever_the_main_thread_waits_for(subtests):
    names = [
        "retries_now_and_then",
        "polls_a_thread",
        "threads_outlive_the_script",
    ]
    cases = [
        *map(working, names),
        working("behind_a_lock", None, says=" left in the loop at stock_working.py:"),
        working("counted_while"),
        working("counts_in_a_method", marked=False),
        working("drains_a_list", None, says="items to go; "),
        working("fed_by_a_thread", None, says="items keep passing"),
        working("asyncio_tasks", None, marked=False),
    ]
    side_by_side(check, cases, subtests)


@linux_only
def test_work_under_a_rate_limit_is_no_poll(subtests):
    names = ["rows", "in_a_retry_helper", "drain_of_a_queue"]
    cases = [working(f"paced_{name}", None, marked=False) for name in names]
    # Nothing that an exit of theirs depends on moves, so they are neither working nor waiting.
    names = ["paced_by_a_library", "paced_after_a_cache_miss", "paced_while_running"]
    names += ["paced_by_an_event", "asyncio_while", "endless_work"]
    cases += [
        Case(f"stock_working.{name}", "unknown", "going round", marked=False) for name in names
    ]
    side_by_side(check, cases, subtests)


def test_cpu_is_not_progress(subtests):
    names = ["endless_loop", "regex_holds_the_gil"]
    side_by_side(check, [Case(f"stock_busy.{name}", "busy") for name in names], subtests)


def test_threads_that_hand_locks_over_are_busy():
    if sys.platform == "win32":
        from unstuck._os.windows.api import under_wine

        if under_wine():
            pytest.skip("Wine hands locks over in its server, so the process shows no CPU time")
    check(Case("stock_busy.threads_hand_locks_over", "busy"))


@linux_only
def test_waits_are_named(subtests):
    cases = [
        waiting("sleeps", "in a sleep"),
        waiting("silent_server", "to read from a socket connected to 127.0.0.1:"),
        waiting("no_client", "for a connection or message on 127.0.0.1:"),
        waiting("child_sleeps", "in a sleep"),
        waiting("reads_stdin", "to read from a pipe"),
        waiting("prompts", "for input from the terminal"),
        waiting("opens_a_fifo", "on the file input.fifo"),
        waiting("file_is_locked", ".lock"),
        waiting("workers_sleep", "2 Pool workers are waiting in a sleep", readies=2),
        # These look like deadlocks, but could go on.
        waiting("lock_with_timeout", "on a lock"),
        waiting("lock_with_alarm", "on a lock"),
        waiting("stuck_beside_a_heartbeat", "on a lock"),
        waiting("shared_lock", "on a lock shared between processes"),
        waiting("beside_a_parked_child", "in a sleep"),
        waiting("idle_pool", "in a sleep"),
        waiting("pool_waits_for_its_input", "for a pool's result"),
    ]
    side_by_side(check, cases, subtests)


@linux_only
def test_dead_ends_are_named(subtests):
    cases = [
        deadlocked("lock_taken_twice"),
        deadlocked("locks_in_opposite_order"),
        deadlocked("pool_worker_killed", "lost task"),
        deadlocked("sends_to_a_dead_child", "child died", "SIGKILL"),
        deadlocked("output_never_read", "unread pipe"),
        deadlocked("joins_before_reading", "unread pipe"),
        Case("stock_stuck.pool_respawns", "busy", dead_end="respawning", readies=3),
    ]
    if sys.version_info < (3, 13):  # in later releases of 3.13, stock raises
        cases.append(deadlocked("child_dies_importing", "child died starting", "exit code 1"))
    side_by_side(check, cases, subtests)


@linux_only
@pytest.mark.parametrize(
    "program", ["thread_pool_runs_tools", "pool_beside_a_thread_that_runs_tools"]
)
def test_a_tool_that_ends_is_no_worker_that_died(program):
    with running(f"stock_working.{program}") as target:
        watch = Watch(target.pid)

        def has_seen_them_end():
            report = watch.look(2, hops=0)
            assert report.dead_end is None and not may_be_respawning(report.job)
            return sum(exit.time >= report.job.since for exit in report.job.snapshot.exits) >= 2

        wait_until(has_seen_them_end)


@linux_only
def test_a_look_that_saw_one_worker_die_waits_for_the_next(monkeypatch):
    read, judge, deaths = Collector.read, Watch._judge, []

    def read_and_kill(self, pids):
        """One worker dies in each of the first two rounds of the look."""
        is_alive = read(self, pids)
        if len(deaths) <= len(rounds) < 2:
            deaths.extend(target.process.children())
            deaths[-1].kill()
            assert target.process.stdout.readline() == b"ready\n"
        return is_alive

    def count_rounds(self, *arguments, **options):
        rounds.append(judge(self, *arguments, **options))
        return rounds[-1]

    rounds = []
    monkeypatch.setattr(Collector, "read", read_and_kill)
    monkeypatch.setattr(Watch, "_judge", count_rounds)
    with running("stock_stuck.pool_loads_for_ever") as target:
        target.settle()
        report = Watch(target.pid).look(2)
    assert rounds[0].dead_end is None and len(rounds[0].job.snapshot.exits) == 1
    assert report.dead_end.kind == "respawning"
    assert [exit.pid for exit in report.dead_end.exits] == [worker.pid for worker in deaths]


@linux_only
@needs_torch
def test_torchs_own_loader(subtests):
    cases = [
        working("torch_loader", ITEMS // 4, readies=2),
        working("torch_loader_alone", ITEMS // 4),
        deadlocked("loader_inherits_a_lock", "inherited lock", readies=2),
    ]
    libraries = Path(importlib.util.find_spec("torch").origin).with_name("lib")
    if any(libraries.glob("libgomp*")):  # with LLVM's OpenMP, stock hangs only at times
        cases.append(deadlocked("loader_inherits_openmp", "inherited OpenMP", readies=2))
    side_by_side(check, cases, subtests)


@linux_only
def test_other_pythons(subtests):
    cases = [working("pool_chunks", readies=2, version=version) for version in VERSIONS]
    cases += [deadlocked("pool_worker_killed", "lost task", version=v) for v in ("3.7", "3.13")]
    side_by_side(check, cases, subtests)


@pytest.mark.skipif(sys.platform == "linux", reason="Linux names waits exactly; tested above")
def test_waits_are_read_from_the_line_elsewhere(subtests):
    cases = [
        waiting("sleeps", "in a sleep"),
        waiting("silent_server", "on a socket"),
        Case("stock_stuck.lock_taken_twice", "waiting", "on a lock"),
        Case("stock_stuck.pool_worker_killed", "waiting", dead_end="lost task"),
        Case("stock_stuck.child_dies_importing", "waiting", dead_end="child died starting"),
    ]
    side_by_side(check, cases, subtests)


@linux_only
def test_one_stopped_worker_starves_the_job_and_stays_stopped():
    with running("stock_stuck.one_worker_stopped", readies=2) as target:
        stopped = wait_until(
            lambda: [p for p in target.family() if p.status() == psutil.STATUS_STOPPED]
        )
        answer = why(target.pid)
        assert stopped[0].status() == psutil.STATUS_STOPPED
    assert answer["verdict"] == "starved"
    assert f"kill -CONT {stopped[0].pid}" in answer["help"][0]
    assert sorted(p["verdict"] for p in answer["processes"]) == ["starved", "waiting", "working"]


@linux_only
def test_eight_processes_on_one_core_are_starved():
    with running("stock_busy.crowd", readies=8) as target:
        cores = {os.sched_getaffinity(process.pid).pop() for process in target.family()}
        assert len(cores) == 1
        answer = why(target.pid)
    assert answer["verdict"] == "starved"
    assert [process["starved_by"] for process in answer["processes"]] == ["crowded"] * 8
