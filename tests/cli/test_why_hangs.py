"""Real hangs: the first paragraph of `why` gives the cause, the culprit, the line and the fix."""

from __future__ import annotations

import ast
import re
import subprocess
import sys
from dataclasses import dataclass

import psutil
import pytest
from diagnose.recordings import LOOK
from why_targets import (
    PROGRAMS,
    VERSIONS,
    find_python,
    linux_only,
    needs_ptrace,
    running,
    side_by_side,
    unstuck_python,
    wait_until,
    why,
)

from unstuck._diagnose import codec
from unstuck._diagnose.judge.report import judge
from unstuck._diagnose.render import report as render
from unstuck._diagnose.watch import Watch

pytestmark = [linux_only, needs_ptrace]
SOURCE = (PROGRAMS / "stock_hangs.py").read_text()
STATEMENTS = ast.parse(SOURCE).body  # Python 3.11 cannot parse in several threads at once.


@dataclass(frozen=True)
class Hang:
    function: str
    verdict: str
    cause: str
    fix: str | None  # None if nothing would help
    version: str = "{}.{}".format(*sys.version_info)
    readies: int = 1

    def __str__(self):
        return f"{self.function} on {self.version}"

    @property
    def lines(self):
        """Those marked "# here" in its function, and those marked with its name elsewhere."""
        node = next(n for n in STATEMENTS if getattr(n, "name", "") == self.function)
        return [
            number
            for number, line in enumerate(SOURCE.splitlines(), 1)
            if (line.endswith("# here") and node.lineno <= number <= node.end_lineno)
            or ((named := re.search(r"# here: (\w+)$", line)) and named[1] in self.function)
        ]


def look(pid):
    return Watch(pid).look(2)


def look_from_outside(pid):
    """For threads, in several of which at once Python 3.11 cannot parse a source."""
    return judge(codec.loads(unstuck_python("-c", LOOK, pid)))


def check(hang):
    with running(f"stock_hangs.{hang.function}", hang.readies, find_python(hang.version)) as target:
        target.let_run(0.5)
        screen = unstuck_python("-m", "unstuck", "why", target.pid, "--seconds", 2)
        assert target.process.poll() is None
    paragraph = screen.partition("\n\n")[0]
    headline = paragraph.partition("\n")[0]
    assert headline.startswith(f"{hang.verdict}: ") and re.search(hang.cause, headline), screen
    assert re.search(f"help: .*{hang.fix}", paragraph) if hang.fix else "help:" not in paragraph
    for number in hang.lines:
        assert f"stock_hangs.py:{number} " in paragraph, paragraph
    for culprit in (line.split()[1] for line in target.output if line.startswith("culprit")):
        assert re.search(rf"\b{culprit}\b", headline), paragraph
    assert "heartbeat" not in paragraph.replace(hang.function, "")


def test_file_locks(subtests):
    held = "waiting", r"the lock on /\S+/cache\.lock, held by process", r"kill \d+"
    database = "waiting", r"the lock on /\S+/runs\.db, held by process", r"kill \d+"
    cases = [
        Hang("flock_of_a_stranger", *held),
        Hang("polled_record_lock", *held),
        Hang("lock_inherited_from_a_dead_taker", *held),
        Hang("filelock_of_a_stranger", *held),
        Hang("sqlite_writer", *database),
        Hang("sqlite_writer_in_wal_mode", *database),
        Hang("dask_task_waits_for_a_lock", *held),
        Hang("marker_left_behind", "waiting", "no process .* holds", r"rm /\S+/build\.lock"),
    ]
    side_by_side(check, cases, subtests)


def test_sockets_pipes_and_input(subtests):
    cases = [
        Hang("server_waits_for_a_lock", "waiting", r"127\.0\.0\.1:\d+.*cache\.lock", "timeout"),
        Hang(
            "unix_server_never_accepts", "waiting", "service, which was never accepted", "restart"
        ),
        Hang("daemon_keeps_the_pipe", "waiting", r"a pipe.*\(sleep\)", "keeps that pipe open"),
        Hang(
            "unread_pipe_on_a_thread",
            "deadlocked",
            "stdout of .* full pipe.*thread convert",
            "communicate",
        ),
        Hang("log_goes_to_a_full_pipe", "waiting", "thread upload.*full pipe", "must read"),
        Hang("tool_asks_a_question", "waiting", r"\(head\).*standard input", "DEVNULL"),
        Hang("own_server_is_stuck", "waiting", "socket.*thread serve.*queue", "end marker"),
        Hang("manager_never_answers", "waiting", "Manager", "timeout"),
        Hang("shell_polls", "unknown", r"\(sh\) is running `sleep`", None),
        Hang("forgotten_debugger", "waiting", "debugger", "PYTHONBREAKPOINT"),
    ]
    side_by_side(check, cases, subtests)


BETWEEN_THREADS = [
    ("lock_cycle_beside_a_heartbeat", "deadlocked", "second.*backwards.*first", "same order"),
    ("lock_entered_twice", "deadlocked", "held by itself", "RLock"),
    ("import_joins_its_importer", "deadlocked", "import lock of plugin", "into a function"),
    ("pool_waits_for_itself", "deadlocked", "full thread pool", "their own pool"),
    ("producer_is_stuck", "waiting", "queue, likely served by thread prefetch.*pipe", None),
    ("task_is_parked", "waiting", "task write_rows is waiting for an item", "end marker"),
]


def test_threads(subtests):
    cases = [
        *(Hang(*case) for case in BETWEEN_THREADS),
        Hang("lock_taken_without_with", "waiting", "likely held by thread download", "the lock"),
        Hang("thread_keeps_the_gil", "busy", "GIL, held by thread cleaner", "a process"),
        Hang("cycle_of_acquires", "deadlocked", r"thread two.*thread one\\nhelp", "same order"),
        Hang("barrier_lacks_a_thread", "deadlocked", "Barrier that no living", "fewer threads"),
        Hang("task_done_was_skipped", "deadlocked", "items to be done", "task_done"),
        Hang("task_waits_for_a_thread", "waiting", "thread asyncio_0.*sleep", None),
        Hang("semaphore_behind_as_completed", "waiting", "task call is .* Semaphore", "async with"),
        Hang("polls_so_many_times", "waiting", "polling for the file done", "a limit"),
        Hang("producer_is_gone", "waiting", "queue that no living thread", "end marker"),
        Hang("consumer_is_gone", "deadlocked", "room in a full queue", "consumer"),
        Hang("retries_for_ever", "waiting", "ends in `except FileNotFoundError`", "attempts"),
        Hang("polls_beside_a_ticking_child", "unknown", "is polling", "a limit"),
    ]
    side_by_side(check, cases, subtests)


def test_threads_on_other_pythons(subtests):
    # Frames, locks and tasks are laid out in three ways: up to 3.10, up to 3.13, and after.
    versions = [VERSIONS[1], "3.12", VERSIONS[-1]]
    side_by_side(check, [Hang(*c, version=v) for v in versions for c in BETWEEN_THREADS], subtests)


def test_exits_forks_and_workers(subtests):
    finished = "the script has finished, but "
    cases = [
        Hang("exit_held_by_a_thread", "unknown", finished + ".*thread uploader", "daemon=True"),
        Hang("exit_held_by_a_hook", "waiting", finished + "its exit hook flush_m", "unregister"),
        Hang("exit_held_by_a_queue", "waiting", finished + ".*queue.*full", "cancel_join_thread"),
        Hang("import_lock_copied_by_fork", "deadlocked", "import lock of slow_models", "spawn"),
        Hang("fork_loses_an_event_loop", "deadlocked", "fsspec, whose threads fork", "spawn"),
        Hang("fork_loses_a_thread_pool", "deadlocked", "thread that fork did not copy", "spawn"),
        Hang("no_end_marker", "deadlocked", "to read from a pipe", "end marker"),
        Hang("one_of_many_consumers_crashed", "deadlocked", r"^\w+: child \d+ died", "that error"),
        Hang("worker_keeps_a_shared_lock", "waiting", "shared between", "taken that lock before"),
        Hang("one_unfinished_task", "waiting", "Pool worker.*other 3 workers are idle", None),
        Hang("renamed_by_cloudpickle", "waiting", "in a sleep", None),
        Hang("one_holds_the_others_lock", "waiting", "shared .* held by", "the lock", readies=3),
        Hang("still_importing", "waiting", "still importing slow_models", "__main__"),
    ]
    side_by_side(check, cases, subtests)


def test_the_json_has_the_chain_and_the_screen_has_a_line_for_each_hop():
    with running("stock_hangs.server_waits_for_a_lock") as target:
        target.settle()
        report = look(target.pid)
    holder, server = (int(line.split()[1]) for line in target.output[:2])
    data = render.as_data(report, {})
    hops = [(h["pid"], h["kind"], h["in_job"], h["waits_for"]) for h in data["chain"]]
    assert hops == [
        (target.pid, "socket", True, 1),
        (server, "file lock", False, 2),
        (holder, "sleep", False, None),
    ]
    assert [process["pid"] for process in data["processes"]] == [target.pid]
    listed = "\n".join(render.screen(report, {})).split("\n\n")[1].splitlines()
    assert [line[:3] for line in listed] == ["1. ", "2. ", "3. "]


def test_a_job_in_another_network_namespace(tmp_path, subtests):
    python = tmp_path / "python"
    inside = f'ip link set lo up && exec "{sys.executable}" "$@"'
    python.write_text(f"#!/bin/sh\nexec unshare -n sh -c '{inside}' - \"$@\"\n")
    python.chmod(0o755)
    if subprocess.run([python, "-c", ""], capture_output=True).returncode:
        pytest.skip("needs `ip`, and the right to make a network namespace")

    def names_the_peer(program):
        with running(f"stock_hangs.{program}", python=str(python)) as target:
            target.settle()
            assert f"culprit {why(target.pid)['chain'][1]['pid']}" in target.output

    side_by_side(names_the_peer, ["server_waits_for_a_lock", "unix_server_never_accepts"], subtests)


def test_the_odd_one_out_is_the_headline_and_never_cut_off():
    with running("stock_hangs.many_wait_alike", readies=12) as target:
        target.settle()
        screen = render.screen(look(target.pid), {})
    (odd,) = (line.split()[1] for line in target.output if line.startswith("culprit"))
    assert screen[0].startswith(f"waiting: process {odd} is waiting on the file")
    assert sum(line.startswith("11 processes (") for line in screen) == 1


def test_only_a_wait_on_purpose_is_rest(subtests):
    resting = [f"stock_waiting.{name}" for name in ("sleeps", "prompts", "no_client")]
    resting.append("stock_hangs.task_sleeps")
    stuck = ["stock_waiting.reads_stdin", "stock_waiting.workers_sleep"]

    def check_fate(program):
        with running(program) as target:
            target.settle()
            report = look_from_outside(target.pid)
        assert (report.verdict, report.fate) == (
            "waiting",
            "rests" if program in resting else "stuck",
        )

    side_by_side(check_fate, [*resting, *stuck, "stock_hangs.exit_held_by_a_hook"], subtests)


def test_a_stopped_holder_is_to_be_continued():
    with running("stock_hangs.flock_of_a_stranger") as target:
        holder = psutil.Process(int(target.output[0].split()[1]))
        holder.suspend()
        wait_until(lambda: holder.status() == psutil.STATUS_STOPPED)
        target.settle()
        answer = why(target.pid)
    assert "cache.lock" in answer["summary"] and "stopped by a signal" in answer["summary"]
    assert f"kill -CONT {holder.pid}" in answer["help"][-1]
