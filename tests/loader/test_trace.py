"""The timeline holds every process's events, on one clock, and is whole however the job ends."""

import json
import threading

import pytest
import samples
import support

import unstuck
from unstuck._os import file_lock
from unstuck._report import trace
from unstuck._report.trace import Trace


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("UNSTUCK_TRACE", str(tmp_path / "trace.json"))
    return tmp_path / "trace.json"


def named(path, name):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["name"] == name]


@pytest.mark.parametrize("options", [{}, {"num_workers": 0}, {"worker_method": "thread"}])
def test_each_batch_is_read_before_the_loop_has_it(path, options):
    batches = list(unstuck.DataLoader(samples.Noisy(24), 4, True, **{"num_workers": 2} | options))
    read = {tuple(event["args"]["indices"]): event for event in named(path, "batch")}
    for batch, wait in zip(batches, named(path, "wait"), strict=True):
        event = read[tuple(batch[1].tolist())]
        assert event["ts"] + event["dur"] <= wait["ts"] + wait["dur"]
        assert (event["pid"] == wait["pid"]) == bool(options)
    assert named(path, "start-up")
    assert len(named(path, "step")) == 6


def test_a_stall_a_death_and_its_replay_are_shown(path, tmp_path):
    fuse, told = support.Fuse(tmp_path), threading.Event()
    dataset = samples.Faulty(samples.Noisy(12), 9, support.kill, fuse)
    options = {"num_workers": 1, "worker_method": "thread", "notice_after": 0.1}
    options["on_event"] = lambda event: event["kind"] == "stall" and told.set()
    list(unstuck.DataLoader(samples.Faulty(range(1), 0, told.wait), **options))
    assert named(path, "stall")[0]["dur"] >= 0.1e6
    list(unstuck.DataLoader(dataset, 4, num_workers=1, retries=2))
    (death,), replays = named(path, "death"), named(path, "replay")
    assert fuse.blown
    assert "item 9" in death["args"]["message"]
    assert [event["args"]["indices"][0] for event in replays] == [0, 4]
    assert replays[0]["pid"] != death["pid"]
    assert named(path, "recovery")


def test_an_index_that_is_no_number_is_left_out(path):
    key = '"]}\n\x1b[31m'
    list(unstuck.DataLoader({key: 1}, sampler=[key]))
    assert named(path, "batch")[0]["args"]["indices"] == ["<str>"]


def test_a_write_that_was_cut_short_is_mended(path):
    track = Trace(str(path)).track("loop")
    track.write(track.span("kept", 0, 1), track.span("cut", 1, 2))
    path.write_bytes(path.read_bytes()[:-20])
    track.write(track.span("later", 2, 3))
    assert [len(named(path, name)) for name in ("kept", "cut", "later")] == [1, 0, 1]


def test_a_stopped_writer_holds_nobody_up(path):
    track = Trace(str(path)).track("loop")
    with path.open("r+b") as file, file_lock.trying(file.fileno()) as is_locked:
        assert is_locked
        track.write(track.span("step", 0, 1))
        assert not named(path, "step")
    track.write(track.span("step", 1, 2))
    assert len(named(path, "step")) == 2


def test_a_file_of_the_users_is_not_written_to(path):
    path.write_text("weights")
    with pytest.raises(unstuck.OptionError, match=r"UNSTUCK_TRACE .* other than a trace"):
        unstuck.DataLoader(range(4))
    assert path.read_text() == "weights"


def test_a_trace_with_no_events_opens_and_takes_some(path):
    path.write_text("old")
    trace.check(str(path), replace=True)
    assert json.loads(path.read_text())["traceEvents"] == []
    Trace(str(path)).track("loop")
    assert len(named(path, "thread_name")) == 1


def test_nodes_with_the_same_pids_get_their_own_rows(path, monkeypatch):
    for node in "01":
        monkeypatch.setenv("GROUP_RANK", node)
        Trace(str(path)).notice({"kind": "death", "message": "", "pid": 7})
    first, second = named(path, "death")
    assert first["pid"] == 7 != second["pid"]
    assert first["tid"] != second["tid"]
