import gc
import math
import os
import signal
import sys
import threading

import hypothesis
import psutil
import pytest
import support

# Its checks of speed would fail on a crowded machine.
hypothesis.settings.register_profile(
    "untimed", deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("untimed")


def pytest_configure():
    """A shell starts a background job with Ctrl-C ignored, which every child would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hides what is imported from the collector, or each search for garbage would walk torch."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("UNSTUCK_") and not name.startswith("UNSTUCK_TEST_"):
            monkeypatch.delenv(name)
    if sys.platform != "linux":  # or every epoch would wait for each worker to import torch
        monkeypatch.setenv("UNSTUCK_REUSE_WORKERS", "1")
    # The time spent starting workers adds up over all tests, and any of them could get its notice.
    if start := sys.modules.get("unstuck._loader.slow_starts"):
        monkeypatch.setattr(start, "_WORTH_A_NOTICE", math.inf)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    os.environ["PYTEST_CURRENT_TEST"] = "any"  # idle workers serve only an unchanged environment


@pytest.fixture
def quiet_replays(monkeypatch):
    """On a crowded machine, any replay may last long enough to say how far it is."""
    monkeypatch.setattr("unstuck._loader.backends.replays._FIRST_NOTICE", math.inf)


@pytest.fixture
def leaves_nothing(monkeypatch):
    """Fails a test that leaves a process, a thread of ours or a descriptor behind."""
    from multiprocessing import resource_tracker

    from unstuck._supervisor import idle

    if not support.WINDOWS:
        resource_tracker.ensure_running()
    monkeypatch.setenv("UNSTUCK_NOTICE_AFTER", "3600")  # a loaded machine is no cause for a notice
    me = psutil.Process()
    children, descriptors = set(me.children(recursive=True)), _descriptors()
    yield

    def is_clean():
        if not support.WINDOWS:  # there, the next test would wait for their imports again
            idle.end_all()
        resting = {worker.pid for _, worker in idle._workers}
        left = [child for child in me.children(recursive=True) if child not in children]
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("unstuck")]
        is_clean.left = [p for p in left if not _is_stocks(p) and p.pid not in resting] + threads
        is_clean.left += _descriptors() - descriptors
        if is_clean.left:
            gc.collect()
        return not is_clean.left

    try:
        support.wait_until(is_clean)
    except AssertionError:
        pytest.fail(f"left behind: {is_clean.left}")


def _descriptors():
    """Those of our kinds: Unix sockets with no name, and memory files."""
    if sys.platform != "linux":
        return set()
    with open("/proc/net/unix") as table:
        nameless = {f"socket:[{row.split()[6]}]" for row in table if len(row.split()) == 7}
    found = set()
    for entry in os.scandir("/proc/self/fd"):
        try:
            target = os.readlink(entry.path)
        except FileNotFoundError:
            continue
        if target in nameless or "unstuck" in os.path.basename(target):
            found.add((entry.name, target))
    return found


def _is_stocks(process):
    """The helpers that stock starts once and keeps, when a test runs it for comparison."""
    try:
        command = " ".join(process.cmdline())
    except psutil.Error:
        return False
    return any(name in command for name in ("forkserver", "resource_tracker", "conhost"))
