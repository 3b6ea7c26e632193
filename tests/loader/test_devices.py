"""What concerns GPUs and can be shown without one. tests/gpu has the rest."""

import threading
from mmap import PAGESIZE

import pytest
import support
import torch

import unstuck
from unstuck._os import devices
from unstuck._os.native import memory
from unstuck._os.views import ALL_MEMORY

may_pin = threading.Event()


class SlowToPin(list):
    def pin_memory(self):
        may_pin.wait()
        return self


def test_the_timeout_covers_pinning_and_loses_no_batch(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    options = {"collate_fn": SlowToPin, "pin_memory": True, "timeout": 0.3}
    batches = iter(unstuck.DataLoader(range(4), 2, num_workers=1, **options))

    def attempt():
        try:
            return next(batches)
        except unstuck.errors.Timeout as error:  # A busy machine may hold the worker up as well.
            return "waits to be pinned" in str(error) and not may_pin.is_set() and str(error)

    try:
        # The first timeouts may come before the pinning thread has reached that line.
        assert support.wait_until(lambda: "in pin_memory:  may_pin.wait()" in (attempt() or ""))
    finally:
        may_pin.set()
    assert [support.wait_until(attempt) for _ in range(2)] == [[0, 1], [2, 3]]


class Large:
    def __init__(self, _):
        self.data = torch.zeros(16 << 20, dtype=torch.uint8)

    def pin_memory(self):
        return self


def test_reading_ahead_keeps_its_budget_for_batches_that_are_pinned(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    indices = iter(range(100))
    options = {"collate_fn": Large, "pin_memory": True, "read_ahead": True}
    batches = iter(unstuck.DataLoader(range(100), sampler=indices, num_workers=1, **options))
    for _ in range(8):
        next(batches)
    assert next(indices) <= 8 + 4


class Filled:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.full([self.size], index, dtype=torch.uint8)


@support.linux_only
@pytest.mark.parametrize("size", [100, 100_000])
@pytest.mark.parametrize("as_on_macos", [False, True])
def test_pages_that_mps_may_still_read_are_not_reused(monkeypatch, size, as_on_macos):
    """A second mapping of a batch's page stands for the device's hold on it."""
    monkeypatch.setattr(devices, "_HAS_METAL", as_on_macos)
    held = []
    for batch in unstuck.DataLoader(Filled(size), num_workers=1):
        page, offset = divmod(batch.data_ptr(), PAGESIZE)
        held.append((memory._libc.mremap(page * PAGESIZE, 0, PAGESIZE, 1, None), offset))
    assert ([ALL_MEMORY[page + at] for page, at in held] == list(range(12))) == as_on_macos
    for page, _ in held:
        memory._libc.munmap(page, PAGESIZE)


def start_cuda(_):
    torch.cuda._initialized = True


def test_a_worker_with_a_context_does_not_stay_for_reuse():
    options = {"multiprocessing_context": "spawn", "reuse_workers": True}
    batches = iter(
        unstuck.DataLoader(range(2), num_workers=1, worker_init_fn=start_cuda, **options)
    )
    (worker,) = batches._workers
    assert len(list(batches)) == 2
    assert not worker.is_alive()


class Counts:
    def __init__(self):
        self.count = torch.zeros(1)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.count += 1
        return self.count.item()


@support.needs_fork
def test_lanes_refuse_a_written_tensor_only_if_it_may_be_pinned(monkeypatch):
    monkeypatch.setenv("UNSTUCK_MAX_WORKERS", "1")
    # A CUDA build says so after is_available(), even where there is no GPU.
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    loader = unstuck.DataLoader(Counts(), None, num_workers=2, multiprocessing_context="fork")
    if not devices.is_started():
        assert list(loader) == [1, 1, 2, 2]
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    with pytest.raises(unstuck.errors.NotRepeatable, match=r"dataset\.count, a tensor that may be"):
        list(loader)
