"""`unstuck why` as a user meets it: its screen, its refusals, and what it leaves alone."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys

import psutil
import pytest
from why_targets import (
    PROGRAMS,
    linux_only,
    needs_ptrace,
    running,
    side_by_side,
    unstuck,
    wait_until,
    why,
    without_ptrace_rights,
)

from unstuck._os import cgroups

SECRET = "hunter2-42"


@needs_ptrace
def test_the_screen_even_with_an_odd_path_and_a_console_that_is_not_utf8(tmp_path):
    script = tmp_path / "my données" / "训练.py"
    script.parent.mkdir()
    shutil.copy(PROGRAMS / "stock_working.py", script)
    with running("copy.pool_chunks", readies=2, script=script) as target:
        result = unstuck("why", target.pid, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    lines = result.stdout.splitlines()
    assert (result.returncode, result.stderr) == (0, "")
    assert lines[0].startswith("working: item ") and " of 1,000,000; " in lines[0]
    assert sum(line.startswith("2 Pool workers (") for line in lines) == 1
    assert result.stdout.count("in step:  time.sleep(0.005)") == 1
    assert r"at \u8bad\u7ec3.py:" in result.stdout
    assert "only waiting for its workers" in result.stdout
    assert len(lines) < 24 and "\x1b" not in result.stdout


@linux_only
@needs_ptrace
def test_values_are_printed_only_when_asked_for(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import sys, time\n"
        "def main(token):\n"
        "    print('ready', flush=True); time.sleep(3600)\n"
        "main(sys.argv[1])\n"
    )
    with running(f"job.{SECRET}", script=script) as target, contextlib.ExitStack() as stack:
        command = [sys.executable, "-m", "unstuck", "why"]
        pid = str(target.pid)
        runs = [
            stack.enter_context(subprocess.Popen([*command, *more], stdout=subprocess.PIPE))
            for more in ([pid], [pid, "--json"], [], [pid, "--locals"])
        ]
        *unasked, asked = (run.communicate()[0].decode() for run in runs)
    assert f'token = "{SECRET}"' in asked
    assert all("job.py" in output and SECRET not in output for output in unasked)


@linux_only
@pytest.mark.parametrize("title", [f"sync db://a:{SECRET}@b", SECRET, f"python db://{SECRET}"])
def test_a_title_is_never_printed(title):
    with subprocess.Popen([title, "3600"], executable=shutil.which("sleep")) as titled:
        line = one_line_of_refusal(unstuck("why", titled.pid))
        titled.kill()
    assert "(sleep)" in line and SECRET not in line


def test_without_a_pid_it_lists_programs_but_not_their_workers():
    with running("stock_waiting.workers_sleep", readies=2) as target:
        family = {process.pid for process in target.family()}
        listed = json.loads(unstuck("why", "--json").stdout)["candidates"]
    (ours,) = (candidate for candidate in listed if candidate["pid"] in family)
    assert (ours["pid"], ours["descendants"]) == (target.pid, len(family) - 1)
    assert ours["command"].endswith(" stock_waiting.py")


@linux_only
@needs_ptrace
def test_a_job_is_found_by_its_scripts_name_and_several_are_listed(tmp_path):
    name = f"job_{os.getpid()}.py"
    first, second = (tmp_path / folder / name for folder in "ab")
    for script, program in ((first, "stock_working.py"), (second, "stock_waiting.py")):
        script.parent.mkdir()
        shutil.copy(PROGRAMS / program, script)
    assert f"no Python program named {name}" in one_line_of_refusal(unstuck("why", name))
    with (
        running("a.nested_ranges", script=first) as working,
        running("b.sleeps", script=second) as sleeping,
    ):
        assert why(first)["pid"] == working.pid
        table = unstuck("why", name.removesuffix(".py")).stdout.splitlines()
    rows = {int(row.split()[0]): row for row in table[1:-2]}
    assert rows.keys() == {working.pid, sleeping.pid}
    assert re.search(rf" working +[\d.]+ to [\d.]+ (h|days) +python\S* {name}", rows[working.pid])
    assert re.search(r" waiting +- ", rows[sleeping.pid])


def one_line_of_refusal(result: subprocess.CompletedProcess) -> str:
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("pid", [2**22 + 4, 10**30])
def test_a_process_that_is_gone(pid):
    assert f"no running process {pid}" in one_line_of_refusal(unstuck("why", pid))


@linux_only
def test_a_process_that_has_ended_but_is_not_reaped():
    with psutil.Popen([sys.executable, "-c", ""]) as child:
        wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)
        assert "no running process" in one_line_of_refusal(unstuck("why", child.pid))


@pytest.mark.skipif(sys.platform == "win32", reason="needs sh")
def test_a_shell_is_not_python_but_its_child_is_named():
    command = ["sh", "-c", '"$0" -c "import os; print(os.getpid(), flush=True); input()"; true']
    pipe = subprocess.PIPE
    with subprocess.Popen([*command, sys.executable], stdin=pipe, stdout=pipe) as shell:
        child = int(shell.stdout.readline())
        line = one_line_of_refusal(unstuck("why", shell.pid))
        shell.communicate(b"\n")
    assert "is not Python" in line and line.endswith(f"unstuck why {child}")


@linux_only
def test_another_users_process():
    if os.getuid() != 0:
        pytest.skip("only root can become another user")
    as_nobody = (
        "import gettext, locale, os, pwd, sys, unstuck._cli.diagnose, unstuck._cli.run;"
        "from unstuck._cli.main import main;"
        "os.setuid(65534); sys.exit(main(['why', str(os.getppid())]))"
    )
    result = subprocess.run([sys.executable, "-c", as_nobody], capture_output=True, text=True)
    line = one_line_of_refusal(result)
    assert "belongs to another user" in line
    assert line.endswith(f"sudo {sys.executable} -m unstuck why {os.getpid()}")


@pytest.mark.parametrize("seconds", ["1", "nan", "inf", "soon"])
def test_too_short_a_look_is_refused(seconds, capsys):
    from unstuck._cli.main import main

    with pytest.raises(SystemExit, match="2"):
        main(["why", "1", "--seconds", seconds])
    assert "from 2 to 3600" in capsys.readouterr().err


@linux_only
@needs_ptrace
@pytest.mark.parametrize("step", ["watch.judge", "collect.loops.Loops.read", "collect.ranks.read"])
def test_a_rule_that_fails_leaves_the_stacks_and_how_to_report_it(monkeypatch, capfd, step):
    from unstuck._cli.main import main

    monkeypatch.setattr(f"unstuck._diagnose.{step}", lambda *given: {}[SECRET])
    with running("stock_hangs.lock_entered_twice") as target:
        assert main(["why", str(target.pid), "--seconds", "2"]) == 0
    text = capfd.readouterr().out
    assert text.startswith("unknown: a rule of unstuck's has failed (KeyError)")
    assert "in lock_entered_twice" in text and "please report" in text and SECRET not in text


@linux_only
def test_refused_ptrace_gives_what_proc_shows_and_the_sudo_command():
    prefix = without_ptrace_rights()
    with running("stock_waiting.undumpable") as target:
        target.settle()
        peek = [*prefix, shutil.which("cat"), f"/proc/{target.pid}/syscall"]
        assert subprocess.run(peek, capture_output=True).returncode != 0
        answer = why(target.pid, prefix=prefix)
    (process,) = answer["processes"]
    assert (answer["verdict"], process["unreadable"]) == ("unknown", "refused")
    assert (process["cpu_cores"], process["where"]) == (0, None)
    assert answer["help"][-1].endswith(f"sudo {sys.executable} -m unstuck why {target.pid}")


@linux_only
@needs_ptrace
def test_the_target_never_wakes_even_if_why_is_killed():
    with running("stock_waiting.in_native_poll") as target:
        target.settle()
        switches = target.process.num_ctx_switches()
        command = [sys.executable, "-m", "unstuck", "why", str(target.pid), "--watch", "--json"]
        with subprocess.Popen([*command, "--seconds", "2"], stdout=subprocess.PIPE) as watcher:
            answer = json.loads(watcher.stdout.readline())
            watcher.kill()
        assert target.is_marked(answer["processes"][0]["where"])
        assert target.process.status() == psutil.STATUS_SLEEPING
        assert target.process.num_ctx_switches() == switches


@needs_ptrace
def test_watch_follows_the_job_until_it_ends():
    with running("stock_working.for_over_list") as target:
        command = [sys.executable, "-m", "unstuck", "why", str(target.pid), "--watch", "--json"]
        pipe = subprocess.PIPE
        with subprocess.Popen([*command, "--seconds", "2"], stdout=pipe, stderr=pipe) as watcher:
            first, second = (json.loads(watcher.stdout.readline())["position"] for _ in range(2))
            target.process.kill()
            _, complaint = watcher.communicate()
    assert first["done"] < second["done"]
    assert (watcher.returncode, b"ended" in complaint) == (0, True)


@pytest.fixture
def quota_group():
    """A new cgroup below our own, with 5% of a core."""
    groups = cgroups.folders("cpu")
    if not groups or not os.access(groups[0] / "cpu.cfs_quota_us", os.W_OK):
        pytest.skip("needs the right to make a cgroup v1 with a CPU quota")
    group = groups[0] / f"unstuck-test-{os.getpid()}"
    group.mkdir()
    try:
        (group / "cpu.cfs_period_us").write_text("50000")
        (group / "cpu.cfs_quota_us").write_text("2500")
        yield group
    finally:
        group.rmdir()


def test_a_quota_that_throttles(quota_group):
    with running("stock_busy.regex_holds_the_gil") as target:
        (quota_group / "cgroup.procs").write_text(str(target.pid))
        wait_until(lambda: cgroups.counters(quota_group / "cpu.stat")["nr_throttled"])
        answer = why(target.pid)
    assert answer["verdict"] == "starved"
    # On a machine so crowded that it cannot even use its quota, that is the cause.
    assert "a quota of 0.05 cores" in answer["summary"] or (
        answer["processes"][0]["cpu_cores"] < 0.04 and "runnable" in answer["summary"]
    )


@needs_ptrace
def test_jobs_on_our_engine_add_their_own_counts_and_rates(subtests):
    workers = {"many_items": 2, "one_giant_task": 1}

    def check(program):
        with running(f"on_our_engine.{program}", readies=workers[program]) as target:
            target.let_run(0.2)
            answer = why(target.pid)
        owner, *others = (p for p in answer["processes"] if p["role"] != "helper")
        assert (answer["verdict"], answer["position"]["total"]) == ("working", 1_000_000)
        assert target.is_marked(owner["where"])
        assert {process["role"] for process in others} == {"worker"}
        rate = sum(process["status"]["items_per_second"] for process in others)
        assert (rate > 0) == (program == "many_items")

    side_by_side(check, workers, subtests)
