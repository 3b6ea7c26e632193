"""A saved result is computed again when a file or a variable that it was made from has changed."""

import dataclasses
import functools
import importlib
import linecache
import os
import shutil
import string
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import support

import unstuck
from unstuck._map.resume.states import LARGEST

pytestmark = pytest.mark.usefixtures("leaves_nothing")
NAMES = [f"{n}.txt" for n in range(40)]


@pytest.fixture(params=["process", "thread"])
def run(request, tmp_path, monkeypatch):
    """Gives a map's results, and how many of them it has computed."""
    monkeypatch.chdir(tmp_path)
    Path("log").mkdir()
    tally = support.Tally(tmp_path / "log")

    def run(function, items, **options):
        before = len(tally.lines())
        options = {"workers": 2, "worker_method": request.param, "resume": "job.db", **options}
        results = list(unstuck.map(lambda item: tally.add(0) or function(item), items, **options))
        return results, len(tally.lines()) - before

    return run


def each_of(ways):
    """The hooks are the same in a worker process, so the first way stands for all there."""
    cases = [("process", next(iter(ways))), *(("thread", way) for way in ways)]
    return pytest.mark.parametrize(("run", "how"), cases, indirect=["run"])


def write(text, *names):
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


def read(name):
    with open(name) as file:
        return file.read()


def read_unseen(name):
    return subprocess.check_output(["cat", name], text=True)


@dataclasses.dataclass
class Sample:
    label: int
    file: Path


NAMED = {
    "path": (Path, Path.read_text),
    "in a tuple": (lambda name: (1, name), lambda row: read(row[1])),
    "in an object": (lambda name: {"a": Sample(1, Path(name))}, lambda row: read(row["a"].file)),
    "by its end": (os.path.basename, lambda name: read(os.path.join("data", name))),
    "opened by another program": (str, read_unseen),
}


@each_of(NAMED)
def test_only_the_item_whose_file_has_changed_is_computed_again(run, capfd, how):
    (item_for, function), names = NAMED[how], [f"data/{name}" for name in NAMES]
    if function is read_unseen and not shutil.which("cat"):
        pytest.skip("needs cat")
    write("old", *names)
    assert run(function, map(item_for, names)) == (["old"] * 40, 40)
    times = os.stat(names[30])
    write("new", names[30])
    if not support.WINDOWS:  # which has no time of change that a program cannot set
        os.utime(names[30], ns=(times.st_atime_ns, times.st_mtime_ns))
    write("old", names[9])
    for calls in (1, 0):
        assert run(function, map(item_for, names)) == (["old"] * 30 + ["new"] + ["old"] * 9, calls)
    assert capfd.readouterr().err.count("30.txt has changed") == 1


def read_or_not(name):
    try:
        return read(name)
    except FileNotFoundError:
        return "old"


def on_a_thread(_):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(read, "data/words").result()


def for_update(_):
    with open("data/words", "r+") as file:
        return file.read()


def by_line(_):
    return linecache.updatecache("data/words")[0].strip()


# Each has the file that is there at first, and the one that is then written.
READS = {
    "a file": (lambda _: read("data/words"), "data/words", "data/words"),
    "on a thread": (on_a_thread, "data/words", "data/words"),
    "opened for update": (for_update, "data/words", "data/words"),
    "by line": (by_line, "data/words", "data/words"),
    "a missing file": (lambda _: read_or_not("data/words"), "data/other", "data/words"),
    "a listing": (lambda _: min(os.listdir("data")), "data/old", "data/new"),
    "a glob": (lambda _: min(Path("data").glob("*")).name, "data/old", "data/new"),
}


@pytest.mark.parametrize("how", READS)
def test_what_the_function_reads_counts(run, how):
    function, first, second = READS[how]
    write("old", first)
    assert [run(function, range(40)) for _ in "12"] == [(["old"] * 40, 40), (["old"] * 40, 0)]
    write("new", second)
    assert run(function, range(40)) == (["new"] * 40, 40)


def test_a_named_file_that_appears_counts(run):
    assert run(os.path.exists, NAMES) == ([False] * 40, 40)
    write("", NAMES[39])
    assert run(os.path.exists, NAMES)[0] == [False] * 39 + [True]


@pytest.mark.parametrize("name_in", [lambda _: "data/de.txt", lambda row: f"data/{row[1]}"])
def test_a_file_that_is_read_once_counts_for_the_later_items(run, name_in):
    for text, calls in (("old", 400), ("old", 0), ("new", 400)):
        write(text, "data/de.txt")
        cached, rows = functools.cache(read), [(n, "de.txt") for n in range(400)]
        assert run(lambda row, load=cached: load(name_in(row)), rows) == ([text] * 400, calls)


@functools.cache
def first_frame():
    return read("0.txt")


def test_a_named_file_that_a_cache_keeps_counts_for_the_other_items(run):
    write("old", *NAMES)
    for text, calls in (("old", 40), ("old", 0), ("new", 40)):
        first_frame.cache_clear()
        write(text, "0.txt")
        results = run(lambda name: read(name) and first_frame(), NAMES, workers=1)
        assert results == ([text] * 40, calls)


def test_arguments_that_the_function_reads_count(run, monkeypatch):
    def again(text):
        monkeypatch.setattr(sys, "argv", ["job.py", text])
        return run(lambda _: sys.argv[1], range(9))

    assert [again("old"), again("old")] == [(["old"] * 9, 9), (["old"] * 9, 0)]
    with pytest.raises(unstuck.ResumeError, match="a value in sys has changed"):
        again("new")


@pytest.mark.parametrize("size", [None, 4])
def test_a_cache_that_the_program_has_filled_counts(run, size):
    def again(text):
        write(text, "words")
        cached = functools.lru_cache(size)(read)
        cached("words")
        return run(lambda _: cached("words"), range(9))

    assert [again("old"), again("old")] == [(["old"] * 9, 9), (["old"] * 9, 0)]
    with pytest.raises(unstuck.ResumeError, match=r"the cache of .*read has changed"):
        again("new")


def with_a_disk_cache(number):
    try:
        return read(f"cache{number}")
    except FileNotFoundError:
        write("done", f"cache{number}.part")
        os.replace(f"cache{number}.part", f"cache{number}")
        return read(f"cache{number}")


def with_a_temporary_file(_):
    with tempfile.TemporaryDirectory() as folder:
        write("done", os.path.join(folder, "a"))
        return [read(path) for path in Path(folder).iterdir()]


def with_a_journal(number):
    read_or_not("journal")
    with open("journal", "a") as journal:
        print(number, file=journal)


def with_the_system(_):
    importlib.import_module("importlib.metadata").version("pytest")
    return [len(read_or_not(name)) for name in ("/proc/uptime", "/proc/self/stat", os.__file__)]


@pytest.mark.parametrize(
    "function", [with_a_disk_cache, with_a_temporary_file, with_a_journal, with_the_system]
)
def test_what_the_function_writes_and_the_system_do_not_count(run, function, monkeypatch):
    monkeypatch.syspath_prepend(".")
    results, _ = run(function, range(20))
    write("", "another file")
    assert run(function, range(20)) == (results, 0)


def test_a_file_that_its_item_rewrites_counts_as_it_was_left(run):
    def shout(name):
        write(read(name).upper(), name)

    write("old", *NAMES)
    assert [run(shout, NAMES)[1] for _ in "12"] == [40, 0]
    write("new", NAMES[5])
    assert (run(shout, NAMES)[1], read(NAMES[5])) == (1, "NEW")


def test_the_resume_file_is_no_input(run):
    def work(name):
        return bool(os.listdir())

    assert [run(work, ["job.db", "job.db-wal"])[1] for _ in "12"] == [2, 0]


def test_what_the_loop_reads_does_not_count(run):
    def items():
        for number in range(40):
            read("status")
            yield number

    for text, calls in (("old", 40), ("new", 0)):
        write(text, "status")
        assert run(abs, items())[1] == calls


VARIABLES = {
    "in": lambda _: "TARGET" in os.environ or None,
    "getenv": lambda _: os.getenv("TARGET"),
    "copy": lambda _: os.environ.copy().get("TARGET"),
    "unpacked": lambda _: {**os.environ}.get("TARGET"),
    "format": lambda _: ("{TARGET}".format_map(defaultdict(str, os.environ))) or None,
    "template": lambda _: string.Template("$TARGET").safe_substitute(os.environ).islower() or None,
    "prefix": lambda _: [v for k, v in os.environ.items() if k.startswith("TARG")] or None,
}


@each_of(VARIABLES)
def test_a_variable_that_the_function_reads_counts_and_is_not_stored(run, monkeypatch, capfd, how):
    function = VARIABLES[how]
    for job, (value, calls) in enumerate([(None, 9), (None, 0), ("s3cret", 9), ("s3cret", 0)]):
        monkeypatch.setenv("JOB_NUMBER", str(job))
        monkeypatch.setenv("TARGET", value) if value else monkeypatch.delenv("TARGET", False)
        assert run(lambda n: function(n) is None, range(9)) == ([value is None] * 9, calls)
    said = capfd.readouterr().err
    assert "the variable TARG" in said
    assert "s3cret" not in said + Path("job.db").read_text("latin-1")


def test_a_variable_that_a_library_reads_does_not_count(run, monkeypatch):
    for home, calls in (("a", 9), ("b", 0)):
        monkeypatch.setenv("HOME", home)
        assert run(lambda _: bool(os.path.expanduser("~")), range(9))[1] == calls


def test_neither_a_files_content_nor_an_items_text_is_stored(run):
    write("s3cret", "a.txt")
    run(lambda name: len(read("a.txt")), ["a.txt", "https://host/s3cret.jpg"])
    assert b"s3cret" not in Path("job.db").read_bytes()


@support.linux_only
def test_a_large_file_is_known_by_its_size_and_time(run):
    write("", "large.bin")
    os.truncate("large.bin", LARGEST + 1)
    assert [run(os.path.getsize, ["large.bin"])[1] for _ in "12"] == [1, 0]
    os.utime("large.bin", (0, 0))
    with pytest.raises(unstuck.ResumeError, match=r"large\.bin has another time"):
        run(os.path.getsize, ["large.bin"])
    assert run(os.path.getsize, ["large.bin"], on_change="keep")[1] == 0
    os.truncate("large.bin", LARGEST + 2)
    assert run(os.path.getsize, ["large.bin"], on_change="keep") == ([LARGEST + 2], 1)


@support.linux_only
def test_a_named_pipe_is_left_to_the_function(run):
    os.mkfifo("a.pipe")
    assert run(len, ["a.pipe"]) == ([6], 1)


MOVED = """
    import pathlib, sys, unstuck

    def work(name):
        print("computed", flush=True)
        here = pathlib.Path(__file__).resolve().parent
        return (here / "words").read_text() + pathlib.Path(name).read_text()

    if __name__ == "__main__":
        print(*unstuck.map(work, ["a.txt"], resume="job.db", mp_context="spawn"))
"""


def test_a_job_resumes_in_a_copy_of_its_folder(tmp_path):
    first, second, third = (tmp_path / name for name in "123")
    write("old", first / "words", first / "a.txt")
    assert support.run_script(first, MOVED).stdout.split() == ["computed", "oldold"]
    for copy in (second, third):
        shutil.copytree(first, copy, copy_function=shutil.copy)
    write("new", third / "words")
    assert support.run_script(third, MOVED).stdout.split() == ["computed", "newold"]
    shutil.rmtree(first)
    assert support.run_script(second, MOVED).stdout.split() == ["oldold"]
