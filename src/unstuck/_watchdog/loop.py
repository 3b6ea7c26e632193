"""The watchdog's process: it samples the job, and carries out what `Stalls` decides."""

from __future__ import annotations

import functools
import math
import select
import signal
import sys
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from unstuck._report.output import Reporter
from unstuck._report.text import place
from unstuck._watchdog import EXIT_CODE, messages, output, readings, relay
from unstuck._watchdog.channel import Inbox
from unstuck._watchdog.children import Look
from unstuck._watchdog.job_end import JobEnd
from unstuck._watchdog.sampler import Sampler
from unstuck._watchdog.stalls import Answer, Command, Stalls

if TYPE_CHECKING:
    from unstuck._watchdog.ranks.jobs import DistributedJobs

_LONGEST_INTERVAL = 2.0
_SAMPLES_PER_LIMIT = 8
_REST_PER_SAMPLE = 300  # Sampling gets one part in so many of the time, if the limit allows.
_SAVED_UP = 100.0  # What it has not used of so many seconds it may spend at once.
_SLOWEST = 10.0
_POLL = 0.2
_TOLD_LATELY = 60.0
_WINDOWS_CTRL_C = 0xC000013A
# A scheduler sends one of these to every process of the job, and SIGKILL soon after.
ENDING_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")


class Watchdog:
    def __init__(
        self, root: int, end: JobEnd, inbox: Inbox | None, stalls: Stalls, reporter: Reporter
    ) -> None:
        self._root, self._end, self._inbox = root, end, inbox
        self._stalls, self._reporter = stalls, reporter
        self._sampler = Sampler(root)
        self._look: Look | None = None
        self._relays = relay.Relays()
        self._credit_at = -math.inf
        self._signal = ""
        self._reason = ""  # for which the job has woken us
        self._last_words_at = -math.inf
        self._last_exit: tuple[int, int] | None = None  # pid and code, since the last sample
        self._nested: set[int] = set()  # jobs inside this one that have a watchdog of their own
        self._told_by_job: dict[int, float] = {}
        self._is_ending = False
        self._ranks: DistributedJobs | None = None  # once a process has set up a process group

    def run(self) -> int:
        """Returns when the job has ended, or with the code that asks the launcher to end it."""
        for number in filter(None, (getattr(signal, name, 0) for name in ENDING_SIGNALS)):
            signal.signal(number, self._on_signal)
        next_sample = 0.0
        try:
            while not self._end.has_come():
                self._read_messages()
                if self._root in self._nested:
                    return 0
                if self._signal:
                    self._last_words(f"got {self._signal}")
                    self._signal = ""
                if time.monotonic() >= next_sample:
                    next_sample = self._sample()
                if self._look and self._look.is_done:
                    answer, self._look = self._look.answer(), None
                    answer = self._ranks.amend(answer) if self._ranks else answer
                    self._carry_out(self._stalls.answered(self._own_part(answer)))
                if self._is_ending:
                    return EXIT_CODE
                self._wait(next_sample - time.monotonic())
            self._on_end()
            return 0
        finally:
            self._carry_out([Command("cancel")])
            self._relays.end()
            if self._ranks:
                self._ranks.end()

    def _on_signal(self, number: int, _: object) -> None:
        self._signal = signal.Signals(number).name

    def _wait(self, seconds: float) -> None:
        descriptors = [self._end.descriptor, self._inbox.descriptor if self._inbox else None]
        longest = _POLL if self._look or self._end.descriptor is None else 1.0
        seconds = max(0.0, min(seconds, longest))
        if sys.platform == "win32":
            time.sleep(seconds)
        else:
            select.select([d for d in descriptors if d is not None], [], [], seconds)

    def _sample(self) -> float:
        """Returns the time of the next sample."""
        start, self._last_exit = time.process_time(), None
        sample = self._sampler.sample()
        cost, now = time.process_time() - start, time.monotonic()
        self._carry_out(self._stalls.see(now, sample))
        self._relays.reap()
        limit = self._stalls.shortest_limit
        interval = min(_LONGEST_INTERVAL, limit / _SAMPLES_PER_LIMIT)
        self._credit_at = max(self._credit_at, now - _SAVED_UP) + cost * _REST_PER_SAMPLE
        return now + max(0.05, interval, min(self._credit_at - now, limit / 6, _SLOWEST))

    def _read_messages(self) -> None:
        for kind, sender, text in self._inbox.read() if self._inbox else ():
            if kind == "wake":
                self._reason = text
                self._carry_out(self._stalls.wake())
            elif kind == "why":
                self._relays.start(sender, text)
            elif kind == "rank":
                from unstuck._watchdog.ranks.jobs import DistributedJobs

                if self._ranks is None:
                    self._ranks = DistributedJobs(self._root, self._stalls, self._reporter)
                self._ranks.hear(text)
            elif kind == "nested":
                self._nested.add(sender)
            elif kind == "told" and text.isdecimal():
                self._told_by_job[int(text)] = time.monotonic()
            elif kind in ("exit", "reaped") and text.removeprefix("-").isdecimal():
                self._last_exit = self._root if kind == "reaped" else sender, int(text)

    def _own_part(self, answer: Answer) -> Answer:
        """A stall inside a nested `unstuck run` is for that job's watchdog to tell."""
        nested = [pid for pid in self._nested if readings.state(pid)[0]]
        self._nested = set(nested)
        for pid in nested:
            nested += readings.children(pid)
        is_nested = answer.pids and set(answer.pids) <= set(nested)
        return replace(answer, verdict="waiting", at_rest=True) if is_nested else answer

    def _carry_out(self, commands: list[Command]) -> None:
        for command in commands:
            seconds, answer = command.seconds, command.answer
            if command.kind == "look":
                self._look = Look(self._root)
            elif command.kind == "cancel" and self._look:
                self._look.cancel()
                self._look = None
            elif command.kind == "resume":
                self._say("job_resumed", messages.resumed(seconds), seconds)
            elif command.kind == "tell" and answer:
                if self._repeats_the_job(answer):
                    self._stalls.told = False
                elif self._ranks:
                    self._stalls.told = False
                    self._ranks.unless_ranks_wait(functools.partial(self._tell, answer, seconds))
                else:
                    self._tell(answer, seconds)
                self._reason = ""
            elif command.kind == "end" and answer:
                self._say("job_exit", messages.ending(answer, seconds), seconds, answer)
                self._is_ending = True

    def _tell(self, answer: Answer, seconds: float) -> None:
        self._stalls.told = answer.verdict != "working"
        self._say("job_stall", messages.stalled(answer, seconds), seconds, answer)

    def _repeats_the_job(self, answer: Answer) -> bool:
        """Whether a loader or pool has just said as much. Of a wait, we know more than they do."""
        since = time.monotonic() - _TOLD_LATELY
        told = any(self._told_by_job.get(pid, -math.inf) > since for pid in answer.pids)
        return told and answer.verdict == "busy" and not self._reason

    def _on_end(self) -> None:
        if not (self._stalls.told or self._stalls.worth_last_words or self._stalls.just_ended):
            return
        code = self._end.exit_code()
        if code is None:
            time.sleep(_POLL / 2)  # A launcher that is the parent is about to tell us.
            self._read_messages()
            code = self._last_exit[1] if self._last_exit else None
        answer = self._stalls.answer
        if self._signal:
            self._last_words(f"got {self._signal}")
        elif code is None:
            # Each of our interpreters says when it exits in the usual way.
            if self._inbox and self._sampler.has_python and self._stalls.worth_last_words:
                self._last_words("ended abruptly")
        elif name := _signal_name(code):
            self._last_words(f"was ended by {name}")
        elif code and answer and answer.waits:  # A launcher turns a signal into a code of its own.
            self._last_words(f"ended with exit code {code}")
        elif self._stalls.told and not code:
            self._carry_out([Command("resume", self._stalls.seconds)])

    def _last_words(self, how: str) -> None:
        stalls = self._stalls
        stall = (stalls.seconds, stalls.answer) if stalls.worth_last_words else stalls.just_ended
        if stall and time.monotonic() - self._last_words_at > _TOLD_LATELY:
            seconds, answer = stall
            self._last_words_at = time.monotonic()
            where = [place(self._sampler.where)] if self._sampler.where else []
            lines = messages.ended(how, answer.lines if answer else where, seconds)
            self._say("job_killed", lines, seconds, answer)

    def _say(
        self, kind: str, lines: list[str], seconds: float, answer: Answer | None = None
    ) -> None:
        facts = {"verdict": answer.verdict, **answer.facts} if answer else {}
        output.say(self._reporter, kind, lines, pid=self._root, seconds=seconds, **facts)


def _signal_name(code: int) -> str | None:
    if sys.platform == "win32":
        return "Ctrl-C" if code == _WINDOWS_CTRL_C else None
    number = -code if code < 0 else code - 128  # A shell adds 128.
    return next((known.name for known in signal.Signals if known == number), None)
