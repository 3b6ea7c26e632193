"""Plain `unstuck run` explains each program in examples/reports, and what it advises cures it."""

import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import support

REPORTS = Path(__file__).parents[2] / "examples" / "reports"


def run(name, *arguments, flags=None, code=0):
    """`flags` is None for stock."""
    program = REPORTS / f"{name}.py"
    assert not re.search(r"(?m)^\s*(import|from) unstuck", program.read_text())
    launcher = [] if flags is None else ["-m", "unstuck", "run", *flags]
    process = subprocess.Popen(
        [sys.executable, *launcher, program, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    done = support.finish(process)
    assert done.returncode == code, done.stderr
    return done


def result(done):
    return re.search(r"(?m)^result (\w+)", done.stdout)[1]


def first_notice(name, *arguments, flags=(), about=""):
    """What is printed up to the first advice after that pattern. The job would not end soon."""
    command = [sys.executable, "-m", "unstuck", "run", *flags, REPORTS / f"{name}.py", *arguments]
    lines = []
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as job:
        timer = threading.Timer(support.PATIENCE, os.killpg, (job.pid, signal.SIGKILL))
        timer.start()
        for line in job.stderr:
            lines.append(line)
            if line.startswith("  help: ") and re.search(about, "".join(lines)):
                os.killpg(job.pid, signal.SIGKILL)
                break
        timer.cancel()
    return "".join(lines)


def advised_flags(text):
    return re.search(r"help: `unstuck run (--.*?)`", text)[1].split()


def test_first_batch_waits_for_starts_which_the_engine_shares():
    watched = run("first_batch", "--epochs", "2", flags=["--stats"])
    assert "the wait: start-up" in watched.stderr
    ours = run("first_batch", "--epochs", "2", flags=[*advised_flags(watched.stderr), "--verbose"])
    assert "taken over: torch.utils.data.dataloader.DataLoader" in ours.stderr
    assert result(ours) == result(watched)


@support.linux_only
def test_first_batch_names_the_lock_that_was_held_at_the_fork():
    told = first_notice("first_batch", "--lock", flags=["--notice-after", "5"], about="deadlocked")
    for part in ("deadlocked", "with vocabulary_lock:", "spawn"):
        assert part in told
    assert result(run("first_batch", "--epochs", "1", "--lock", "spawn", flags=[]))


def test_broken_pipe_gives_the_batches_of_four_workers_with_room_for_two():
    told = first_notice("broken_pipe")
    assert re.search(r"unstuck: worker 2 .* could not start: .*paging file is too small", told)
    ours = run("broken_pipe", flags=advised_flags(told))
    assert ours.stderr.count("running 4 workers on 2 processes") == 1
    assert result(ours) == result(run("broken_pipe", "--room", "4"))


def test_wait_or_hung_tells_its_position():
    # Sending and unpickling a worker's texts may each outlast the limit, and get a notice first.
    flags, position = ["--notice-after", "2"], r"working.* [\d,]+ of [\d,]+.* left"
    told = first_notice("wait_or_hung", "--texts", "4000000", flags=flags, about=position)
    assert re.search(position, told) and "let it run" in told.splitlines()[-1], told


def test_wait_or_hung_obeys_the_cap():
    size = ["--texts", "100000"]
    ours = run("wait_or_hung", *size, flags=["--max-workers", "1"])
    assert "processes 1\n" in ours.stdout
    assert result(ours) == result(run("wait_or_hung", *size))
