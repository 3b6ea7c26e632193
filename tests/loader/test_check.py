import math
import threading

import pytest
import samples
import support
import torch
from torch.utils import data

import unstuck


@pytest.fixture(autouse=True)
def _whole_trials(monkeypatch):
    """A crowded machine would cut a trial short."""
    monkeypatch.setattr("unstuck._loader.check._TRIAL_SECONDS", math.inf)


def kinds(report):
    return {finding.kind for finding in report.findings} - {"threads"}  # the test runner's own


def test_a_sound_loader_is_measured_and_left_as_it_was():
    def make():
        generator = torch.Generator().manual_seed(1)
        return data.DataLoader(samples.Noisy(), 4, shuffle=True, generator=generator)

    loader = make()
    samples.seed_all()
    report = unstuck.check(loader)
    assert (
        [samples.bits(batch) for batch in loader],
        samples.bits(samples.noise()),
    ) == samples.epochs(make())
    assert not kinds(report)
    assert report.works_under_spawn
    assert report.items_read == 96
    assert min(report.payload_bytes, report.seconds_per_item, report.memory_per_worker) > 0
    assert f"num_workers={report.workers}" in repr(report)
    assert "<table>" in report._repr_html_()


def test_an_error_that_the_loader_would_outlast_is_no_finding(tmp_path):
    flaky = samples.Faulty(samples.Noisy(), 5, samples.raise_value_error, support.Fuse(tmp_path))
    assert not kinds(unstuck.check(unstuck.DataLoader(flaky, 4, retry_on=ValueError)))
    assert flaky.fuse.blown


class Unsharded(data.IterableDataset):
    def __iter__(self):
        return iter(range(64))


class Leaks(samples.Noisy):
    kept = ()

    def __getitem__(self, index):
        self.kept += (b"x" * (1 << 20),)
        return index


@pytest.mark.parametrize(
    ("dataset", "kind"),
    [
        (Unsharded(), "not_sharded"),
        (samples.OwnGenerator(), "repeated_generator"),
        (samples.Faulty(samples.Noisy(), None, lambda: None), "spawn"),
        (Leaks(300), "memory"),
        (samples.FaultyStream(samples.Stream(), 5, samples.raise_value_error), "error"),
    ],
)
def test_each_kind_of_trouble_is_found_with_its_fix(dataset, kind):
    report = unstuck.check(data.DataLoader(dataset, 4))
    assert kinds(report) == {kind}
    assert all(finding.fix for finding in report.findings)


@support.needs_fork
def test_what_a_fork_would_inherit_is_found(tmp_path):
    done = threading.Event()
    thread = threading.Thread(target=done.wait, name="uploader")
    thread.start()
    dataset = samples.Noisy()
    with open(__file__, "rb") as dataset.index_file:
        report = unstuck.check(
            data.DataLoader(dataset, num_workers=1, multiprocessing_context="fork")
        )
    done.set()
    assert not report.works_under_spawn
    assert kinds(report) == {"spawn", "open_file"}
    assert "dataset.index_file cannot be pickled" in repr(report)
    assert "uploader" in repr(report)


def test_all_items_lists_each_that_raises_crashes_or_hangs():
    # A worker that is held up in a healthy item would time out too, so those take no time.
    dataset = samples.Faulty(range(2000), {1500, 1501}, samples.raise_value_error)
    dataset = samples.Faulty(samples.Faulty(dataset, 1700, support.crash), 1999, samples.hang)
    report = unstuck.check(data.DataLoader(dataset), all_items=True, timeout=2)
    assert [item.index for item in report.bad_items] == [1500, 1501, 1700, 1999]
    assert report.items_read == 2000
    assert support.CRASH in repr(report)
