"""A value that cannot work is refused by the call that gets it, under its own name."""

import multiprocessing

import psutil
import pytest

import unstuck


def loader(**options):
    pytest.importorskip("torch")
    return unstuck.DataLoader(range(9), **{"num_workers": 1, **options})


FRONT_ENDS = {
    "loader": loader,
    "executor": lambda **options: unstuck.ProcessPoolExecutor(**options),
    "pool": lambda **options: unstuck.Pool(**options),
    "map": lambda **options: unstuck.map(abs, range(9), **options),
}
_COUNTS = [-1, 100_000, 1.5, "many"]
_SECONDS = [-1, 0, float("nan"), "soon"]
_WHOLE = [-1, 1.5, "x", True]
_COMMON = {
    "retries": _WHOLE,
    "notice_after": _SECONDS,
    "max_memory": [-1, 10, "lots", float("nan")],
    "quiet": ["perhaps"],
    "on_event": ["log.txt"],
    "notice_afterr": [1],
}
_SKIPPING = {"on_error": ["ignore"], "max_errors": _WHOLE, "worker_method": ["fiber"]}
ABSURD = {
    "loader": {
        "num_workers": _COUNTS,
        "item_timeout": _SECONDS,
        "retry_on": [7],
        "max_processes": [0, *_COUNTS],
        **_SKIPPING,
    },
    "executor": {
        "max_workers": [0, *_COUNTS],
        "task_timeout": _SECONDS,
        "max_tasks_per_child": [0, "x"],
        "mp_context": ["frok", 7],
    },
    "pool": {
        "processes": [0, *_COUNTS],
        "task_timeout": _SECONDS,
        "maxtasksperchild": [0, "x"],
        "context": ["frok", 7],
    },
    "map": {
        "workers": [0, *_COUNTS],
        "timeout": _SECONDS,
        "total": _WHOLE,
        "resume": [7, True],
        "resume_key": ["without a file"],
        "mp_context": ["frok", 7],
        "client": ["tcp://127.0.0.1:8786", multiprocessing],
        **_SKIPPING,
    },
}
VARIABLES = {
    "UNSTUCK_NOTICE_AFTER": ["abc", "-1", "nan"],
    "UNSTUCK_MAX_WORKERS": ["0", "-2", "100000", "2.5"],
    "UNSTUCK_QUIET": ["perhaps"],
    "UNSTUCK_RETRIES": ["-1"],
    "UNSTUCK_MAX_MEMORY": ["lots", "1..2GB"],
    "UNSTUCK_ON_ERROR": ["ignore"],
    "UNSTUCK_NOTICE_AFTR": ["5"],
    "UNSTUCK_MAXWORKERS": ["2"],
}


def assert_refused(front_end, name, **options):
    before = set(psutil.Process().children())
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        FRONT_ENDS[front_end](**options)
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("front_end", "name"), [(end, name) for end in ABSURD for name in ABSURD[end] | _COMMON]
)
def test_an_argument(front_end, name):
    for value in (ABSURD[front_end] | _COMMON)[name]:
        assert_refused(front_end, name, **{name: value})


@pytest.mark.parametrize("name", VARIABLES)
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_variable(front_end, name, monkeypatch):
    for value in VARIABLES[name]:
        monkeypatch.setenv(name, value)
        assert_refused(front_end, name)
