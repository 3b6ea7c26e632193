"""The way to the job's other machines, and what to say when there is none."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from unstuck._diagnose.render import ranks as render
from unstuck._watchdog.ranks.exchange import Exchange, Question, RankAnswer, answer_from
from unstuck._watchdog.ranks.machine import Machine
from unstuck._watchdog.ranks.store import Store, shared_connection

# The store may be replaced, and the watchdog that held the machine's connection may end.
_TRIES = 3


class Others:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._exchange: Exchange | None = None
        self._tries = 0  # that are left to connect

    @property
    def interval(self) -> float:
        """How often every watchdog of the job checks for a question."""
        return max(0.01, min(1.0, self._machine.timeout / 20))

    @property
    def is_connected(self) -> bool:
        return self._exchange is not None

    def expect_store(self) -> None:
        """A rank has joined a group, so its store is there. It may be a new one."""
        self._tries = _TRIES

    def new_question(self) -> Question | None:
        if self._tries > 0 and not self._machine.has_all_ranks:
            try:
                question = exchange.new_question() if (exchange := self._connect()) else None
                self._tries = _TRIES
                return question
            except OSError as error:  # The first rank to finish may take the store with it.
                self._failed(error)
        return None

    def is_last_with(self, digest: str, number: int, members: Sequence[int]) -> bool | None:
        """None if it is worth asking again."""
        try:
            exchange = self._connect() if self._tries > 0 else None
            return exchange is not None and exchange.is_last_with(digest, number, members)
        except OSError as error:
            self._failed(error)
            return None

    def ask(self, to_look: float, limit: float, question: Question | None = None) -> RankAnswer:
        """Takes part in the round of `question`, or begins one."""
        machine, is_judge, unasked = self._machine, False, render.NO_STORE
        try:
            if exchange := self._connect():
                if question is None:
                    question, is_judge = exchange.ask(3 * self.interval, to_look)
                seconds = question.to_look
                size = exchange.contribute(question, lambda: machine.ranks_after_look(seconds))
                if is_judge:
                    return exchange.judge(question, size, limit)
                if answer := exchange.fetch(question):
                    return answer
                unasked, to_look = render.NO_JUDGE, 0
        except OSError as error:
            self._failed(error)
            unasked = render.STORE_GONE
            to_look /= 2
        return answer_from(machine.ranks_after_look(to_look), limit, unasked)

    def _connect(self) -> Exchange | None:
        if self._exchange is None:
            note = next(reversed(self._machine.notes.values()))
            # In another network namespace, the address would name something else.
            with contextlib.suppress(FileNotFoundError):
                if not os.path.samefile("/proc/self/ns/net", f"/proc/{note['rank']['pid']}/ns/net"):
                    return None
            if note["store"]:
                (host, port), timeout = note["store"], 3 * self.interval
                self._exchange = Exchange(Store(shared_connection(host, port, timeout), timeout))
        return self._exchange

    def _failed(self, error: OSError) -> None:
        if not isinstance(error, TimeoutError):
            exchange, self._exchange, self._tries = self._exchange, None, self._tries - 1
            if exchange:
                exchange.close()
