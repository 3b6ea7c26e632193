"""The larger examples run, and give the results of stock."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def example(name, *arguments, folder=None):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)


def test_the_main_job_survives_a_kill_with_equal_weights():
    pytest.importorskip("torch"), pytest.importorskip("sklearn")
    done = example("train.py", "--epochs", "2")
    assert "on item 1000" in done.stderr
    assert "equal, bit for bit" in done.stdout


def test_the_trainer_in_a_spawned_process_gets_equal_weights():
    pytest.importorskip("torch"), pytest.importorskip("tokenizers")
    assert "equal, bit for bit" in example("span_trainer.py", "--epochs", "1").stdout


def test_the_corpus_is_encoded_as_by_a_serial_run_and_resumed(tmp_path, monkeypatch):
    pytest.importorskip("sentencepiece")
    monkeypatch.setenv("UNSTUCK_NOTICE_AFTER", "3600")  # A slow map would print its progress.
    lines = [f"سطر {n} از متن فارسی, line {n * n} of the text" for n in range(2000)]
    (tmp_path / "corpus.txt").write_text("\n".join(lines), encoding="utf-8")
    for _ in range(2):
        done = example("tokenize_corpus.py", "--corpus", tmp_path, folder=tmp_path)
        assert "the ids equal a serial run's" in done.stdout
        assert not done.stderr


def test_the_corpus_is_read_whatever_its_names_and_markup(tmp_path):
    pytest.importorskip("sentencepiece")
    read = runpy.run_path(ROOT / "examples" / "tokenize_corpus.py")["read_paragraphs"]
    (tmp_path / "A.HTML").write_text("<style>p {}</style><p>one<br/>two</p>")
    (tmp_path / "B.TXT").write_text("café", encoding="utf-8-sig")
    assert read(tmp_path) == ["one two", "café"]
    (tmp_path / "c.txt").write_text("café", encoding="cp1252")
    with pytest.raises(SystemExit, match=r"c\.txt is not UTF-8"):
        read(tmp_path)
