"""The order of a Pool's calls and callbacks, and what is left of them after terminate()."""

import itertools
import multiprocessing
import os
import queue
import signal
import threading
import time

import chores
import pytest
import support

import unstuck
from unstuck._pools import call_order

pytestmark = pytest.mark.usefixtures("leaves_nothing")
_seen = []


def see(item):
    _seen.append(item)


def count_seen():
    return len(_seen)


def test_inputs_that_share_an_iterator_are_drawn_one_after_the_other():
    rows = iter(range(900))
    with unstuck.Pool(2) as pool:
        train, test = pool.imap(abs, itertools.islice(rows, 700)), pool.imap(abs, rows)
        assert (list(test), list(train)) == (list(range(700, 900)), list(range(700)))


def test_a_later_call_waits_for_an_earlier_input():
    with unstuck.Pool(1) as pool:
        pool.map_async(see, dict.fromkeys(range(500)))
        pool.imap(see, iter(range(500)))
        assert pool.apply(count_seen) == 1000


def test_close_waits_for_the_calls_behind_an_input():
    pool, items = unstuck.Pool(1), queue.Queue()
    first, second = pool.imap(abs, iter(items.get, None)), pool.map_async(abs, [-2])
    pool.close()
    for item in (-1, None):
        items.put(item)
    pool.join()
    assert (list(first), second.get(0)) == ([1], [2])


def test_terminate_waits_for_the_item_that_is_being_drawn_and_drops_the_input():
    log = []

    def rows(name):
        try:
            for number in itertools.count():
                time.sleep(0.1)
                yield number
        finally:
            log.append(name)

    with unstuck.Pool(1) as pool:
        first, never_begun = pool.imap(abs, rows("first")), pool.imap(abs, rows("second"))
        next(first)
    assert log == ["first"]
    with pytest.raises(unstuck.WorkerError, match="terminated"):
        next(never_begun)


def test_terminate_does_not_wait_for_ever_for_an_input_that_blocks(monkeypatch):
    monkeypatch.setattr(call_order, "_LONGEST_BLOCK", 0.05)
    items = queue.Queue()
    items.put(-1)
    with unstuck.Pool(1) as pool:
        assert next(pool.imap(abs, iter(items.get, None))) == 1
    items.put(None)


def test_terminate_waits_for_an_input_that_works_and_says_where_it_is(monkeypatch):
    monkeypatch.setattr(call_order, "_LONGEST_BLOCK", 0.05)
    said, is_drawing = [], threading.Event()

    def slow_rows():
        yield -1
        is_drawing.set()
        support.wait_until(lambda: any("an input's next item" in e["message"] for e in said))
        said.append("finished")

    with unstuck.Pool(1, notice_after=0.5, on_event=said.append, quiet=True) as pool:
        assert next(pool.imap(abs, slow_rows())) == 1
        is_drawing.wait()
    assert "finished" in said


def test_a_result_that_terminate_cut_off_is_not_ready():
    with unstuck.Pool(1) as pool:
        done = pool.apply_async(abs, [-1])
        done.wait()
        cut_off = pool.apply_async(chores.hang, [0]), pool.map_async(chores.hang, range(3))
    assert done.ready() and done.get() == 1
    for result in cut_off:
        assert not result.ready()
        with pytest.raises(multiprocessing.TimeoutError):
            result.get(0.01)
        with pytest.raises(unstuck.WorkerError, match="terminated"):
            result.get()


def test_tasks_go_on_while_a_callback_blocks_and_results_keep_their_order(tmp_path):
    tally, results = support.Tally(tmp_path), queue.Queue(1)
    with unstuck.Pool(1) as pool:
        for number in range(20):
            pool.apply_async(tally.add, [number], callback=lambda _, n=number: results.put(n))
            support.wait_until(lambda n=number: len(tally.lines()) > n)
        last = pool.apply_async(abs, [-1])
        last.wait(0.2)
        was_ready = last.ready()
        assert [results.get() for _ in range(20)] == list(range(20))
        assert not was_ready and last.get() == 1


def large_result(tally):
    tally.add("ran")
    time.sleep(0.03)  # Tasks this long are sent one at a time.
    return bytes(2 << 20)


def test_large_results_do_not_pile_up_behind_a_callback(tmp_path):
    tally, go = support.Tally(tmp_path), threading.Event()
    with unstuck.Pool(1) as pool:
        options = {"args": [tally], "callback": lambda _: go.wait()}
        results = [pool.apply_async(large_result, **options) for _ in range(12)]
        support.wait_until(tally.lines)
        time.sleep(0.8)
        ran = len(tally.lines())
        go.set()
        assert all(len(result.get()) == 2 << 20 for result in results)
    assert ran <= 4


def test_no_callback_runs_after_one_has_terminated_the_pool(tmp_path):
    pool, go, hits = unstuck.Pool(1), threading.Event(), []
    pool.apply_async(int, callback=lambda _: go.wait())
    for number in range(50):
        pool.apply_async(abs, [number], callback=lambda n: (hits.append(n), pool.terminate()))
    pool.apply_async((tmp_path / "all ran").touch)
    pool.close()
    support.wait_until((tmp_path / "all ran").exists)
    go.set()
    pool.join()
    assert hits == [0]


@support.needs_signals
@pytest.mark.parametrize("kind", [unstuck.Pool, unstuck.ProcessPoolExecutor])
def test_a_caught_ctrl_c_in_the_wait_for_the_end_loses_nothing(tmp_path, kind):
    pool, has_gone = kind(1), (tmp_path / "go").exists
    if kind is unstuck.Pool:
        get, wait = pool.apply_async(support.wait_until, [has_gone]).get, pool.join
        pool.close()
    else:
        get, wait = pool.submit(support.wait_until, has_gone).result, pool.shutdown
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            wait()
    finally:
        signal.signal(signal.SIGALRM, before)
    (tmp_path / "go").touch()
    wait()
    assert get(0) is True


def surroundings_once_all_run(tally, count):
    tally.add("here")
    support.wait_until(lambda: len(tally.lines()) == count)
    return os.environ["DEVICE"], os.path.basename(os.getcwd())


def test_a_spawned_worker_starts_in_the_surroundings_of_its_submit(tmp_path, monkeypatch):
    tally, futures = support.Tally(tmp_path), []
    with unstuck.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for name in "ab":
            (tmp_path / name).mkdir()
            with monkeypatch.context() as patch:
                patch.chdir(tmp_path / name)
                patch.setenv("DEVICE", name)
                futures.append(pool.submit(surroundings_once_all_run, tally, 2))
    assert sorted(future.result() for future in futures) == [("a", "a"), ("b", "b")]


def test_join_waits_until_every_call_of_a_broken_pool_has_failed():
    pool, errors = unstuck.Pool(1, chores.divide), []
    pool.imap(abs, (time.sleep(0.3) or number for number in range(99)))
    pool.apply_async(abs, [1], error_callback=errors.append)
    pool.close()
    pool.join()
    assert len(errors) == 1


def test_the_exit_calls_no_error_callback_and_waits_for_a_callbacks_thread(tmp_path):
    source = """
        import threading, time, unstuck

        def save_later(_):
            threading.Timer(0.5, print, ["saved"]).start()

        if __name__ == "__main__":
            pool, executor = unstuck.Pool(1), unstuck.ProcessPoolExecutor(1)
            pool.apply_async(time.sleep, [3600], error_callback=print)
            executor.submit(time.sleep, 0.2).add_done_callback(save_later)
    """
    assert support.run_script(tmp_path, source).stdout == "saved\n"


def test_a_pool_that_draws_on_another_ends_first_at_exit(tmp_path):
    source = """
        import time, unstuck

        def relay():
            try:
                yield from first.imap(time.sleep, [0.1] * 999)
            except Exception as error:
                print(error)

        if __name__ == "__main__":
            first, second = unstuck.Pool(1), unstuck.Pool(1)
            print(next(second.imap(str, relay())))
    """
    assert support.run_script(tmp_path, source).stdout == "None\n"
