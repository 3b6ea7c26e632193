"""Real gloo jobs that do not hang. For NCCL's recorder there is a stand-in."""

import json
import os

import pytest
import support
from ranks.rank_jobs import RUN, SCENES, line_of, started
from why_targets import needs_ptrace, why

from unstuck._diagnose.collect.flight_recorder import FlightRecorder
from unstuck._ipc import notes

torch = pytest.importorskip("torch")
pytestmark = support.linux_only


@needs_ptrace
@pytest.mark.parametrize("scene", ["pipeline", "gather_and_leave"])
def test_unfinished_work_does_not_end_ranks_that_advance(tmp_path, scene):
    with started(tmp_path, [*RUN, "--exit-if-stuck", "5", SCENES, scene]) as job:
        launcher, pid = job.fault(scene)

        def is_unfinished(seconds):
            call = notes.read(pid).get("rank", {"rank": {}})["rank"].get("call")
            return call and call["group"] and call["waited"] > seconds

        job.wait_for(lambda: is_unfinished(5), "an entry that is unfinished at the limit")
        # A short look could fall wholly into a pause of the rank that works.
        assert why(launcher, "--seconds", 7)["verdict"] == "working"
        job.wait_for(lambda: is_unfinished(12), "an entry that is unfinished for twice the limit")
        assert ("gathered" in job.stdout) == (scene == "gather_and_leave")
        assert job.process.poll() is None and not job.events("rank_stall")


@pytest.mark.parametrize(
    ("version", "given", "expected"),
    [
        ("2.7.1", {}, "TORCH_NCCL_TRACE_BUFFER_SIZE=2000"),
        ("2.7.1", {"TORCH_FR_BUFFER_SIZE": "0"}, "TORCH_NCCL_TRACE_BUFFER_SIZE=0"),
        ("2.10.0", {}, "TORCH_FR_BUFFER_SIZE=2000"),
        ("2.10.0", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "7"}, ""),
        ("2.11.0", {}, ""),
    ],
)
def test_the_recorder_is_turned_on_by_its_versions_own_name(monkeypatch, version, given, expected):
    put = []
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(os, "environ", given)
    monkeypatch.setattr(os, "putenv", lambda *pair: put.append("=".join(pair)))
    FlightRecorder().turn_on()
    monkeypatch.undo()
    assert "".join(put) == expected


def test_the_recorder_is_read_only_for_a_wait_and_never_in_a_capture_or_a_compile(tmp_path):
    with started(tmp_path, [*RUN, SCENES, "not_to_be_read"]) as job:
        readings = json.loads(job.wait_for(lambda: job.stdout, "its counts"))
    assert readings == {"ended": 0, "elsewhere": 0, "compile": 0, "capture": 0, "waits": 1}


@pytest.mark.parametrize("level", [[], ["--engine"]], ids=["watched", "engine"])
def test_ranks_that_train_on_the_same_rows_are_told_once(tmp_path, level):
    scenes = ["same_rows"] + ["same_rows_under_fsdp", "rows_shared_on_purpose"] * (not level)
    with started(tmp_path, [*RUN, *level, SCENES, *scenes]) as job:
        launchers, pids = zip(*map(job.fault, scenes), strict=True)
        assert all(notes.read(pid)["rank"]["stream"] for pid in pids), "it saw them all train"
        job.wait_for(lambda: len(job.events("same_rows")) >= len(launchers[:2]), "the warnings")
    told = {event["pid"]: event["message"] for event in job.events("same_rows")}
    assert len(job.events("same_rows")) == len(told) and {*told} == {*launchers[:2]}
    first, loop, fix = told[launchers[0]].splitlines()
    assert first.startswith("ranks 0 and 1 got the same first 4 batches from the streamed Numbers")
    assert line_of("rows: loop") in loop and "in its __iter__" in fix
