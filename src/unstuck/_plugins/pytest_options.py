"""pytest's entry point. Every run of pytest loads it, so it only declares the options."""

from __future__ import annotations

from collections.abc import Generator

import pytest

_HELP = (
    "fail a test that only waits for so long, and say why; one that advances runs on"
    " (90, 10s, 5m; 0 turns it off)"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("unstuck").addoption("--stuck-after", metavar="DURATION", help=_HELP)
    try:
        parser.addini("stuck_after", _HELP, type=float | str, default="")
    except (AssertionError, ValueError):  # Before pytest 9.2, a key has only one type.
        parser.addini("stuck_after", _HELP)


# A conftest.py may hang too. This wraps the start of pytest's capture, so stderr is the real one.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, object, None]:
    _start(early_config, early_config.known_args_namespace.stuck_after)
    if (plugin := early_config.pluginmanager.get_plugin("unstuck-watch")) is None:
        yield
        return
    with plugin.outside_tests("while pytest loads conftest.py"):
        yield


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "stuck_after(duration): this test's own --stuck-after")
    _start(config, config.getoption("stuck_after"))


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(item.get_closest_marker("stuck_after") for item in session.items):
        _start(session.config, session.config.getoption("stuck_after"), has_marks=True)


def _start(config: pytest.Config, given: str | None, has_marks: bool = False) -> None:
    name = "stuck_after in pytest's configuration" if given is None else "--stuck-after"
    try:
        given = str(config.getini("stuck_after")) or None if given is None else given
    except TypeError as error:  # In a TOML table of its own, pytest 9.0 takes no number for a text.
        raise pytest.UsageError(f'{error}. Write it as stuck_after = "60"') from None
    if (given is not None or has_marks) and not config.pluginmanager.has_plugin("unstuck-watch"):
        from unstuck._plugins import pytest_watch

        pytest_watch.register(config, given, name)
