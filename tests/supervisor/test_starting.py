"""Spawned workers start as stock's do."""

import concurrent.futures
import textwrap

import pytest
import support

SCRIPT = """
import contextlib, decimal, multiprocessing, os, sys
import helper, unstuck

decimal.getcontext().prec = 2
print("ran", flush=True)

def third():
    return str(decimal.Decimal(1) / 3)

def run(workers=1):
    if workers:
        with unstuck.Pool(workers, context=multiprocessing.get_context("spawn")) as pool:
            print(pool.apply(third))

"""
HELPER = """
import multiprocessing

def is_first():
    return multiprocessing.current_process().name == "MainProcess"

def entry(function):
    if function.__module__ != "__main__":
        return function
    function()
"""
GUARDED = [
    "TOP = __name__ == '__main__'\nif TOP:\n    run()",
    "if helper.is_first():\n    run()",
    "helper.is_first() and run()",
    "helper.entry(run)",
    "run(int(__name__ == '__main__'))",
    "try:\n    run()\nexcept RuntimeError:\n    pass",
    "with contextlib.suppress(Exception):\n    run()",
    "if not os.environ.get('BEGUN'):\n    os.environ['BEGUN'] = '1'\n    run()",
]
UNGUARDED = [
    "if sys.flags.debug:\n    print()\nrun_it = lambda: go()\nrun_it()",
    "for _ in range(1):\n    try:\n        go()\n    except KeyboardInterrupt:\n        pass",
]
GO = """
def go():
    with unstuck.Pool(1, context=multiprocessing.get_context("spawn")) as pool:
        print(pool.apply(abs, [-1]))
"""


def test_workers_import_the_script_unless_it_provably_has_no_guard(tmp_path):
    def run(number, ending):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "helper.py").write_text(HELPER)
        return support.run_script(folder, SCRIPT + GO + ending).stdout.split()

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        printed = list(threads.map(run, range(99), GUARDED + UNGUARDED))
    assert printed == [["ran", "ran", "0.33"]] * len(GUARDED) + [["ran", "1"]] * len(UNGUARDED)


def test_workers_get_the_real_environment_their_own_stderr_and_their_own_hashes(tmp_path):
    source = """
        import ctypes, multiprocessing, os, sys, unstuck

        if __name__ != "__main__":
            os.dup2(os.open("errors.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)

        def look():
            print("late", file=sys.stderr, flush=True)
            return [os.environ.get(name) for name in ("PUT", "NATIVE", "GONE")], hash("text")

        if __name__ == "__main__":
            os.environ.pop("PYTHONHASHSEED", None)
            os.putenv("PUT", "a=b")
            os.unsetenv("GONE")
            if sys.platform == "win32":
                ctypes.windll.kernel32.SetEnvironmentVariableW("NATIVE", "c")
            else:
                ctypes.CDLL(None).setenv(b"NATIVE", b"c", 1)
            context = multiprocessing.get_context("spawn")
            with unstuck.Pool(1, context=context) as pool:
                first = pool.apply(look)
            with unstuck.ProcessPoolExecutor(1, context) as executor:
                second = executor.submit(look).result()
            assert first[0] == second[0] == ["a=b", "c", None] and first[1] != second[1]
    """
    assert support.run_script(tmp_path, source, GONE="1").stderr == ""
    assert (tmp_path / "errors.log").read_text().split() == ["late"] * 2


SERVED = """
    import multiprocessing, os, unstuck

    def tell(queue):
        queue.put(os.getppid())

    def release(event):
        if "fork server" in str(event):
            open("released", "w").close()

    if __name__ == "__main__":
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["preload", "missing"])
        with unstuck.ProcessPoolExecutor(1, context, notice_after=2, on_event=release) as pool:
            server = pool.submit(os.getppid).result()
            print("code 3" in str(pool.submit(os._exit, 3).exception()))
        queue = context.SimpleQueue()
        context.Process(target=tell, args=[queue]).start()
        print(queue.get() == server != os.getpid())
"""


@pytest.mark.skipif("forkserver" not in support.METHODS, reason="needs the fork server")
def test_a_fork_server_that_has_died_before_the_first_request_is_told_of(tmp_path):
    source = """
        import multiprocessing.forkserver, os, sys, unstuck

        def await_its_death(event, _):
            if event == "socket.connect":
                server = multiprocessing.forkserver._forkserver._forkserver_pid
                print(os.waitid(os.P_PID, server, os.WEXITED | os.WNOWAIT).si_status)

        if __name__ == "__main__":
            sys.addaudithook(await_its_death)
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["preload"])
            unstuck.ProcessPoolExecutor(1, context).submit(int).result()
    """
    (tmp_path / "preload.py").write_text("1 / 0")
    done = support.run_script(tmp_path, source, check=False)
    assert done.stdout.startswith("1\n") and "could not start" in done.stderr, done.stderr


@pytest.mark.skipif("forkserver" not in support.METHODS, reason="needs the fork server")
@pytest.mark.parametrize("fails", [False, True])
def test_the_fork_server_is_stocks_and_its_troubles_are_told(tmp_path, fails):
    preload = """
        import os, support
        print("preloaded", flush=True)
        support.wait_until(lambda: os.path.exists("released"))
    """
    (tmp_path / "preload.py").write_text("1 / 0" if fails else textwrap.dedent(preload))
    done = support.run_script(tmp_path, SERVED, check=not fails)
    if fails:
        assert "ZeroDivisionError" in done.stderr and "could not start" in done.stderr
    else:
        assert done.stdout.count("preloaded") == 1 and done.stdout.endswith("True\nTrue\n")
        assert "has started no worker" in done.stderr
