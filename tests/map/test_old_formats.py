"""Resume files of formats 1 and 2 are judged by what they record, and what is added by more."""

import importlib
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
import support

import unstuck

pytestmark = pytest.mark.usefixtures("leaves_nothing")
# The stored rows are those of map(sys.getrefcount, ITEMS), with their results replaced by words.
ITEMS, WORDS = ["سلام", 2, (3.0, None), {"four": {4}}], ["one", "two", "three", "four"]
TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def subjects():
    pytest.importorskip("torch")
    return importlib.import_module("released.subjects")


def run(function, items, path, **options):
    return list(unstuck.map(function, items, resume=path, worker_method="thread", **options))


def select(path, query):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(query).fetchone()[0]


@pytest.mark.parametrize("first", [sys.getrefcount, str])
def test_format_1_keeps_its_results_when_more_are_saved(tmp_path, first):
    path = shutil.copy(TESTS / "map" / "resume-1.db", tmp_path)
    assert run(sys.getrefcount, ITEMS, path) == WORDS
    assert select(path, "PRAGMA user_version") == 1
    for function in (first, sys.getrefcount, str, sys.getrefcount):
        results = run(function, iter([*ITEMS, [5]]), path)
        assert (results[:4] == WORDS) == (function is not str)
        assert select(path, "PRAGMA user_version") == 3


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the digest holds 3.11's bytecode")
@pytest.mark.parametrize("release", ["0.1.0", "7a13949"])
def test_only_the_new_results_of_an_old_file_follow_their_inputs(
    tmp_path, monkeypatch, subjects, release
):
    path = shutil.copy(TESTS / "released" / release / "map.db", tmp_path)
    for today in ("monday", "tuesday"):
        monkeypatch.setenv("RUN", today)
        results = run(subjects.describe, [*subjects.ITEMS, "new"], path, resume_key="k")
        assert [when for when, _, _ in results] == ["released"] * len(subjects.ITEMS) + [today]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the digest holds 3.11's bytecode")
def test_format_2_stops_at_an_edited_source_file(tmp_path):
    pytest.importorskip("torch")
    shutil.copy(TESTS / "released" / "7a13949" / "map.db", tmp_path)
    (tmp_path / "released").mkdir()
    edited = (TESTS / "released" / "subjects.py").read_bytes() + b"# a comment\n"
    (tmp_path / "released" / "subjects.py").write_bytes(edited)
    source = """
        import unstuck
        from released.subjects import ITEMS, describe

        for choice in (None, "keep"):
            try:
                results = unstuck.map(describe, ITEMS, resume="map.db", resume_key="k",
                                      on_change=choice)
                print(*{when for when, _, _ in results})
            except unstuck.ResumeError as error:
                print(error)
    """
    said = support.run_with_torch(tmp_path, source).stdout
    assert "subjects.py has changed, so its 205 saved results" in said
    assert said.split()[-1] == "released"


def test_a_new_file_needs_none_of_this(tmp_path):
    source = """
        import sys, unstuck
        list(unstuck.map(abs, range(9), resume="job.db", worker_method="thread"))
        print([name for name in sys.modules if name.endswith("format_1")])
    """
    assert [support.run_script(tmp_path, source).stdout.strip() for _ in "12"] == ["[]"] * 2
