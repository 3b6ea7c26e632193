"""The statistics' advice."""

import types

import pytest

from unstuck import Stats
from unstuck._loader import conditions


@pytest.mark.parametrize(
    ("changes", "is_suggested"),
    [
        ({}, True),
        ({"busiest": 9.5}, False),  # One worker is always the slow one.
        ({"first_waits": 5.9}, False),  # The loop waited only for the workers to start.
        ({"waiting": 0.5}, False),
        ({"could_read_ahead": False}, False),
    ],
)
def test_reading_ahead_is_suggested_only_where_it_would_pay(changes, is_suggested):
    times = {"seconds": 10, "waiting": 6, "reading": 12, "collating": 0, "transfer": 0}
    facts = {**times, "busiest": 2.5, "could_read_ahead": True} | changes
    stats = Stats(batches=100, slowest=[], memory={}, workers=4, cores=4, **facts)
    assert ("read_ahead=True" in stats.advice) == is_suggested


def test_the_heaviest_list_of_a_wrapped_dataset_is_found_for_the_advice():
    rows = [{"path": f"{n:0200}.jpg"} for n in range(20_000)]
    inner = types.SimpleNamespace(labels=[0] * 50_000, splits={"secret": rows})
    path, size = conditions.largest_list(types.SimpleNamespace(dataset=inner))
    assert path == "dataset.dataset.splits[...]"
    assert size > 200 * len(rows)
