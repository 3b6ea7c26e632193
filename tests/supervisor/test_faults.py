"""Recording where a worker crashed takes nothing from the program's own handlers."""

import pytest
import support

POOL = """
    import concurrent.futures, faulthandler, multiprocessing, os, signal, sys
    import support, unstuck

    def use_own_file():
        faulthandler.enable(os.open("crash.log", os.O_WRONLY | os.O_CREAT))

    def unless_enabled():
        if not faulthandler.is_enabled():
            use_own_file()

    def crash():
        faulthandler._sigsegv()

    if sys.argv[2] == "script":
        faulthandler.enable(open("crash.log", "a"))

    if __name__ == "__main__":
        context = multiprocessing.get_context(sys.argv[1])
        with unstuck.ProcessPoolExecutor(1, context, globals().get(sys.argv[2])) as pool:
            print(pool.submit(crash).exception())
"""


@support.needs_signals
@pytest.mark.parametrize("method", support.METHODS[:2])
@pytest.mark.parametrize("where", ["script", "use_own_file", "unless_enabled"])
def test_the_programs_file_gets_the_dump_and_the_error_gets_the_line(tmp_path, method, where):
    done = support.run_script(tmp_path, POOL, method, where)
    dump = (tmp_path / "crash.log").read_text()
    assert dump.count("Segmentation fault") == 1 and "Current thread" in dump
    assert "SIGSEGV" in done.stdout and "faulthandler._sigsegv()" in done.stdout


@support.needs_fork
def test_a_dump_that_the_program_wants_on_stderr_goes_there(tmp_path):
    done = support.run_script(tmp_path, POOL, "fork", "", PYTHONFAULTHANDLER="1")
    assert done.stderr.count("Fatal Python error: Segmentation fault") == 1


@support.needs_fork
def test_the_programs_handlers_keep_their_signals(tmp_path):
    source = """
        import ctypes, faulthandler, multiprocessing, signal, unstuck

        def survive():
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGSEGV)
            return faulthandler.is_enabled(), faulthandler.disable()

        faulthandler.register(signal.SIGTERM, open("stacks.log", "w"))
        libc, handler = ctypes.CDLL(None), ctypes.PYFUNCTYPE(None, ctypes.c_int)(print)
        libc.signal(signal.SIGSEGV, handler)
        with unstuck.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            print(pool.submit(survive).result(), flush=True)
    """
    lines = support.run_script(tmp_path, source).stdout.splitlines()
    assert sorted(lines) == ["(False, False)", "11"]
    assert "in survive" in (tmp_path / "stacks.log").read_text()
