"""What differs between platforms. Run it under tools/wine too."""

import functools
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import chores
import pytest
import support

import unstuck
from unstuck._diagnose.collect import pyspy
from unstuck._os.native import memory, pipes

pytestmark = pytest.mark.usefixtures("leaves_nothing")
windows_only = pytest.mark.skipif(not support.WINDOWS, reason="needs Windows")


def test_one_poller_waits_on_more_pipes_than_windows_allows_in_one_call():
    poller, pairs = pipes.Poller(wakeable=True), [pipes.pair() for _ in range(70)]
    far_ends = [pipes.Pipe(handle, blocking=True) for _, handle in pairs]
    for pipe, _ in pairs:
        poller.add(pipe)
    for place in (69, 0, 64):
        threading.Timer(0.1, far_ends[place].send, [b"hello"]).start()
        assert poller.wait(None, []) == [pairs[place][0]]
        assert pairs[place][0].receive() == b"hello"
    threading.Timer(0.1, poller.wake).start()
    assert poller.wait(None, []) == []
    for pipe in (*far_ends, *(pipe for pipe, _ in pairs), poller):
        pipe.close()


def test_more_than_61_workers(tmp_path):
    source = """
        import os, time, unstuck

        def meet(_):
            os.mkdir(f"here{os.getpid()}")
            while len(os.listdir()) < 1 + 64:
                time.sleep(0.2)
            return os.getpid()

        if __name__ == "__main__":
            with unstuck.ProcessPoolExecutor(64) as pool:
                print(len(set(pool.map(meet, range(64)))))
    """
    assert support.run_script(tmp_path, source).stdout.strip() == "64"


def test_odd_paths_and_a_console_that_is_not_utf_8(tmp_path):
    folder = tmp_path / "données à l'été"
    folder.mkdir()
    source = """
        import unstuck

        def سلام(text):
            raise ValueError(text)

        if __name__ == "__main__":
            print(list(unstuck.map(سلام, ["a"], on_error="skip", mp_context="spawn")))
    """
    done = support.run_script(folder, source, PYTHONIOENCODING="cp1252:strict")
    assert done.stdout.strip() == "[]"
    assert r"ValueError (job.py:5 in \u0633\u0644\u0627\u0645)" in done.stderr


@windows_only
def test_pythonw_has_no_stderr_to_report_to(tmp_path):
    (tmp_path / "job.py").write_text(
        "import pathlib, sys, chores, support, unstuck\n"
        "if __name__ == '__main__':\n"
        "    square = chores.Square({1}, chores.die, support.Fuse('.'))\n"
        "    results = list(unstuck.map(square, range(3), workers=1, retries=1))\n"
        "    pathlib.Path('out').write_text(f'{sys.stderr} {square.fuse.blown} {results}')\n"
    )
    pythonw = Path(sys.executable).with_name("pythonw.exe")
    options = {"cwd": tmp_path, "env": support.script_environment()}
    subprocess.run([pythonw, "job.py"], creationflags=subprocess.DETACHED_PROCESS, **options)
    assert (tmp_path / "out").read_text() == "None 1 [0, 1, 4]"


@windows_only
def test_a_slot_file_lasts_as_long_as_its_mapping(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    handle = memory.create_slot_file(1 << 16, 0)
    mapping = memory.map_slot_file(handle, 1 << 16)
    memory.close(handle)
    assert mapping.file and list(tmp_path.iterdir())
    del mapping
    assert not list(tmp_path.iterdir())


@windows_only
def test_py_spy_is_refused_in_another_language(monkeypatch):
    said = b"Error: Failed to open process\n\nCaused by:\n    Zugriff verweigert (os error 5)\n"
    monkeypatch.setattr(pyspy, "program", lambda: "py-spy")
    monkeypatch.setattr(pyspy.paths, "run", lambda *_: said)
    assert pyspy.dump(4, timeout=1) == "refused"


def end_with(status):
    import _winapi

    _winapi.TerminateProcess(_winapi.GetCurrentProcess(), status)


@windows_only
@pytest.mark.parametrize(
    ("fault", "name"),
    [
        (chores.crash, r"access violation \(0xC0000005\)"),
        (functools.partial(end_with, 0xC00000FD), "stack overflow"),
        (functools.partial(end_with, 0xC000012D), "commit limit"),
    ],
)
def test_an_ntstatus_is_given_by_name(fault, name):
    with unstuck.ProcessPoolExecutor(1) as pool, pytest.raises(unstuck.WorkerDied, match=name):
        pool.submit(fault).result()


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_a_function_that_goes_by_value_may_name_a_lazy_import(tmp_path):
    source = """
        import unstuck
        lazy from json import dumps
        with unstuck.ProcessPoolExecutor(1) as pool:
            print(pool.submit(lambda: dumps([1])).result())
    """
    assert support.run_script(tmp_path, source).stdout.strip() == "[1]"
