import concurrent.futures
import itertools
import multiprocessing
import multiprocessing.pool
import multiprocessing.util
import signal
import threading

import chores
import pytest
import support

import unstuck

pytestmark = pytest.mark.usefixtures("leaves_nothing")


def everything(pool):
    heard = []
    return [
        pool.apply(chores.add, (1,), {"right": 2}),
        pool.map(chores.square, iter(range(30))),
        pool.map(chores.square, []),
        pool.starmap(chores.add, [(1, 2), (3, 4)], chunksize=5),
        list(pool.imap(chores.square, range(30))),
        list(pool.imap(chores.square, range(30), 4)),
        sorted(pool.imap_unordered(chores.square, range(30), 4)),
        pool.apply_async(chores.square, (3,), callback=heard.append).get(),
        pool.map_async(chores.square, range(3), callback=heard.append).get(),
        pool.starmap_async(chores.add, [(1, 1)], callback=heard.append).get(),
        pool.apply_async(chores.divide, error_callback=lambda e: heard.append(type(e))).wait(),
        heard,
    ]


@pytest.mark.parametrize("method", support.METHODS[:2])
def test_every_method_gives_what_stock_gives(method):
    context = multiprocessing.get_context(method)
    with unstuck.Pool(2, context=context) as ours, context.Pool(2) as stock:
        assert isinstance(ours, multiprocessing.pool.Pool)
        assert everything(ours) == everything(stock)


def who_am_i(_=None):
    me = multiprocessing.current_process()
    return me.name.partition("-")[0], me.daemon, multiprocessing.parent_process().pid, me.authkey[:]


def finalize_with(path):
    multiprocessing.util.Finalize(None, path.touch, exitpriority=0)


@pytest.mark.parametrize("method", support.METHODS[:2])
def test_workers_look_like_stocks_and_run_their_finalizers(tmp_path, method):
    context = multiprocessing.get_context(method)
    ours = unstuck.Pool(1, finalize_with, (tmp_path / "finalized",), context=context)
    with context.Pool(1) as stock:
        assert ours.apply(who_am_i) == stock.apply(who_am_i)
    ours.close()
    ours.join()
    assert (tmp_path / "finalized").exists()


@pytest.mark.parametrize(
    ("fault", "error", "text"),
    [
        (chores.die, unstuck.WorkerDied, r"on item 3 \(Square\)"),
        (chores.exit_quietly, RuntimeError, r"sys.exit\(0\)"),
        (chores.stop_iteration, StopIteration, None),
        (chores.lock, multiprocessing.pool.MaybeEncodingError, "_thread.lock"),
    ],
)
def test_a_fault_fails_the_map_and_the_pool_lives(fault, error, text):
    with unstuck.Pool(2) as pool:
        with pytest.raises(error, match=text):
            pool.map(chores.Square({3}, fault), range(10), chunksize=5)
        assert pool.map(chores.square, range(4)) == [0, 1, 4, 9]


def test_stop_iteration_does_not_end_an_imap_in_silence():
    with unstuck.Pool(1) as pool, pytest.raises(RuntimeError, match="StopIteration"):
        list(pool.imap(chores.Square({3}, chores.stop_iteration), range(10)))


def test_imap_reads_an_endless_input_lazily():
    with unstuck.Pool(2) as pool:
        assert list(itertools.islice(pool.imap(abs, itertools.count()), 5)) == list(range(5))


def test_iterating_after_the_pool_has_ended_finishes_or_raises():
    pool = unstuck.Pool(1)
    closed = pool.imap(chores.square, range(500))
    pool.close()
    assert list(closed) == [n * n for n in range(500)]
    pool.join()
    with unstuck.Pool(1) as pool:
        terminated = pool.imap(chores.hang, range(5))
    with pytest.raises(unstuck.WorkerError, match="inside the `with` block"):
        list(terminated)


def test_a_callback_that_raises_stops_nothing(monkeypatch):
    reported = []
    monkeypatch.setattr(threading, "excepthook", lambda error: reported.append(error.exc_type))
    with unstuck.Pool(1) as pool:
        assert pool.apply_async(abs, (-1,), callback=chores.divide).get() == 1
        assert pool.apply(abs, (-2,)) == 2
    assert reported == [ZeroDivisionError]


def test_maxtasksperchild():
    with unstuck.Pool(1, maxtasksperchild=1) as pool:
        assert len(set(pool.map(chores.pid, range(3), chunksize=1))) == 3


@support.needs_signals
def test_ctrl_c_still_ends_the_program_by_sigint_after_an_import_at_exit(tmp_path):
    """Python forgets the interrupt at any eval(), which many imports call."""
    source = """
        import multiprocessing.util, unstuck

        if __name__ == "__main__":
            pool = unstuck.Pool(1)
            multiprocessing.util.Finalize(None, eval, ["print(True)", {}], exitpriority=0)
            raise KeyboardInterrupt
    """
    done = support.run_script(tmp_path, source, check=False)
    assert done.stdout == "True\n"
    assert done.returncode == -signal.SIGINT


def test_every_thread_that_waits_for_one_result_gets_it(tmp_path):
    with unstuck.Pool(1) as pool, concurrent.futures.ThreadPoolExecutor(4) as threads:
        result = pool.apply_async(support.wait_until, [(tmp_path / "go").exists])
        waits = [threads.submit(result.get, limit) for limit in (None, None, 600, 600)]
        for limit in (-1, 0, 0.01):
            with pytest.raises(multiprocessing.TimeoutError):
                result.get(limit)
        (tmp_path / "go").touch()
        assert [wait.result() for wait in waits] == [True] * 4
