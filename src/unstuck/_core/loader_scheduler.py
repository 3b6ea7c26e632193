"""Decides which of a loader's processes is sent what, and how a lane comes back after a death.

`_loader/backends/processes.py` turns pipes and deaths into these events, and carries out the
commands. A `detail` is the back end's own, and is only handed back to it.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from unstuck._core import sizing
from unstuck._core.events import Cause, Kill, Start, Stop, WorkerId, WorkerReady
from unstuck._core.lifecycle import Decision, Lifecycle, Policy
from unstuck._core.replay import Checkpoint, LaneState, Outcome, Request, Step

_STEPS_AT_ONCE = 64
_SPREAD = 8  # Deaths in different places pass for bad luck this much longer than deaths in one.


class Begin(NamedTuple):
    processes: int


class AddProcess(NamedTuple):
    """Only where any process can take any batch."""


class Submit(NamedTuple):
    request: Request


class ShareOut(NamedTuple):
    """Hand the batches that any process can take to those that hold fewer than `depth`."""

    depth: int


class Answer(NamedTuple):
    """To the oldest thing that the worker was sent: its opening, a step or a request."""

    worker: WorkerId
    outcome: Outcome = "batch"
    digest: int = 0
    detail: Any = None
    checkpoint: Checkpoint | None = None
    is_outgrown: bool = False
    core_digest: int = 0  # of a check, without what lies in containers


class NeedsCopies(NamedTuple):
    """Its lanes have written to data that they share, so they must start again."""

    worker: WorkerId


class WorkerDied(NamedTuple):
    worker: WorkerId
    cause: Cause
    place: int | None = None  # where in its oldest request it was; None if idle or starting
    can_skip: bool = False  # whether that place singles out items
    has_line: bool = True
    detail: Any = None


Event = Begin | AddProcess | Submit | ShareOut | Answer | NeedsCopies | WorkerReady | WorkerDied


class Open(NamedTuple):
    worker: WorkerId
    starts: dict[int, Checkpoint | None]  # for each lane; None for its very beginning
    may_recycle: bool


class Send(NamedTuple):
    worker: WorkerId
    work: Request | Step


class Deliver(NamedTuple):
    request: Request
    outcome: Outcome
    detail: Any = None


class LeaveOut(NamedTuple):
    """Change the request, before it is sent again, so that it avoids the place of this death."""

    request: Request
    detail: Any


class Notify(NamedTuple):
    topic: Literal["death", "shrunk", "recycled", "cannot_recycle"]
    detail: Any = None


class Unchecked(NamedTuple):
    """The lane goes on from a checkpoint that passed its checks, but could not vouch for `what`."""

    lane: int
    what: str
    was_recycled: bool


class GiveUp(NamedTuple):
    """After a death, with how often one has fallen in that place."""

    times: int
    detail: Any


class CannotRestore(NamedTuple):
    lane: int
    step: Step | None = None  # the one that gave another digest; None if the log is gone
    detail: Any = None


Command = (
    Start
    | Open
    | Send
    | Stop
    | Kill
    | Deliver
    | LeaveOut
    | Notify
    | Unchecked
    | GiveUp
    | CannotRestore
)


@dataclass(frozen=True)
class Rules:
    retries: int
    skips: bool = False
    any_lane: bool = False  # each item has its own seed, so lanes keep no state
    replays: bool = True  # whether a batch may be read again, which takes a history
    shrinks: bool = False  # whether lanes may move together when memory runs out
    persistent: bool = True  # whether a stream that has ended may be asked for another epoch


class LoaderProcess:
    """The record of one process, which its replacements take over."""

    def __init__(self, lanes: list[LaneState]) -> None:
        self.number, self.lanes = lanes[0].number, lanes
        self.worker: WorkerId | None = None
        self.expected: deque[Request | Step | None] = deque()  # None stands for the opening
        self.answered = self.delivered = 0  # by this worker: anything, and new requests
        self.replay: Iterator[Step] | None = None
        self.deaths: Counter[object] = Counter()  # by place, since the last progress


class LoaderScheduler:
    def __init__(self, lanes: list[LaneState], rules: Rules) -> None:
        self.lanes, self._rules = lanes, rules
        retries = rules.retries
        shrinks = rules.shrinks and retries > 0  # The lanes that move are read again.
        self.lifecycle = Lifecycle(0, Policy(retries, retries, retries * _SPREAD, shrinks, shrinks))
        self.processes: dict[int, LoaderProcess] = {}
        self.process_of: dict[int, LoaderProcess] = {}  # by lane
        self.backlog: deque[Request] = deque()
        self._may_recycle = True
        self._decides = bool(rules.replays or retries or rules.skips or rules.any_lane)
        self._commands: list[Command] = []

    def handle(self, event: Event, now: float) -> list[Command]:
        commands = self._commands
        if isinstance(event, Submit):
            self._submit(event.request)
        elif isinstance(event, Answer):
            if self.lifecycle.counts(event.worker):
                self._on_answer(self.processes[event.worker.number], event)
        elif isinstance(event, ShareOut):
            self._share_out(event.depth)
        elif isinstance(event, Begin):
            for lanes in sizing.share_out(len(self.lanes), event.processes):
                self._open(self._add_process(lanes[:1] if self._rules.any_lane else lanes))
        elif isinstance(event, AddProcess):
            self._add_process([min(set(range(len(self.lanes))) - set(self.process_of))])
        elif isinstance(event, WorkerReady):
            self.lifecycle.note_ready(event.worker)
        elif self.lifecycle.counts(event.worker):
            process = self.processes[event.worker.number]
            if isinstance(event, WorkerDied):
                self._on_death(process, event)
            else:
                self._let_go(process, Stop)
                self._open(process)
        self._commands = []  # A command may hold a batch, which must not outlive its use.
        return commands

    # With nothing to replay, a batch needs no decision. These two spare it an event and a command.

    def send_at_once(self, request: Request) -> WorkerId | None:
        """The worker to send this fetch to. With None, it must come as a Submit."""
        if self._decides or (lane := self.lanes[request.lane]).ended:
            return None
        process = self.process_of[request.lane]
        if process.replay or not process.worker:
            return None
        lane.waiting.append(request)
        process.expected.append(request)
        return process.worker

    def deliver_at_once(self, worker: WorkerId) -> Any:
        """The request that this worker's batch answers. With None, it must come as an Answer."""
        process = None if self._decides else self.processes.get(worker.number)
        if not (process and process.delivered and process.worker == worker):
            return None
        request: Any = process.expected.popleft()
        self.lanes[request.lane].waiting.popleft()
        return request

    def _add_process(self, lanes: list[int]) -> LoaderProcess:
        self.processes[lanes[0]] = process = LoaderProcess([self.lanes[lane] for lane in lanes])
        self.process_of |= dict.fromkeys(lanes, process)
        self.lifecycle.size += 1
        return process

    def _submit(self, request: Request) -> None:
        lane = self.lanes[request.lane]
        if request.kind == "new_epoch":
            lane.ended = False
        if self._rules.any_lane and request.kind == "fetch":
            self.backlog.append(request)
        elif self._rules.any_lane or lane.ended:
            self._commands.append(Deliver(request, "end" if lane.ended else "batch"))
        else:
            self._assign(request)

    def _share_out(self, depth: int) -> None:
        while self.backlog:
            lane = min((p.lanes[0] for p in self.processes.values()), key=lambda s: len(s.waiting))
            if len(lane.waiting) >= depth:
                break
            self.backlog[0].lane = lane.number
            self._assign(self.backlog.popleft())

    def _assign(self, request: Request) -> None:
        self.lanes[request.lane].waiting.append(request)
        process = self.process_of[request.lane]
        if process.worker is None:
            self._open(process)
        elif process.replay is None:
            process.expected.append(request)
            self._commands.append(Send(process.worker, request))

    def _open(self, process: LoaderProcess) -> None:
        for lane in [lane for lane in process.lanes if not lane.plans]:
            lane.plan()
            if not lane.plans:
                self._commands.append(CannotRestore(lane.number))
                return
        process.worker = worker = self.lifecycle.start(process.number)
        process.expected, process.answered, process.delivered = deque([None]), 0, 0
        starts = {lane.number: lane.plans[0].start for lane in process.lanes}
        self._commands += Start(worker), Open(worker, starts, self._may_recycle)
        process.replay = itertools.chain.from_iterable([lane.steps() for lane in process.lanes])
        self._replay(process)

    def _replay(self, process: LoaderProcess) -> None:
        """Send as many steps as there is room for, and after the last one whatever is waiting."""
        assert process.worker and process.replay
        room = _STEPS_AT_ONCE - len(process.expected)
        works: list[Request | Step] = list(itertools.islice(process.replay, room))
        if len(works) < room:
            process.replay = None
            # Each lane's own order must stay. It is not by number after a takeover of batches.
            waiting = [lane.waiting for lane in process.lanes]
            works += heapq.merge(*waiting, key=lambda request: request.number)
        process.expected += works
        self._commands += [Send(process.worker, work) for work in works]

    def _on_answer(self, process: LoaderProcess, answer: Answer) -> None:
        process.answered += 1
        work = process.expected.popleft()
        if isinstance(work, Request):
            self._accept(process, work, answer)
        elif work is None:
            self.lifecycle.note_ready(answer.worker)
        elif not self._plan_holds(self.lanes[work.lane], work, answer):
            self._let_go(process, Kill)  # The attempt has moved its state.
            if self.lanes[work.lane].plans:
                self._open(process)
        if process.replay and process.worker == answer.worker:
            self._replay(process)

    def _plan_holds(self, lane: LaneState, step: Step, answer: Answer) -> bool:
        """If it does not, the next plan takes its place."""
        found = answer.core_digest if step.kind == "check" and lane.lenient else answer.digest
        if step.digest in (found, None):
            return True
        del lane.plans[0]
        if not lane.plans:
            self._commands.append(CannotRestore(lane.number, step, answer.detail))
        return False

    def _accept(self, process: LoaderProcess, request: Request, answer: Answer) -> None:
        lane = self.lanes[request.lane]
        lane.waiting.popleft()
        if lane.plans:
            if unchecked := lane.plans[0].unchecked:
                self._commands.append(Unchecked(lane.number, unchecked, lane.lenient))
            lane.plans, lane.lenient = [], False
        lane.ended, request.digest = answer.outcome == "end", answer.digest
        process.delivered += 1
        self._note_progress(process, answer.worker)
        if self._rules.replays and not self._rules.any_lane:
            lane.record(request, answer.checkpoint)
        self._commands.append(Deliver(request, answer.outcome, answer.detail))
        if answer.is_outgrown:
            self._recycle(process, answer)

    def _note_progress(self, process: LoaderProcess, worker: WorkerId) -> None:
        self.lifecycle.note_progress(worker)
        if process.deaths:
            process.deaths.clear()

    def _recycle(self, process: LoaderProcess, answer: Answer) -> None:
        is_futile = process.delivered == 1 and process.answered > 2  # The replay alone did it.
        self._may_recycle &= not is_futile
        self._commands.append(Notify("cannot_recycle" if is_futile else "recycled", answer.detail))
        self._let_go(process, Stop)
        for lane in process.lanes:
            lane.lenient = True
        self._reopen(process)

    def _let_go(self, process: LoaderProcess, ending: type[Stop | Kill] | None) -> None:
        if worker := process.worker:
            process.worker = None
            self.lifecycle.let_go(worker)
            self._commands += [ending(worker)] if ending else []
        for lane in process.lanes:
            while lane.ended and lane.waiting and lane.waiting[0].kind == "fetch":
                self._commands.append(Deliver(lane.waiting.popleft(), "end"))

    def _reopen(self, process: LoaderProcess) -> None:
        """One with nothing left to do is not replayed, unless it is asked for more."""
        if any(lane.waiting for lane in process.lanes):
            self._open(process)

    def _on_death(self, process: LoaderProcess, event: WorkerDied) -> None:
        if not self._rules.persistent and all(lane.ended for lane in process.lanes):
            self._let_go(process, None)  # torch's worker would have exited by now.
            return
        work, times = None, 0
        if event.place is not None:
            work = process.expected[0]
            spot = work[:2] if isinstance(work, Step) else work, event.place
            process.deaths[spot] = times = process.deaths[spot] + 1
        decision = self.lifecycle.on_death(event.worker, event.cause, times)
        self._let_go(process, Kill if event.cause is Cause.TIMEOUT else None)
        if decision is Decision.SHRINK:
            self._merge(process, event)
            return
        request = work if isinstance(work, Request) and work.kind == "fetch" else None
        may_skip = self._rules.skips and event.can_skip and event.cause is not Cause.DEADLOCK
        if decision is Decision.RETRY:
            self._commands.append(Notify("death", event.detail))
            if request and times == self._rules.retries and not event.has_line:
                request.is_traced = True  # This is the last chance to learn the line.
        elif decision is Decision.FAIL_WORK and request and may_skip:
            self._commands.append(LeaveOut(request, event.detail))
            self._note_progress(process, event.worker)
        else:
            self._commands.append(GiveUp(max(1, times), event.detail))
            return
        self._reopen(process)

    def _merge(self, process: LoaderProcess, event: WorkerDied) -> None:
        """Move its lanes to the process that has fewest."""
        del self.processes[process.number]
        self._commands.append(Notify("shrunk", event.detail))
        if self._rules.any_lane:
            self.backlog.extendleft(reversed(process.lanes[0].waiting))
            process.lanes[0].waiting.clear()
            return
        heir = min(self.processes.values(), key=lambda other: len(other.lanes))
        self._let_go(heir, Kill)
        heir.lanes += process.lanes
        self.process_of |= {lane.number: heir for lane in process.lanes}
        self._reopen(heir)
