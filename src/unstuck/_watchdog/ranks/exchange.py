"""Brings the facts of all ranks together through the job's store, and the answer back.

A round begins when one watchdog asks. Each then adds its own ranks' facts, the one that asked
judges them, and all fetch its answer. So every fact crosses the network twice, however many ranks
there are. Until somebody asks, nothing is written.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from unstuck._diagnose.render import ranks as render
from unstuck._diagnose.rules.collectives import Rank, rank_from
from unstuck._diagnose.rules.ranks import is_due, judge
from unstuck._watchdog.ranks.store import Store

_QUESTION = "/unstuck/1/question"  # The number is the version of what is stored.


@dataclass(frozen=True)
class Question:
    round: int
    to_hear: float  # seconds within which each watchdog should have noticed it
    to_look: float  # seconds that each may then take

    def key(self, name: str) -> str:
        return f"/unstuck/1/{self.round}/{name}"


@dataclass(frozen=True)
class Answer:
    lines: Sequence[str] = ()  # empty if no rank waits
    verdict: str = "working"
    waited: float = 0.0
    due: bool = False
    culprits: Sequence[int] = ()


def answer_from(ranks: Sequence[Rank], limit: float, unasked: str = "") -> Answer:
    """`unasked` is why the other machines could not be asked."""
    if (wait := judge(ranks)) is None:
        return Answer()
    lines = render.lines(wait, unasked or render.ASKED)
    return Answer(lines, wait.verdict, wait.waited, is_due(wait, limit), wait.culprits[:64])


class Exchange:
    """Any method may raise OSError."""

    def __init__(self, store: Store) -> None:
        self._store, self._heard_by = store, 0.0
        latest = self._latest()
        self._round = latest.round if latest and store.has(latest.key("answer")) else 0

    def close(self) -> None:
        self._store.close()

    def _latest(self) -> Question | None:
        data = self._store.get(_QUESTION)
        return Question(**json.loads(data)) if data else None

    def new_question(self) -> Question | None:
        latest = self._latest()
        return latest if latest and latest.round > self._round else None

    def ask(self, to_hear: float, to_look: float) -> tuple[Question, bool]:
        """Also says whether we are the first to ask, and so the one that judges."""
        if question := self.new_question():
            return question, False
        question = Question(self._round + 1, to_hear, to_look)
        if is_first := self._store.add(question.key("askers"), 1) == 1:
            self._store.set(_QUESTION, json.dumps(asdict(question)).encode())
        return question, is_first

    def contribute(self, question: Question, facts: Callable[[], Sequence[Rank]]) -> int:
        """Adds this watchdog's ranks to the round, and returns the size of the job."""
        store, key, self._round = self._store, question.key, question.round
        self._heard_by = time.monotonic() + question.to_hear
        store.add(key("looking"), 1)
        ranks = facts()
        store.append(key("facts"), json.dumps(ranks, default=vars).encode() + b"\n")
        store.add(key("ranks"), len(ranks))
        store.add(key("looking"), -1)
        return max((rank.size for rank in ranks), default=0)

    def judge(self, question: Question, size: int, limit: float) -> Answer:
        store, key = self._store, question.key
        while store.add(key("ranks"), 0) < size:
            # A machine that is gone holds up the answer only until it should have heard.
            to_look = question.to_look if store.add(key("looking"), 0) else 0
            if time.monotonic() > self._heard_by + to_look:
                break
            time.sleep(question.to_hear / 10)
        reports = (store.get(key("facts")) or b"").splitlines()
        answer = answer_from([rank_from(r) for line in reports for r in json.loads(line)], limit)
        store.set(key("answer"), json.dumps(asdict(answer)).encode())
        store.delete(key("facts"))
        return answer

    def fetch(self, question: Question) -> Answer | None:
        """None if the judge has fallen silent."""
        while (data := self._store.get(question.key("answer"))) is None:
            if time.monotonic() > self._heard_by + question.to_look * 1.25 + question.to_hear:
                return None
            time.sleep(question.to_hear / 6)
        return Answer(**json.loads(data))
