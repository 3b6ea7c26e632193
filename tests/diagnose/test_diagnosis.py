"""A watch on one real process, used as the engine uses it."""

import json
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest
from why_targets import (
    linux_only,
    needs_ptrace,
    running,
    side_by_side,
    wait_until,
    without_ptrace_rights,
)

from unstuck._diagnose.judge import report
from unstuck._diagnose.watch import Watch as JobWatch
from unstuck._diagnose.worker_watch import WorkerWatch as Watch

PARKED = """
import ctypes, faulthandler, os, signal, subprocess, threading
from unstuck._os.stacks import STACK_SIGNAL
faulthandler.enable()
faulthandler.register(STACK_SIGNAL)
for name in "SIGINT", "SIGTERM", "SIGCHLD", "SIGWINCH":
    signal.signal(getattr(signal, name), print)
{}
lock = threading.Lock()
lock.acquire()
print("ready", flush=True)
lock.acquire()
"""
SETUPS = {
    "pass": True,
    "signal.signal(signal.SIGUSR1, print); signal.signal(signal.SIGHUP, print)": True,
    "signal.signal(signal.SIGALRM, print); signal.alarm(3600)": False,
    "subprocess.Popen(['sleep', '3600'])": False,  # its end would run the SIGCHLD handler
    "ctypes.CDLL('librt.so.1').timer_create(0, None, ctypes.byref(ctypes.c_void_p()))": False,
    "threading.Timer(3600, print).start()": False,
}


@linux_only
def test_a_deadlock_is_proven_unless_something_could_wake_it(tmp_path, subtests):
    parsing = threading.Lock()  # Python 3.11 cannot parse in several threads at once.

    def check(setup):
        script = tmp_path / f"parked{list(SETUPS).index(setup)}.py"
        script.write_text(PARKED.format(setup))
        with running("parked.main", script=script) as target:
            target.settle()
            watch = Watch(target.pid)
            assert not watch.is_deadlocked()
            for _ in range(5):
                time.sleep(0.5)
                is_deadlocked = watch.is_deadlocked()
            assert is_deadlocked is SETUPS[setup]
            with parsing:
                finding = watch.finding()
        assert finding.verdict == ("deadlocked" if SETUPS[setup] else "waiting")
        assert finding.places[0] == f"at {script.name}:12 in <module>:  lock.acquire()"

    side_by_side(check, SETUPS, subtests)


@needs_ptrace
def test_a_long_task_gets_a_position_and_the_users_random_stream_is_left_alone():
    state = random.getstate()
    with running("stock_working.comprehension") as target:
        watch = Watch(target.pid)
        # On a crowded machine one call has too little time for enough readings; they add up.
        first = wait_until(lambda: watch.finding().facts["position"])

        def has_moved_on():  # The target may be paused for the whole of one call.
            position = (finding := watch.finding()).facts["position"]
            return position and position["done"] != first["done"] and finding

        finding = wait_until(has_moved_on)
    assert first["done"] < finding.facts["position"]["done"] < first["total"] == 1_000_000
    assert finding.headline.startswith("is working: item ")
    assert target.is_marked(json.loads(json.dumps(finding.facts))["where"])
    assert random.getstate() == state


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs SIGSTOP")
def test_a_stopped_process_is_starved_and_is_not_signalled():
    asked = []
    with running("stock_stuck.lock_taken_twice") as target:
        target.process.suspend()
        wait_until(lambda: target.process.status() == psutil.STATUS_STOPPED)
        finding = Watch(target.pid, lambda: asked.append(True) or "").finding()
    assert (finding.verdict, asked) == ("starved", [])
    assert "stopped" in finding.headline and "SIGCONT" in finding.helps[-1]


def test_a_process_that_is_gone_raises_nothing():
    with running("stock_waiting.sleeps") as target:
        watch = Watch(target.pid)
        watch.is_deadlocked()
    for late in (watch, Watch(target.pid)):
        assert not late.is_deadlocked()
        assert (late.finding().verdict, late.finding().headline) == ("unknown", "is gone")


@linux_only
@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("re.match('(a+)+$', 'a' * 80 + 'b')", "asked task"),
        ("libc.poll(None, 0, -1)", "None"),  # a signal would end it with EINTR
    ],
    ids=["computing", "in native I/O"],
)
def test_where_ptrace_is_refused_the_signal_is_sent_only_if_harmless(tmp_path, task, expected):
    script = tmp_path / "sealed.py"
    script.write_text(
        textwrap.dedent(f"""
        import ctypes, faulthandler, re
        from unstuck._os.stacks import STACK_SIGNAL
        faulthandler.register(STACK_SIGNAL, open({str(tmp_path / "stack")!r}, "w"))
        libc = ctypes.CDLL(None)
        libc.prctl(4, 0)  # PR_SET_DUMPABLE
        def task():
            print("ready", flush=True); {task}
        task()
        """)
    )
    watcher = textwrap.dedent("""
        import os, pathlib, sys, time
        from unstuck._os.stacks import STACK_SIGNAL
        from unstuck._diagnose.worker_watch import WorkerWatch as Watch
        pid, file = int(sys.argv[1]), pathlib.Path(sys.argv[2])
        def ask():
            print("asked", end=" ")
            os.kill(pid, STACK_SIGNAL)
            while "<module>" not in file.read_text():
                time.sleep(0.01)
            return file.read_text()
        where = Watch(pid, ask).finding().facts["where"]
        print(where and where["function"])
    """)
    with running("sealed.main", script=script) as target:
        if "poll" in task:
            target.settle()
        command = [sys.executable, "-c", watcher, str(target.pid), os.fspath(tmp_path / "stack")]
        output = subprocess.check_output([*without_ptrace_rights(), *command], text=True)
        assert target.process.poll() is None
    assert output.strip() == expected


@linux_only
def test_a_program_that_is_no_python_does_not_seem_to_stir_when_old_samples_are_dropped():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        watch = JobWatch(process.pid)
        reports = [watch.glance(60) for _ in range(100)]
    first, last = (report.job.root.process.samples[0].time for report in (reports[0], reports[-1]))
    assert first < last
    assert reports[-1].graph.stirred_at() < last


@linux_only
@needs_ptrace
def test_workers_in_the_same_wait_cost_one_search_of_the_job(tmp_path, monkeypatch):
    (script := tmp_path / "idle.py").write_text(
        "import multiprocessing\n"
        "fork = multiprocessing.get_context('fork')\n"
        "begun, empty = fork.Barrier(21), fork.Queue()\n"
        "def take(_):\n"
        "    begun.wait()\n"
        "    return empty.get()\n"
        "results = fork.Pool(20).map_async(take, range(20), 1)\n"
        "begun.wait(); print('ready', flush=True); results.get()\n"
    )
    with running("idle.main", script=script) as target:
        target.settle()  # A worker also sleeps while it queues to leave the barrier.
        snapshot = JobWatch(target.pid).look(2).job.snapshot
    searches, search = [], report.Graph
    monkeypatch.setattr(report, "Graph", lambda *a, **k: searches.append(a) or search(*a, **k))
    assert report.judge(snapshot).verdict == "waiting"
    assert len(snapshot.processes) == 21 and 2 <= len(searches) <= 5


@linux_only
def test_a_child_that_was_never_read_is_told_from_a_tool_by_its_remains(tmp_path):
    script = tmp_path / "leaves.py"
    script.write_text(
        "import os, subprocess, time\n"
        "children = os.fork() or os._exit(1), (tool := subprocess.Popen('false')).pid\n"
        "for pid in children: os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)\n"
        "print(*children, '\\nready', flush=True)\n"
        "time.sleep(3600)\n"
    )
    with running("leaves.main", script=script) as target:
        exits = JobWatch(target.pid).look(0, readings=1).job.snapshot.exits
    fork, tool = map(int, target.output[0].split())
    assert {exit.pid: exit.is_own for exit in exits} == {fork: True, tool: False}
