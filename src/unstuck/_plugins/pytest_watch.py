"""`pytest --stuck-after`: tells the watchdog what pytest is doing, and fails a stuck test."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest
from _pytest.outcomes import OutcomeException

from unstuck import _settings as settings
from unstuck._os.stacks import origin
from unstuck._report.console import tell
from unstuck._watchdog import EXIT_CODE, companion
from unstuck._watchdog.companion import Action, Companion, Span

_CLEAN_UP = 10.0  # A test that has failed gets no longer than this for each further wait.
_MOST_INTERRUPTIONS = 5
_LAST_WORDS = "unstuck_last_words"
_running: list[_Run] = []  # A test may run pytest inside itself.

Wrapper = Generator[None, Any, Any]


class Stuck(OutcomeException):
    """Like pytest's own outcomes, it passes `except Exception`."""

    __module__ = "builtins"  # pytest then prints the bare name.


class _Run:
    """One span of pytest's work, and what has happened to it."""

    def __init__(self) -> None:
        self.interruptions: list[Stuck] = []


def register(config: pytest.Config, given: str | None, name: str) -> None:
    try:
        limit = None if given is None else _limit(given, name)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    # A debugger would also attach itself to the watchdog.
    if (given is not None and limit is None) or _is_debugged():
        return
    try:
        if threading.current_thread() is not threading.main_thread():
            raise OSError("pytest is not in the main thread")
        plugin: object = Plugin(config, _start(), limit)
    except OSError as error:
        tell(f"--stuck-after is off, since its watchdog could not be started: {error}")
        plugin = _Run()  # It has no hooks, and keeps the message from coming again.
    config.pluginmanager.register(plugin, "unstuck-watch")


def _limit(given: object, name: str) -> float | None:
    is_off = given is None or re.fullmatch(r"0[0.]*[smh]?", str(given))
    try:
        return None if is_off else settings.seconds(given)
    except (ValueError, TypeError):
        expected = "a number of seconds, a time like 10s, 5m or 2h, or 0 for none"
        raise ValueError(f"{name} must be {expected}, not {given!r}") from None


@functools.cache
def _start() -> Companion:
    watchdog = companion.shared()
    if sys.platform != "win32" and companion.SIGNAL:
        before = signal.signal(companion.SIGNAL, _on_signal) or signal.SIG_DFL
        os.register_at_fork(after_in_child=lambda: signal.signal(companion.SIGNAL, before))
    return watchdog


def _on_signal(*_: object) -> None:
    __tracebackhide__ = True
    watchdog = companion.shared()
    if (reply := watchdog.reply()) is None or reply.action == "show":
        return
    if reply.action == "end":
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                stream.flush()
        os._exit(EXIT_CODE)
    interruptions, span = _running[-1].interruptions, watchdog.span
    interruptions.append(Stuck(reply.text))
    action: Action = "interrupt" if len(interruptions) < _MOST_INTERRUPTIONS else "end"
    watchdog.enter(span._replace(limit=min(span.limit or _CLEAN_UP, _CLEAN_UP), action=action))
    raise interruptions[-1]


def _up_to_the_users_line(error: Stuck) -> Stuck:
    """pytest would print the whole source of the library's function that was interrupted."""
    entry, last = error.__traceback__, None
    while entry:
        last = entry if origin(entry.tb_frame.f_code.co_filename) == "user" else last
        entry = entry.tb_next
    if last:
        last.tb_next = None
    return error


def _is_debugged() -> bool:
    """The debuggers of VS Code and PyCharm stop a test without telling pytest."""
    pydevd = sys.modules.get("_pydevd_bundle.pydevd_constants")
    return getattr(getattr(pydevd, "GlobalDebuggerHolder", None), "global_dbg", None) is not None


class Plugin:
    def __init__(self, config: pytest.Config, watchdog: Companion, limit: float | None) -> None:
        self._config, self._watchdog, self._limit = config, watchdog, limit
        self._told = ""
        self._folder = ""  # where xdist's workers leave their last words

    @contextlib.contextmanager
    def _span(self, label: str, limit: float | None, action: Action) -> Iterator[_Run]:
        watchdog, outer = self._watchdog, self._watchdog.span
        limit = None if _is_debugged() else limit
        last_words = getattr(self._config, "workerinput", {}).get(_LAST_WORDS, "")
        _running.append(_Run())
        watchdog.enter(Span(0, limit, action, label, companion.since_boot(), last_words))
        try:
            yield _running[-1]
        finally:
            reply = watchdog.reply()
            watchdog.enter(outer)
            _running.pop()
            self._told = reply.text if reply and reply.action == "show" else ""

    def outside_tests(self, label: str) -> contextlib.AbstractContextManager[_Run]:
        """There is nothing to fail here, so the process is ended."""
        # xdist's controller only waits for its workers, which have watchdogs of their own.
        is_controller = self._config.pluginmanager.has_plugin("dsession")
        return self._span(label, None if is_controller else self._limit, "end")

    def _phase(self, item: pytest.Item, phase: str) -> Wrapper:
        __tracebackhide__ = True
        limit, mistake = self._limit, ""
        if mark := item.get_closest_marker("stuck_after"):
            try:
                given = [*mark.args, *mark.kwargs.values()]
                limit = _limit(given[0] if len(given) == 1 else given, "the marker stuck_after")
            except ValueError as error:
                mistake = str(error)
        with self._span(f"in the test {item.nodeid}", limit, "interrupt") as run:
            try:
                result = yield
            except (Exception, OutcomeException):
                if not run.interruptions:
                    raise
        # The test may have caught the interruption, or failed in another way because of it.
        if run.interruptions:
            raise _up_to_the_users_line(run.interruptions[0]) from None
        if mistake and phase == "setup":
            pytest.fail(mistake, pytrace=False)
        return result

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Wrapper:
        __tracebackhide__ = True
        return (yield from self._phase(item, "setup"))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Wrapper:
        __tracebackhide__ = True
        return (yield from self._phase(item, "call"))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Wrapper:
        __tracebackhide__ = True
        return (yield from self._phase(item, "teardown"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Wrapper:
        """A test that was told of may yet fail, as by a timeout. Its report then has the answer."""
        report = yield
        if self._told and hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("unstuck", self._told)
        return report

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Wrapper:
        with self._span(f"while pytest collects {collector.nodeid}", self._limit, "interrupt"):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionstart(self) -> Wrapper:
        with self.outside_tests("while pytest starts its session"):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Wrapper:
        with self.outside_tests("while pytest finishes its session"):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_unconfigure(self) -> Wrapper:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        try:
            with self._span("after the last test", self._limit, "end"):
                return (yield)
        finally:
            # A program that has called pytest.main() may go on, so only its exit is watched. These
            # hooks run before Python waits for any thread, the last one first.
            if self._limit and not _running and not _is_debugged():
                at_exit = Span(0, self._limit, "end", "after the last test")
                threading._register_atexit(self._watchdog.enter, at_exit)  # type: ignore[attr-defined]

    def pytest_enter_pdb(self) -> None:
        self._watchdog.enter(self._watchdog.span._replace(limit=None))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        self._folder = self._folder or tempfile.mkdtemp(prefix="unstuck-")
        node.workerinput[_LAST_WORDS] = os.path.join(self._folder, node.gateway.id)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, report: Any) -> None:
        with contextlib.suppress(OSError):
            answer = Path(report.node.workerinput[_LAST_WORDS]).read_text("utf-8")
            report.longrepr = f"{answer}\n{report.longrepr}"
