"""With default settings a death ends the epoch, and its error says what would go on."""

import functools
import os
import random
import signal

import numpy as np
import psutil
import pytest
import samples
import support
import torch
from samples import Faulty
from torch.utils import data

import unstuck
from unstuck._core.indices import numeric
from unstuck._core.paths import without_keys
from unstuck._inspect.walk import ObjectWalk

SECRET = "hunter2"


def exit_now():
    os._exit(3)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (exit_now, "exited unexpectedly with exit code 3"),
        pytest.param(support.crash, "is killed by signal: Segm", marks=support.needs_signals),
    ],
)
def test_the_error_has_torchs_sentences_the_item_the_line_and_the_option(fault, words):
    batches = iter(unstuck.DataLoader(Faulty(samples.Noisy(), 53, fault), 4, num_workers=2))
    for _ in range(2):  # Asking again must not pass for the end of the epoch.
        with pytest.raises(unstuck.WorkerDied) as caught:
            list(batches)
        caught.match(r"^DataLoader worker \(pid\(s\) \d+\) exited unexpectedly: .* on item 53\n")
        caught.match(rf"(?s)py:\d+ in {fault.__name__}.*harmless, retries=2")
        caught.match(rf"DataLoader worker \(pid \d+\) {words}")


@support.needs_fork
@pytest.mark.parametrize(
    "options",
    [{}, {"retries": 1}, {"retry_on": OSError}, {"on_error": "skip"}, {"max_memory": 1e10}],
)
def test_only_an_option_that_asks_for_replay_brings_a_keeper_and_a_history(options):
    loader = unstuck.DataLoader(range(9), num_workers=1, multiprocessing_context="fork", **options)
    batches = iter(loader)
    next(batches)
    assert (psutil.Process(batches._workers[0].pid).ppid() != os.getpid()) == bool(options)
    assert bool(batches._lanes.lane_states[0].log.length) == bool(options)


@support.needs_signals
def test_persistent_workers_that_ctrl_c_has_ended_start_again_with_the_next_epoch(tmp_path):
    fuse = support.Fuse(tmp_path)
    # Python misses a signal that comes just as a sleep begins, so the item takes short ones.
    dataset = Faulty(range(8), 1, functools.partial(support.wait_until, bool), fuse)
    loader = unstuck.DataLoader(dataset, None, num_workers=1, persistent_workers=True)
    (worker,) = iter(loader)._workers
    support.wait_until(lambda: fuse.blown)
    os.kill(worker.pid, signal.SIGINT)
    assert list(loader) == list(range(8))
    assert not support.is_running(worker.pid)


class Remote(data.Dataset):
    def __init__(self, fuse):
        self.fuse, self.by_token = fuse, {SECRET: random.Random(0)}

    def __getitem__(self, url):
        if url.endswith("dies"):
            support.kill()
        if url.endswith("missing") or (url.endswith("flaky") and self.fuse.blow()):
            raise FileNotFoundError(url)
        return next(iter(self.by_token.values())).random()


def test_no_notice_event_or_error_holds_an_index_or_a_key(tmp_path, events, capfd):
    urls = [f"{SECRET}/{name}" for name in [*"abcdefgh", "flaky", "missing", "dies", "z"]]
    options = {"sampler": urls, "num_workers": 2, "on_event": events.append}
    dataset = Remote(support.Fuse(tmp_path))
    loader = unstuck.DataLoader(dataset, 2, on_error="skip", retry_on=OSError, retries=1, **options)
    list(loader)
    assert [skip.index for skip in loader.skipped] == urls[9:11]
    assert {event["kind"] for event in events} == {"retry", "skip", "death", "repeated_generator"}
    with pytest.raises(unstuck.WorkerDied, match="on item 0 of batch 0") as caught:
        list(unstuck.DataLoader(dataset, **options | {"sampler": urls[10:]}))
    assert SECRET not in f"{events} {loader.skipped} {loader.stats()} {caught.value}"
    assert SECRET not in capfd.readouterr().err


def test_only_numbers_count_as_numeric():
    numbers = [7, np.int32(7), torch.tensor(7), (7, 0.5), [np.int64(7)], torch.arange(2)]
    assert list(map(numeric, numbers)) == [7, 7, 7, (7, 0.5), [7], [0, 1]]
    others = [SECRET, np.str_(SECRET), np.array([SECRET]), (7, SECRET), {"id": 7}, b"7"]
    assert list(map(numeric, others)) == [None] * len(others)


@pytest.mark.parametrize(
    "key", [SECRET, SECRET * 9, f"']\"[{SECRET}", f"a'] {SECRET * 9}", b"k]", 0, 10**50, -0.5]
)
def test_a_key_of_any_shape_leaves_a_path(key):
    walk = ObjectWalk({"cache": {key: [{"inner": 0}]}})
    assert without_keys(walk.references[-1].path) == "cache[...][0][...]"
