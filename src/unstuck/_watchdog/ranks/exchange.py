"""Brings the facts of all ranks together through the job's store, and the answer back.

A round begins when one watchdog asks. Each then adds its own ranks' facts, the one that asked
judges them, and all fetch its answer. So every fact crosses the network twice, however many ranks
there are. Until somebody asks, nothing is written but a digest of a stream's first batches.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from unstuck._core.stalls import Fate
from unstuck._diagnose import codec
from unstuck._diagnose.judge.ranks import is_due, judge
from unstuck._diagnose.render import ranks as render
from unstuck._diagnose.snapshot import Rank
from unstuck._watchdog.ranks.store import Store

_QUESTION = "/unstuck/2/question"  # The number is the version of what is stored.


@dataclass(frozen=True)
class Question:
    round: int
    to_hear: float  # seconds within which each watchdog should have noticed it
    to_look: float  # seconds that each may then take

    def key(self, name: str) -> str:
        return f"/unstuck/2/{self.round}/{name}"


@dataclass(frozen=True)
class RankAnswer:
    lines: Sequence[str] = ()  # empty if no rank waits
    verdict: str = "working"
    waited: float = 0.0
    due: bool = False
    culprits: Sequence[int] = ()
    fate: Fate = "open"


def answer_from(ranks: Sequence[Rank], limit: float, unasked: str = "") -> RankAnswer:
    """`unasked` is why the other machines could not be asked."""
    if (wait := judge(ranks)) is None:
        return RankAnswer()
    lines = render.lines(wait, unasked or render.ASKED)
    return RankAnswer(
        lines, wait.verdict, wait.waited, is_due(wait, limit), wait.culprits[:64], wait.fate
    )


class Exchange:
    """Any method may raise OSError."""

    def __init__(self, store: Store) -> None:
        self._store, self._heard_by = store, 0.0
        self._round: int | None = None  # the last that we have had a part in, or came too late for

    def close(self) -> None:
        self._store.close()

    def is_last_with(self, digest: str, number: int, members: Sequence[int]) -> bool:
        """Whether, with this rank, all the members have come with the same digest."""
        key = f"/unstuck/2/rows/{members[0]}/{len(members)}/{digest}"
        # A rank that torchrun starts anew must not count twice.
        return self._store.add(f"{key}/{number}", 1) == 1 and self._store.add(key, 1) == len(
            members
        )

    def _latest(self) -> Question | None:
        data = self._store.get(_QUESTION)
        return Question(**json.loads(data)) if data else None

    def new_question(self) -> Question | None:
        latest = self._latest()
        if self._round is None:
            self._round = latest.round if latest and self._store.has(latest.key("answer")) else 0
        return latest if latest and latest.round > self._round else None

    def ask(self, to_hear: float, to_look: float) -> tuple[Question, bool]:
        """Also says whether we are the first to ask, and so the one that judges."""
        if question := self.new_question():
            return question, False
        question = Question((self._round or 0) + 1, to_hear, to_look)
        if is_first := self._store.add(question.key("askers"), 1) == 1:
            self._store.set(_QUESTION, json.dumps(asdict(question)).encode())
        return question, is_first

    def contribute(self, question: Question, facts: Callable[[], Sequence[Rank]]) -> int:
        """Adds this watchdog's ranks to the round, and returns the size of the job."""
        store, key, self._round = self._store, question.key, question.round
        self._heard_by = time.monotonic() + question.to_hear
        store.add(key("looking"), 1)
        ranks = facts()
        store.append(key("facts"), json.dumps(ranks, default=codec.set_fields).encode() + b"\n")
        store.add(key("ranks"), len(ranks))
        store.add(key("looking"), -1)
        return max((rank.size for rank in ranks), default=0)

    def judge(self, question: Question, size: int, limit: float) -> RankAnswer:
        store, key = self._store, question.key
        while store.add(key("ranks"), 0) < size:
            # A machine that is gone holds up the answer only until it should have heard.
            to_look = question.to_look if store.add(key("looking"), 0) else 0
            if time.monotonic() > self._heard_by + to_look:
                break
            time.sleep(question.to_hear / 10)
        reports = (store.get(key("facts")) or b"").splitlines()
        answer = answer_from(
            [codec.build(Rank, r) for line in reports for r in json.loads(line)], limit
        )
        store.set(key("answer"), json.dumps(asdict(answer)).encode())
        store.delete(key("facts"))
        return answer

    def fetch(self, question: Question) -> RankAnswer | None:
        """None if the judge has fallen silent."""
        while (data := self._store.get(question.key("answer"))) is None:
            if time.monotonic() > self._heard_by + question.to_look * 1.25 + question.to_hear:
                return None
            time.sleep(question.to_hear / 6)
        return RankAnswer(**json.loads(data))
