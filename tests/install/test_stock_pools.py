"""Stock's executor and Pool, and their subclasses, after install()."""

import gc
import multiprocessing
import multiprocessing.dummy
import multiprocessing.pool
import os
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest
import support

import unstuck

pytestmark = pytest.mark.usefixtures("installed", "leaves_nothing")
CONTEXT = multiprocessing.get_context(support.METHODS[0])


class Counting(ProcessPoolExecutor):
    """Defined before install(), and with names that our own class uses too."""

    def __init__(self):
        super().__init__(2, CONTEXT)
        self._pool, self._open, self.shut = [], None, False

    def submit(self, fn, *args):
        self._pool.append(fn)
        return ProcessPoolExecutor.submit(self, fn, *args)

    def shutdown(self, wait=True):
        self.shut = True
        super().shutdown(wait)


class Doubling(multiprocessing.pool.Pool):
    def apply_async(self, func, args=(), kwds={}):  # noqa: B006
        return multiprocessing.pool.Pool.apply_async(self, func, [2 * arg for arg in args], kwds)


class Reaching(multiprocessing.pool.Pool):
    def backlog(self):
        return self._taskqueue.qsize()


class Greeting(CONTEXT.Process):
    def run(self):
        os.environ["GREETED"] = "yes"
        super().run()


class GreetingContext(type(CONTEXT)):
    Process = Greeting


def fail():
    raise KeyError("some key")


def test_an_executors_subclass_keeps_its_methods_and_survives_a_death():
    with Counting() as executor:
        with pytest.raises(unstuck.WorkerDied):
            executor.submit(support.kill).result()
        assert list(executor.map(abs, [-1, -2, -3])) == [1, 2, 3]
    assert type(executor) is Counting
    assert len(executor._pool) == 4 and executor.shut


def test_a_pools_subclass_keeps_its_methods_and_survives_a_death():
    with Doubling(2, context=CONTEXT) as pool:
        with pytest.raises(unstuck.WorkerDied):
            pool.apply(support.kill)
        assert pool.apply(abs, [-2]) == 4
        assert pool.starmap(pow, [(2, 3)]) == list(pool.imap(abs, [-8])) == [8]
        assert "state=RUN" in repr(pool)
    with pytest.raises(ValueError, match="not running"):
        pool.map(abs, [1])


def test_thread_pools_stay_threads():
    for kind in (multiprocessing.pool.ThreadPool, multiprocessing.dummy.Pool):
        with kind(1) as pool:
            assert pool.apply(threading.current_thread) is pool._pool[0]


def test_a_subclass_that_uses_stocks_inner_parts_is_left_to_stock():
    with Reaching(1, context=CONTEXT) as pool:
        assert (pool.apply(abs, [-1]), pool.backlog()) == (1, 0)


def test_so_is_stocks_class_with_such_a_method_added(monkeypatch):
    monkeypatch.setattr(multiprocessing.pool.Pool, "backlog", Reaching.backlog, raising=False)
    with CONTEXT.Pool(1) as pool:
        assert (pool.apply(abs, [-1]), pool.backlog()) == (1, 0)


def test_a_context_with_its_own_processes_is_left_to_stock():
    with ProcessPoolExecutor(1, GreetingContext()) as executor:
        assert executor.submit(os.getenv, "GREETED").result() == "yes"


def test_a_missing_inner_part_is_explained():
    with CONTEXT.Pool(1) as pool, pytest.raises(AttributeError, match=r"unstuck\.uninstall\(\)"):
        pool._taskqueue  # noqa: B018


def test_pools_go_on_as_they_began_across_install_and_uninstall():
    with ProcessPoolExecutor(1, CONTEXT) as ours:
        unstuck.uninstall()
        with ProcessPoolExecutor(1, CONTEXT) as stock:
            assert ours.submit(lambda: 1).result() == 1
            unstuck.install()
            assert list(stock.map(abs, [-1])) == [1] and stock._call_queue


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [ProcessPoolExecutor, multiprocessing.pool.Pool])
def test_bad_arguments_raise_stocks_types(kind):
    with pytest.raises(ValueError, match="greater than 0"):
        kind(0)
    with pytest.raises(TypeError, match="callable"):
        kind(initializer=1)
    gc.collect()  # their finalizers must not complain


def test_a_dropped_pool_warns_once():
    with pytest.warns(ResourceWarning, match="unclosed running") as caught:
        CONTEXT.Pool(1)
        gc.collect()
    assert len([w for w in caught if "unclosed running" in str(w.message)]) == 1


def test_the_workers_traceback_has_stocks_form():
    with ProcessPoolExecutor(1, CONTEXT) as executor, CONTEXT.Pool(1) as pool:
        for call in (executor.submit(fail).result, pool.apply_async(fail).get):
            with pytest.raises(KeyError) as caught:
                call()
            assert 'raise KeyError("some key")' in caught.value.__cause__.tb


@pytest.mark.parametrize("method", support.METHODS[:2])
def test_cancel_futures_spares_what_stock_would_have_queued(tmp_path, method):
    executor = ProcessPoolExecutor(2, multiprocessing.get_context(method))
    gate = tmp_path / "gate"
    futures = [executor.submit(support.wait_until, gate.exists) for _ in range(6)]
    assert (len(executor._processes), len(executor._pending_work_items)) == (2, 6)
    executor.shutdown(wait=False, cancel_futures=True)
    assert [future.cancelled() for future in futures] == [False] * 3 + [True] * 3
    gate.touch()
    assert futures[0].result() and futures[1].result()


def is_daemon():
    return multiprocessing.current_process().daemon


def test_handles_say_whether_their_workers_are_daemons():
    with CONTEXT.Pool(1) as pool, ProcessPoolExecutor(1, CONTEXT) as executor:
        inside = [pool.apply(is_daemon), executor.submit(is_daemon).result()]
        outside = [handle.daemon for handle in (*pool._pool, *executor._processes.values())]
    assert outside == inside == [True, False]
