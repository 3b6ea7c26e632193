"""The programs in examples/reports, which have stock imports only, end well under `unstuck run`."""

import re
import subprocess
import sys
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


def test_first_batch_gives_stocks_weights_in_a_spawned_trainer():
    ours = run("first_batch", "--epochs", "2", flags=["--verbose"])
    assert "taken over: torch.utils.data.dataloader.DataLoader" in ours.stderr
    assert result(ours) == result(run("first_batch", "--epochs", "2"))


@support.linux_only
def test_first_batch_names_the_lock_that_was_held_at_the_fork():
    ours = run("first_batch", "--lock", flags=[], code=1)
    for part in ("Deadlock", "with vocabulary_lock:", "vocabulary saver"):
        assert part in ours.stderr


def test_broken_pipe_gives_the_batches_of_four_workers_with_room_for_two():
    ours = run("broken_pipe", flags=[])
    assert ours.stderr.count("running 4 workers on 2 processes") == 1
    assert "paging file is too small" in ours.stderr
    assert result(ours) == result(run("broken_pipe", "--room", "4"))


def test_wait_or_hung_tells_its_position():
    """The job is far longer than a notice takes, and is ended once it has given one."""
    launcher = [sys.executable, "-m", "unstuck", "run", "--notice-after", "0.3"]
    command = [*launcher, REPORTS / "wait_or_hung.py", "--texts", "2000000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        told = any(re.search(r"working.* item [\d,]+ of [\d,]+", line) for line in process.stderr)
        process.kill()
    assert told


def test_wait_or_hung_obeys_the_cap():
    size = ["--texts", "100000"]
    ours = run("wait_or_hung", *size, flags=["--max-workers", "1"])
    assert "processes 1\n" in ours.stdout
    assert result(ours) == result(run("wait_or_hung", *size))
