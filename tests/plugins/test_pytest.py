"""`pytest --stuck-after`, in real runs of pytest."""

import os
import re
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import pytest
import support
from watched_jobs import all_of
from why_targets import unstuck_python

pytestmark = support.linux_only
IMPORTS = """\
import asyncio, ctypes, os, queue, socket, subprocess, sys, threading, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
import pytest
"""
# It ends once the watchdog has told of it, which is the only thing that writes to this file.
IS_TOLD = "os.path.exists('events')"
KEEPS_THE_GIL = """
def test_native():
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    for _ in range(2):
        libc.pthread_mutex_lock(mutex)

def test_next():
    pass
"""


def start(folder, source, *arguments, prefix=(), file="test_it.py"):
    folder.mkdir(exist_ok=True)
    (folder / file).write_text(IMPORTS + textwrap.dedent(source))
    command = [*prefix, sys.executable, "-m", "pytest", "-p", "unstuck", "--junitxml=junit.xml"]
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "UNSTUCK_LOG": "events"}
    return subprocess.Popen(
        [*command, *arguments],
        cwd=folder,
        env={**os.environ, **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def run(folder, source, *arguments, **options):
    return support.finish(start(folder, source, *arguments, **options))


def failures(folder):
    """The text of each test's failure in the JUnit file, or "" if it has passed."""
    cases = ElementTree.parse(folder / "junit.xml").iter("testcase")
    return {case.get("name"): "".join(part.text or "" for part in case) for case in cases}


def a_stuck_test_fails_and_the_suite_goes_on(folder):
    source = """
        @pytest.mark.parametrize("name", ["a b"])
        def test_waits(name, monkeypatch):
            monkeypatch.setattr(os, "getpid", lambda: 1)
            try:
                queue.Queue().get()
            except BaseException:
                pass

        @pytest.fixture
        def server():
            ours, theirs = socket.socketpair()
            ours.recv(1)

        def test_fixture(server):
            pass

        def test_next():
            with pytest.raises(ChildProcessError):
                os.wait()
    """
    done, found = run(folder, source, "--stuck-after=2s"), failures(folder)
    assert (done.returncode, done.stderr, found["test_next"]) == (1, "", "")
    assert "in the test test_it.py::test_waits[a b], for " in found["test_waits[a b]"]
    assert "at test_it.py:9 in test_waits:  queue.Queue().get()" in found["test_waits[a b]"]
    assert "threading.py" not in found["test_waits[a b]"]
    assert "at test_it.py:16 in server:  ours.recv(1)" in found["test_fixture"]


def children_threads_and_tasks_are_followed(folder):
    source = """
        def hang():
            threading.Event().wait()

        def test_child():
            with ProcessPoolExecutor(1) as executor:
                executor.submit(hang).result()

        def test_task():
            async def consume():
                await asyncio.Queue().get()
            asyncio.run(consume())

        def test_clean_up():
            try:
                hang()
            finally:
                queue.Queue().get()
    """
    folder.mkdir()
    (folder / "pyproject.toml").write_text("[tool.pytest.ini_options]\nstuck_after = 2\n")
    done, found = run(folder, source), failures(folder)
    assert (done.returncode, done.stderr) == (1, "")
    assert re.search(r"executor worker \d+ is waiting on a threading.Event", found["test_child"])
    assert "the asyncio task consume is waiting for an item from a queue" in found["test_task"]
    assert "in hang:  threading.Event().wait()" in found["test_clean_up"]


def a_test_that_advances_runs_on(folder):
    source = """
        def test_loop():
            for _ in range(40):
                time.sleep(0.25)

        def test_one_wait_after_another():
            threading.Event().wait(2)
            threading.Event().wait(2)
            threading.Event().wait(2)
            threading.Event().wait(2)
            threading.Event().wait(2)

        @pytest.mark.stuck_after(0)
        def test_left_alone():
            threading.Event().wait(10)
    """
    done = run(folder, source, "--stuck-after=4")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout


def a_wait_whose_end_is_in_sight_is_not_failed(folder):
    source = """
        def test_callbacks():
            async def main():
                loop = asyncio.get_running_loop()
                done = loop.create_future()
                def step(left):
                    loop.call_later(0.5, step, left - 1) if left else done.set_result(1)
                step(20)
                await done
            asyncio.run(main())

        def test_timer():
            done = threading.Event()
            threading.Timer(10, done.set).start()
            done.wait()

        def test_program():
            subprocess.run(["sleep", "10"])
    """
    done = run(folder, source, "--stuck-after=3")
    assert done.returncode == 0, done.stdout


def only_what_a_task_awaits_is_blamed(folder):
    source = """
        @pytest.mark.anyio
        @pytest.mark.parametrize("anyio_backend", ["asyncio"])
        async def test_anyio():
            await asyncio.Event().wait()

        def test_beside_a_busy_pool():
            async def main():
                await asyncio.get_running_loop().create_future()
            with ThreadPoolExecutor() as pool:
                pool.submit(os.read, (pipe := os.pipe())[0], 1)
                try:
                    asyncio.run(main())
                finally:
                    os.close(pipe[1])

        def test_executor():
            async def main():
                await asyncio.get_running_loop().run_in_executor(pool, os.read, pipe[0], 1)
            pool, pipe = ThreadPoolExecutor(), os.pipe()
            try:
                asyncio.run(main())
            finally:
                os.close(pipe[1])
    """
    run(folder, source, "-panyio", "--stuck-after=2")
    found = failures(folder)
    assert "in test_anyio:  await asyncio.Event().wait()" in found["test_anyio[asyncio]"]
    assert "Stuck: the asyncio task main is parked on a future" in found["test_beside_a_busy_pool"]
    assert "waiting for thread ThreadPoolExecutor" in found["test_executor"]


def one_that_may_be_at_work_is_only_told_of(folder):
    source = f"""
        def test_sleeps():
            class Told(Exception):
                pass
            def wake(*_):
                raise Told
            import signal
            signal.signal(signal.SIGUSR1, wake)
            script = "until grep -qs test_sleeps events; do sleep 1; done; kill -USR1 $0"
            subprocess.run(["sh", "-c", f"({{script}}) &", str(os.getpid())])
            with pytest.raises(Told):
                time.sleep(1000)
            os.remove("events")

        def test_spins():
            os.nice(10)
            while not {IS_TOLD}:
                pass
            assert False
    """
    done, found = run(folder, source, "--stuck-after=2"), failures(folder)
    assert re.search(r"in a sleep.*\n  in the test test_it.py::test_sleeps", done.stderr)
    assert re.search(r"no visible progress.*\n  in the test test_it.py::test_spins", done.stderr)
    assert found["test_sleeps"] == ""
    assert "assert False" in found["test_spins"]
    assert "no visible progress" in found["test_spins"]


def a_marker_alone_asks_for_it(folder):
    source = """
        @pytest.mark.stuck_after("2s")
        def test_marked():
            queue.Queue().get()

        @pytest.mark.stuck_after("soon")
        def test_mistaken():
            pass
    """
    run(folder, source, "--strict-markers")
    assert "Stuck: " in failures(folder)["test_marked"]
    assert "stuck_after must be a number of seconds" in failures(folder)["test_mistaken"]


def collection_and_the_exit_are_watched(folder):
    folder.mkdir()
    (folder / "test_import.py").write_text("import queue\nqueue.Queue().get()\n")
    source = "def test_leaves():\n    threading.Thread(target=lambda: queue.Queue().get()).start()"
    done = run(folder, source, "--stuck-after=2", "--continue-on-collection-errors")
    assert "while pytest collects test_import.py" in failures(folder)["test_import"]
    assert "1 passed" in done.stdout
    assert re.search("the script has finished, but.*\n  after the last test", done.stderr)
    assert done.returncode == 124


def a_conftest_is_watched(folder):
    done = run(folder, "queue.Queue().get()", "--stuck-after=2", file="conftest.py")
    assert "at conftest.py:4 in <module>:  queue.Queue().get()" in done.stderr
    assert done.returncode == 124


def the_answer_comes_though_the_gil_is_held(folder):
    done = run(folder, KEEPS_THE_GIL, "--stuck-after=2")
    assert "in the test test_it.py::test_native" in done.stderr
    assert "it cannot be interrupted" in done.stderr
    assert done.returncode == -9


def under_xdist_and_beside_a_timeout(folder):
    source = f"""{KEEPS_THE_GIL}
def test_waits():
    queue.Queue().get()

def test_slow_download():
    ours, theirs = socket.socketpair()
    script = "(for n in $(seq 40); do sleep 0.25; printf x; done) &"
    subprocess.run(["sh", "-c", script], stdout=theirs)
    theirs.close()
    assert len(ours.makefile("rb").read()) == 40
"""
    done = run(folder, source, "-pxdist", "-ptimeout", "-n1", "--timeout=999", "--stuck-after=3")
    found = failures(folder)
    assert "libc.pthread_mutex_lock(mutex)" in found["test_native"]
    assert "Stuck: " in found["test_waits"]
    assert found["test_next"] == found["test_slow_download"] == ""
    assert "test_slow_download" not in done.stderr


def a_debugger_is_left_alone(folder):
    source = """
        def test_stops():
            subprocess.run(["sh", "-c", "(sleep 12; touch waited) &"])
            breakpoint()
    """
    process = start(folder, source, "--stuck-after=2")
    support.wait_until((folder / "waited").exists)
    process.stdin.write("c\n")
    done = support.finish(process)
    assert "(Pdb)" in done.stdout
    assert (done.returncode, done.stderr) == (0, "")


def a_program_that_has_called_pytest_may_go_on(folder):
    folder.mkdir()
    (folder / "test_it.py").write_text("def test_it():\n    pass")
    source = """
        import pytest, threading
        for _ in range(2):
            assert pytest.main(["-p", "unstuck", "--stuck-after=1"]) == 0
        threading.Event().wait(9)
    """
    assert support.run_script(folder, source, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stderr == ""


def why_and_run_name_the_test(folder):
    source = """
        @pytest.mark.parametrize("n", [1, 2])
        def test_reads(n):
            if n == 2:
                ours, theirs = socket.socketpair()
                ours.recv(1)
    """
    prefix = [sys.executable, "-m", "unstuck", "run", "--notice-after=2"]
    process = start(folder, source, "-pxdist", "-n2", "-Werror", prefix=prefix)
    try:
        log, name = folder / "events", "in the test test_it.py::test_reads[2]"
        support.wait_until(lambda: log.exists() and name in log.read_text())
        first, second, *_ = unstuck_python("-m", "unstuck", "why", process.pid).splitlines()
        assert "is waiting to read from a socket" in first
        assert second == f"  {name}"
    finally:
        os.killpg(process.pid, 9)
        support.finish(process)


def test_real_runs(tmp_path, subtests):
    (
        pytest.importorskip("xdist"),
        pytest.importorskip("pytest_timeout"),
        pytest.importorskip("anyio"),
    )
    cases = [
        under_xdist_and_beside_a_timeout,
        a_test_that_advances_runs_on,
        a_wait_whose_end_is_in_sight_is_not_failed,
        only_what_a_task_awaits_is_blamed,
        children_threads_and_tasks_are_followed,
        a_stuck_test_fails_and_the_suite_goes_on,
        one_that_may_be_at_work_is_only_told_of,
        collection_and_the_exit_are_watched,
        the_answer_comes_though_the_gil_is_held,
        a_debugger_is_left_alone,
        a_marker_alone_asks_for_it,
        a_conftest_is_watched,
        a_program_that_has_called_pytest_may_go_on,
        why_and_run_name_the_test,
    ]
    all_of(cases, tmp_path, subtests)


@pytest.mark.parametrize("arguments", [(), ("-o", "stuck_after=60", "--stuck-after=0")])
def test_unless_it_is_asked_it_starts_nothing(tmp_path, arguments):
    source = f"""
        def test_looks():
            import signal
            assert signal.getsignal(signal.SIGRTMIN + 11) == signal.SIG_DFL
            assert {bool(arguments)} or not {{"psutil", "unstuck._settings"}} & set(sys.modules)
    """
    assert run(tmp_path, source, *arguments).returncode == 0


def test_a_bad_limit_is_refused(tmp_path):
    done = run(tmp_path, "", "--stuck-after=soon")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--stuck-after must be a number of seconds, a time like" in done.stderr


def test_under_yama_a_child_names_the_watchdog_as_its_reader(tmp_path):
    source = """
        import os, subprocess, sys
        from unstuck._watchdog import companion
        exists, os.path.exists = os.path.exists, lambda path: "yama" in path or exists(path)
        companion.shared()
        print(os.environ["_UNSTUCK_READER"], flush=True)
        child = (
            "import os, sys; assert 'unstuck._os.reader' in sys.modules;"
            "sys.addaudithook(lambda e, a: e == 'ctypes.call_function' and print(a[1][1]));"
            "os.fork() and os.wait()"
        )
        subprocess.run([sys.executable, "-c", child], check=True)
    """
    watchdog, named = support.run_script(tmp_path, source).stdout.split()
    assert named == watchdog
