"""Pools and map say where their time went, and write their tasks to the timeline."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import support

import unstuck


def rest(seconds):
    time.sleep(seconds)


def on_pool(items, **options):
    with unstuck.Pool(2, **options) as pool:
        pool.map(rest, items, 1)


def on_executor(items, **options):
    with unstuck.ProcessPoolExecutor(2, **options) as pool:
        list(pool.map(rest, items))


def on_map(items, **options):
    list(unstuck.map(rest, items, workers=2, **options))


def on_threads(items, **options):
    on_map(items, worker_method="thread", **options)


@pytest.mark.parametrize("run", [on_pool, on_executor, on_map, on_threads])
def test_uneven_work_is_named_with_its_line(run, monkeypatch, tmp_path, leaves_nothing):
    monkeypatch.setenv("UNSTUCK_STATS", "1")
    monkeypatch.setenv("UNSTUCK_TRACE", str(tmp_path / "trace.json"))
    events = []
    run([0.001, 0.001, 0.001, 0.8], on_event=events.append)
    (event,) = [event for event in events if event["kind"] == "stats"]
    # A spawned worker's import of this file may have taken longer still.
    first = next(line for line in event["hot_lines"] if line["function"] != "<module>")
    assert (first["function"], first["line"]) == ("rest", rest.__code__.co_firstlineno + 1)
    assert event["longest"] >= 0.8
    assert event["tail"] > 0
    assert "idle at the end" in event["message"]
    spans = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert max(span["dur"] for span in spans if span["name"] in ("task", "chunk")) >= 0.8e6


# A task's span includes the sending of its result, so only the next task shows that it is written.
ENDLESS = """
import multiprocessing, time
def rest(number):
    time.sleep(0.005 if number < 100 else print("resting", flush=True) or 3600)
if __name__ == "__main__":
    with multiprocessing.Pool(1) as pool:
        results = pool.imap(rest, range(101))
        while True:  # Python misses a signal that comes just as a long wait begins.
            time.sleep(0.01)
"""
RUN = [sys.executable, "-m", "unstuck", "run"]


@support.needs_signals
@pytest.mark.parametrize("level", [[], ["--engine"]], ids=["watched", "engine"])
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_a_job_that_is_ended_leaves_its_summary_and_a_whole_trace(ending, level, tmp_path):
    (tmp_path / "trace.json").write_text("an earlier file")
    prefix = [*RUN, *level, "--stats", "--trace", "trace.json"]
    job = support.start_script(tmp_path, ENDLESS, prefix=prefix)
    assert job.stdout.readline() == "resting\n"
    os.killpg(job.pid, getattr(signal, ending))
    done = support.finish(job)
    assert ("of the work at job.py:4" in done.stderr) == (ending == "SIGINT")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {*range(100)} <= {event["args"].get("first") for event in events}


@pytest.mark.parametrize("file", ["train.py", "missing/trace.json"])
def test_a_trace_never_replaces_a_script(file, tmp_path):
    (tmp_path / "train.py").write_text("print('trained')")
    command = [*RUN, "--trace", file, "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "--trace cannot be" in done.stderr
    assert (tmp_path / "train.py").read_text() == "print('trained')"
