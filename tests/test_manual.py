"""The manual's code samples and the examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import support

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A sample that needs a cluster or a framework is fenced as `py`.
SAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8")))
]


@pytest.mark.parametrize("code", SAMPLES)
def test_a_sample_runs(tmp_path, code):
    for module in {"torch", "distributed", "sklearn", "joblib"} & set(re.findall(r"\w+", code)):
        pytest.importorskip(module)
    assert "Traceback" not in support.run_script(tmp_path, code).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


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


def test_the_corpus_is_encoded_as_by_a_serial_run_and_resumed(tmp_path):
    pytest.importorskip("sentencepiece")
    lines = [f"سطر {n} از متن فارسی, line {n * n} of the text" for n in range(2000)]
    (tmp_path / "corpus.txt").write_text("\n".join(lines), encoding="utf-8")
    for _ in range(2):
        done = example("tokenize_corpus.py", "--corpus", tmp_path, folder=tmp_path)
        assert "the ids equal a serial run's" in done.stdout
        assert not done.stderr
