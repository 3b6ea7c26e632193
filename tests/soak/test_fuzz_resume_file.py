"""A resume file that is truncated or damaged gives the right results, or is refused untouched."""

import tempfile
import zlib
from pathlib import Path

import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st

import unstuck

fuzz = settings(max_examples=100, derandomize=True, database=None)
ITEMS = range(60)
_PAGE = 4096


def work(number):
    return f"{number}," * (number * 13 % 400)


def run(path):
    return list(
        unstuck.map(work, ITEMS, workers=1, worker_method="thread", resume=path, quiet=True)
    )


class Files(dict):
    def __repr__(self):
        return repr({name: (len(data), zlib.crc32(data)) for name, data in self.items()})

    def _repr_pretty_(self, printer, cycle):  # for hypothesis
        printer.text(repr(self))


def contents(folder):
    return Files({file.name: file.read_bytes() for file in Path(folder).iterdir()})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(folder / "job.db")
    return contents(folder)


@pytest.fixture(scope="module")
def killed(tmp_path_factory, finished):
    """As a killed run leaves it: with results of its own in SQLite's log, beside the file."""
    folder = tmp_path_factory.mktemp("killed")
    (folder / "job.db").write_bytes(finished["job.db"])
    script = """
        import support, unstuck
        for number in unstuck.map(abs, range(40), worker_method="thread", resume="job.db"):
            if number == 39:
                support.kill()
    """
    assert support.run_script(folder, script, check=False).returncode
    (folder / "job.py").unlink()
    assert contents(folder)["job.db-wal"]
    return contents(folder)


def outcome_with(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        try:
            assert run(Path(folder, "job.db")) == list(map(work, ITEMS))
        except unstuck.ResumeError as error:
            assert "job.db" in str(error)
            assert "help:" in str(error)
            assert contents(folder) == files
            return "refused"
        return "finished"


def damaged(draw, data):
    # Most of what can mislead SQLite lies at the start of the file and of its pages.
    page = draw(st.integers(0, (len(data) - 1) // _PAGE)) * _PAGE
    at = draw(st.integers(0, 120) | st.integers(page, page + 40) | st.integers(0, len(data) - 1))
    at = min(at, len(data) - 1)
    how = draw(st.sampled_from(["cut", "bit", "bit", "noise", "zeros", "copy"]))
    if how == "cut":
        return data[:at]
    if how == "bit":
        patch = bytes([data[at] ^ 1 << draw(st.integers(0, 7))])
    elif how == "noise":
        patch = draw(st.binary(min_size=1, max_size=16))
    else:
        at -= at % _PAGE
        patch = bytes(_PAGE) if how == "zeros" else data[page : page + _PAGE]
    return data[:at] + patch + data[at + len(patch) :]


@fuzz
@given(st.data())
def test_the_file_of_a_finished_run(finished, data):
    outcome_with({"job.db": damaged(data.draw, finished["job.db"])})


@fuzz
@given(st.data())
def test_the_files_of_a_killed_run(killed, data):
    name = data.draw(st.sampled_from(sorted(killed)))
    outcome_with({**killed, name: damaged(data.draw, killed[name])})


@pytest.mark.parametrize("files", ["finished", "killed"])
def test_a_changed_result_is_refused(files, request):
    files = request.getfixturevalue(files)
    assert outcome_with(files) == "finished"
    changed = {**files, "job.db": files["job.db"].replace(b"7,7,7,", b"7,8,7,")}
    assert outcome_with(changed) == "refused"


def test_a_foreign_file_is_refused_even_beside_a_journal():
    assert (
        outcome_with({"job.db": b"my notes\n" * 999, "job.db-journal": b"mine\n" * 999})
        == "refused"
    )
