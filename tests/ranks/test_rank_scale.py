"""The exchange through a real store, with the facts of thousands of made-up ranks."""

import pytest
import support

pytest.importorskip("torch")
pytestmark = support.linux_only

from benchmarks import ranks as simulation  # noqa: E402


def test_ten_thousand_ranks_give_one_screen_with_linear_traffic():
    small, large = (simulation.simulate(size, 703, per_machine=40) for size in (1000, 10_000))
    assert all(answer.lines == large.answers[0].lines for answer in large.answers)
    lines = large.answers[0].lines
    assert lines[0].startswith("1,249 ranks (7, 15, 23, ...) wait in all_reduce #812")
    assert lines[1] == "rank 703 (node87, pid 4007) waits for the lock on /data/cache.lock"
    assert len(lines) <= 12 and max(map(len, lines)) < 200
    assert 9 * small.moved < large.moved < 10.5 * small.moved
    assert large.queries < 10.5 * small.queries
