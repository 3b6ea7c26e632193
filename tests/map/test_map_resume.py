import contextlib
import functools
import re
import sqlite3
import types

import pytest
import support

import unstuck
from unstuck._map.resume.contents import Inspection

pytestmark = pytest.mark.usefixtures("leaves_nothing")

JOB = """
    import os, sys, time, support, unstuck

    def encode(word):
        support.Tally(".").add(word)
        time.sleep(0.002)
        return {word, word.upper()}

    if __name__ == "__main__":
        words = [f"word{n}" for n in range(1500)]
        # While one worker is held up, the other could finish a run that is to end early.
        items = iter(words if sys.argv[1] == "whole" else words[:1400])
        results = []
        for result in unstuck.map(encode, items, total=1500, workers=2, resume="job.db"):
            results.append(result)
            if len(results) == 1 and sys.argv[1] == "full disk":
                import resource, signal
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            if len(results) == 700 and sys.argv[1] == "killed":
                support.kill()
            if len(results) == 700 and sys.argv[1] == "interrupted":
                raise KeyboardInterrupt
        print(results == [{word, word.upper()} for word in words])
"""


@pytest.mark.parametrize(
    "end", ["killed", "interrupted", pytest.param("full disk", marks=support.needs_signals)]
)
def test_the_same_call_goes_on_from_where_it_ended(tmp_path, end):
    first = support.run_script(tmp_path, JOB, end, check=False)
    assert first.returncode != 0
    assert end != "full disk" or "cannot be written" in first.stderr
    second = support.run_script(tmp_path, JOB, "whole")
    assert second.stdout.strip() == "True"
    saved = re.search(r"([\d,]+) of 1,500 results are saved in .*job.db; going on", second.stderr)
    assert end != "interrupted" or f"unstuck: {saved[1]} of 1,500 results" in first.stderr
    reads = support.Tally(tmp_path).lines()
    assert reads.count("word0") == 1
    assert len(reads) < 1500 + 500
    assert end != "interrupted" or len(reads) == 1500
    assert support.run_script(tmp_path, JOB, "whole").stderr == ""
    assert len(support.Tally(tmp_path).lines()) == len(reads)


SHORT_JOB = """
    import sys, support, unstuck

    def work(number):
        support.Tally(".").add(number)

    for at, _ in enumerate(unstuck.map(work, range(9), resume=sys.argv[1], worker_method="thread")):
        if at == 8 and sys.argv[2:]:
            support.kill()
"""


@support.needs_signals
def test_a_killed_run_resumes_where_sqlite_cannot_have_shared_memory(tmp_path):
    """That is so on 9p, and on other shares."""
    support.run_script(tmp_path, SHORT_JOB, "job.db", "killed", check=False)
    (tmp_path / "job.db-shm").symlink_to("nowhere/at all")
    reader = sqlite3.connect(f"{(tmp_path / 'job.db').as_uri()}?mode=ro", uri=True)
    with contextlib.closing(reader), contextlib.suppress(sqlite3.OperationalError):
        reader.execute("SELECT * FROM results")
        pytest.skip("this SQLite can read the log all the same")
    support.run_script(tmp_path, SHORT_JOB, "job.db")
    assert len(support.Tally(tmp_path).lines()) == 9


@pytest.mark.parametrize("said", ["locking protocol", "database is locked", "disk I/O error"])
def test_a_refusal_by_the_file_system_names_it_and_calls_nothing_damaged(
    tmp_path, monkeypatch, said
):
    def refuse(*_, **__):
        raise sqlite3.OperationalError(said)

    run(abs, [1], tmp_path / "job.db")
    mounts = [types.SimpleNamespace(mountpoint=str(tmp_path.resolve()), fstype="9p")]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    monkeypatch.setattr(sqlite3, "connect", refuse)
    with pytest.raises(unstuck.ResumeError, match="its file system, 9p at") as refusal:
        run(abs, [1], tmp_path / "job.db")
    assert not any(word in str(refusal.value) for word in ("delete", "damaged", "start over"))


def run(function, items, path, **options):
    return list(
        unstuck.map(function, items, resume=path, worker_method="thread", workers=1, **options)
    )


def scaled(number, factor=2):
    return number * factor


def test_taking_every_result_without_asking_for_more_is_silent(tmp_path, capfd):
    with unstuck.map(abs, range(9), resume=tmp_path / "job.db", worker_method="thread") as results:
        assert [next(results) for _ in range(9)] == list(range(9))
    assert capfd.readouterr().err == ""


def test_changed_inputs_never_get_stale_results(tmp_path):
    for items in (range(100), [*range(50), -1, *range(51, 100)], range(30), range(150), [0.0, 1.0]):
        results = run(scaled, items, tmp_path / "job.db")
        assert list(map(repr, results)) == [repr(2 * item) for item in items]


def test_a_changed_function_starts_afresh_and_keeps_the_old_results(tmp_path, capfd):
    tally = support.Tally(tmp_path)
    path = tmp_path / "job.db"

    def times(factor):
        return lambda number: tally.add(number) or number * factor

    assert [run(times(factor), [1, 2], path) for factor in (2, 3, 2)] == [[2, 4], [3, 6], [2, 4]]
    assert len(tally.lines()) == 4
    assert "starts from the beginning" in capfd.readouterr().err
    run(times(2), [1, 2], path, resume_key="another model")
    assert len(tally.lines()) == 6


def digest_of(thing):
    return Inspection(thing).digest


def compiled(source):
    module = types.ModuleType("job")
    exec(compile(source, "job.py", "exec"), vars(module))
    return digest_of(module.f)


BASE = "K = 1\ndef g(x): return x + K\ndef f(x, y=1): return [g(v) * 2 for v in x]"


@pytest.mark.parametrize(
    ("old", "new"), [("K = 1", "K = 2"), ("x + K", "x - K"), ("y=1", "y=2"), ("* 2", "* 3")]
)
def test_code_defaults_helpers_and_globals_all_count(old, new):
    assert compiled(BASE.replace(old, new)) != compiled(BASE)
    assert compiled(f"# moved down\n\n{BASE}") == compiled(BASE)


def test_digests_tell_apart_what_differs_and_nothing_else():
    numpy = pytest.importorskip("numpy")
    zeros = numpy.zeros(6)
    things = [
        1,
        1.0,
        True,
        "1",
        b"1",
        [1],
        (1,),
        {1},
        {1: 1},
        [[1], 2],
        [[1, 2]],
        zeros,
        zeros.reshape(2, 3),
    ]
    things += [
        zeros.view("i8"),
        functools.partial(scaled, factor=3),
        functools.partial(scaled, factor=4),
    ]
    things += [unstuck.SharedList([1]), unstuck.SharedList([2])]
    assert len(set(map(digest_of, things))) == len(things)
    row = ["a"]
    assert digest_of([row, row, {8, 16, 0}]) == digest_of([["a"], ["a"], {0, 16, 8}])


def test_a_file_that_is_in_use_is_refused(tmp_path):
    with unstuck.map(abs, range(9), resume=tmp_path / "job.db"):
        with pytest.raises(unstuck.ResumeError, match="in use"):
            unstuck.map(abs, range(9), resume=tmp_path / "job.db")
        other = support.run_script(
            tmp_path, "import unstuck; unstuck.map(abs, [], resume='job.db')", check=False
        )
        assert "in use" in other.stderr
    assert run(abs, [-1], tmp_path / "job.db") == [1]


@pytest.mark.parametrize(
    ("statement", "named"),
    [
        ("PRAGMA user_version = 4", "newer format 4"),
        ("PRAGMA application_id = 0", "not a resume file"),
        ("UPDATE results SET start = start + 100", "damaged"),
        ("UPDATE results SET reads = x''", "damaged"),
        ("UPDATE jobs SET sources = CAST('{}' AS BLOB)", "damaged"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_untouched(tmp_path, statement, named):
    path = tmp_path / "job.db"
    run(abs, range(9), path)
    db = sqlite3.connect(path, isolation_level=None)
    db.execute(statement)
    db.close()
    before = path.read_bytes()
    with pytest.raises(unstuck.ResumeError, match=named):
        run(abs, range(9), path)
    assert path.read_bytes() == before
    assert [file.name for file in tmp_path.iterdir()] == ["job.db"]


def test_the_file_holds_no_private_name(tmp_path):
    def rows(number):
        return unstuck.SharedList([number]), unstuck.Skip(number, "why")

    for _ in range(2):
        [(shared, skip)] = run(rows, [7], tmp_path / "job.db")
        assert (list(shared), skip) == ([7], unstuck.Skip(7, "why"))
    assert b"unstuck._" not in (tmp_path / "job.db").read_bytes()
