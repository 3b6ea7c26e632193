"""joblib's backend."""

import multiprocessing
import os
import sys
import time

import pytest
import support

import unstuck

joblib = pytest.importorskip("joblib")
np = pytest.importorskip("numpy")
Parallel, delayed = joblib.Parallel, joblib.delayed


@pytest.fixture(autouse=True)
def _backend():
    from unstuck._pools import joblib_backend

    unstuck.register_joblib_backend()
    with joblib.parallel_config(backend="unstuck", n_jobs=2):
        yield
    joblib_backend._spare.discard()


def test_closures_generators_and_nesting_on_workers_that_are_kept():
    offset = 10
    assert Parallel()(delayed(lambda n: n + offset)(n) for n in range(200)) == [*range(10, 210)]
    from unstuck._pools import joblib_backend

    workers = set(joblib_backend._spare._kept[0][1]._processes)
    stream = Parallel(return_as="generator")(delayed(os.getpid)() for _ in range(20))
    assert set(stream) <= workers
    nested = delayed(lambda: Parallel(2)(delayed(abs)(-n) for n in range(3)))
    assert Parallel()([nested()]) == [[0, 1, 2]]


def test_large_arrays_are_mapped_once_and_removed(tmp_path):
    large, small = np.arange(200_000), np.arange(5)
    look = delayed(lambda array: (getattr(array, "filename", None), array[:3]))
    seen = Parallel(temp_folder=str(tmp_path))(map(look, (large, large, small)))
    assert seen[0][0] == seen[1][0] and str(tmp_path) in seen[0][0] and seen[2][0] is None
    assert [part.tolist() for _, part in seen] == [[0, 1, 2]] * 3
    assert list(tmp_path.iterdir()) == []
    output = np.memmap(tmp_path / "output", int, "w+", shape=3)
    Parallel()(delayed(lambda array, n: array.put(n, n + 1))(output, n) for n in range(3))
    assert output.tolist() == [1, 2, 3]


def test_native_threads_are_capped_in_workers_only(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with joblib.parallel_config(backend="unstuck", inner_max_num_threads=3):
        assert Parallel(2)([delayed(os.getenv)("OMP_NUM_THREADS")]) == ["3"]
    assert "OMP_NUM_THREADS" not in os.environ


def test_failures_are_raised_and_the_next_call_works():
    with Parallel() as parallel:
        with pytest.raises(unstuck.WorkerDied, match=support.KILLED):
            parallel([delayed(support.kill)(), delayed(time.sleep)(9999)])
        with pytest.raises(ZeroDivisionError):
            parallel([delayed(divmod)(1, 0)])
        with pytest.raises(TypeError, match="pickle"):
            parallel([delayed(id)(sys._getframe())])
        assert parallel([delayed(abs)(-1)]) == [1]
    with pytest.raises(multiprocessing.TimeoutError):
        Parallel(timeout=0.1)([delayed(time.sleep)(9999)])


def test_a_kept_worker_sees_the_scripts_globals_as_they_are_now(tmp_path):
    source = """
        import joblib, unstuck
        unstuck.install()
        class Box:
            pass
        def read():
            return Box(), value
        for value in (1, 2):
            [(box, seen)] = joblib.Parallel(2, backend="unstuck")([joblib.delayed(read)()])
            print(type(box) is Box, seen)
    """
    done = support.run_script(tmp_path, source)
    assert (done.stdout, done.stderr) == ("True 1\nTrue 2\n", "")


def test_it_works_inside_a_worker_of_loky(tmp_path):
    source = """
        import joblib, unstuck
        unstuck.install()
        def inner():
            return joblib.Parallel(2, backend="unstuck")([joblib.delayed(abs)(-1)])
        print(joblib.Parallel(2)([joblib.delayed(inner)()]))
    """
    assert support.run_script(tmp_path, source).stdout == "[[1]]\n"
