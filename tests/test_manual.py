"""The manual's code samples and the examples run, and its links lead somewhere."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import support

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8")))
]


def run_on_a_cluster(folder, code):
    from loopback_cluster import Cluster

    guard = "import sys, loopback_cluster; sys.addaudithook(loopback_cluster.refuse_other_hosts)\n"
    with Cluster() as cluster:
        cluster.add_workers(1, nanny=False)
        where = cluster.scheduler_file if "scheduler_file" in code else cluster.address
        return support.run_script(folder, guard + code, where)


def run_as_two_ranks(folder, code):
    """They meet through a file, since torch's TCP store listens on every address."""
    if support.WINDOWS:
        pytest.skip("needs a loopback interface that gloo can be given by name")
    ranks = []
    for rank in range(2):
        (folder / str(rank)).mkdir()
        store = f"file://{folder}/store?rank={rank}&world_size=2"
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        ranks.append(support.start_script(folder / str(rank), code, store, **loopback))
    try:
        first, second = map(support.finish, ranks)
    finally:
        for process in ranks:
            process.kill()
    assert first.returncode == second.returncode == 0, first.stderr + second.stderr
    totals = [re.findall(r"(?m)^\d+$", rank.stdout) for rank in (first, second)]  # gloo prints too
    assert totals[0] == totals[1] != []
    return first


@pytest.mark.parametrize("code", SAMPLES)
def test_a_sample_runs(tmp_path, code):
    for module in {"torch", "distributed", "sklearn", "joblib"} & set(re.findall(r"\w+", code)):
        pytest.importorskip(module)
    run = support.run_script
    if "Client(" in code:
        assert re.findall(r"Client\((?:scheduler_file=)?(.*?)\)", code) == ["sys.argv[1]"]
        run = run_on_a_cluster
    elif "init_process_group" in code:
        assert 'init_process_group("gloo", init_method=sys.argv[1])' in code
        run = run_as_two_ranks
    assert "Traceback" not in run(tmp_path, code).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_sample_is_fenced_so_that_it_would_not_run(page):
    assert set(re.findall(r"(?im)^.*(?:```|~~~) *py.*", page.read_text("utf-8"))) <= {"```python"}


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


def test_the_corpus_is_read_whatever_its_names_and_markup(tmp_path):
    pytest.importorskip("sentencepiece")
    read = runpy.run_path(ROOT / "examples" / "tokenize_corpus.py")["read_paragraphs"]
    (tmp_path / "A.HTML").write_text("<style>p {}</style><p>one<br/>two</p>")
    (tmp_path / "B.TXT").write_text("café", encoding="utf-8-sig")
    assert read(tmp_path) == ["one two", "café"]
    (tmp_path / "c.txt").write_text("café", encoding="cp1252")
    with pytest.raises(SystemExit, match=r"c\.txt is not UTF-8"):
        read(tmp_path)
