import os

import pytest

from unstuck._core.frames import Frame
from unstuck._diagnose.judge.paces import stage_of
from unstuck._diagnose.render.words import progress_of, stage_data, time_range
from unstuck._diagnose.snapshot import Tally
from unstuck._report.text import place


def test_a_place_shows_the_source_but_cannot_drive_the_terminal(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import os\n    x = '\x1b[2J'\n")
    assert place(Frame(str(script), 2, "f")) == r"at train.py:2 in f:  x = '\x1b[2J'"
    assert place(Frame("/env/site-packages/PIL/Image.py", 9, "g")) == "at PIL/Image.py:9 in g"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a FIFO")
def test_a_file_name_that_is_a_fifo_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "script.py")
    assert place(Frame(str(tmp_path / "script.py"), 1, "f")) == "at script.py:1 in f"


def test_a_position_in_words_and_as_data():
    found = stage_of(Tally(0.0, 2.5, 411_999, 1_488_001, moved=1200, readings=25))
    assert progress_of(found) == "item 412,000 of 1,900,000, 37 to 72 min left"
    position = stage_data(found)
    assert (position["done"], position["total"]) == (411_999, 1_900_000)


@pytest.mark.parametrize(
    ("low", "high", "text"),
    [
        (0.1, 1, "a moment"),
        (12.3, 41.7, "12 to 42 s"),
        (3000, 9400, "0.8 to 2.7 h"),
        (600, 14_000, "10 to 240 min"),
        (300_000, 900_000, "3.4 to 11 days"),
    ],
)
def test_time_ranges(low, high, text):
    assert time_range(low, high) == text
