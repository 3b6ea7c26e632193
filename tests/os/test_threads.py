import threading

import pytest

from unstuck._os import threads


def test_a_thread_that_dies_before_it_reports_raises(monkeypatch):
    """No limit on memory hits that moment at will, so the thread ends there by itself."""
    monkeypatch.setattr(threads, "_START_WAIT", 0.01)
    died = threading.Event()
    thread = threading.Thread(daemon=True)
    thread._bootstrap = died.set
    with pytest.raises(RuntimeError, match="can't start new thread"):
        threads.start(thread)
    assert died.wait()
    assert thread not in threading.enumerate()
