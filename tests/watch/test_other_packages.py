"""The pools of multiprocess and loky keep their own workers, which are watched."""

import re
import sys
import textwrap

import pytest
import support
from why_targets import side_by_side

pytest.importorskip("pathos")
pytest.importorskip("joblib")

# Each script follows this. Its functions go to the workers by value.
TASKS = """\
import os, re, signal, sys, threading, time, warnings
import multiprocess, support, unstuck
from joblib import Parallel, delayed
from joblib.externals.loky.process_executor import TerminatedWorkerError

def work(item):
    if item == "crash":
        support.crash()
    if item == "kill":
        support.kill()
    if item == "_exit":
        os._exit(0)
    if item == "exit":
        sys.exit(3)
    if item == "deadlock":
        lock = threading.Lock(); lock.acquire(); lock.acquire()
    if item == "wait":
        while not is_told_of_the_worker(" in work:"):
            time.sleep(0.2)
    if item == "loop":
        for _ in [0] * 100_000:
            time.sleep(0.01)
            if is_told_of_the_worker("is working: .* of 100,000"):
                break
    return item

def through_joblib(items, workers=2, function=work):
    return Parallel(workers)(delayed(function)(item) for item in items)

def through_pathos(items, workers=2, function=work):
    from pathos.pools import ProcessPool
    return ProcessPool(workers).map(function, items)

def is_logged(text, times=1):
    return os.path.exists("log") and open("log").read().count(text) >= times

# The watchdog's notice about the whole job may come first, and has the same line.
def is_told_of_the_worker(pattern):
    return os.path.exists("log") and re.search(f"on item 1 .work., .*{pattern}", open("log").read())

def notes_of(error):
    return "\\n".join(getattr(error, "__notes__", []))

def error_of(call, *args):
    try:
        call(*args)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")

if __name__ == "__main__":
"""
PACKAGES = "joblib", "pathos"


@pytest.fixture
def run(run):
    def run_body(body, *flags, **variables):
        return run(TASKS + textwrap.indent(textwrap.dedent(body), "    "), flags=flags, **variables)

    return run_body


def test_a_death_has_its_cause_item_function_and_line(run, subtests):
    expected = {
        "crash": rf"{support.CRASH}.* on item 40 \(work\)\n  at \S+:\d+ in crash",
        "kill": rf"{support.KILLED} on item 40 \(work\)\n  in work, defined at job.py:6",
        "_exit": r"code 0 through os._exit\(0\) on item 40 \(work\)\n  at job.py:12 in work:  os._",
    }

    def check(package):
        done = run(f"""
            from pathos.pools import ProcessPool
            for count, fault in enumerate({list(expected)}, 1):
                items = [*range(40), fault, 41]
                if {package == "joblib"}:
                    error = error_of(through_joblib, items)
                    assert type(error) is TerminatedWorkerError and "unstuck" not in str(error)
                    print(error, notes_of(error))
                else:
                    lost = ProcessPool(2).amap(work, items)
                    support.wait_until(lambda: is_logged('"death"', count))
                    assert not lost.ready()
            assert through_{package}(range(9)) == list(range(9))
        """)
        told = done.stdout if package == "joblib" else done.stderr
        for pattern in expected.values():
            assert re.search(pattern, told), told
        assert [event["kind"] for event in done.events] == ["death"] * 3
        assert done.events[1]["out_of_memory"] is False and "--retries" not in told
        if package == "joblib":  # Its own words and the dump that they promise are kept.
            assert done.stdout.count("was unexpectedly terminated") == 3
            assert "most recent call first" in done.stderr
            assert ("unstuck:" in done.stderr) == (sys.version_info < (3, 11))

    side_by_side(check, PACKAGES, subtests)


def test_an_exit_and_a_death_while_unpickling_are_named(run, subtests):
    def check(method):
        done = run(f"""
            class Fatal:
                def __reduce__(self):
                    return work, ("kill",)

            with multiprocess.get_context({method!r}).Pool(1) as pool:
                pool.apply_async(work, ["exit"])
                pool.map_async(work, [Fatal()])
                support.wait_until(lambda: is_logged('"death"', 2))
                assert type(error_of(pool.apply, int, ["x"])) is ValueError
        """)
        assert "code 3 through sys.exit on a task (work)\n  at job.py:14" in done.stderr
        assert "on a task that it was unpickling" in done.stderr

    side_by_side(check, support.METHODS, subtests)


def test_a_stall_gets_its_line_and_position(run, subtests):
    def check(case):
        package, item, pattern = case
        done = run(f"assert through_{package}([0, {item!r}])[0] == 0", "--notice-after", "0.5")
        assert re.search(rf"on item 1 \(work\), {pattern}", done.stderr), done.stderr

    cases = [("wait", r".*(\n  .*)*job.py:1[89] in work:  ")]
    cases += [("loop", r"is working: .* [\d,]+ of 100,000")] * (sys.platform == "linux")
    side_by_side(check, [(package, *case) for package in PACKAGES for case in cases], subtests)


def test_a_long_chunk_gets_a_progress_line(run):
    done = run(
        """
            def step(item, seen=[]):
                if seen or is_logged("to 4999 (step), is working"):
                    seen.append(item)
                else:
                    time.sleep(0.01)

            with multiprocess.Pool(1) as pool:
                pool.map(step, range(5000), chunksize=5000)
        """,
        *("--notice-after", "0.5"),
    )
    assert re.search(r"on items 0 to 4999 \(step\), is working: item \S+ of 5,000", done.stderr)


@support.linux_only
def test_a_deadlocked_worker_is_told_of_and_ended_only_on_request(run, subtests):
    def check(package):
        flags = "--notice-after", "1", "--exit-if-stuck", "15"
        done = run(f"through_{package}([0, 'deadlock'])", *flags, check=False)
        assert re.search(r"on item 1 \(work\), is deadlocked.*(\n  .*)*job.py:16", done.stderr)
        assert done.returncode == 124 and "death" not in [event["kind"] for event in done.events]

    side_by_side(check, PACKAGES, subtests)


def test_max_workers_is_obeyed_and_the_rest_stays_theirs(run):
    done = run(
        """
            import numpy
            def facts(item):
                time.sleep(0.02)
                return os.getpid(), type(item).__name__, os.environ.get("OMP_NUM_THREADS")

            assert len(set(through_pathos(range(12), 3, facts))) == 1
            arrays = [numpy.zeros(200_000)] * 6
            (first,) = set(through_joblib(arrays, 20, facts))
            assert first[1:] == ("memmap", "1")
            assert set(through_joblib(arrays, 20, facts)) == {first}
            assert set(through_joblib(arrays, 21, facts)) == {first}
            assert type(error_of(through_joblib, ["x"], 20, int)) is ValueError
        """,
        *("--max-workers", "1"),
        LOKY_MAX_CPU_COUNT="2",
        OMP_NUM_THREADS="1",
    )
    assert (done.stderr, done.events) == ("", [])


def test_healthy_pools_are_silent_and_leave_nothing(run):
    done = run("""
            import gc, psutil
            from joblib.externals import loky
            me = psutil.Process()

            def use():
                with multiprocess.Pool(2, maxtasksperchild=1) as pool:
                    assert pool.map(work, range(3), chunksize=1) == [0, 1, 2]
                    pool.apply_async(time.sleep, [600])
                executor = loky.ProcessPoolExecutor(1, timeout=0.01)
                assert executor.submit(work, 1).result() == 1
                support.wait_until(lambda: not executor._processes)
                support.wait_until(executor.submit(time.sleep, 600).running)
                executor.shutdown(kill_workers=True)

            def held():
                gc.collect()
                return threading.active_count(), support.WINDOWS or me.num_fds()

            warnings.simplefilter("ignore")
            use()
            before = held()
            use()
            support.wait_until(lambda: all(now <= then for now, then in zip(held(), before)))
    """)
    assert (done.stderr, done.events) == ("", [])


@support.needs_signals
def test_ctrl_c_is_no_death(run):
    done = run("""
            def interrupt():
                os.killpg(0, signal.SIGINT)
                time.sleep(600)

            with multiprocess.Pool(1) as pool:
                first = pool._pool[0]
                try:
                    pool.apply_async(interrupt)
                    while True:  # Python misses a signal that comes just as a wait begins.
                        time.sleep(0.01)
                except KeyboardInterrupt:
                    support.wait_until(lambda: pool._pool and pool._pool[0] is not first)
                    print("interrupted")
    """)
    assert done.stdout == "interrupted\n" and done.events == []


def test_verbose_lists_watched_pools_and_those_left_to_stock(run):
    done = run(
        """
            import concurrent.futures, multiprocess.pool, pathos.pools
            through_joblib([1])
            through_pathos([1])
            multiprocess.pool.ThreadPool(1).terminate()
            concurrent.futures.ThreadPoolExecutor(1)
            error_of(lambda: pathos.pools.ParallelPool(1, nodes=1))  # Refused, it starts no server.
        """,
        "--verbose",
    )
    assert re.findall(r"(?m)^unstuck: (.*) at job.py:\d+(.*)", done.stderr) == [
        ("watched: joblib.executor.MemmappingExecutor", ""),
        ("watched: multiprocess.pool.Pool", ""),
        ("left to stock: multiprocess.pool.ThreadPool", ": it runs threads"),
        ("left to stock: concurrent.futures.thread.ThreadPoolExecutor", ": it runs threads"),
        ("left to stock: pathos.parallel.ParallelPool", ": unstuck does not reach its package"),
    ]


def test_install_reaches_packages_imported_before_and_can_be_undone(tmp_path):
    body = """
        import cloudpickle, multiprocess.pool
        from joblib.externals.loky import process_executor as loky, reusable_executor

        def state():
            kinds = multiprocess.pool.Pool, Parallel, loky.ProcessPoolExecutor
            kinds += loky._ExecutorManagerThread, reusable_executor._ReusablePoolExecutor
            return [dict(vars(kind)) for kind in kinds], dict(cloudpickle.Pickler._dispatch_table)

        before = state()
        unstuck.install()
        assert "job.py:12" in notes_of(error_of(through_joblib, ["_exit"]))
        with multiprocess.Pool(1) as pool:
            unstuck.uninstall()
            assert state() == before
            assert pool.map(work, range(3)) == [0, 1, 2]
        assert not notes_of(error_of(through_joblib, ["_exit"]))
    """
    support.run_script(tmp_path, TASKS + body)
