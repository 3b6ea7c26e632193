"""Real jobs under `unstuck run`: what their logs get, how they end, and what they cannot notice."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
import support
from watched_jobs import PARENT, SOCKET, all_of, started, waits

from unstuck._diagnose.collect import process_tree
from unstuck._ipc import notes
from unstuck._watchdog import relay


def a_stall_is_told_and_so_is_its_end(folder):
    # It advances until the watchdog has seen that, since the end of a job may pass without a word.
    source = SOCKET.replace("range(5)", "range(10**6)")
    source += "    if 'job_resumed' in open('events').read(): break\n"
    with started(folder, source, "--notice-after=1") as job:
        event = job.told()
        assert (event["job"], event["verdict"]) == ("watchdog", "waiting")
        assert "job.py:6" in event["message"] and event["seconds"] >= 1
        assert job.finish() == 0
        assert re.search(r"\|\n+unstuck: \d\d:\d\d:\d\d stuck for \d", job.stderr)
        assert "goes on again" in job.stderr.splitlines()[-1]


def a_stuck_job_is_ended_with_124(folder):
    source = """\
        import os, signal, subprocess, sys, threading
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        code = "import threading; threading.Event().wait()"
        child = subprocess.Popen([sys.executable, "-c", code], start_new_session=True)
        open("child", "w").write(str(child.pid))
        print(os.getpid(), 0, flush=True)
        child.wait()
    """
    with started(folder, source, "--exit-if-stuck=1", "--quiet") as job:
        assert job.finish() == 124
        assert "exit code 124" in job.told("job_exit")["message"] and job.stderr == ""
        for pid in (job.pid, int((folder / "child").read_text())):
            support.wait_until(lambda pid=pid: not support.is_running(pid))


def a_job_that_computes_is_not_ended(folder):
    source = waits(before="import re; re.match(r'(a+)+$', 'a' * 99 + '!')")
    with started(folder, source, "--exit-if-stuck=1", "--notice-after=1") as job:
        assert "stuck" not in job.told()["message"]
        assert job.process.poll() is None and not job.events("job_exit")


def test_notices(tmp_path, subtests):
    cases = [a_stall_is_told_and_so_is_its_end, a_stuck_job_is_ended_with_124]
    all_of([*cases, a_job_that_computes_is_not_ended], tmp_path, subtests)


def a_stall_is_told_under_a_shell(folder):
    program = ["sh", "-c", f"'{sys.executable}' job.py; exit 3"]
    with started(folder, waits(), "--notice-after=1", program=program) as job:
        assert "job.py:4" in job.told()["message"]
        assert job.finish() == 3


def only_the_inner_of_two_watchdogs_tells(folder):
    program = ["sh", "-c", f"'{sys.executable}' -m unstuck run job.py; exit"]
    with started(folder, SOCKET, "--notice-after=1", program=program) as job:
        job.told(times=2)
        assert {event["pid"] for event in job.events("job_stall")} == {job.pid}


def a_full_stderr_does_not_hold_the_watchdog(folder):
    source = waits(before="sys.stderr.write('x' * 10**7)")
    with started(folder, source, "--exit-if-stuck=1", stderr=subprocess.PIPE) as job:
        assert job.process.wait(support.PATIENCE) == 124
        assert "job.py:3" in job.told("job_exit")["message"]


def why_asks_the_watchdog_if_it_may_not_read(folder):
    if subprocess.run(["unshare", "-mn", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    source = waits(before="def f(secret): sys.stdin.read()", after="").replace(
        "\nsys.stdin.read()", "\nf('s3cret')"
    )
    with started(folder, source, prefix=["unshare", "-n"]) as job:
        # In the asker's own mount namespace the job's memory cannot be opened, as under Yama.
        hide = f'mount --bind blind /proc/{job.pid}/mem && exec "$@"'
        os.mknod(folder / "blind", 0o140600)
        why = ["unshare", "-m", "sh", "-c", hide, "-", sys.executable, "-m", "unstuck", "why"]
        job.watchdog_is_ready()
        words = [*why, str(job.pid), "--json", "--locals", "--seconds=2", "--watch"]
        with subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE) as asker:
            for _ in range(2):
                (process,) = json.loads(asker.stdout.readline())["processes"]
                assert process["where"]["line"] == 3 and "s3cret" in process["locals"]["secret"]
            (child,) = [c for c in psutil.Process(job.watchdog).children() if "why" in c.cmdline()]
            asker.kill()
        support.wait_until(lambda: not child.is_running())


def a_dead_thread_is_noted_whatever_the_hook(folder):
    before = (
        "import threading; threading.excepthook = lambda a: print('theirs', file=sys.stderr);"
        " threading.Thread(target=lambda: {}[2], name='prefetch').start()"
    )
    with started(folder, waits(before)) as job:
        (dead,) = support.wait_until(lambda: notes.read(job.pid).get("dead threads"))
        assert (dead["name"], dead["error"], dead["line"]) == ("prefetch", "KeyError", 3)
        assert job.finish() == 0 and job.stderr == "theirs\n"


@support.linux_only
def test_notices_on_linux(tmp_path, subtests):
    cases = [
        a_stall_is_told_under_a_shell,
        only_the_inner_of_two_watchdogs_tells,
        a_full_stderr_does_not_hold_the_watchdog,
        why_asks_the_watchdog_if_it_may_not_read,
        a_dead_thread_is_noted_whatever_the_hook,
    ]
    all_of(cases, tmp_path, subtests)


NOTICES_NOTHING = """
import os, signal, sys, threading
try:
    os.wait()
except ChildProcessError:
    print("no child")
print(sorted(os.listdir("/proc/self/fd")), os.listdir("/proc/self/task") == [str(os.getpid())])
print([line for line in open("/proc/self/status") if line.startswith(("SigBlk", "SigIgn"))])
print(os.getpgrp() == os.getsid(0), signal.sigpending(), flush=True)
thread = threading.Thread(target=lambda: {}[2])
thread.start()
thread.join()
os.kill(os.getpid(), signal.SIGUSR1)
"""
SUBREAPER = "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); "
SUBREAPER += "os.execv(sys.argv[1], sys.argv[1:])"


@support.linux_only
def test_the_job_cannot_tell(tmp_path):
    def outcome(*words, prefix=()):
        command = [*prefix, sys.executable, *words, "-c", NOTICES_NOTHING]
        done = subprocess.run(command, capture_output=True, start_new_session=True, timeout=999)
        return done.returncode, done.stdout, done.stderr

    stock, run = outcome(), ["-m", "unstuck", "run"]
    assert stock[0] == -signal.SIGUSR1 and b"no child" in stock[1] and b"KeyError" in stock[2]
    assert outcome(*run) == outcome(*run, PARENT) == stock
    assert outcome(*run, prefix=[sys.executable, "-c", SUBREAPER]) == stock


COUNTS_SIGNALS = """\
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN, signal.SIGRTMAX])
print(os.getpid(), 0, flush=True)
count = 0
while signal.sigwait([signal.SIGRTMIN, signal.SIGRTMAX]) == signal.SIGRTMIN:
    count += 1
    print(flush=True)
sys.exit(count)
"""


def a_parent_passes_on_each_signal_once(folder):
    """Real-time signals queue, so one that came twice would be counted."""
    with started(folder, COUNTS_SIGNALS, PARENT) as job:
        assert job.pid != job.process.pid
        support.wait_until(lambda: "cat" in [child.name() for child in job.process.children()])
        for send in (os.kill, os.killpg):
            send(job.process.pid, signal.SIGRTMIN)
            job.process.stdout.readline()
        os.kill(job.process.pid, signal.SIGRTMAX)
        assert job.finish() == 2


def a_killed_parent_takes_the_job_along(folder):
    with started(folder, waits(), PARENT) as job:
        family = job.process.children()
        job.process.kill()
        support.wait_until(lambda: not any(support.is_running(child.pid) for child in family))


def the_job_outlives_its_watchdog(folder):
    for flags in ([], [PARENT]):
        with started(folder, waits(after="sys.exit(7)"), *flags) as job:
            job.watchdog_is_ready()
            os.kill(job.watchdog, signal.SIGKILL)
            support.wait_until(lambda job=job: not support.is_running(job.watchdog))
            assert (job.finish(), job.stderr) == (7, "")


def a_stopped_watchdog_does_not_hold_the_output(folder):
    with started(folder, waits(), PARENT, stderr=subprocess.PIPE) as job:
        job.watchdog_is_ready()
        os.kill(job.watchdog, signal.SIGSTOP)
        assert job.finish() == 0


def a_parent_is_small_and_why_sees_past_it(folder):
    with started(folder, waits(), PARENT) as job:
        job.watchdog_is_ready()
        support.wait_until(lambda: "cat" in [child.name() for child in job.process.children()])
        assert job.process.memory_info().rss < 0.8 * psutil.Process(job.watchdog).memory_info().rss
        assert relay.past_parent(job.process.pid) == job.pid
        listed = filter(process_tree.is_program, (job.process.pid, job.watchdog, job.pid))
        assert list(listed) == [job.pid]


def it_holds_only_stderr_and_ends_with_the_job(folder):
    with started(folder, waits(before="os.close(1)"), PARENT, stderr=subprocess.PIPE) as job:
        assert job.process.stdout.read() == b""
        job.watchdog_is_ready()
        assert job.finish() == 0


def it_can_be_turned_off(folder):
    with started(folder, waits(), "--no-watchdog") as job:
        assert (job.pid, job.watchdog) == (job.process.pid, 0)


def as_pid_1_it_stays_the_parent(folder):
    prefix = ["unshare", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    with started(folder, waits(), prefix=prefix) as job:
        assert job.pid != 1 and job.watchdog
        job.process.children()[0].terminate()
        assert job.process.wait(support.PATIENCE) == 128 + signal.SIGTERM


def a_stopped_job_is_no_stall(folder):
    stop = "import signal; os.kill(os.getpid(), signal.SIGSTOP)"
    with started(folder, waits(before=stop), "--notice-after=0.2", "--exit-if-stuck=0.2") as job:
        job.watchdog_is_ready()
        support.wait_until(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
        time.sleep(1)
        support.wait_until(lambda: not psutil.Process(job.watchdog).children())
        assert job.stderr == "" and job.process.poll() is None


@support.linux_only
def test_manners(tmp_path, subtests):
    cases = [
        a_parent_passes_on_each_signal_once,
        a_killed_parent_takes_the_job_along,
        the_job_outlives_its_watchdog,
        it_holds_only_stderr_and_ends_with_the_job,
        a_stopped_watchdog_does_not_hold_the_output,
        a_parent_is_small_and_why_sees_past_it,
        it_can_be_turned_off,
        as_pid_1_it_stays_the_parent,
        a_stopped_job_is_no_stall,
    ]
    all_of(cases, tmp_path, subtests)


def test_exit_if_stuck_needs_the_watchdog():
    words = ["-m", "unstuck", "run", "--no-watchdog", PARENT, "-c", "pass"]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode == 2 and "needs the watchdog" in done.stderr


@support.linux_only
def test_under_yama_each_fork_names_the_watchdog(tmp_path):
    """The kernel here may have no Yama, so this checks only the call."""
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    pretend = 'mount -t tmpfs - /proc/sys/kernel && mkdir /proc/sys/kernel/yama && exec "$@"'
    before = (
        "sys.addaudithook(lambda e, a: e == 'ctypes.call_function' and print(*a[1], flush=True));"
        " os.fork() or os._exit(0)"
    )
    with started(
        tmp_path, waits(before), prefix=["unshare", "-m", "sh", "-c", pretend, "-"]
    ) as job:
        call = list(map(int, job.process.stdout.readline().split()))
        assert call == [int.from_bytes(b"Yama", "big"), job.watchdog, 0, 0, 0]
