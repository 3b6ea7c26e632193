"""Programs that could tell a replaced pool from stock's give the same when they are watched."""

import pytest
import support
from why_targets import side_by_side

PORTRAIT = """
import _thread, faulthandler, gc, multiprocessing as mp, os, pickle, signal, sys, threading
import re, traceback
from concurrent.futures import ProcessPoolExecutor

def portrait(_=None):
    return [
        threading.active_count(), _thread._count(), gc.get_freeze_count(),
        faulthandler.is_enabled(), sys.gettrace(), sys.getswitchinterval(),
        os.environ.get("PYTHONPATH"), mp.current_process().name, bool(pickle.dumps(os._exit)),
        [str(signal.getsignal(number)) for number in sorted(signal.valid_signals())],
        sys.platform == "linux" and re.findall("Sig[IB].*", open("/proc/self/status").read()),
    ]

def fail(item):
    raise ValueError(item)

def show(call):
    try:
        call()
    except ValueError as error:
        text = "".join(traceback.format_exception(error)) if sys.version_info >= (3, 11) else ""
        # A future raises from one of two lines, by whether it is done already.
        print(re.sub(r"line \\d+, in result", "", text.replace(os.getcwd(), "")))

if __name__ == "__main__":
    mp.set_start_method(sys.argv[1])
    with mp.Pool(1) as pool:
        print(pool.map(portrait, [0]), portrait()[:3], len(mp.active_children()))
        print(pool._taskqueue.qsize(), pool.map(abs, range(-7, 0), 3), list(pool.imap(abs, [-1])))
        show(lambda: pool.map(fail, [1]))
        show(lambda: pool.apply(fail, [1]))
    with ProcessPoolExecutor(1) as pool:
        print(pool.submit(portrait).result(), portrait()[:3])
        show(lambda: list(pool.map(fail, [1])))
    show(lambda: mp.Pool(0))
    print(threading.active_count(), sorted(vars(pool)))
"""


def has_pth():
    from unstuck._cli import environments

    return environments._has_pth()


def test_the_program_and_its_workers_see_what_they_see_under_python(run, subtests):
    def check(method):
        source = PORTRAIT.replace("sys.argv[1]", repr(method))
        if not has_pth():
            source = source.replace('os.environ.get("PYTHONPATH"), ', "")
        stock, ours = run(source, stock=True), run(source)
        assert (ours.stdout, ours.stderr) == (stock.stdout, "")

    side_by_side(check, support.METHODS, subtests)


@pytest.mark.parametrize("imports_first", [False, True])
def test_files_named_like_standard_modules_stay_the_programs(run, imports_first):
    names = ["inspect", "resource", "dataclasses", "json", "ctypes", "argparse", "dis", "typing"]
    files = {f"{name}.py": f"print('ran {name}')\nIS_MINE = True\n" for name in names}
    source = f"""
        import os, sys
        from concurrent.futures import ProcessPoolExecutor

        def work(number):
            os._exit(3)

        def use_mine():
            assert all(__import__(name).IS_MINE for name in {names})

        if __name__ == "__main__":
            if {imports_first}:
                use_mine()
            sys.stdout.flush()
            with ProcessPoolExecutor(1) as pool:
                error = pool.submit(work, 1).exception()
            print("done")
            use_mine()
            print(*getattr(error, "__notes__", []), file=sys.stderr)
    """
    stock, ours = (run(source, stock=stock, files=files) for stock in (True, False))
    assert ours.stdout == stock.stdout
    assert "os._exit(3) on task 0 (work)\n  at job.py:6 in work" in ours.stderr


def test_watching_goes_on_under_a_mocked_open_and_never_calls_it(run):
    done = run("""
        import os
        from concurrent.futures import ProcessPoolExecutor
        from unittest import mock

        def work(number):
            os._exit(3)

        if __name__ == "__main__":
            with mock.patch("builtins.open", mock.mock_open(read_data="1 2 3")) as opened:
                import multiprocessing
                if multiprocessing.get_start_method() != "fork":  # Stock's spawn needs open().
                    mock.patch("builtins.open", __import__("io").open).start()
                with ProcessPoolExecutor(1) as pool:
                    error = pool.submit(work, 1).exception()
            assert not opened.mock_calls, opened.mock_calls
            print(*error.__notes__)
    """)
    assert "at job.py:7 in work" in done.stdout and len(done.events) == 1


@support.needs_signals
def test_what_a_signals_handler_raises_inside_our_code_reaches_the_program(run):
    done = run("""
        import signal
        from unstuck._watch.shield import shielded

        def too_slow(*_):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            raise TimeoutError

        def called_by_us():
            raise KeyError

        with shielded:
            called_by_us()
        signal.signal(signal.SIGALRM, too_slow)
        try:
            with shielded:
                signal.raise_signal(signal.SIGALRM)
        except TimeoutError:
            print("timed out")
    """)
    assert done.stdout == "timed out\n"


@pytest.mark.skipif(support.WINDOWS, reason="there, a spawned child bypasses the environment")
def test_workers_on_a_python_without_unstuck_run_unwatched(run, tmp_path):
    import venv

    venv.create(tmp_path / "other", symlinks=True)
    other = str(tmp_path / "other" / "bin" / "python")
    done = run(f"""
        import multiprocessing as mp, sys

        def has_unstuck(_):
            return "unstuck._watch.worker.loop" in sys.modules

        if __name__ == "__main__":
            mp.set_executable({other!r})
            with mp.get_context("spawn").Pool(1) as pool:
                print(pool.map(has_unstuck, range(3), 2))
    """)
    assert (done.stdout, done.stderr) == ("[False, False, False]\n", "")


def test_a_version_that_we_do_not_know_is_left_alone(run):
    pool = (
        "class Pool:\n    def __init__(self):\n        print('made')\n"
        "def worker(tasks):\n    pass\n"
    )
    done = run(
        """
        import os, sys
        os.mkdir("multiprocess")
        os.rename("newer.py", "multiprocess/pool.py")
        open("multiprocess/__init__.py", "w").close()
        import multiprocess.pool
        multiprocess.pool.Pool()
        """,
        flags=["--verbose"],
        files={"newer.py": pool},
    )
    assert done.stdout == "made\n"
    assert done.stderr == (
        "unstuck: left to stock: multiprocess.pool.Pool at job.py:7: this version of its package"
        " is new to unstuck\n"
    )


def test_a_spawned_worker_gets_the_programs_file_of_a_standard_name(run):
    done = run("""
        import multiprocessing, os, sys

        def work():
            import ctypes
            return ctypes.IS_MINE

        if __name__ == "__main__":
            os.mkdir("my-packages")
            with open("my-packages/ctypes.py", "w") as file:
                file.write("IS_MINE = True")
            sys.path.insert(0, os.path.abspath("my-packages"))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(work))
    """)
    assert done.stdout == "True\n"


@support.needs_fork
def test_mocked_functions_of_os_and_time_are_never_called_and_never_kept(run):
    done = run("""
        import contextlib, multiprocessing, multiprocessing.synchronize, os
        from concurrent.futures import ProcessPoolExecutor
        from unittest import mock

        names = "os.open os.ftruncate os.environ.get time.perf_counter time.time".split()
        with contextlib.ExitStack() as stack:
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
            mocks = [stack.enter_context(mock.patch(name)) for name in names]
            error = pool.submit(eval, "__import__('os')._exit(3)").exception()
        assert "UNSTUCK" not in str(mocks.pop(2).mock_calls)  # Stock reads variables too.
        print([each.call_count for each in mocks], *error.__notes__)
    """)
    assert done.stdout.startswith("[0, 0, 0, 0] unstuck: worker 0"), done.stdout
    assert "os._exit(3)" in done.stdout


@support.needs_fork
def test_an_os_exit_of_the_programs_own_stays(run):
    done = run("""
        import multiprocessing, os

        def flush_and_exit(code, real=os._exit):
            print("flushed", flush=True)
            real(code)

        def replace():
            os._exit = flush_and_exit

        for initializer in (replace, None):
            pool = multiprocessing.get_context("fork").Pool(1, initializer)
            pool.close()
            pool.join()
            replace()
    """)
    assert done.stdout == "flushed\n" * 2


def test_a_subclass_of_process_may_look_at_its_target(run):
    done = run("""
        import multiprocessing, os
        from concurrent.futures import ProcessPoolExecutor

        class Titled(multiprocessing.Process):
            def run(self):
                print(self._target.__module__, self._target.__name__, flush=True)
                self._target(*self._args)

        if __name__ == "__main__":
            context = type(multiprocessing.get_context())()
            context.Process = Titled
            with ProcessPoolExecutor(1, context) as pool:
                print(*pool.submit(os._exit, 3).exception().__notes__)
    """)
    assert done.stdout.startswith("concurrent.futures.process _process_worker\nunstuck: worker 0")


@support.needs_fork
def test_a_fork_does_not_inherit_an_import_that_we_have_half_done(run):
    slow = "import __main__, time\n__main__.begun.set()\ntime.sleep(0.5)\nimport {}\nWHOLE = 1\n"
    source = """
        import multiprocessing, os, sys, threading, warnings
        from unstuck._watch import shield

        shield._LONGEST_IMPORT = 3600  # A pause of this process must not end the fork's wait.

        def load(name):
            with shield.shielded:
                __import__(name)

        def begin(name):
            begun.clear()
            threading.Thread(target=load, args=[name]).start()
            begun.wait()

        def check(name):
            print(hasattr(sys.modules[name], "WHOLE"), flush=True)
            os._exit(0)

        warnings.simplefilter("ignore")
        begun = threading.Event()
        begin("first")
        os.wait() if os.fork() else check("first")
        begin("second")
        multiprocessing.get_context("fork").Process(target=check, args=["second"]).start()
    """
    # Logging has hooks for both sides of a fork.
    done = run(source, files={"first.py": slow.format("os"), "second.py": slow.format("logging")})
    assert (done.stdout, done.stderr) == ("True\nTrue\n", "")


def test_verbose_does_not_call_a_replaced_work_loop_watched(run):
    done = run(
        """
        import concurrent.futures.process as executors
        executors._process_worker = print
        executors.ProcessPoolExecutor(1)
        """,
        flags=["--verbose"],
    )
    assert "left to stock" in done.stderr and "has replaced its work loop" in done.stderr
