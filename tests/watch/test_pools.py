"""Under plain `unstuck run`, the standard pools run their own code, and their faults are named."""

import json
import re
import sys

import pytest
import support
from why_targets import side_by_side

TASKS = """\
import multiprocessing as mp, os, re, signal, sys, threading, time
from concurrent.futures import ProcessPoolExecutor
import support

def work(item):
    if item == "crash":
        import ctypes; ctypes.string_at(0) if not support.WINDOWS else support.crash()
    if item == "kill":
        support.kill()
    if item == "_exit":
        os._exit(3)
    if item == "deadlock":
        lock = threading.Lock(); lock.acquire(); lock.acquire()
    if item == "wait":
        while not re.search("on item 2 .work.,.* in work:", logged()): time.sleep(0.1)
    return item

def logged():
    return open("log").read() if os.path.exists("log") else ""

def wait_for(text, times=1):
    support.wait_until(lambda: logged().count(text) >= times)

def error_of(call, *args):
    try:
        call(*args)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")

def notes_of(error):
    return "\\n".join(getattr(error, "__notes__", []))
"""
CRASH_LINE = r"at \S+:\d+ in crash" if support.WINDOWS else "at job.py:7 in work"


def test_an_executors_death_is_a_note_on_stocks_own_error(run, subtests):
    def check(method):
        program = f"""
        if __name__ == "__main__":
            for fault in ("crash", "kill", "_exit"):
                with ProcessPoolExecutor(2, mp.get_context({method!r})) as pool:
                    items = [*range(43), fault]
                    error = error_of(lambda: list(pool.map(work, items, chunksize=5)))
                    again = error_of(pool.submit, work, 0)
                assert notes_of(again) == notes_of(error)
                print(type(again), again, file=sys.stderr)
                print(notes_of(error))
        """
        stock, ours = run(TASKS, program, stock=True), run(TASKS, program)
        assert "terminated abruptly" in stock.stderr
        assert ours.stderr == stock.stderr or sys.version_info < (3, 11)
        for pattern in (
            rf"{support.CRASH}.* on item 43 \(work\)\n  {CRASH_LINE}",
            rf"{support.KILLED} on item 43 \(work\)\n  in work, defined at job.py:5",
            r"code 3 through os._exit\(3\) on item 43 \(work\)\n  at job.py:11 in work",
        ):
            assert re.search(pattern, ours.stdout), ours.stdout
        assert re.findall("help: .*?`(.*?)`", ours.stdout) == ["unstuck run --retries 2"] * 3
        assert [event["kind"] for event in ours.events] == ["death"] * 3

    side_by_side(check, support.METHODS, subtests)


def test_a_death_in_a_pool_is_printed_and_its_task_stays_lost(run):
    done = run(
        TASKS,
        """
        if __name__ == "__main__":
            with mp.Pool(2) as pool:
                lost = [
                    pool.map_async(work, [*range(22), "crash"], 5),
                    pool.starmap_async(work, [[n] for n in (0, 1, 2, 3, 4, 5, "kill", 7)], 4),
                    pool.apply_async(work, ["_exit"]),
                ]
                results = pool.imap(work, ["kill"])
                wait_for('"death"', 4)
                assert pool.map(work, range(9), 2) == list(range(9))
                assert not any(result.ready() for result in lost)
                assert type(error_of(results.next, 0.1)) is mp.TimeoutError
        """,
    )
    doings = re.findall(r"(?m)^unstuck: worker.* on (.*) \(work\)$", done.stderr)
    assert sorted(doings) == ["a task", "item 0", "item 22", "item 6"]
    assert done.stderr.count("waits for that task's result for ever") == 4


@support.needs_fork
def test_a_worker_that_is_killed_with_the_queues_lock_is_told_of_and_the_lock_stays(run):
    done = run(
        TASKS,
        """
        pool = mp.Pool(1)
        pid = pool.apply(os.getpid)
        from unstuck._watch.adapters.process import pools
        support.wait_until(lambda: pools[pool._outqueue].members[0].note.is_reading)
        support.kill(pid)
        wait_for('"death"')
        support.wait_until(lambda: pool._pool)
        assert not pool._inqueue._rlock.acquire(timeout=0.2)
        support.wait_until(lambda: "never go on" in logged())
        pool._inqueue._rlock.release()
        pool.terminate()
        """,
    )
    assert "SIGKILL while idle\n  " in done.stderr and "will never go on or end" in done.stderr


def test_a_death_at_start_up_has_its_real_cause(run, subtests):
    start = """
    if __name__ == "__mp_main__":
        raise OSError("[WinError 1455] The paging file is too small")
    spawn = mp.get_context("spawn")
    """
    programs = {
        "executor": """
            with ProcessPoolExecutor(1, spawn) as pool:
                print(notes_of(pool.submit(work, 1).exception()), file=sys.stderr)
        """,
        "Pool": """
            pool = spawn.Pool(1)
            wait_for('"death"')
            first = pool._pool[:]
            support.wait_until(lambda: pool._pool[:] not in ([], first))
        """,
        # Stock blocks for ever on arguments that do not fit in the pipe.
        "blocked": """
            arguments = 1, len, [bytes(1 << 20)]
            threading.Thread(target=spawn.Pool, args=arguments, daemon=True).start()
            wait_for("still writing")
            time.sleep(0.5)
            os._exit(0)
        """,
    }

    def check(name):
        done = run(TASKS, start, programs[name])
        assert "could not start: it raised OSError: [WinError 1455] The paging" in done.stderr
        assert "at job.py:35 in <module>" in done.stderr and "--max-workers N" in done.stderr
        assert [event["kind"] for event in done.events] == ["death"]
        assert "unstuck" not in "".join(re.findall(r'File ".*"', done.stderr))

    side_by_side(check, programs, subtests)


def test_an_initializer_that_raises_is_named(run):
    done = run(
        TASKS,
        """
        def connect():
            raise ConnectionRefusedError("no server")

        if __name__ == "__main__":
            with ProcessPoolExecutor(1, initializer=connect) as pool:
                print(notes_of(pool.submit(work, 1).exception()))
        """,
    )
    assert "it raised ConnectionRefusedError: no server\n  at job.py:35 in connect" in done.stdout
    assert "--retries" not in done.stdout


@pytest.mark.skipif(sys.platform == "darwin", reason="the watchdog cannot read slots there")
def test_a_stalled_worker_and_a_long_chunk_are_told_of(run):
    done = run(
        TASKS,
        """
        def step(item, seen=[]):
            if seen or "to 49999 (step), is working" in logged():
                seen.append(item)
            else:
                time.sleep(0.01)

        if __name__ == "__main__":
            with ProcessPoolExecutor(1) as pool:
                assert list(pool.map(work, [0, 1, "wait"])) == [0, 1, "wait"]
            with mp.Pool(1) as pool:
                pool.map(step, range(50_000), chunksize=50_000)
        """,
        flags=["--notice-after", "1"],
    )
    assert re.search(r"worker 0 \(pid \d+\), .* on item 2 \(work\), ", done.stderr), done.stderr
    assert re.search(r"on items 0 to 49999 \(step\), is working: item \S+ of 50,000", done.stderr)
    stall = next(event for event in done.events if event["kind"] == "stall")
    assert stall["job"] == "ProcessPoolExecutor" and {"pid", "where", "seconds"} <= stall.keys()


@support.linux_only
def test_of_many_long_chunks_only_the_slowest_is_shown(run):
    done = run(
        TASKS,
        """
        def step(item):
            if item % 50_000 == 0:
                together.wait()
            time.sleep(0.01)

        fork = mp.get_context("fork")
        together = fork.Barrier(9)
        # It times each chunk from its own first sight of it, so it must see them all at once.
        watchdog = int(os.environ["_UNSTUCK_WATCHDOG"].split()[0])
        os.kill(watchdog, signal.SIGSTOP)
        with fork.Pool(8) as pool:
            pool.map_async(step, range(400_000), chunksize=50_000)
            together.wait()
            os.kill(watchdog, signal.SIGCONT)
            wait_for("it is the slowest of")
        """,
        flags=["--notice-after", "2"],
    )
    told = [event for event in done.events if event["kind"] == "stall"]
    assert "it is the slowest of" in done.stderr
    assert done.stderr.count("is working") <= len(told) - 3, done.stderr


@support.linux_only
def test_a_deadlocked_worker_is_told_of_and_lives_on(run):
    done = run(
        TASKS,
        """
        with mp.Pool(2) as pool:
            before = [worker.pid for worker in pool._pool]
            stuck = pool.map_async(work, [0, "deadlock"], 1)
            wait_for("(work), is deadlocked", 2)
            assert not stuck.ready() and [worker.pid for worker in pool._pool] == before
        """,
        flags=["--notice-after", "2"],
    )
    assert re.search(r"on item 1 \(work\), is deadlocked.*(\n  .*)*job.py:13", done.stderr)


def test_stats_and_the_timeline_cover_both_pools(run):
    done = run(
        TASKS,
        """
        def slow(item):
            time.sleep(0.05)

        if __name__ == "__main__":
            with ProcessPoolExecutor(2) as pool:
                list(pool.map(slow, range(20)))
            with mp.Pool(2) as pool:
                pool.map(slow, range(20), 2)
        """,
        flags=["--stats", "--trace", "trace.json"],
    )
    assert re.search(r"ProcessPoolExecutor: 20 tasks in .* on [12] workers?", done.stderr)
    assert re.search(r"Pool: 10 tasks in .* on 2 workers", done.stderr), done.stderr
    assert done.stderr.count("of the work at job.py:35 in time.sleep") == 2 or sys.version_info < (
        3,
        11,
    )
    assert done.stderr.count("help: `unstuck run --engine`") == 2
    events = json.loads((done.folder / "trace.json").read_text())["traceEvents"]
    assert sum(event["args"]["items"] for event in events if event["name"] == "task") == 40


def test_a_task_counts_though_its_worker_is_ended_as_soon_as_it_has_answered(run):
    done = run(
        TASKS,
        """
        from multiprocessing.queues import SimpleQueue

        def put_and_stand(queue, message, put=SimpleQueue.put):
            put(queue, message)
            if mp.parent_process():
                time.sleep(3600)

        SimpleQueue.put = put_and_stand
        if __name__ == "__main__":
            with mp.Pool(1) as pool:
                pool.map(work, range(3), 3)
        """,
        flags=["--stats", "--trace", "trace.json"],
    )
    assert "Pool: 1 task in" in done.stderr
    events = json.loads((done.folder / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["items"] for event in events if event["name"] == "task"] == [3]


def test_the_sending_of_a_result_is_on_the_timeline_and_in_its_tasks_time(run):
    done = run(
        TASKS,
        """
        class SlowToPickle:
            def __reduce__(self):
                time.sleep(0.2)
                return int, ()

        if __name__ == "__main__":
            with ProcessPoolExecutor(1) as pool:
                pool.submit(SlowToPickle).result()
        """,
        flags=["--stats", "--trace", "trace.json"],
    )
    events = json.loads((done.folder / "trace.json").read_text())["traceEvents"]
    task, transfer = (event for event in events if event["name"] in ("task", "transfer"))
    assert transfer["ts"] == task["ts"] + task["dur"]
    (stats,) = (event for event in done.events if event["kind"] == "stats")
    assert stats["longest"] == pytest.approx((task["dur"] + transfer["dur"]) / 1e6, abs=1e-5)


@support.needs_fork
def test_wrong_data_is_warned_of_in_both_pools(run):
    pytest.importorskip("numpy")
    done = run(
        TASKS,
        """
        import numpy as np
        both = mp.Barrier(2)
        rows = open(__file__, "rb", 0)

        def draw(_):
            both.wait()
            return np.random.rand()

        def read(_):
            both.wait()
            rows.seek(7)
            return rows.read(1)

        np.random.seed(0)
        with mp.Pool(2) as pool:
            assert len(set(pool.map(draw, range(2), 1))) == 1
        with ProcessPoolExecutor(2, mp.get_context("fork")) as pool:
            list(pool.map(read, range(2)))
        """,
    )
    assert [event["kind"] for event in done.events] == ["repeated_generator", "shared_offset"]


def test_what_a_worker_cannot_unpickle_is_named(run, subtests):
    def check(method):
        done = run(
            TASKS,
            f"""
            class Gone:
                def __reduce__(self):
                    return open, ("gone.bin",)

            if __name__ == "__main__":
                context = mp.get_context({method!r})
                def late(): pass
                with ProcessPoolExecutor(1, context) as pool:
                    print(notes_of(pool.submit(late).exception()))
                with ProcessPoolExecutor(1, context, late) as pool:
                    print(notes_of(pool.submit(work, 1).exception()))
                with context.Pool(1) as pool:
                    lost = pool.apply_async(work, [Gone()])
                    wait_for("gone.bin")
                    assert not lost.ready()
            """,
        )
        assert re.search("unpickling: AttributeError: .*'late'.*\n  help: define", done.stdout)
        assert re.search("could not start: it raised AttributeError: .*'late'", done.stdout)
        assert re.search("unpickling: FileNotFoundError: .*\n  the Pool starts", done.stderr)
        assert "--retries" not in done.stdout + done.stderr

    side_by_side(check, [method for method in support.METHODS if method != "fork"], subtests)


@support.needs_fork
def test_a_crash_in_a_workers_own_fork_is_not_taken_for_the_workers(run):
    done = run(
        TASKS,
        """
        def isolate():
            if not os.fork():
                work("crash")
            assert os.WTERMSIG(os.wait()[1]) == signal.SIGSEGV
            support.kill()

        with ProcessPoolExecutor(1, mp.get_context("fork")) as pool:
            print(notes_of(pool.submit(isolate).exception()))
        """,
    )
    assert "SIGKILL on task 0 (isolate)\n  in isolate, defined at" in done.stdout
