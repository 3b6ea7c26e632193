"""The watchdog's thread for a distributed job. It tells when ranks wait for one another."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from unstuck._core.stalls import Stall
from unstuck._diagnose.collect.published import Note
from unstuck._diagnose.judge.ranks import RankWait, is_due, judge
from unstuck._diagnose.render import ranks as render
from unstuck._report.output import Reporter
from unstuck._report.ranks import is_first_on_machine
from unstuck._watchdog import messages, output
from unstuck._watchdog.look import Answer
from unstuck._watchdog.ranks.exchange import RankAnswer, answer_from
from unstuck._watchdog.ranks.machine import Machine
from unstuck._watchdog.ranks.others import Others
from unstuck._watchdog.ranks.streams import BATCHES

_LONGEST_LOOK = 30.0
_FIRST_LOOK = 60.0
_BEFORE_END = 30.0
# A wait also ends when it times out. Within so many seconds, the ranks show that it has.
_BEFORE_RESUMED = 2.0


class RankWatch:
    """The public methods are for the watchdog's main thread, and never block."""

    def __init__(self, root: int, limits: Stall, reporter: Reporter) -> None:
        self._limits, self._reporter = limits, reporter
        self.has_ended, self._heard_at = False, time.monotonic()
        self._inbox = queue.SimpleQueue[Any]()
        self._machine = Machine(root)
        self._others = Others(self._machine)
        self._longest_wait = 0.0
        self._compared: set[int] | None = set()  # ranks' first batches; None after the warning
        self._resumed: tuple[float, float] | None = None  # when, and after how long
        self._start_over()
        threading.Thread(target=self._run, daemon=True).start()

    def _start_over(self) -> None:
        self._answer: RankAnswer | None = None  # the latest of this wait
        self._made: dict[int, int] = {}  # by each rank, when the wait was last seen
        self._stall = Stall(self._limits.limit)  # The ranks themselves say how long it has lasted.
        self._waited = 0.0
        self._is_checking = self._has_printed = False
        self._told: tuple[float, float] | None = None  # when, and after how long
        self._machine.forget()

    def hear(self, note: Note | None) -> None:
        """None says only that a rank has waited for a while."""
        self._heard_at = time.monotonic()
        self._inbox.put(note)

    def deferred(self, tell: Callable[[], None]) -> Callable[[], None]:
        """A stall of this machine's processes is told only if no rank turns out to be waiting."""
        return lambda: self._inbox.put(tell)

    def amend(self, answer: Answer) -> Answer:
        """Puts what all machines have said in place of a look at this one."""
        self._machine.take_in(answer.ranks)
        if (ours := self._answer) and not self._machine.has_all_ranks:
            return replace(answer, verdict=ours.verdict, fate=ours.fate, lines=list(ours.lines))
        return answer

    def end(self) -> None:
        self._machine.cancel()

    def _run(self) -> None:
        has_failed = False
        while not self.has_ended:
            heard: list[Any] = []
            with contextlib.suppress(queue.Empty):
                heard.append(self._inbox.get(timeout=self._others.interval))
                while True:
                    heard.append(self._inbox.get_nowait())
            tells = list(filter(callable, heard))
            try:
                for note in (item for item in heard if isinstance(item, dict)):
                    self._machine.announce(note)
                    if note["joined"] and note["rank"]["state"] == "running":
                        self._others.expect_store()
                self._step(None in heard, bool(tells))
            except Exception as error:
                if not has_failed:
                    output.say(self._reporter, "watchdog_failed", messages.failed(error))
                has_failed, self._answer, self._waited = True, None, 0.0
            for tell in [] if self._answer or self._waited else tells:
                tell()
            if time.monotonic() > self._heard_at + _BEFORE_END:
                self._heard_at = time.monotonic()
                # Other machines may yet ask what became of these ranks.
                self.has_ended = self._machine.has_ended and not self._others.is_connected

    def _step(self, a_rank_waits: bool, is_stalled: bool) -> None:
        self._machine.follow_look()
        self._compare_streams()
        question = self._others.new_question()
        if not (a_rank_waits or is_stalled or question or self._made or self._resumed):
            return
        wait, limit = self._follow(), self._limits.limit
        if question:
            self._take(self._others.ask(question.to_look, limit, question))
        elif wait and (self._is_checking or self._is_time(wait, is_stalled)):
            self._check(wait)
        elif is_stalled and not (wait or self._told or self._machine.has_all_ranks):
            self._take(self._others.ask(min(_LONGEST_LOOK, self._machine.timeout / 10), limit))

    def _compare_streams(self) -> None:
        streams = {n: s for n, note in self._machine.notes.items() if (s := note["stream"])}
        for number, stream in streams.items():
            if self._compared is None or number in self._compared:
                continue
            members = [member for run in stream["members"] for member in range(*run)]
            # Under `srun unstuck run`, or beside tensor parallelism, the group is not all here.
            if all(member in self._machine.notes for member in members):
                digests = [streams.get(member, {}).get("digest") for member in members]
                is_same: bool | None = len(set(digests)) == 1
            else:
                is_same = self._others.is_last_with(stream["digest"], number, members)
            if is_same and len(members) > 1:
                self._compared = None
                lines = messages.same_rows(render.named(members), BATCHES, stream)
                self._say("same_rows", lines, dataset=stream["dataset"], ranks=members[:64])
            elif is_same is not None:
                self._compared.add(number)

    def _follow(self) -> RankWait | None:
        """Reads the ranks' notes, and forgets a wait that is over."""
        ranks, now = self._machine.ranks(), time.monotonic()
        wait = judge(ranks)
        waited = wait.waited if wait else 0.0
        made = {number: note["made"] for number, note in self._machine.notes.items()}
        if waited < self._waited / 2 or (not wait and self._made and made != self._made):
            if self._told and self._has_printed:
                self._resumed = now, now - self._told[0] + self._told[1]
            self._longest_wait = max(self._longest_wait, self._waited)
            self._start_over()
        self._waited, self._made = waited, made if wait or self._answer else {}
        if self._resumed and now > self._resumed[0] + _BEFORE_RESUMED:
            seconds, self._resumed = self._resumed[1], None
            if not any(rank.error or rank.state in ("dead", "stopped") for rank in ranks):
                lines = messages.resumed(seconds)
                self._say("job_resumed", lines, seconds=seconds)
        return wait

    def _is_time(self, wait: RankWait, is_stalled: bool) -> bool:
        timeout = (call.timeout if (call := wait.first_to_time_out) else None) or math.inf
        limit = self._limits.limit
        self._stall.seconds = wait.waited
        if self._told:  # At the timeout, torch speaks for itself.
            return self._stall.due < 0.9 * timeout and self._stall.wants_look_at([self._stall.due])
        if is_stalled or (wait.proven and is_due(wait, limit) and not self._answer):
            return True
        # An early look finds the rank that is too slow for the timeout, long before half of it.
        early = max(min(_FIRST_LOOK, timeout / 10), 2 * self._longest_wait)
        moments = [
            *(first * 2**n for first in (early, limit) for n in range(16)),
            timeout / 2,
            timeout * 0.75,
            self._before_exit,
        ]
        return self._stall.wants_look_at(moments)

    @property
    def _before_exit(self) -> float:
        """By then --exit-if-stuck needs to know whether a rank on another machine computes."""
        limits = self._limits
        return limits.shortest_limit / 2 if limits.shortest_limit < limits.limit else math.inf

    def _check(self, wait: RankWait) -> None:
        machine, limit, to_look = self._machine, self._limits.limit, _LONGEST_LOOK
        if (call := wait.first_to_time_out) and call.timeout and call.time_left is not None:
            to_look = min(to_look, max(call.time_left - call.timeout / 2, call.time_left / 3))
        if not self._is_checking:
            machine.start_look(to_look, wait.proven)
        self._is_checking = machine.is_looking()
        if self._is_checking or (looked := judge(ranks := machine.ranks())) is None:
            return
        self._stall.seconds = looked.waited
        self._stall.look()
        if machine.has_all_ranks:
            self._take(answer_from(ranks, limit))
        elif is_due(looked, limit) or looked.waited >= self._before_exit:
            self._take(self._others.ask(to_look, limit))

    def _take(self, answer: RankAnswer) -> None:
        self._answer = answer if answer.lines else None
        self._made = {number: note["made"] for number, note in self._machine.notes.items()}
        if not answer.due or (self._told and answer.waited < 1.5 * self._told[1]):
            return
        self._told, self._stall.seconds = (time.monotonic(), answer.waited), answer.waited
        self._stall.noticed()
        # Under `srun unstuck run` a machine has a watchdog for each rank, and all get this answer.
        if self._machine.has_all_ranks or is_first_on_machine(repr(answer), job="any"):
            self._has_printed = True
            facts = {"seconds": answer.waited, "verdict": answer.verdict, "ranks": answer.culprits}
            lines = messages.stalled(answer.verdict, list(answer.lines), answer.waited)
            self._say("rank_stall", lines, **facts)

    def _say(self, kind: str, lines: list[str], **facts: object) -> None:
        output.say(self._reporter, kind, lines, pid=self._machine.launcher, **facts)
