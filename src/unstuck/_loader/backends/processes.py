"""Runs lanes on worker processes, and brings back those that die."""

from __future__ import annotations

import itertools
import pickle
from collections import deque
from typing import Any

from unstuck import _settings as settings
from unstuck._core import sizing
from unstuck._core.events import Death
from unstuck._inspect import generators
from unstuck._ipc import blame, frames, parcel
from unstuck._ipc.link import Message
from unstuck._ipc.packer import Packer
from unstuck._loader import messages, raising
from unstuck._loader.backends import replays
from unstuck._loader.backends.lane_state import LaneState, Step
from unstuck._loader.backends.loader_process import LoaderProcess, failed_start
from unstuck._loader.backends.start import Start, launcher_for_loader
from unstuck._loader.config import (
    DETAILED,
    FLAT,
    IN_SHARED_DATA,
    IN_SHARING,
    TRACE,
    LaneConfig,
)
from unstuck._loader.meter import Meter
from unstuck._loader.options import Options
from unstuck._loader.request import BatchRequest
from unstuck._loader.worker.program import LoaderProgram
from unstuck._loader.wrong_data import DuplicateDetector
from unstuck._os import limits
from unstuck._supervisor import messages as worker_messages
from unstuck._supervisor.group import GRACE, WorkerGroup
from unstuck._supervisor.launchers import new_identity
from unstuck._supervisor.start_errors import memory_cause
from unstuck._supervisor.watcher import examine_now
from unstuck._supervisor.worker import Worker
from unstuck.errors import NotRepeatable


class ProcessLanes:
    def __init__(
        self,
        config: LaneConfig,
        options: Options,
        context: Any,
        meter: Meter,
    ) -> None:
        self._config, self._options, self._context, self._meter = config, options, context, meter
        self._reporter = options.reporter
        self.lane_states = [LaneState(number) for number in range(config.lanes)]
        self.is_waiting = self.fits_inline = False
        self._duplicates = DuplicateDetector(self._reporter, config.dataset, config.lanes)
        self._identities: dict[int, Any] = {}
        self._processes: list[LoaderProcess] = []
        self._process_of: dict[Worker, LoaderProcess] = {}
        self._home: dict[int, LoaderProcess] = {}
        self._backlog: deque[BatchRequest] = deque()  # for whichever process is free first
        self._memory_kills = self._ticks = 0
        self._may_recycle = True
        self._written: set[str] = set()  # large data that lanes in one process need copies of
        program = LoaderProgram(**vars(config), forked=context.get_start_method() == "fork")
        if program.forked:
            generators.global_generators()  # or each worker would import numpy.random
        self._group = WorkerGroup(
            lambda: launcher_for_loader(context, program, options),
            self._reporter,
            options.notice_after,
            self._doing,
        )
        self._packer = Packer(self._group.launcher.definitions, copy_tensors=True)

    @property
    def width(self) -> int:
        return len(self._processes) if self._options.auto else len(self.lane_states)

    def has_warmed_up(self) -> bool:
        return all(process.delivered for process in self._processes)

    def start(self, count: int | None = None) -> None:
        start = Start(self._group, self._start_worker, self._options, self._meter)
        workers = start.run(settings.worker_count(count or len(self.lane_states)))
        if start.cause:
            self._say_fewer(len(workers), start.cause)
        elif len(workers) < len(self.lane_states) and not self._config.seed_per_item:
            lines = messages.lanes_share(len(self.lane_states), len(workers))
            self._reporter.warn_once("shared_process", lines, processes=len(workers))
        shares = sizing.share_out(len(self.lane_states), len(workers))
        for worker, lanes in zip(workers, shares, strict=True):
            self._open(
                self._new_process(lanes[:1] if self._config.seed_per_item else lanes), worker
            )
        self.flush()

    def add_process(self) -> bool:
        """Only where any process can take any batch."""
        if self._memory_kills or len(self._processes) >= settings.worker_count(
            len(self.lane_states)
        ):
            return False
        self._new_process([min(set(range(len(self.lane_states))) - set(self._home))])
        return True

    def _new_process(self, lanes: list[int]) -> LoaderProcess:
        process = LoaderProcess([self.lane_states[lane] for lane in lanes], self._config)
        self._processes.append(process)
        self._home |= dict.fromkeys(lanes, process)
        return process

    def _start_worker(self, number: int) -> Worker:
        if number not in self._identities:  # a replacement goes by its predecessor's name
            self._identities[number] = new_identity(self._context, daemon=True)
        return self._group.start_worker(f"worker {number}", self._identities[number])

    def _open(self, process: LoaderProcess, worker: Worker | None = None) -> None:
        process.worker = worker = worker or self._start_worker(process.number)
        worker.name = messages.process_name(
            [lane_state.number for lane_state in process.lane_states]
        )
        self._process_of[worker] = process
        process.expected, process.answered, process.delivered, process.notes = (
            deque([None]),
            0,
            0,
            None,
        )
        seconds, batches = self._meter.work()
        starts = {
            lane_state.number: replays.start_of(
                lane_state, self._config, self._reporter, seconds / max(1, batches)
            )
            for lane_state in process.lane_states
        }
        total = sum(lane_state.steps_to_repeat() for lane_state in process.lane_states)
        plans = [plan for lane_state in process.lane_states for plan in lane_state.plans[1:]]
        why = next((plan.unchecked for plan in plans if plan.unchecked), "")
        process.progress = replays.ReplayProgress(worker.name, total, why, self._reporter)
        packed = self._packer.pack((starts, self._may_recycle, self._written))
        self._group.launcher.definitions.settle()
        self._group.define(worker)
        worker.link.post(frames.OPEN, body=parcel.lay_out(packed, None)[0])
        process.replay = itertools.chain.from_iterable(
            [lane_state.steps() for lane_state in process.lane_states]
        )
        self._replay(process)

    def _replay(self, process: LoaderProcess) -> None:
        if replays.post_steps(process):
            waiting = [
                request for lane_state in process.lane_states for request in lane_state.waiting
            ]
            for request in sorted(waiting, key=lambda request: request.number):
                self._send(process, request)

    def submit(self, request: BatchRequest) -> None:
        if request.kind == frames.NEW_EPOCH:
            if self._config.seed_per_item:
                request.outcome = frames.RESULT
                return
            self.lane_states[request.lane].ended = False
        self.pack(request)
        if self._config.seed_per_item:
            self._backlog.append(request)
        elif self.lane_states[request.lane].ended:
            request.outcome = frames.END
        else:
            self._assign(request)

    def pack(self, request: BatchRequest) -> None:
        detailed = self._config.detailed and request.kind == frames.FETCH
        sent = tuple(request.order) if detailed else request.order.indices
        try:
            packed = self._packer.pack(sent)
        except blame.REFUSALS as error:
            raise blame.refusal(error, request.order.indices, "the sampler's index") from error
        self._group.launcher.definitions.settle()
        request.flags = DETAILED * detailed | FLAT * bool(packed.spans)
        request.body = parcel.lay_out(packed, None)[0] if packed.spans else packed.stream

    def _assign(self, request: BatchRequest) -> None:
        self.lane_states[request.lane].waiting.append(request)
        process = self._home[request.lane]
        if process.worker is None:
            self._open(process)
        elif process.replay is None:
            self._send(process, request)

    def _send(self, process: LoaderProcess, request: BatchRequest) -> None:
        assert process.worker
        self._group.define(process.worker)
        process.worker.link.post(request.kind, request.lane, request.flags, request.body)
        process.expected.append(request)

    def flush(self) -> None:
        depth = self._depth() if self._backlog else 0
        while self._backlog:
            process = min(self._processes, key=lambda process: len(process.lane_states[0].waiting))
            if len(process.lane_states[0].waiting) >= depth:
                break
            self._backlog[0].lane = process.lane_states[0].number
            self._assign(self._backlog.popleft())
        for worker in self._process_of:
            worker.link.flush()

    def _depth(self) -> int:
        """Enough to keep a process busy between two turns of ours, and no more."""
        seconds, batches = self._meter.work()
        return max(self._options.prefetch, 8 * (0 < seconds < 0.002 * batches))

    def wait(self, wanted: BatchRequest | None, timeout: float) -> None:
        group = self._group
        self.is_waiting = True
        ready = group.wait(min(timeout, group.tick))
        self.is_waiting = False
        for worker, news in group.collect(ready):
            process = self._process_of.get(worker)
            if process and isinstance(news, Death):
                self._on_death(process, worker, news)
            elif process and not isinstance(news, Death):
                self._hear(process, worker, news)
        if self._options.item_timeout and group.ticks != self._ticks:
            self._ticks = group.ticks
            for worker, process in self._process_of.items():
                process.end_if_overdue(worker, self._options.item_timeout)
        self.flush()

    def _hear(self, process: LoaderProcess, worker: Worker, messages: list[Message]) -> None:
        for kind, place, digest, body in messages:
            if (
                process.worker is not worker or worker.killed_by_us
            ):  # what it held is another's to do now
                return
            if kind == frames.NOTE:
                process.notes = parcel.Parcel(body).load()
            elif kind == frames.ERROR and place == IN_SHARING:
                raise NotRepeatable(pickle.loads(body).message)
            elif kind == frames.ERROR and place == IN_SHARED_DATA:
                self._written.add(pickle.loads(body).message)
                self._let_go(process, kill=False)
                self._open(process)
            elif kind != frames.READY:
                process.answered += 1
                sent = process.expected.popleft()
                if isinstance(sent, BatchRequest):
                    sent.outcome, sent.place, sent.digest = kind, place, digest
                    sent.answer = body
                    sent.size = len(body) if isinstance(body, bytes) else body.size
                    self._accept(process, sent)
                elif sent:
                    self._check_step(process, sent, (place, digest), body)
        if process.replay and process.worker is worker:
            self._replay(process)

    def _check_step(
        self, process: LoaderProcess, step: Step, digests: tuple[int, int], failure: bytes
    ) -> None:
        if not replays.holds(self.lane_states[step.lane], step, digests, failure, self._reporter):
            self._let_go(process, kill=True)  # the attempt has moved its state
            self._open(process)
        elif process.progress and step.kind != frames.CHECK:
            process.progress.done += 1
            process.progress.look()

    def _accept(self, process: LoaderProcess, request: BatchRequest) -> None:
        lane_state = self.lane_states[request.lane]
        lane_state.waiting.popleft()
        if lane_state.plans:
            who, unchecked = f"worker {lane_state.number}", lane_state.plans[0].unchecked
            replays.say_unchecked(who, unchecked, self._reporter, once=lane_state.lenient)
            lane_state.plans, lane_state.lenient = [], False
        lane_state.ended = request.outcome == frames.END
        process.delivered += 1
        process.strikes.forgive()
        notes, process.notes = process.notes, None
        request.flags &= ~TRACE
        if not self._config.seed_per_item:
            lane_state.record(request, notes.get("checkpoint") if notes else None)
        if notes:
            request.notes = (request.notes or {}) | notes
            self._duplicates.hear(request.lane, notes)
            self.fits_inline = notes.get("fits_inline", self.fits_inline)
            if "outgrown" in notes:
                self._recycle(process, notes["outgrown"])

    def _let_go(self, process: LoaderProcess, kill: bool) -> None:
        worker, process.worker = process.worker, None
        if worker:
            del self._process_of[worker]
            self._meter.retire(worker.fields)
            if kill:
                worker.kill()
            elif worker in self._group.workers:
                self._group.stop(worker)
        for lane_state in process.lane_states:
            while (
                lane_state.ended
                and lane_state.waiting
                and lane_state.waiting[0].kind == frames.FETCH
            ):
                lane_state.waiting.popleft().outcome = frames.END

    def _reopen(self, process: LoaderProcess) -> None:
        """One with nothing left to do is not replayed, unless it is asked for more."""
        if any(lane_state.waiting for lane_state in process.lane_states):
            self._open(process)

    def _recycle(self, process: LoaderProcess, memory: int) -> None:
        assert process.worker and self._config.max_memory
        name, limit = process.worker.name, self._config.max_memory
        if (
            process.delivered == 1 and process.answered > 2
        ):  # the replay alone took it over the limit
            self._may_recycle = False
            self._reporter.say(
                "recycle", messages.cannot_recycle(name, memory, limit), memory=memory
            )
        else:
            lines = messages.recycled(name, memory, limit)
            self._reporter.say("recycle", lines, shown=False, memory=memory)
        self._let_go(process, kill=False)
        for lane_state in process.lane_states:
            lane_state.lenient = True
        self._reopen(process)

    def _on_death(self, process: LoaderProcess, worker: Worker, death: Death) -> None:
        cause = None if worker.ready else memory_cause(worker, death)
        if worker.verdict or (worker.failure and not (cause and len(self._processes) > 1)):
            raise failed_start(worker, death)
        loss = process.loss(worker, death)
        self._let_go(process, kill=False)
        self._memory_kills += death.out_of_memory
        if self._memory_kills > 1 and death.out_of_memory:
            cause = "workers keep being killed for lack of memory"
        if cause and len(self._processes) > 1 and self._options.retries:
            self._merge(process, cause)
            return
        times = process.strikes.strike(loss.spot)
        if not (loss.overdue or process.strikes.is_out(loss.spot)):
            facts = worker_messages.death_facts(death)
            self._reporter.say(
                "death",
                messages.replaced(worker.name, death, loss.doing),
                worker=worker.name,
                **facts,
            )
            if loss.request and times == self._options.retries and not death.where:
                loss.request.flags |= TRACE
        elif loss.request and self._config.skip and loss.leave_item_out(self._options.item_timeout):
            self.pack(loss.request)
            process.strikes.forgive()
        else:
            raise loss.error(self._config, times)
        self._reopen(process)

    def _merge(self, process: LoaderProcess, cause: str) -> None:
        """Move its lanes to the process that has fewest."""
        self._processes.remove(process)
        heir = min(self._processes, key=lambda other: len(other.lane_states))
        self._say_fewer(len(self._processes), cause)
        if self._config.seed_per_item:
            self._backlog.extendleft(reversed(process.lane_states[0].waiting))
            process.lane_states[0].waiting.clear()
            return
        self._let_go(heir, kill=True)
        heir.lane_states += process.lane_states
        self._home |= {lane_state.number: heir for lane_state in process.lane_states}
        self._reopen(heir)

    def _say_fewer(self, count: int, cause: str) -> None:
        lines = worker_messages.fewer_processes(
            len(self.lane_states), count, cause, limits.memory_room()
        )
        self._reporter.warn_once(
            "fewer_processes", lines, processes=count, workers=len(self.lane_states)
        )

    def _doing(self, worker: Worker) -> str | None:
        process = self._process_of.get(worker)
        return process.describe(worker) if process and process.expected else None

    def batch_of(self, request: BatchRequest) -> Any:
        answer, request.answer = request.answer, None
        if request.outcome == frames.RESULT:
            return parcel.load(answer)
        raise raising.rebuilt(pickle.loads(answer), self._config, request, self._reporter)

    def explain_wait(self, request: BatchRequest, limit: float) -> list[str]:
        process = self._home.get(request.lane)
        worker = process.worker if process else None
        finding = examine_now(worker) if worker else None
        lines = worker_messages.timed_out("DataLoader", limit, "timeout", finding)
        return [*lines, f"{worker.name} is {self._group.describe(worker)}"] if worker else lines

    def workers(self) -> list[Worker]:
        while any(not worker.pid for worker in self._process_of):  # the keeper is about to fork it
            self.wait(None, 0.001)
        return [process.worker for process in self._processes if process.worker]

    def report(self, done: int, total: int | None) -> None:
        self._group.publish(done, total)
        self._meter.running |= {
            worker.name: (worker.pid, worker.fields) for worker in self._process_of
        }

    def close(self, at_once: bool, patient: bool) -> None:
        for worker in self._process_of:
            self._meter.retire(worker.fields)
        self._backlog.clear()
        self._group.close(0.0 if at_once else GRACE, patient)
        self._process_of.clear()
        self._processes, self._home = [], {}
        for lane_state in self.lane_states:
            lane_state.log.close()
            lane_state.waiting.clear()
