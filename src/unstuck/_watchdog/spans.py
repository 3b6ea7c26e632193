"""The process of a program's own watchdog: it treats each test or cell as a job by itself."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil

from unstuck import _settings as settings
from unstuck._core.stalls import Stall
from unstuck._diagnose.collect import process_tree
from unstuck._report.output import Reporter, paragraph
from unstuck._report.text import duration
from unstuck._watchdog import companion, messages, output
from unstuck._watchdog.companion import Board, Reply, Span
from unstuck._watchdog.job_end import JobEnd
from unstuck._watchdog.look import Answer
from unstuck._watchdog.loop import Watchdog

_POLL = 0.25
_HEAD_START = 1.0  # Most tests are over by then, and are never read.
_GRACE = 5.0  # for the program to take a signal
_TICK = 0.02  # Linux rounds a process's start down to its clock's tick.
_CANNOT_INTERRUPT = "it cannot be interrupted, so --stuck-after ends the process"


def watch(root: int, board: Board) -> None:
    """Returns when the program has ended."""
    reporter = Reporter("watchdog", log=settings.setting("log"))
    number, since = 0, 0.0
    try:
        while process_tree.is_alive(root):
            span = board.span()
            if span.number != number:
                number, since = span.number, time.monotonic()
            elif span.limit and time.monotonic() - since >= min(_HEAD_START, span.limit / 8):
                _SpanWatchdog(root, board, span, reporter).watch()
            time.sleep(_POLL)
    except Exception as error:
        output.say(reporter, "watchdog_failed", messages.failed(error))


class _SpanEnd(JobEnd):
    def __init__(self, root: int, board: Board, span: Span) -> None:
        super().__init__(root, None)
        self._board, self._number = board, span.number

    def has_come(self) -> bool:
        return self._board.span().number != self._number or super().has_come()

    def comes_soon(self) -> bool:
        deadline = time.monotonic() + _GRACE
        while not self.has_come() and time.monotonic() < deadline:
            time.sleep(0.02)
        return self.has_come()


class _SpanWatchdog(Watchdog):
    def __init__(self, root: int, board: Board, span: Span, reporter: Reporter) -> None:
        self._board, self._span, self._is_test = board, span, span.action != "show"
        self._span_end = _SpanEnd(root, board, span)
        # An endless limit stands for the one that is learnt.
        limit = None if span.limit == float("inf") and not self._is_test else span.limit
        stall = Stall(limit, limit if self._is_test else None, is_exact=False)
        super().__init__(root, self._span_end, None, stall, reporter)

    def watch(self) -> None:
        self.run()
        if self._look:
            self._look.cancel()

    def _own_part(self, answer: Answer) -> Answer:
        """A job may sleep or serve for as long as it likes. Of a test, that is worth telling."""
        if not self._is_test:
            return answer
        if answer.is_attended:
            return replace(answer, fate="rests")
        is_idle = answer.fate == "rests" and answer.is_a_wait
        return replace(answer, fate="open" if is_idle else answer.fate, nap=0.0)

    def _see(self, answer: Answer, is_glance: bool) -> None:
        super()._see(self._own_part(answer), is_glance)

    def _on_end(self) -> None:
        if not process_tree.is_alive(self._root):
            super()._on_end()

    def _carry_out(self, decision: str, answer: Answer, seconds: float) -> None:
        if self._end.has_come():  # The look may have been at the next span.
            return
        is_about_to_end = answer.fate in ("stuck", "dead") and seconds < 1.5 * self._stall.limit
        if decision == "end":
            self._is_ending = True
            self._stop(answer, seconds)
        elif not (self._is_test and is_about_to_end):
            super()._carry_out(decision, answer, seconds)

    def _say(
        self, kind: str, lines: list[str], seconds: float, answer: Answer | None = None
    ) -> None:
        if answer:
            lines = self._labelled(lines)
        elif self._span_end.comes_soon():  # That it has gone on needs no saying then.
            return
        else:
            lines = messages.resumed(seconds, "the test" if self._is_test else "the cell")
        if answer or not self._is_test:
            self._board.post(Reply(self._span.number, "show", paragraph(lines)))
        if self._is_test:
            super()._say(kind, lines, seconds, answer)

    def _labelled(self, lines: list[str]) -> list[str]:
        label = self._span.label
        return [lines[0], label, *(line for line in lines[1:] if line != label)]

    def _stop(self, answer: Answer, seconds: float) -> None:
        span, (cause, *rest) = self._span, answer.lines
        # pytest's summary has room only for the start of the first line.
        lines = self._labelled([cause.replace(f"process {self._root} is ", "", 1), *rest])
        lines[1] += f", for {duration(seconds)}"
        if span.action == "interrupt" and companion.SIGNAL:
            children = self._own_children(answer)
            self._signal_program(Reply(span.number, "interrupt", paragraph(lines)))
            if self._span_end.comes_soon():
                _kill(children)  # Its clean-up, or the exit, would wait for them again.
                return
        last = "--stuck-after ends the process" if span.action == "end" else _CANNOT_INTERRUPT
        with contextlib.suppress(OSError):
            if span.last_words:
                Path(span.last_words).write_text(f"Stuck: {paragraph([*lines, last])}", "utf-8")
        lines = [*messages.stalled(answer.verdict, answer.lines, seconds), last]
        self._say("job_exit", lines, seconds, answer)
        everyone = _processes(process_tree.family(self._root))
        if span.action == "end" and companion.SIGNAL:
            self._signal_program(Reply(span.number, "end"))
            self._span_end.comes_soon()
        _kill(everyone)

    def _signal_program(self, reply: Reply) -> None:
        self._board.post(reply)
        with contextlib.suppress(OSError):
            os.kill(self._root, companion.SIGNAL)

    def _own_children(self, answer: Answer) -> list[psutil.Process]:
        """Those that the span has started and waits for, with their descendants."""
        if sys.platform != "linux":
            return []
        awaited = {*answer.pids, *(hop["pid"] for hop in answer.facts.get("chain", ()))}
        first_tick = (self._span.began - _TICK) * os.sysconf("SC_CLK_TCK")
        own = (
            pid
            for pid in process_tree.family(self._root)[1:]
            if pid in awaited
            and any(int(tick) >= first_tick for tick in process_tree.stat_fields(pid)[19:20])
        )
        return _processes([pid for top in own for pid in process_tree.family(top)])


def _processes(pids: list[int]) -> list[psutil.Process]:
    """psutil never signals another process that has got the same pid since."""
    return [each for pid in pids if (each := process_tree.ask(pid, lambda found: found, None))]


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
