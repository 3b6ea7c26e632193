import math
import time
import types

import pytest

pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _checked(leaves_nothing):
    pass


@pytest.fixture(autouse=True)
def _quiet_replays(monkeypatch):
    """On a crowded machine, any replay may last long enough to say how far it is."""
    monkeypatch.setattr("unstuck._loader.backends.replays._FIRST_NOTICE", math.inf)


@pytest.fixture
def free_checkpoints(monkeypatch):
    """On a slow machine, what one checkpoint costs would put the next beyond a short epoch."""
    clocks = types.SimpleNamespace(monotonic=time.monotonic, thread_time=lambda: 0.0)
    monkeypatch.setattr("unstuck._loader.worker.checkpoints.time", clocks)


@pytest.fixture
def events():
    return []
