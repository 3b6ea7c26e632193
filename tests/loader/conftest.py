import time
import types

import pytest

pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _checked(leaves_nothing, quiet_replays):
    pass


@pytest.fixture
def free_checkpoints(monkeypatch):
    """On a slow machine, what one checkpoint costs would put the next beyond a short epoch."""
    clocks = types.SimpleNamespace(monotonic=time.monotonic, thread_time=lambda: 0.0)
    monkeypatch.setattr("unstuck._loader.worker.checkpoints.time", clocks)


@pytest.fixture
def events():
    return []
