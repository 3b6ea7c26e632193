"""What users stored with a release opens, whole. `write.py` made the files."""

import functools
import multiprocessing.pool
import pickle
import shutil
import sys
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest

import unstuck

torch = pytest.importorskip("torch")
from released import doubted, subjects  # noqa: E402
from samples import bits  # noqa: E402

pytestmark = pytest.mark.usefixtures("leaves_nothing", "quiet_replays")


@pytest.fixture(params=["0.1.0", "7a13949"])  # Both call themselves 0.1.0.
def folder(request):
    return Path(__file__).with_name(request.param)


@functools.cache
def whole_run(name):
    return [bits(batch) for batch in subjects.batches(subjects.loader(name))]


def unpickled(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="made with torch 2.13")
@pytest.mark.parametrize("name", subjects.LOADERS)
def test_a_loaders_state_resumes_exactly_and_in_silence(folder, name):
    count, events = subjects.LOADERS[name][2], []
    whole = whole_run(name)
    resumed = subjects.loader(name, on_event=events.append)
    resumed.load_state_dict(torch.load(folder / f"{name}.pt", weights_only=True))
    rest = subjects.batches(resumed, subjects.EPOCHS - count // 60)
    assert [bits(batch) for batch in rest] == whole[count:]
    assert [event for event in events if event["kind"] != "repeated_generator"] == []


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="made with torch 2.13")
@pytest.mark.parametrize("name", doubted.LOADERS)
def test_a_state_that_records_a_doubt_loads_only_without_exact(name):
    state = torch.load(Path(__file__).with_name("7a13949") / f"{name}.pt", weights_only=True)
    with pytest.raises(unstuck.NotRepeatable, match=r"(?s)signs\[\.\.\.\] is a cycle.*exact=False"):
        doubted.loader(name).load_state_dict(state)
    count, events = doubted.LOADERS[name][1], []
    whole = [bits(batch) for batch in subjects.batches(doubted.loader(name))]
    resumed = doubted.loader(name, exact=False, on_event=events.append)
    resumed.load_state_dict(state)
    assert [bits(batch) for batch in subjects.batches(resumed, 2)] == whole[count:]
    assert {event["kind"] for event in events} == {"not_repeatable"}
    assert "secret" not in str(events)


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="made with torch 2.13")
@pytest.mark.parametrize("name", ["large-batches", "persistent", "no-workers", "stream-no-workers"])
def test_a_run_that_resumed_from_a_stored_state_can_be_saved_at_once(folder, name):
    count = subjects.LOADERS[name][2]
    first, second = subjects.loader(name), subjects.loader(name)
    first.load_state_dict(torch.load(folder / f"{name}.pt", weights_only=True))
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    rest = [bits(batch) for batch in batches]
    assert len(rest) == 59 - count % 60
    assert [bits(batch) for batch in second] == rest


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the digest holds 3.11's bytecode")
def test_a_resume_file_serves_every_result(folder, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("RUN", "today")
    path = shutil.copy(folder / "map.db", tmp_path)
    for _ in range(2):  # the second run meets whatever the first has made of the file
        results = list(unstuck.map(subjects.describe, subjects.ITEMS, resume=path, resume_key="k"))
        assert [run for run, _, _ in results] == ["released"] * len(subjects.ITEMS)
        assert [row.text for _, row, _ in results] == [repr(item) * 3 for item in subjects.ITEMS]
        assert results[0][2].tolist() == [1.5] * 8000
    path = shutil.copy(folder / "map-shared-list.db", tmp_path)
    rows = unstuck.map(subjects.look_up, range(2), resume=path)
    assert list(rows) == [("released", "a"), ("released", "b")]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["DataLoader", "StatefulDataLoader"])
def test_a_pickled_loader_runs_with_its_shared_list(folder, name):
    loader = unpickled(folder, name)
    assert type(loader) is getattr(unstuck, name)
    assert type(loader.dataset) is unstuck.SharedList
    assert list(loader.dataset) == [1.5, 2.5, "no number", 4.5]
    assert loader.retries == 1
    batches = iter(loader)
    assert [next(batches), next(batches)] == [1.5, 2.5]
    assert loader.stats().batches == 2


def test_pickled_skips_statistics_and_reports_open(folder):
    loader, skipped, stats, report = unpickled(folder, "values")
    assert loader.skipped == skipped == [unstuck.Skip(1, "KeyError: 1")]
    assert [batch.tolist() for batch in loader] == [[0]]
    assert type(stats) is unstuck.Stats
    assert "1 batch in" in repr(stats)
    assert type(report) is unstuck.Report
    assert [finding.kind for finding in report.findings] == ["bad_items"]
    assert "KeyError" in str(report)


def test_pickled_errors_keep_their_types_and_facts(folder):
    errors = unpickled(folder, "errors")
    for name in [name for name in errors if name[0].isupper()]:
        assert type(errors[name]) is getattr(unstuck, name)
    kinds = {
        "died": [unstuck.WorkerDied],
        "timeout": [unstuck.Timeout],
        "unreadable": [unstuck.TransferError, BrokenProcessPool],
        "initializer": [unstuck.StartError, ValueError],
        "unsendable": [unstuck.TransferError, multiprocessing.pool.MaybeEncodingError],
        "terminated": [unstuck.WorkerError],
    }
    for name, bases in kinds.items():
        assert all(isinstance(errors[name], base) for base in bases), name
    assert (errors["died"].exitcode, errors["died"].where.line) == (-11, 1)
    assert "initializer int" in str(errors["initializer"])
