"""The queue that a pool's workers share: its order, and deaths and stops in the middle of it."""

import multiprocessing
import os
import random
import signal
import time

import chores
import psutil
import pytest
import support

import unstuck
from unstuck._os import limits, process_lock
from unstuck._supervisor.group import WorkerGroup

pytestmark = pytest.mark.usefixtures("leaves_nothing")


def test_tasks_of_any_size_go_round_the_ring_unharmed():
    draw = random.Random(0)
    items = [draw.randbytes(draw.choice([0, 9, 900, 23_900, 24_100])) for _ in range(600)]
    with unstuck.Pool(3) as pool:
        assert list(pool.imap(chores.echo, items)) == items


@support.linux_only
def test_a_limit_on_file_sizes_leaves_a_smaller_ring(tmp_path):
    source = """
        import resource, unstuck

        if __name__ == "__main__":
            resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, 70_000))
            items = [bytes([size % 256]) * size for size in range(0, 20_000, 97)]
            with unstuck.Pool(2) as pool:
                assert list(pool.imap(bytes, items)) == items
    """
    support.run_script(tmp_path, source)


def test_a_kill_at_any_moment_loses_no_other_task_and_runs_none_twice(tmp_path):
    tally, draw = support.Tally(tmp_path), random.Random(0)
    with unstuck.ProcessPoolExecutor(3, quiet=True) as pool:
        futures, kills = [], 0
        while kills < 3 or not any(future.exception() for future in futures):
            pool.submit(abs, 0).exception()
            first = len(futures)
            futures += [pool.submit(tally.add, n) for n in range(first, first + 1000)]
            futures[first + 100].exception()
            draw.choice(list(pool._processes.values())).kill()
            kills += 1
    lost = {n for n, future in enumerate(futures) if future.exception()}
    ran = list(map(int, tally.lines()))
    assert len(lost) <= kills and len(ran) == len(set(ran))
    assert set(ran) | lost == set(range(len(futures)))


def test_a_task_that_is_run_again_goes_ahead_of_younger_ones(tmp_path):
    tally, fuse = support.Tally(tmp_path), support.Fuse(tmp_path)
    square = chores.Square({3}, chores.die, fuse, tally=tally)
    with unstuck.ProcessPoolExecutor(1, retries=1, quiet=True) as pool:
        list(pool.map(square, range(9)))
    by_worker = sorted(file.read_text().split() for file in tally.folder.iterdir())
    assert by_worker == [list("0123"), list("345678")]


def test_a_death_says_how_to_go_on():
    with unstuck.Pool(1) as pool, pytest.raises(unstuck.WorkerDied, match="harmless, retries=2"):
        pool.apply(support.kill)


def stop_with_the_lock(tally):
    """From the next task on, this worker is stopped in the middle of taking it."""
    acquire = process_lock.acquire

    def acquire_and_stop(handle):
        acquire(handle)
        tally.add(os.getpid())
        os.kill(os.getpid(), signal.SIGSTOP)

    process_lock.acquire = acquire_and_stop


@support.needs_signals
def test_a_worker_that_is_stopped_with_the_lock_is_named_and_its_death_frees_it(tmp_path):
    tally, events = support.Tally(tmp_path), []
    options = {"notice_after": 0.5, "on_event": events.append, "quiet": True}
    with unstuck.ProcessPoolExecutor(1, **options) as pool:
        pool.submit(stop_with_the_lock, tally).result()
        futures = [pool.submit(abs, -n) for n in range(9)]
        support.wait_until(lambda: any("on its way to a task" in e["message"] for e in events))
        assert not futures[-1].cancel()
        psutil.Process(int(tally.lines()[0])).kill()
        assert [future.result() for future in futures] == list(range(9))


def write_slowly(tally):
    tally.add(time.monotonic())
    while True:  # Python misses a signal that comes just as a long sleep begins.
        time.sleep(0.01)


@support.needs_signals
def test_a_pools_worker_begins_no_task_right_after_ctrl_c(tmp_path):
    tally = support.Tally(tmp_path)
    with unstuck.Pool(1, context=multiprocessing.get_context("fork")) as pool:
        first, _ = [pool.apply_async(write_slowly, [tally]) for _ in range(2)]
        support.wait_until(tally.lines)
        interrupted = time.monotonic()
        os.kill(pool._pool[0].pid, signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            first.get()
        support.wait_until(lambda: len(tally.lines()) == 2)
    assert float(tally.lines()[1]) >= interrupted + 1  # The program has that long to end the pool.


def test_a_default_count_far_above_the_cores_is_mentioned(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 5)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 5, raising=False)
    monkeypatch.setattr(limits, "usable_cores", lambda: 1)
    monkeypatch.setenv("UNSTUCK_STATS", "1")
    told = {}

    def hear(event):
        told[event["kind"]] = event["message"]
        (tmp_path / event["kind"]).touch()

    with unstuck.ProcessPoolExecutor(notice_after=0.5, on_event=hear) as pool:
        pool.submit(chores.wait_for, tmp_path / "stall")
    for kind in ("stall", "stats"):
        assert "the default of 5 workers is far above the 1 core that" in told[kind]


def die_when_asking(path):
    """From the next task on, this worker dies once it has asked for a large pickle."""
    from unstuck._ipc.protocol import TaskWanted
    from unstuck._worker.tasks import _Runner

    def ask_and_die(runner, serial):
        path.touch()
        runner._parent_link.link.send(TaskWanted(serial))
        support.kill()

    _Runner._ask_for = ask_and_die


def test_a_death_that_is_seen_with_the_workers_last_request_breaks_no_other_task(
    monkeypatch, tmp_path
):
    collect, asked = WorkerGroup.collect, tmp_path / "asked"

    def collect_late(group, ready):
        if ready and asked.exists():
            asked.unlink()
            support.wait_until(lambda: group.workers[0].process.exit_code() is not None)
            time.sleep(group.tick)
        return collect(group, ready)

    monkeypatch.setattr(WorkerGroup, "collect", collect_late)
    with unstuck.ProcessPoolExecutor(1, quiet=True) as pool:
        pool.submit(die_when_asking, asked).result()
        assert isinstance(pool.submit(len, bytes(100_000)).exception(), unstuck.WorkerDied)
        assert not asked.exists()
        assert pool.submit(abs, -1).result() == 1
