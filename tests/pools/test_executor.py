import asyncio
import concurrent.futures as stock
import functools
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures.process import BrokenProcessPool

import chores
import psutil
import pytest
import support

import unstuck
from unstuck import ProcessPoolExecutor

pytestmark = pytest.mark.usefixtures("leaves_nothing")


@pytest.mark.parametrize("method", support.METHODS)
def test_results_futures_and_asyncio(method, capfd):
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        assert isinstance(pool, stock.ProcessPoolExecutor)
        futures = [pool.submit(chores.add, n, right=1) for n in range(500)]
        assert sorted(f.result() for f in stock.as_completed(futures)) == list(range(1, 501))
        futures = [pool.submit(chores.square, n) for n in range(500)]
        assert stock.wait(futures) == (set(futures), set())
        assert list(pool.map(chores.add, range(9), range(7), chunksize=2)) == list(range(0, 14, 2))

        async def run():
            return await asyncio.get_running_loop().run_in_executor(pool, chores.square, 7)

        assert asyncio.run(run()) == 49
    assert capfd.readouterr() == ("", "")


def test_each_callback_runs_once_whenever_it_is_added():
    called = []
    with ProcessPoolExecutor(2) as pool:
        for number in range(5000):
            pool.submit(abs, number).add_done_callback(lambda done: called.append(done.result()))
    assert sorted(called) == list(range(5000))


def test_buffersize_bounds_what_is_read_of_an_endless_input():
    numbers = itertools.count()
    with ProcessPoolExecutor(2) as pool:
        assert list(itertools.islice(pool.map(chores.square, numbers, buffersize=3), 4)) == [
            0,
            1,
            4,
            9,
        ]
    assert next(numbers) == 7


@pytest.mark.parametrize(
    ("fault", "error", "text"),
    [
        (chores.die, BrokenProcessPool, rf"{support.KILLED}.* on task 3 \(Square\)"),
        (chores.crash, unstuck.WorkerDied, rf"(?s){support.CRASH}.*support.py:\d+ in crash"),
        (chores.exit_quietly, SystemExit, "0"),
        (chores.stop_iteration, StopIteration, None),
        (chores.shard_error, chores.ShardError, "part-3: bad checksum"),
        (chores.lock, TypeError, "result cannot be pickled"),
        (chores.WontUnpickle, unstuck.TransferError, "result could not be unpickled"),
    ],
)
def test_a_fault_fails_its_task_alone_and_nothing_runs_twice(tmp_path, fault, error, text):
    tally = support.Tally(tmp_path)
    with ProcessPoolExecutor(2) as pool:
        futures = [pool.submit(chores.Square({3}, fault, tally=tally), n) for n in range(200)]
        with pytest.raises(error, match=text):
            futures.pop(3).result()
        assert [future.result() for future in futures] == [n * n for n in range(200) if n != 3]
    assert sorted(map(int, tally.lines())) == list(range(200))


@pytest.mark.parametrize(
    ("argument", "text"),
    [
        ({"guard": threading.Lock()}, r"args\[0\]\[<key 0>\] cannot"),
        (chores.WontUnpickle(), "unpickled"),
    ],
)
def test_an_argument_that_will_not_travel_fails_its_task_alone(argument, text):
    with ProcessPoolExecutor(1) as pool:
        bad, good = pool.submit(chores.echo, argument), pool.submit(chores.echo, 2)
        with pytest.raises(unstuck.TransferError, match=text):
            bad.result()
        assert good.result() == 2


def test_retries_run_a_killed_task_again_and_say_so(tmp_path, capfd):
    fuse = support.Fuse(tmp_path, times=2)
    with ProcessPoolExecutor(1, retries=2) as pool:
        assert pool.submit(chores.Square({3}, chores.die, fuse), 3).result() == 9
    assert fuse.blown == capfd.readouterr().err.count("run again") == 2


def test_task_timeout_ends_one_task_and_says_where_it_was():
    with ProcessPoolExecutor(1, task_timeout=1) as pool:
        stuck, later = pool.submit(chores.hang), pool.submit(chores.square, 4)
        with pytest.raises(
            unstuck.Timeout, match=r"(?s)task 0 \(hang\) timed out.*time.sleep\(3600\)"
        ):
            stuck.result()
        assert later.result() == 16


def test_max_memory_recycles_between_tasks():
    with ProcessPoolExecutor(1, max_memory="300MB") as pool:
        pids = list(pool.map(chores.leak, [110] * 7))
    assert len(set(pids)) >= 3
    assert len(set(pids[:2])) == 1


@support.linux_only
def test_max_memory_counts_a_leak_into_pages_that_came_with_the_fork(tmp_path):
    source = """
        import mmap, multiprocessing, os, psutil, unstuck

        STEP = 10 << 20
        table = mmap.mmap(-1, 40 * STEP, mmap.MAP_PRIVATE)

        def fill(part):
            table[part * STEP : (part + 1) * STEP] = b"x" * STEP
            return os.getpid(), psutil.Process().memory_info().rss

        for part in range(40):
            fill(part)
        context = multiprocessing.get_context("fork")
        with unstuck.ProcessPoolExecutor(1, context, max_memory="100MB") as pool:
            filled = list(pool.map(fill, range(40), chunksize=1))
        resident = [size for pid, size in filled if pid == filled[0][0]]
        print(len(resident), resident[-1] - resident[0])
    """
    parts, growth = map(int, support.run_script(tmp_path, source).stdout.split())
    assert growth < 30e6  # Each page was resident from the start.
    assert 5 <= parts <= 11


def test_max_tasks_per_child():
    with ProcessPoolExecutor(1, max_tasks_per_child=2) as pool:
        pids = list(pool.map(chores.pid, range(6)))
    assert [len(list(group)) for _, group in itertools.groupby(pids)] == [2, 2, 2]


def refuse(tally):
    tally.add("tried")
    raise ConnectionError("the database is down")


def test_a_failing_initializer_raises_its_own_error_once(tmp_path):
    tally = support.Tally(tmp_path)
    with ProcessPoolExecutor(1, initializer=refuse, initargs=(tally,)) as pool:
        with pytest.raises(ConnectionError, match="the database is down") as caught:
            pool.submit(abs, 1).result()
        with pytest.raises(BrokenProcessPool):
            pool.submit(abs, 1)
    assert isinstance(caught.value, BrokenProcessPool)
    assert tally.lines() == ["tried"]


def test_a_short_task_does_not_wait_behind_a_long_one(tmp_path):
    with ProcessPoolExecutor(2) as pool:
        long = pool.submit(chores.wait_for, tmp_path / "gate")
        assert list(pool.map(abs, range(2000))) == list(range(2000))
        assert not long.done()
        (tmp_path / "gate").touch()


def test_a_task_can_be_cancelled_unless_stock_would_have_queued_it(tmp_path):
    tally = support.Tally(tmp_path)
    with ProcessPoolExecutor(1) as pool:
        running = pool.submit(chores.wait_for, tmp_path / "gate", tmp_path / "started")
        support.wait_until((tmp_path / "started").exists)
        behind = [pool.submit(chores.Square(tally=tally), n) for n in range(20)]
        support.wait_until(behind[1].running)
        cancelled = [future.cancel() for future in (running, *behind)]
        (tmp_path / "gate").touch()
        assert not stock.wait(behind).not_done
    assert cancelled == [False] * 3 + [True] * 18
    assert tally.lines() == ["0", "1"]


def test_a_cancel_that_races_with_the_start_is_truthful(tmp_path):
    tally = support.Tally(tmp_path)
    with ProcessPoolExecutor(2) as pool:
        futures = [pool.submit(chores.Square(tally=tally), n) for n in range(3000)]
        futures[50].result()
        kept = [n for n, future in enumerate(futures) if n % 3 or not future.cancel()]
    assert sorted(map(int, tally.lines())) == kept


def test_terminate_workers_ends_what_runs(tmp_path):
    pool = ProcessPoolExecutor(1)
    running = pool.submit(chores.wait_for, tmp_path / "never", tmp_path / "started")
    *_, waiting = [pool.submit(abs, 1) for _ in range(3)]
    support.wait_until((tmp_path / "started").exists)
    pool.terminate_workers()
    assert isinstance(running.exception(), BrokenProcessPool)
    assert waiting.cancelled()


def linger(path):
    threading.Thread(target=support.wait_until, args=(path.exists,)).start()


def test_a_worker_that_will_not_exit_is_named(tmp_path):
    def hear(event):
        if "in its exit" in event["message"]:
            (tmp_path / "named").touch()

    with ProcessPoolExecutor(1, notice_after=0.5, on_event=hear) as pool:
        pool.submit(linger, tmp_path / "named")
    assert (tmp_path / "named").exists()


def test_a_dropped_executor_finishes_its_work():
    futures = [
        pool.submit(chores.square, n) for pool in [ProcessPoolExecutor(2)] for n in range(50)
    ]
    gc.collect()
    assert [future.result() for future in futures] == [n * n for n in range(50)]


def nested(number):
    with ProcessPoolExecutor(1) as inner:
        return inner.submit(chores.square, number).result()


def test_a_pool_inside_a_worker():
    with unstuck.Pool(1) as pool:
        assert pool.map(nested, [2, 3]) == [4, 9]


def test_the_cap_is_read_when_workers_start_and_beats_an_explicit_count(monkeypatch):
    with ProcessPoolExecutor(4) as pool:
        monkeypatch.setenv("UNSTUCK_MAX_WORKERS", "1")
        assert len(set(pool.map(chores.pid, range(300)))) == len(pool._processes) == 1


def test_large_arrays_go_there_and_back_and_stay_apart():
    numpy = pytest.importorskip("numpy")
    arrays = [numpy.full(1 << 20, n) for n in range(12)]
    with ProcessPoolExecutor(2) as pool:
        results = list(pool.map(functools.partial(numpy.add, 1), arrays))
    assert [(result.min(), result.max()) for result in results] == [(n, n) for n in range(1, 13)]


@pytest.mark.skipif(
    psutil.virtual_memory().available < 12e9 or support.WINDOWS, reason="needs 12 GB"
)
def test_a_result_above_2_gib():
    with ProcessPoolExecutor(1) as pool:
        result = pool.submit(bytes, (2 << 30) + 5).result()
    assert (len(result), result[-1]) == ((2 << 30) + 5, 0)


def test_a_long_chunk_gets_a_calm_progress_line(tmp_path):
    events = []

    def hear(event):
        if event.get("verdict") == "working" and (event["position"] or {}).get("total") == 100_000:
            events.append(event)
            (tmp_path / "seen").touch()

    with ProcessPoolExecutor(1, notice_after=1, on_event=hear) as pool:
        list(
            pool.map(
                functools.partial(dawdle, tmp_path / "seen"), range(100_000), chunksize=100_000
            )
        )
    assert " of 100,000" in events[0]["message"]
    assert "help" not in events[0]["message"]


def dawdle(until, _):
    if not until.exists():
        time.sleep(0.01)


@support.linux_only
def test_an_idle_pool_never_wakes():
    with ProcessPoolExecutor(2) as pool:
        pool.submit(abs, 1).result()
        (thread,) = [t for t in threading.enumerate() if t.name == "unstuck-pool"]
        watched = [psutil.Process(pid) for pid in (thread.native_id, *pool._processes)]

        def sleeps_through_a_second():
            before = [process.num_ctx_switches() for process in watched]
            time.sleep(1)
            return before == [process.num_ctx_switches() for process in watched]

        support.wait_until(sleeps_through_a_second)


@pytest.mark.parametrize("method", support.METHODS[:2])
def test_use_during_an_import(tmp_path, method):
    (tmp_path / "table.py").write_text(
        "import multiprocessing, unstuck\n"
        "class Row(int): pass\n"
        "OFFSET = 10\n"
        "def row(n): return Row(n + OFFSET)\n"
        f"with unstuck.ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:\n"
        "    ROWS = list(pool.map(row, range(3)))\n"
    )
    source = "import table; print(table.ROWS, type(table.ROWS[0]) is table.Row)"
    assert support.run_script(tmp_path, source).stdout.strip() == "[10, 11, 12] True"


def test_pending_work_is_finished_at_exit_and_torch_is_not_imported(tmp_path):
    source = """
        import sys, unstuck
        if __name__ == "__main__":
            pool = unstuck.ProcessPoolExecutor(1)
            for n in range(3):
                pool.submit(print, n, flush=True)
            assert not {"torch", "numpy"} & set(sys.modules)
    """
    assert support.run_script(tmp_path, source).stdout.split() == ["0", "1", "2"]


BUSY = """
    import sys, time, unstuck

    def train(_):
        try:
            print("training", flush=True)
            while True:  # Python misses a signal that comes just as a long sleep begins.
                time.sleep(0.1)
        finally:
            print("cleaned up", flush=True)

    if __name__ == "__main__":
        if sys.argv[1] == "map":
            list(unstuck.map(train, range(9), workers=1))
        with getattr(unstuck, sys.argv[1])(1) as pool:
            list(pool.map(train, range(1)))
"""


@support.needs_signals
@pytest.mark.parametrize("front", ["ProcessPoolExecutor", "Pool", "map"])
def test_ctrl_c_interrupts_running_tasks(tmp_path, front):
    process = support.start_script(tmp_path, BUSY, front)
    assert process.stdout.readline() == "training\n"
    os.killpg(process.pid, signal.SIGINT)
    done = support.finish(process)
    assert done.returncode == -signal.SIGINT
    assert done.stderr.strip().endswith("KeyboardInterrupt")


def test_nothing_outlives_a_killed_parent(tmp_path):
    process = support.start_script(tmp_path, BUSY, "ProcessPoolExecutor")
    assert process.stdout.readline() == "training\n"
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    support.finish(process)
    support.wait_until(lambda: not any(support.is_running(member.pid) for member in family))


@pytest.mark.parametrize("method", support.METHODS[:2])
def test_workers_share_the_parents_resource_tracker(tmp_path, method):
    """One of their own would unlink the parent's shared memory when they end."""
    source = """
        import multiprocessing, os, sys, unstuck
        from multiprocessing import resource_tracker

        def tracker():
            return os.fstat(resource_tracker.getfd()).st_ino

        if __name__ == "__main__":
            ours = tracker()
            with unstuck.ProcessPoolExecutor(1, multiprocessing.get_context(sys.argv[1])) as pool:
                assert pool.submit(tracker).result() == ours
    """
    if support.WINDOWS:
        pytest.skip("Windows has no resource tracker")
    support.run_script(tmp_path, source, method)


@pytest.mark.skipif(sys.version_info < (3, 13), reason="stock hangs too")
@pytest.mark.parametrize("method", support.METHODS[:2])
def test_a_worker_that_keeps_a_stock_executor_ends(tmp_path, method):
    source = """
        import concurrent.futures, multiprocessing, sys, unstuck
        context, kept = multiprocessing.get_context(sys.argv[1]), []

        def task():
            kept.append(concurrent.futures.ProcessPoolExecutor(1, context))
            return kept[0].submit(abs, -1).result()

        if __name__ == "__main__":
            with unstuck.ProcessPoolExecutor(1, context) as pool:
                print(pool.submit(task).result())
    """
    assert support.run_script(tmp_path, source, method).stdout == "1\n"
