"""Text from the user's data, errors and code reaches a report only with its controls spelt out."""

import os
import re
import sqlite3
import sys
import time

import pytest
import support
from support import Fuse

import unstuck

EVIL = "\x1b]0;owned\x07\x9b2J\r\u2028\nforged\n  forged\u202e"
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e]")


def assert_harmless(text, is_traceback=False):
    assert "owned" in text, "the text never reached the report"
    assert not _CONTROL.search(text.replace(os.linesep, "\n")), ascii(text)
    assert is_traceback or not re.search(r"(?m)^ *forged", text), ascii(text)


def evil(function):
    function.__qualname__ = EVIL
    function.__code__ = function.__code__.replace(co_name=EVIL, co_filename=f"{EVIL}.py")
    return function


@pytest.fixture
def printed(capfd, tmp_path, monkeypatch):
    monkeypatch.setenv("UNSTUCK_LOG", str(tmp_path / "log"))

    def check():
        assert_harmless(capfd.readouterr().err)
        assert_harmless((tmp_path / "log").read_text())

    return check


@pytest.mark.parametrize("worker_method", ["process", "thread"])
def test_skips_and_their_limit(printed, worker_method):
    @evil
    def refuse(item):
        raise ValueError(item)

    options = {"on_error": "skip", "max_errors": 1, "worker_method": worker_method}
    with pytest.raises(unstuck.TooManyErrors) as caught:
        list(unstuck.map(refuse, [EVIL[:-2]] * 3, workers=1, **options))
    assert "owned" not in str(caught.value)
    printed()


def test_deaths(printed):
    with pytest.raises(unstuck.WorkerDied) as caught:
        list(unstuck.map(evil(lambda _: support.crash()), [0], workers=1, retries=1))
    assert_harmless(str(caught.value))
    printed()


@pytest.mark.parametrize("worker_method", ["process", "thread"])
def test_stalls_and_progress(printed, tmp_path, worker_method):
    gate = tmp_path / "go"
    wait = evil(lambda _: support.wait_until(gate.exists))
    options = {"notice_after": 0.2, "worker_method": worker_method}

    def hear(event):  # A slow start is a stall too, but its notice names no function.
        if event["kind"] == "stall" and "owned" in event["message"]:
            gate.touch()

    list(unstuck.map(wait, [0], workers=1, on_event=hear, **options))
    printed()


def test_timeouts():
    with pytest.raises(unstuck.Timeout) as caught:
        list(unstuck.map(evil(lambda _: time.sleep(999)), [0], workers=1, timeout=0.1))
    assert_harmless(str(caught.value))


@pytest.mark.parametrize("raised", [SystemExit, StopIteration])
@pytest.mark.parametrize("worker_method", ["process", "thread"])
def test_exceptions_that_would_end_the_loop(raised, worker_method):
    @evil
    def leave(_):
        raise raised

    with pytest.raises(unstuck.RemoteError) as caught:
        list(unstuck.map(leave, [0], workers=1, worker_method=worker_method))
    assert_harmless(str(caught.value))


def test_a_failing_initializer():
    with unstuck.Pool(1, evil(lambda: 1 / 0)) as pool, pytest.raises(unstuck.StartError) as caught:
        pool.apply(int)
    assert_harmless(str(caught.value))


def test_a_callback_that_raises(capfd):
    def refuse(_):
        raise ValueError(EVIL)

    list(unstuck.map(int, ["x"], workers=1, on_error="skip", on_event=refuse))
    assert_harmless(said := capfd.readouterr().err, is_traceback=True)
    assert "Traceback (most recent call last):" in said.splitlines()


def test_a_loaders_indices_and_errors(printed, tmp_path):
    pytest.importorskip("torch")
    death = Fuse(tmp_path)

    class Key(str):
        __repr__ = str.__str__

    class Rows:
        @evil
        def __getitem__(self, key):
            if key != "fine" and death.blow():
                support.kill()
            if key != "fine":
                raise OSError(key)
            return 0

    sampler = [Key("fine"), Key(EVIL)]
    options = {"num_workers": 1, "on_error": "skip", "retries": 2}
    loader = unstuck.DataLoader(Rows(), 2, sampler=sampler, **options)
    assert len(list(loader)) == death.blown == 1
    printed()
    assert not _CONTROL.search(repr(loader.stats()))


def test_a_resume_files_contents(tmp_path):
    file = tmp_path / "job.db"
    list(unstuck.map(abs, [1], resume=file, worker_method="thread"))
    db = sqlite3.connect(file, isolation_level=None)
    db.execute("PRAGMA writable_schema = ON")
    db.execute("UPDATE sqlite_master SET name = ?, sql = 'x' WHERE type = 'table'", [EVIL])
    db.close()
    with pytest.raises(unstuck.ResumeError) as caught:
        unstuck.map(abs, [1], resume=file)
    assert_harmless(str(caught.value))


def test_a_variables_name_and_value(monkeypatch):
    monkeypatch.setenv("UNSTUCK_NOTICE_AFTER", EVIL)
    with pytest.raises(unstuck.OptionError) as caught:
        unstuck.map(abs, [])
    assert_harmless(str(caught.value))


@support.needs_signals
def test_the_progress_bar(monkeypatch):
    import fcntl
    import termios

    near, far = os.openpty()
    os.set_blocking(near, False)
    drawn = bytearray()

    def until_drawn():
        while b"items" not in drawn:
            yield 0.05
            try:
                drawn.extend(os.read(near, 9999))
            except BlockingIOError:
                continue

    fcntl.ioctl(far, termios.TIOCSWINSZ, b"\x18\0\xc8\0\0\0\0\0")
    with open(near, "rb"), open(far, "w", encoding="utf-8") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        nap = evil(lambda seconds: time.sleep(seconds))
        list(unstuck.map(nap, until_drawn(), workers=1, worker_method="thread"))
        monkeypatch.undo()
    assert b"owned" in drawn
    assert not _CONTROL.search(drawn.decode().replace("\r", ""))
