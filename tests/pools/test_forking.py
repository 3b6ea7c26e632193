"""Which pools fork their workers as stock does, and which have a keeper."""

import contextlib
import errno
import itertools
import multiprocessing
import os
import signal
import threading

import pytest
import support

import unstuck

pytestmark = [
    support.needs_fork,
    pytest.mark.usefixtures("leaves_nothing"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
STATE = {"value": 0}


def value():
    return STATE["value"]


@pytest.fixture(autouse=True)
def _default_sigchld():
    """torch's own loader, which other tests run, leaves a handler behind."""
    before = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGCHLD, before or signal.SIG_DFL)


def fork():
    return multiprocessing.get_context("fork")


def test_a_plain_pool_forks_as_stock_does(tmp_path):
    script = """
        import concurrent.futures, multiprocessing, os, sys, unstuck

        if sys.argv[1] == "ours":
            unstuck.install()
        multiprocessing.set_start_method("fork")
        forks, generation = [], 0
        os.register_at_fork(after_in_child=lambda: forks.append(1))

        def look():
            return os.getppid(), len(forks), generation

        with concurrent.futures.ProcessPoolExecutor(2) as executor:
            assert executor.submit(look).result() == (os.getpid(), 1, 0)
        with multiprocessing.Pool(1) as pool:
            generation = 1
            assert pool.apply(look) == (os.getpid(), 1, 0)
            pool.apply_async(os._exit, [1])
            assert pool.apply(look) == (os.getpid(), 1, 1)
    """
    for side in ("stock", "ours"):
        support.run_script(tmp_path, script, side)


@pytest.mark.parametrize(
    "options",
    [{"retries": 1}, {"task_timeout": 600}, {"max_memory": "9GB"}],
)
def test_a_pool_that_replaces_workers_by_design_starts_them_alike(options, monkeypatch):
    with unstuck.ProcessPoolExecutor(1, fork(), quiet=True, **options) as pool:
        first = pool.submit(os.getpid).result()
        monkeypatch.setitem(STATE, "value", 1)
        assert isinstance(pool.submit(support.kill).exception(), unstuck.WorkerDied)
        assert pool.submit(os.getpid).result() != first
        assert pool.submit(value).result() == 0


def test_workers_outlive_the_thread_that_made_their_pool():
    pools = []
    maker = threading.Thread(target=lambda: pools.append(unstuck.Pool(1, context=fork())))
    maker.start()
    maker.join()
    with pools[0] as pool:
        [worker] = pool._pool
        assert [pool.apply(os.getpid) for _ in range(50)] == [worker.pid] * 50


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)


@pytest.mark.parametrize("handler", [signal.SIG_IGN, reap])
def test_a_program_that_reaps_its_children_is_their_parent_and_hears_of_a_death(handler):
    signal.signal(signal.SIGCHLD, handler)
    with unstuck.ProcessPoolExecutor(1, fork(), quiet=True) as pool:
        assert pool.submit(os.getppid).result() == os.getpid()
        error = str(pool.submit(support.kill).exception())
    # The pool's thread may reap it before the handler does.
    assert "may hide the exit code" in error or (handler is reap and "SIGKILL" in error)


@pytest.mark.parametrize(
    ("library", "part"), [("numpy.random", "numpy.random._pickle"), ("torch", "torch.autograd")]
)
def test_a_replacement_leaves_alone_a_library_that_was_half_imported(tmp_path, library, part):
    script = """
        import _imp, multiprocessing, os, random, sys, unstuck

        def is_half_imported():
            return random.random() < 1 and sys.modules[sys.argv[1]].__spec__._initializing

        class Gate:
            def find_spec(self, name, *_):
                if name == sys.argv[2] and not seen:
                    _imp.release_lock()  # A fork needs it, and only finders run under it.
                    try:
                        pool.apply_async(os._exit, [1]).wait()
                        seen.append(pool.apply_async(is_half_imported).get(float(sys.argv[3])))
                    finally:
                        _imp.acquire_lock()

        seen, fork = [], multiprocessing.get_context("fork")
        with unstuck.Pool(1, context=fork) as pool:
            sys.meta_path.insert(0, Gate())
            __import__(sys.argv[1])
        assert seen == [True]
    """
    support.run_script(tmp_path, script, library, part, str(support.PATIENCE))


@pytest.mark.parametrize("number", [errno.EAGAIN, errno.ENOMEM])
@pytest.mark.parametrize("refused", [2, 3], ids=["at the start", "for a replacement"])
def test_a_pool_goes_on_with_fewer_workers_if_a_fork_is_refused(monkeypatch, number, refused):
    real_fork, calls = os.fork, itertools.count(1)

    def limited_fork():
        if next(calls) == refused:
            raise OSError(number, os.strerror(number))
        return real_fork()

    monkeypatch.setattr(os, "fork", limited_fork)
    events = []
    options = {"context": fork(), "on_event": events.append, "quiet": True}
    with unstuck.Pool(2, **options) as pool:
        pool.apply_async(support.kill).wait()
        support.wait_until(lambda: "fewer_processes" in [event["kind"] for event in events])
        assert pool.map(abs, range(8), 1) == list(range(8))
