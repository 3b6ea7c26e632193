"""Real hangs of real gloo jobs."""

import pytest
import support
from ranks import answers
from why_targets import needs_ptrace

pytest.importorskip("torch")
pytestmark = [support.linux_only, needs_ptrace]


def test_run_names_the_rank_and_the_cause(tmp_path, subtests):
    answers.check_run(tmp_path, subtests, answers.QUICK_RUN)


def test_why_needs_no_import_and_takes_any_rank(tmp_path, subtests):
    answers.check_why(tmp_path, subtests, answers.QUICK_WHY)
