"""The watchdog's process: it glances at the job, and carries out what its `Stall` decides."""

from __future__ import annotations

import functools
import math
import os
import random
import select
import signal
import sys
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from unstuck import _settings as settings
from unstuck._core.stalls import Stall
from unstuck._diagnose.collect import process_tree
from unstuck._diagnose.judge.activity import PROOF_SECONDS
from unstuck._diagnose.render import position
from unstuck._diagnose.watch import Watch
from unstuck._report.output import Reporter
from unstuck._watchdog import APART, EXIT_CODE, messages, output, relay
from unstuck._watchdog.channel import Inbox
from unstuck._watchdog.history import History
from unstuck._watchdog.job_end import JobEnd
from unstuck._watchdog.look import Answer, Look

if TYPE_CHECKING:
    from unstuck._watchdog.ranks.jobs import DistributedJobs
    from unstuck._watchdog.workers import WatchedWorkers

_LONGEST_INTERVAL = 2.0
_GLANCES_PER_LIMIT = 8
_REST_PER_GLANCE = 300  # Glances get one part in so many of the time, if the limit allows.
_SAVED_UP = 100.0  # What it has not used of so many seconds it may spend at once.
_SLOWEST = 10.0
_POLL = 0.2
_GRACE = 10.0
_LEAST_WINDOW = 2.5
_TOLD_LATELY = 60.0
# A job that has stood for 30 s may have been seen to stand for two glances less.
_TELL_AT_A_SIGNAL = 26.0
_CLEAN_UP = 10.0
_WINDOWS_CTRL_C = 0xC000013A
# A scheduler sends one of these to every process of the job, and SIGKILL soon after.
ENDING_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")


class Watchdog:
    def __init__(
        self, root: int, end: JobEnd, inbox: Inbox | None, stall: Stall, reporter: Reporter
    ) -> None:
        self._root, self._end, self._inbox = root, end, inbox
        self._stall, self._reporter = stall, reporter
        self._watch = Watch(root)
        self._look: Look | None = None
        self._next_glance = self._interval = 0.0
        self._advanced_at = self._stirred_at = 0.0
        self._answer: Answer | None = None  # the best of this stall
        self._last_wait: tuple[float, float, Answer] | None = None  # its end, length and answer
        self._is_told = self._has_python = False
        self._relays = relay.Relays()
        self._history = History()
        self._credit_at = -math.inf
        self._signal = ""
        self._last_words_at = -math.inf
        self._last_exit: tuple[int, int] | None = None  # pid and code, since the last glance
        self._nested: set[int] = set()  # jobs inside this one that have a watchdog of their own
        self._told_by_job: dict[int, float] = {}
        self._is_ending = False
        self._ranks: DistributedJobs | None = None  # once a process has set up a process group
        self._workers: WatchedWorkers | None = None  # once a watched worker has started

    def run(self) -> int:
        """Returns when the job has ended, or with the code that asks the launcher to end it."""
        for number in filter(None, (getattr(signal, name, 0) for name in ENDING_SIGNALS)):
            signal.signal(number, self._on_signal)
        try:
            while not self._end.has_come():
                self._read_messages()
                if self._root in self._nested:
                    return 0
                if self._signal:
                    self._last_words(f"got {self._signal}")
                    self._signal = ""
                self._step()
                if self._is_ending:
                    return EXIT_CODE
                next_step = time.monotonic() + _POLL if self._look else self._next_glance
                self._wait(min(next_step, self._watch_workers()) - time.monotonic())
            self._on_end()
            return 0
        finally:
            self._relays.end()
            if self._ranks:
                self._ranks.end()

    def _watched_workers(self) -> WatchedWorkers:
        from unstuck._watchdog.workers import WatchedWorkers

        self._workers = self._workers or WatchedWorkers(settings.notice_after(None), self._reporter)
        return self._workers

    def _watch_workers(self) -> float:
        """Returns when they need the next look."""
        if not self._workers:
            return math.inf
        next_step, told = self._workers.step()
        self._told_by_job |= dict.fromkeys(told, time.monotonic())
        return next_step

    def _on_signal(self, number: int, _: object) -> None:
        self._signal = signal.Signals(number).name

    def _wait(self, seconds: float) -> None:
        descriptors = [self._end.descriptor, self._inbox.descriptor if self._inbox else None]
        longest = _POLL if self._end.descriptor is None else 1.0
        seconds = max(0.0, min(seconds, longest))
        if sys.platform == "win32":
            time.sleep(seconds)
        else:
            select.select([d for d in descriptors if d is not None], [], [], seconds)

    def _step(self) -> None:
        if self._look is None and time.monotonic() >= self._next_glance:
            self._last_exit = None
            self._relays.reap()
            if sys.platform == "win32":
                self._watched_workers().add_descendants(self._root)
            self._look = Look(self._watch, glance=max(_LEAST_WINDOW, 3 * self._interval))
        if (look := self._look) is None or not look.is_done(_POLL * look.is_glance):
            return
        self._look, answer = None, look.answer()
        self._history.see(answer.snapshot)
        if look.is_blocked:
            self._watch = Watch(self._root)
        if not look.is_glance:
            answer = self._own_part(self._ranks.amend(answer) if self._ranks else answer)
        self._see(answer, look.is_glance)
        if look.is_glance:
            self._plan_a_glance(look.cost)
            # The next glance may well find progress, and costs far less than a look.
            grace = min(_GRACE, self._stall.shortest_limit / 2) * answer.is_early
            if self._stall.seconds >= grace and self._stall.wants_look():
                self._stall.look()
                self._look = Look(self._watch)
        elif decision := self._stall.decide(answer.fate, look.cost, answer.timers):
            # The look that proves a dead end may be the first to learn of the last progress.
            proven = PROOF_SECONDS * (answer.fate == "dead")
            self._carry_out(decision, answer, max(self._stall.seconds, proven))

    def _plan_a_glance(self, cost: float) -> None:
        now, limit = time.monotonic(), self._stall.shortest_limit
        self._credit_at = max(self._credit_at, now - _SAVED_UP) + cost * _REST_PER_GLANCE
        usual = min(_LONGEST_INTERVAL, limit / _GLANCES_PER_LIMIT)
        self._interval = max(0.05, usual, min(self._credit_at - now, limit / 6, _SLOWEST))
        # A loop with our own period would seem to stand.
        self._next_glance = now + self._interval * random.uniform(0.8, 1.2)

    def _see(self, answer: Answer, is_glance: bool) -> None:
        stall, now = self._stall, time.monotonic()
        seconds, rests = stall.seconds, answer.fate == "rests" or answer.nap >= stall.limit
        stirs = answer.stirred_at > self._stirred_at
        self._stirred_at = max(self._stirred_at, answer.stirred_at)
        self._advanced_at = max(self._advanced_at, answer.advanced_at)
        self._has_python |= answer.is_python
        if stall.see(now, None if rests else self._advanced_at, stirs):
            if self._is_told and answer.pids:  # Otherwise it has ended, or was stopped.
                self._say("job_resumed", messages.resumed(seconds), seconds)
            if seconds >= _TELL_AT_A_SIGNAL and self._answer and self._answer.is_a_wait:
                self._last_wait = now, seconds, self._answer
            self._answer, self._is_told = None, False
        elif answer.lines and not (is_glance and self._answer and self._answer.facts):
            self._answer = answer

    def _read_messages(self) -> None:
        for kind, sender, text in self._inbox.read() if self._inbox else ():
            if kind == "why":
                self._relays.start(sender, text)
            elif kind == "history":
                self._history.send(sender, text)
            elif kind == "rank":
                from unstuck._watchdog.ranks.jobs import DistributedJobs

                if self._ranks is None:
                    self._ranks = DistributedJobs(self._root, self._stall, self._reporter)
                self._ranks.hear(text)
            elif kind == "worker" and text.isdecimal():
                self._watched_workers().add(sender, int(text))
            elif kind == "nested":
                self._nested.add(sender)
            elif kind == "told" and text.isdecimal():
                self._told_by_job[int(text)] = time.monotonic()
            elif kind in ("exit", "reaped") and text.removeprefix("-").isdecimal():
                self._last_exit = self._root if kind == "reaped" else sender, int(text)

    def _own_part(self, answer: Answer) -> Answer:
        """A stall inside a nested `unstuck run` is for that job's watchdog to tell."""
        self._nested = set(filter(process_tree.is_alive, self._nested))
        nested = {pid for root in self._nested for pid in process_tree.family(root)}
        return (
            replace(answer, fate="rests") if answer.pids and set(answer.pids) <= nested else answer
        )

    def _carry_out(self, decision: str, answer: Answer, seconds: float) -> None:
        if decision == "end":
            self._say(
                "job_exit", messages.ending(answer.verdict, answer.lines, seconds), seconds, answer
            )
            self._is_ending = True
        elif not self._repeats_the_job(answer):
            tell = functools.partial(self._tell, answer, seconds)
            self._ranks.unless_ranks_wait(tell) if self._ranks else tell()

    def _tell(self, answer: Answer, seconds: float) -> None:
        self._is_told = True
        self._say(
            "job_stall", messages.stalled(answer.verdict, answer.lines, seconds), seconds, answer
        )

    def _repeats_the_job(self, answer: Answer) -> bool:
        """Whether a loader or pool has just said as much. Of a wait, we know more than they do."""
        since = time.monotonic() - _TOLD_LATELY
        told = any(self._told_by_job.get(pid, -math.inf) > since for pid in answer.pids)
        return told and answer.verdict == "busy"

    def _on_end(self) -> None:
        if not (self._is_told or self._stood() or self._history.age >= _TELL_AT_A_SIGNAL):
            return
        code = self._end.exit_code()
        if code is None:
            time.sleep(_POLL / 2)  # A launcher that is the parent is about to tell us.
            self._read_messages()
            code = self._last_exit[1] if self._last_exit else None
        answer = self._answer
        if self._signal:
            self._last_words(f"got {self._signal}")
        elif code is None:
            # Each of our interpreters says when it exits in the usual way.
            if self._inbox and self._has_python and self._stall.seconds >= _TELL_AT_A_SIGNAL:
                self._last_words("ended abruptly")
            elif self._inbox and self._has_python:  # It may have finished, and called os._exit.
                self._last_position("ended abruptly", self._interval + _LEAST_WINDOW)
        elif name := _signal_name(code):
            self._last_words(f"was ended by {name}")
        elif (
            code and answer and answer.is_a_wait
        ):  # A launcher turns a signal into a code of its own.
            self._last_words(f"ended with exit code {code}")
        elif self._is_told and not code:
            self._say("job_resumed", messages.resumed(self._stall.seconds), self._stall.seconds)

    def _stood(self) -> tuple[float, Answer] | None:
        """A long stall that the job is in, or has only just left, perhaps to handle a signal."""
        if self._stall.seconds >= _TELL_AT_A_SIGNAL and self._answer:
            return self._stall.seconds, self._answer
        is_recent = self._last_wait and time.monotonic() - self._last_wait[0] <= _CLEAN_UP
        return self._last_wait[1:] if self._last_wait and is_recent else None

    def _last_words(self, how: str) -> None:
        if (stood := self._stood()) and time.monotonic() - self._last_words_at > _TOLD_LATELY:
            self._last_words_at, (seconds, answer) = time.monotonic(), stood
            self._say("job_killed", messages.ended(how, answer.lines, seconds), seconds, answer)
        elif not how.startswith("ended with"):
            self._last_position(how)

    def _last_position(self, how: str, least: float = 0.0) -> None:
        """Tells how far a job of some length had come, if it still needed `least` seconds."""
        age, now = self._history.age, time.monotonic()
        if age < _TELL_AT_A_SIGNAL or now - self._last_words_at <= _TOLD_LATELY:
            return
        if (found := self._history.last_position()) and found.at_least >= least:
            self._last_words_at, lines = now, messages.cut_short(how, found, age)
            facts = {"pid": self._root, "seconds": age, "position": position.as_data(found)}
            output.say(self._reporter, "job_cut_short", lines, **facts)

    def _say(
        self, kind: str, lines: list[str], seconds: float, answer: Answer | None = None
    ) -> None:
        facts = {"verdict": answer.verdict, **answer.facts} if answer else {}
        if answer and (command := os.environ.get(APART)):
            lines = [*lines, messages.installed_apart(command)]
        output.say(self._reporter, kind, lines, pid=self._root, seconds=seconds, **facts)


def _signal_name(code: int) -> str | None:
    if sys.platform == "win32":
        return "Ctrl-C" if code == _WINDOWS_CTRL_C else None
    number = -code if code < 0 else code - 128  # A shell adds 128.
    return next((known.name for known in signal.Signals if known == number), None)
