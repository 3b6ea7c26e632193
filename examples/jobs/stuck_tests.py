"""Holds a test that hangs, and one after it. The name keeps `pytest .` from finding them."""

import queue


def test_drain():
    results = queue.Queue()
    results.get()


def test_next():
    assert queue.Queue().empty()
