"""Files that `why --save` has written must open for ever. Never write these samples anew.

`fields.txt` lists each key of the format, with its type and default. Run this file to add new ones.
To rename a key or change its default, raise `saved.VERSION` and convert old files as they load.
"""

import dataclasses
import lzma
import typing
from pathlib import Path

import pytest

from unstuck._cli.main import main
from unstuck._diagnose.snapshot import Snapshot

FOLDER = Path(__file__).with_name("snapshots-1")
ANSWERS = {
    "pool": ["working: ", "epoch 1 of 3", "107 of 1,000", "work.py:4 in step:  time.sleep(0.01)"],
    "pytest": ["deadlocked: ", "/project/cache.lock", "test_jobs.py::test_lock[cache]"],
    "ranks": ["waiting: ", "all_reduce #4", "train.py:6 in main:  queue.Queue().get()"],
    "notebook": ["waiting: ", "Cell In[1], line 3:  await items.get()"],
}


@pytest.mark.parametrize("name", ANSWERS)
def test_a_saved_snapshot_gives_its_answer(tmp_path, capsys, name):
    (tmp_path / "file").write_bytes(lzma.decompress((FOLDER / f"{name}.json.xz").read_bytes()))
    assert main(["why", "--load", str(tmp_path / "file")]) == 0
    answer = capsys.readouterr().out
    assert answer.startswith(ANSWERS[name][0])
    assert [words for words in ANSWERS[name] if words not in answer] == []


def lines_for(kind, key):
    """One for each value that the key may have, and for each key inside it."""
    parts = [part for part in typing.get_args(kind) if part is not ...]
    if dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            inner = f"{key}.{field.name}"
            if field.default is not dataclasses.MISSING:
                yield f"{inner} = {field.default!r}"
            yield from lines_for(typing.get_type_hints(kind)[field.name], inner)
    elif typing.get_origin(kind) is typing.Literal:
        yield from (f"{key}: {part!r}" for part in parts)
    elif parts:
        yield from (line for part in parts for line in lines_for(part, key))
    else:
        yield f"{key}: {kind.__name__}"


def pinned():
    return (FOLDER / "fields.txt").read_text().splitlines()


def test_no_key_of_the_format_has_gone_or_changed():
    assert len(pinned()) > 100
    assert set(pinned()) - set(lines_for(Snapshot, "")) == set()


if __name__ == "__main__":
    lines = sorted({*pinned(), *lines_for(Snapshot, "")})
    (FOLDER / "fields.txt").write_text("\n".join(lines) + "\n")
