"""A worker that is ahead of the loop takes neither the loop's core nor a third block."""

import os

import pytest
import support
import torch

import unstuck
from unstuck._ipc import arena

pytestmark = support.linux_only
BATCHES = 12


class Large:
    def __len__(self):
        return BATCHES

    def __getitem__(self, index):
        return torch.full((1 << 19,), float(index))


def joined_by_hand(samples):
    """Its parts are copied into blocks, and their number varies."""
    return [samples[0] + 0 for _ in range(1 + int(samples[0][0]) % 3)]


def load(**options):
    loader = unstuck.DataLoader(Large(), num_workers=1, multiprocessing_context="fork", **options)
    batches = iter(loader)
    [worker] = batches._lanes.workers()
    return batches, worker


@pytest.fixture
def waits_for_good(monkeypatch):
    """A worker that waited for a block which cannot come back would now hang the test."""
    monkeypatch.setattr(arena, "_FREE_LIFE", 2.0 * support.PATIENCE)


def await_pause(fields, items):
    support.wait_until(lambda: fields.ticks == items)
    before = fields.pause_ns
    support.wait_until(lambda: fields.pause_ns > before)


def test_a_worker_needs_two_blocks_however_slow_the_loop_is(waits_for_good):
    batches = iter(unstuck.DataLoader(Large(), num_workers=2, multiprocessing_context="fork"))
    workers = batches._lanes.workers()
    for index, batch in enumerate(batches):
        worker = workers[index % 2]
        assert batch[0, 0] == batch[0, -1] == index and len(worker.link.inbox.blocks) <= 2
        if index + 4 < BATCHES:  # The step lasts until this worker wants a block for its new order.
            await_pause(worker.fields, index // 2 + 3)


@pytest.mark.parametrize("collate", [None, joined_by_hand])
@pytest.mark.parametrize("prefetch", [1, 2, 4])
@pytest.mark.parametrize("keeps", [False, True])
def test_the_loop_never_waits_for_a_worker_that_waits_for_it(
    waits_for_good, collate, prefetch, keeps
):
    batches, _ = load(prefetch_factor=prefetch, collate_fn=collate, timeout=support.PATIENCE)
    kept = [batch if keeps else [batch[0][:1].clone()] for batch in batches]
    assert [int(batch[0][0]) for batch in kept] == list(range(BATCHES))


def test_a_worker_that_is_killed_as_it_waits_for_a_block_is_replaced(waits_for_good, events):
    batches, worker = load(on_event=events.append, quiet=True, retries=2)
    first = next(batches)
    support.wait_until(lambda: worker.fields.pause_ns)
    support.kill(worker.pid)
    assert [int(batch[0, -1]) for batch in (first, *batches)] == list(range(BATCHES))
    assert [event["kind"] for event in events] == ["death"]


class Policies:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return os.sched_getscheduler(0)


def be_batch(_):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.mark.parametrize("init", [None, be_batch])
def test_the_users_code_runs_under_its_own_scheduling_policy(init):
    own = os.SCHED_BATCH if init else os.SCHED_OTHER
    batches = iter(unstuck.DataLoader(Policies(), None, num_workers=1, worker_init_fn=init))
    assert next(batches) == own
    [worker] = batches._lanes.workers()
    support.wait_until(lambda: os.sched_getscheduler(worker.pid) != os.SCHED_OTHER)
    assert set(batches) == {own}
