"""The statistics name the line that the loop waited for, and account for the whole wait."""

import functools
import inspect
import io
import json
import multiprocessing
import pickle
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import samples
import support
import torch

import unstuck

WAYS = {
    "inline": {"num_workers": 0},
    "processes": {"num_workers": 2},
    "threads": {"num_workers": 2, "worker_method": "thread"},
}
# A test cannot read it as it begins, since the last test's sampler may not have put it back yet.
USUAL_INTERVAL = sys.getswitchinterval()


def line_of(marker):
    lines = inspect.getsource(sys.modules[__name__]).splitlines()
    return next(n for n, text in enumerate(lines, 1) if text.endswith(f"# {marker}"))


class Photos:
    """Each planted line is shorter than the GIL's usual turn, and decoding releases the GIL."""

    def __init__(self, place):
        image = pytest.importorskip("PIL.Image")
        self.place, self.open, file = place, image.open, io.BytesIO()
        image.effect_noise((32, 32), 40).convert("RGB").save(file, "JPEG")
        self.jpeg = file.getvalue()

    def __len__(self):
        return 96

    def __getitem__(self, index):
        if self.place == "reading":
            sum(range(150_000))  # slow in reading
        return self.transform(self.open(io.BytesIO(self.jpeg))), index % 2

    def transform(self, image):
        if self.place == "transform":
            sum(n * n for n in range(60_000))  # slow in transform
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255

    def collate(self, items):
        if self.place == "collate":
            time.sleep(0.015 * len(items))  # slow in collate
        return torch.utils.data.default_collate(items)


def has_enough_samples(stats, least):
    """A pause of the whole process counts for whatever line it falls on, and must be outweighed."""
    longest_item = max((seconds for _, seconds in stats.slowest), default=0)
    return sum(line.seconds for line in stats.lines) >= max(least, 6 * longest_item)


@pytest.mark.parametrize(
    ("place", "way"),
    [
        *[(place, "processes") for place in ("reading", "transform", "collate")],
        *[("reading", "inline"), ("transform", "threads")],
    ],
)
def test_the_first_line_is_the_planted_one(place, way):
    photos = Photos(place)
    loader = unstuck.DataLoader(photos, 16, collate_fn=photos.collate, profile=True, **WAYS[way])
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 32), torch.nn.Flatten())
    threads = threading.active_count()
    while not has_enough_samples(loader.stats(), 1.5 - 0.8 * (way == "inline")):
        for images, labels in loader:
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            assert way != "inline" or threading.active_count() <= threads
    first = loader.stats().lines[0]
    assert (first.file, first.line) == (__file__, line_of(f"slow in {place}"))
    assert first.part == ("collating" if place == "collate" else "reading")
    if sys.platform == "linux" and way != "threads":  # Threads also wait for the GIL.
        assert (first.blocked > first.seconds / 2) == (place == "collate")
    if place == "collate" and sys.version_info >= (3, 11):
        assert first.call == "time.sleep"
    support.wait_until(lambda: sys.getswitchinterval() == USUAL_INTERVAL)


def nap():
    threading.Event().wait(0.6)  # the nap


def napping_init(_):
    nap()


def test_the_library_call_and_the_caller_are_named(monkeypatch, capfd):
    monkeypatch.setenv("UNSTUCK_STATS", "1")
    list(unstuck.DataLoader(samples.Faulty(samples.Noisy(8), 3, nap), 4))
    call = "Event.wait" if sys.version_info >= (3, 11) else "threading.wait"
    first = capfd.readouterr().err.splitlines()[1]
    assert f"% of that at test_hot_lines.py:{line_of('the nap')} in {call}" in first
    assert "called from samples.py:" in first


def test_nothing_is_sampled_unless_it_is_asked_for():
    loader = unstuck.DataLoader(samples.Faulty(samples.Noisy(8), 3, nap), 4)
    threads = set(sys._current_frames())
    for _ in loader:
        assert set(sys._current_frames()) <= threads
    assert not loader.stats().lines
    assert "profile=True" in repr(loader.stats())


def test_sampling_and_tracing_change_no_batch(monkeypatch, tmp_path):
    def batches(**options):
        torch.manual_seed(0)
        loader = unstuck.DataLoader(samples.Noisy(), 4, True, num_workers=2, **options)
        return [batch[0].tolist() for batch in loader], torch.rand(1).item()

    plain = batches()
    monkeypatch.setenv("UNSTUCK_TRACE", str(tmp_path / "trace.json"))
    assert batches(profile=True) == plain


class SlowSampler:
    def __iter__(self):
        yield from range(8)
        nap()
        yield from range(8, 40)


def nap_and_die(folder):
    nap_once_awaited(folder)
    support.kill()


@pytest.mark.parametrize("cause", ["start_up", "start_up on threads", "recovery", "sampler"])
def test_the_wait_goes_to_its_cause(cause, tmp_path):
    fuse, dataset = support.Fuse(tmp_path), samples.Noisy(40)
    options = {
        "start_up": {"worker_init_fn": napping_init},
        "start_up on threads": {"worker_init_fn": napping_init, "worker_method": "thread"},
        "recovery": {"retries": 2},
        "sampler": {"sampler": SlowSampler()},
    }.get(cause, {})
    if cause == "recovery":
        dataset = samples.Faulty(dataset, 30, functools.partial(nap_and_die, tmp_path), fuse)
    loader = unstuck.DataLoader(dataset, 2, num_workers=1, profile=True, quiet=True, **options)
    began = time.perf_counter()
    for step, _ in enumerate(loader):
        if step == 14:  # The next batch has item 30.
            (tmp_path / "left").touch()
    elapsed, stats = time.perf_counter() - began, loader.stats()
    assert fuse.blown == (cause == "recovery")
    # The parts add up to the wait, so no other has this time too.
    assert stats.account[cause.split()[0]] > 0.3
    assert stats.waiting < stats.waited < stats.elapsed <= elapsed
    assert stats.waiting <= stats.seconds < stats.elapsed
    if cause.startswith("start_up"):
        first = next(line for line in stats.lines if line.part == "start_up")
        assert first.line == line_of("the nap") and first.share > 0


def nap_once_awaited(folder):
    support.wait_until((folder / "left").exists)
    program = psutil.Process(multiprocessing.parent_process().pid)
    support.wait_until(lambda: sys.platform != "linux" or program.status() == "sleeping")
    nap()


def test_finishing_a_broken_epoch_is_a_pause_between_epochs(tmp_path):
    dataset = samples.Faulty(samples.Noisy(4), 1, functools.partial(nap_once_awaited, tmp_path))
    loader = unstuck.DataLoader(dataset, num_workers=1, persistent_workers=True)
    next(iter(loader))
    (tmp_path / "left").touch()
    next(iter(loader))
    assert loader.stats().account["pause"] > 0.2
    loader._iterator._shutdown_workers()


@pytest.mark.parametrize("way", WAYS)
def test_a_break_prints_once(way, monkeypatch, events):
    monkeypatch.setenv("UNSTUCK_STATS", "1")
    for _ in unstuck.DataLoader(samples.Noisy(), 4, on_event=events.append, **WAYS[way]):
        break
    assert [(event["kind"], event["batches"]) for event in events] == [("stats", 1)]
    json.dumps(events)


def test_a_peek_gets_no_advice_since_the_loops_step_is_unknown():
    loader = unstuck.DataLoader(samples.Faulty(samples.Noisy(400), 0, nap), 4, profile=True)
    next(iter(loader))
    stats = loader.stats()
    assert "no step" in stats.advice
    assert (stats.suggested, stats.expected_gain) == ({}, 0)


def test_the_numbers_are_flat_and_keep_their_keys():
    loader = unstuck.DataLoader(samples.Noisy(8), 4, num_workers=1, profile=True)
    seen = [loader.stats().as_dict(), *(loader.stats().as_dict() for _ in loader)]
    assert [numbers["loader/batches"] for numbers in seen] == [0, 1, 2]
    assert seen[0].keys() == seen[2].keys()
    assert {type(value) for numbers in seen for value in numbers.values()} == {float}
    assert repr(pickle.loads(pickle.dumps(stats := loader.stats()))) == repr(stats)


STUCK = """
import os, sys, time, torch
class Rows:
    def __len__(self): return 8
    def __getitem__(self, index):
        if index == 2:
            while not os.path.exists("has-1"): time.sleep(0.01)
            # The sleeps are short, since Python misses a signal that comes just as one begins.
            for n in range(10**6): time.sleep(0.01), n == 50 and print("stuck", flush=True)
        return index
if __name__ == "__main__":
    import unstuck
    unstuck.install()
    batches = iter(torch.utils.data.DataLoader(Rows(), num_workers=int(sys.argv[1])))
    for batch in batches: open(f"has-{int(batch)}", "w").close()
"""


@support.needs_signals
@pytest.mark.parametrize("workers", [0, 1])
def test_ctrl_c_names_the_line_of_a_batch_that_never_came(workers, tmp_path):
    job = support.start_script(tmp_path, STUCK, workers, UNSTUCK_STATS="1")
    assert job.stdout.readline() == "stuck\n"
    job.send_signal(signal.SIGINT)
    done = support.finish(job)
    assert done.returncode == -signal.SIGINT
    assert done.stderr.count("waiting for data") == 1
    assert "of that at job.py:9" in done.stderr


def deadlock():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()


@support.linux_only
def test_a_sampled_worker_is_still_proved_deadlocked():
    dataset = samples.Faulty(samples.Noisy(4), 1, deadlock)
    with pytest.raises(unstuck.Deadlock) as raised:
        list(unstuck.DataLoader(dataset, num_workers=1, retries=0, profile=True))
    assert "sampler" not in str(raised.value)
