"""Datasets and scikit-learn on their own pools, whose workers are watched."""

import re

import pytest
import support

from tests.frameworks.check_frameworks import Run, job

pytestmark = support.needs_fork


def test_datasets_keeps_its_results_and_fingerprints_under_a_cap(tmp_path):
    command = [*job("datasets_map"), "healthy"]
    stock, ours = Run(tmp_path / "stock", command), Run(tmp_path / "ours", command, ())
    capped = Run(tmp_path / "capped", command, ["--max-workers", "1"])
    assert stock.code == ours.code == capped.code == 0, ours.stderr + capped.stderr
    assert stock.results == ours.results == capped.results != []
    assert {event["kind"] for event in ours.events} == {"takeover"}
    assert "processes: 1\n" in capped.stderr


@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        ("map", r"SIGKILL on row 700 \(measure\)\n  in measure, defined at with_datasets_map.py"),
        ("batches", r"SIGSEGV on rows 700 to 749 \(measure_all\)\n  at support.py:\d+ in crash"),
        ("filter", r"SIGKILL on rows 500 to 999 \(measure\)"),
    ],
)
def test_datasets_own_error_gets_the_cause(tmp_path, fault, pattern):
    ours = Run(tmp_path / "ours", [*job("datasets_map"), fault], ())
    error = ours.stderr.rpartition("\nRuntimeError: ")[2]
    assert ours.code == 1 and error.startswith("One of the subprocesses has abruptly died")
    assert re.search(pattern, error), error


def test_datasets_names_the_row_that_stalls(tmp_path):
    ours = Run(tmp_path / "ours", [*job("datasets_map"), "stall"], ["--notice-after", "1"])
    assert ours.code == 0, ours.stderr
    assert re.search(r"on row 700 \(measure\), .*\n  at support.py:\d+ in wait_", ours.stderr)


def test_datasets_warns_of_shards_that_draw_the_same_numbers(tmp_path):
    ours = Run(tmp_path / "ours", [*job("datasets_map"), "noise"], ())
    assert ours.code == 0, ours.stderr
    [event] = ours.of_kind("repeated_generator")
    assert "numpy's global generator, used by add_noise" in event["message"]


def test_scikit_learn_on_loky_keeps_its_scores_and_names_a_killed_fit(tmp_path):
    stock = Run(tmp_path / "stock", job("scikit_learn"))
    ours = Run(tmp_path / "ours", job("scikit_learn"), ())
    assert stock.code == ours.code == 0 and ours.results == stock.results != [], ours.stderr
    assert {event["kind"] for event in ours.events} == {"takeover"}
    killed = Run(tmp_path / "killed", job("scikit_learn"), (), kill=True)
    assert (killed.kills, killed.code) == (1, 1)
    assert re.search(
        r"(?s)TerminatedWorkerError: .*SIGKILL on item \d+ \(_fit_and_score\)", killed.stderr
    )
