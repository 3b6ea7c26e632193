"""However a map is left, the items that are running get the time that stock's executor gives."""

import os
import signal
import time

import pytest
import support

import unstuck

pytestmark = pytest.mark.usefixtures("leaves_nothing")

JOB = """
    import pathlib, signal, sys, threading, time, support, unstuck

    how, kind = sys.argv[1:]
    began, left = pathlib.Path("began"), pathlib.Path("left")

    def write(number):
        if number == 0:
            return support.wait_until(began.exists)
        with open(f"{number}.out", "w") as file:
            file.write("first half, ")
            began.touch()
            support.wait_until(left.exists)
            time.sleep(0.6)
            file.write("second half")

    if __name__ == "__main__":
        results = unstuck.map(write, range(50), workers=2, worker_method=kind, resume="job.db")
        next(results)
        left.touch()
        if how == "drop":
            del results
            print(pathlib.Path("1.out").read_text())
        if how == "interrupt":
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            list(results)
"""


@pytest.mark.parametrize("kind", ["process", "thread"])
@pytest.mark.parametrize("how", ["drop", "exit", "interrupt"])
def test_running_items_finish_and_are_saved(tmp_path, how, kind):
    done = support.run_script(tmp_path, JOB, how, kind, check=how != "interrupt")
    texts = [file.read_text() for file in tmp_path.glob("*.out")]
    assert set(texts) == {"first half, second half"}
    assert len(texts) < 49
    assert f"unstuck: {len(texts) + 1} of 50 results are saved" in done.stderr
    assert done.stdout.strip() == (texts[0] if how == "drop" else "")
    assert done.stderr.count("Traceback") == (how == "interrupt")


ENDLESS = """
    import time, unstuck

    def train(_):
        print("training", flush=True)
        time.sleep(9999)

    if __name__ == "__main__":
        results = unstuck.map(train, range(9), workers=1)
        next(results)
"""


@support.needs_signals
def test_another_ctrl_c_ends_the_wait(tmp_path):
    process = support.start_script(tmp_path, ENDLESS)
    try:
        assert process.stdout.readline()
        support.wait_until(
            lambda: os.kill(process.pid, signal.SIGINT) or process.poll() is not None
        )
    finally:
        support.finish(process)
    assert process.returncode


@support.needs_signals
@pytest.mark.parametrize("kind", ["process", "thread"])
def test_a_handler_that_raises_in_the_wait_loses_no_result(tmp_path, kind):
    def work(number):
        while number and not (tmp_path / "raised").exists():
            os.kill(program, signal.SIGUSR1)
            time.sleep(0.02)
        return number

    def handler(_, frame):
        if frame.f_code.co_name == "_wait" and not (tmp_path / "raised").exists():
            (tmp_path / "raised").touch()
            raise TimeoutError

    program, before, got = os.getpid(), signal.signal(signal.SIGUSR1, handler), []
    try:
        with unstuck.map(work, range(9), workers=1, worker_method=kind) as results:
            with pytest.raises(TimeoutError):
                got += results
            got += results
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert got == list(range(9))
