import json
import subprocess
import sys

import pytest

from unstuck._core.frames import Frame
from unstuck._os.stacks import origin, parse_faulthandler, users_frame

PROGRAM = """\
import faulthandler, os, threading, time
def dump(**options):
    faulthandler.dump_traceback(**options)
def in_thread():
    thread = threading.Thread(target=dump); thread.start(); thread.join()
def timer():
    faulthandler.dump_traceback_later(0.01, exit=True); time.sleep(3600)
def größe():
    dump()
threading.Thread(target=time.sleep, args=[3600], daemon=True).start()
"""


@pytest.mark.parametrize(
    ("calls", "functions"),
    [
        ("in_thread(); größe()", ["dump", "größe", "<module>"]),
        ("größe(); dump(all_threads=False)", ["dump", "<module>"]),
        ("größe(); in_thread()", ["dump", "run", "_bootstrap_inner", "_bootstrap"]),
        ("größe(); timer()", ["timer", "<module>"]),  # no current thread: the main one
    ],
)
def test_the_last_of_several_real_dumps_is_read(tmp_path, calls, functions):
    script = tmp_path / "träin 训练.py"
    script.write_text(PROGRAM + calls, encoding="utf-8")
    text = subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
    frames = parse_faulthandler(text)
    assert [frame.function for frame in frames] == functions
    assert frames[0] == Frame(str(script), 7 if "timer" in calls else 3, functions[0])


def test_text_without_a_dump():
    assert parse_faulthandler("") == parse_faulthandler("Segmentation fault\n") == []


def test_the_users_frame_comes_before_a_librarys():
    stdlib = Frame(json.__file__, 1, "loads")
    library = Frame("/env/lib/python3.7/site-packages/PIL/Image.py", 2, "open")
    user = Frame("/home/me/lib/train.py", 3, "__getitem__")
    ours = Frame("/env/lib/python3.7/site-packages/unstuck/_worker/worker.py", 4, "serve")
    assert users_frame([stdlib, library, user, ours]) == user
    assert users_frame([stdlib, ours, library]) == library
    assert users_frame([stdlib, ours]) is None


def test_frames_left_over_from_the_parent_are_not_the_childs():
    start = Frame("/usr/lib/python3.9/multiprocessing/process.py", 315, "_bootstrap")
    assert users_frame([start, Frame("train.py", 9, "main")]) is None


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("<frozen importlib._bootstrap>", "stdlib"),
        ("C:\\env\\Lib\\site-packages\\torch\\nn.py", "library"),
        ("/usr/lib/python3/dist-packages/yaml/x.py", "library"),
        ("/home/me/unstuck/examples/train.py", "user"),
        ("/home/me/unstuck/src/unstuck/_os/posix/pipes.py", "unstuck"),
        ("<stdin>", "user"),
    ],
)
def test_origin(file, expected):
    assert origin(file) == expected
