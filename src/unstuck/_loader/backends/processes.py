"""Runs lanes on worker processes: gives the scheduler its events, and carries out its commands."""

from __future__ import annotations

import pickle
import time
from dataclasses import replace
from typing import Any

from unstuck._core import loader_scheduler as core
from unstuck._core.events import Cause, Death, Kill, Start, Stop, WorkerId, WorkerReady
from unstuck._core.replay import LaneState, Outcome, Request, Step
from unstuck._inspect import generators
from unstuck._ipc import blame, parcel
from unstuck._ipc.packer import Packer
from unstuck._ipc.protocol import Batch, Fetch, Identity, Message, Ready
from unstuck._loader import messages, protocol, raising
from unstuck._loader.backends.replays import ReplayProgress, cannot_restore, say_unchecked
from unstuck._loader.backends.request_log import RequestLog
from unstuck._loader.backends.start import FirstStart, launcher_for_loader
from unstuck._loader.backends.worker_position import Loss, WorkerPosition
from unstuck._loader.config import LaneConfig
from unstuck._loader.meter import Meter
from unstuck._loader.options import Options
from unstuck._loader.request import BatchRequest
from unstuck._loader.worker.program import LoaderProgram
from unstuck._loader.wrong_data import DuplicateDetector
from unstuck._os import limits
from unstuck._report.output import paragraph
from unstuck._supervisor import messages as worker_messages
from unstuck._supervisor.group import GRACE, WorkerGroup
from unstuck._supervisor.launchers import new_identity
from unstuck._supervisor.start_errors import cause_of, memory_cause
from unstuck._supervisor.watcher import diagnose_now
from unstuck._supervisor.worker import Worker
from unstuck.errors import NotRepeatable

_PLAIN = frozenset({int, str})  # Any pickler takes indices of these types.


class ProcessLanes:
    def __init__(self, config: LaneConfig, options: Options, context: Any, meter: Meter) -> None:
        # This object and its group refer to each other, so it would keep the user's objects alive.
        self._config = replace(config, dataset=None, collate_fn=list, worker_init_fn=None)
        self._options, self._context, self._meter = options, context, meter
        self._reporter = options.reporter
        self.lane_states = [LaneState(number, RequestLog()) for number in range(config.lanes)]
        rules = core.Rules(
            config.retries,
            config.skip,
            config.seed_per_item,
            config.replays,
            options.fits_processes,
            config.persistent,
        )
        self._scheduler = core.LoaderScheduler(self.lane_states, rules)
        self.is_waiting = self.fits_inline = False
        self._duplicates = DuplicateDetector(self._reporter, config, meter)
        self._identities: dict[int, Identity] = {}
        self._started: list[Worker] = []  # by FirstStart, and not yet given lanes
        self._workers: dict[WorkerId, Worker] = {}
        self._ids: dict[Worker, WorkerId] = {}
        self._posted_to: list[Worker] = []  # since the last flush
        self._notes: dict[Worker, protocol.Notes] = {}
        self._replays: dict[int, ReplayProgress] = {}
        self._written: set[str] = set()
        self._ticks = 0
        # By process: the part of the account that a wait for it goes to, while it cannot serve.
        self._absent: dict[int, str] = {}
        program = LoaderProgram(**vars(config), forked=context.get_start_method() == "fork")
        program.examines = self._duplicates.examines
        if program.forked:
            generators.global_generators()  # Otherwise each worker would import numpy.random.
        self._group = WorkerGroup(
            lambda: launcher_for_loader(context, program, options),
            self._reporter,
            options.notice_after,
            self._doing,
            doing_now=self._doing_now,
        )
        self._definitions, self._is_detailed = self._group.launcher.definitions, config.detailed
        self._packer = Packer(self._definitions, copy_tensors=True)

    @property
    def width(self) -> int:
        return len(self._scheduler.processes if self._options.auto else self.lane_states)

    def has_warmed_up(self) -> bool:
        return all(process.delivered for process in self._scheduler.processes.values())

    def start(self, count: int | None = None) -> None:
        lanes = self._config.lanes
        start = FirstStart(self._group, self._start_worker, self._options)
        self._started = start.run(self._options.processes_for(count or lanes))
        self._meter.paid_once += start.shared_imports
        count = len(self._started)
        if start.cause:
            self._say_fewer(count, start.cause)
        elif count < lanes and not self._config.seed_per_item:
            lines = messages.lanes_share(lanes, count)
            self._reporter.warn_once("shared_process", lines, processes=count)
        self._handle(core.Begin(count))
        self.flush()

    def add_process(self) -> bool:
        most = self._options.processes_for(self._config.lanes)
        if self._scheduler.lifecycle.memory_kills or len(self._scheduler.process_of) >= most:
            return False
        self._handle(core.AddProcess())
        return True

    def submit(self, request: BatchRequest) -> None:
        self.pack(request)
        if request.kind == "fetch" and (id_ := self._scheduler.send_at_once(request)):
            self._send(self._workers[id_], request)
        else:
            self._handle(core.Submit(request))

    def pack(self, request: BatchRequest) -> None:
        indices = request.order.indices
        detailed = self._is_detailed and request.kind == "fetch"
        if not detailed and type(indices) is list and _PLAIN.issuperset(map(type, indices)):
            request.body = pickle.dumps(indices, 5)
            return
        try:
            packed = self._packer.pack(tuple(request.order) if detailed else indices)
        except blame.REFUSALS as error:
            raise blame.refusal(error, indices, "the sampler's index") from error
        if self._definitions.wanted:
            self._definitions.settle()
        request.flags = protocol.DETAILED * detailed | protocol.FLAT * bool(packed.spans)
        request.body = parcel.flatten(packed) if packed.spans else packed.stream

    def flush(self) -> None:
        if self._scheduler.backlog:
            # Each process gets enough to stay busy between two turns of ours, and no more.
            is_quick = 0 < self._meter.seconds_per_batch() < 0.002
            self._handle(core.ShareOut(max(self._options.prefetch, 8 * is_quick)))
        while self._posted_to:
            if (worker := self._posted_to.pop(0)) in self._ids:
                worker.link.flush()

    # From pipes and deaths to events

    def wait(self, wanted: BatchRequest | None, timeout: float) -> None:
        group, why = self._group, self._absence(wanted) if self._absent else None
        self.is_waiting = True
        ready = group.wait(timeout if timeout < group.tick else group.tick)
        self.is_waiting = not ready  # With nothing to read, it only looks, which can take long.
        arrivals = group.collect(ready)
        self.is_waiting = False
        for worker, news in arrivals:
            if isinstance(news, list):
                for message in news:
                    self._on_message(worker, message)
            elif at := self._position_of(worker):
                self._lose(Loss(at, news), cause_of(worker, news))
        if (limit := self._options.item_timeout) and group.ticks != self._ticks:
            self._ticks = group.ticks
            for worker in list(self._ids):
                if (at := self._position_of(worker)) and (lines := at.overdue(limit)):
                    self._lose(Loss(at, Death(worker.pid, 0), lines), Cause.TIMEOUT)
        if why := (self._absent and self._absence(wanted)) or why:
            self._meter.blame(why)
        if self._posted_to or self._scheduler.backlog:
            self.flush()

    def _absence(self, wanted: BatchRequest | None) -> str | None:
        process = wanted and not wanted.outcome and self._scheduler.process_of.get(wanted.lane)
        return self._absent.get(process.number) if process else None

    def _on_message(self, worker: Worker, message: Message) -> None:
        if (id_ := self._ids.get(worker)) is None:
            return
        if isinstance(message, Batch):
            if worker not in self._notes and (request := self._scheduler.deliver_at_once(id_)):
                request.take(message.batch)
                request.outcome = "batch"
            else:
                self._answer(worker, id_, "batch", message.digest, message)
        elif isinstance(message, protocol.Noted):
            self._notes[worker] = parcel.Parcel(message.notes).load()
        elif isinstance(message, protocol.NoBatch):
            outcome: Outcome = (
                "end" if message.has_ended else "error" if message.failure else "batch"
            )
            self._replays[id_.number].count_batch()
            self._answer(worker, id_, outcome, message.digest, message)
        elif isinstance(message, protocol.StateChecked):
            self._handle(core.Answer(id_, digest=message.whole, core_digest=message.core))
        elif isinstance(message, protocol.WroteSharedData):
            if not self._config.replays:
                raise NotRepeatable(paragraph(messages.wrote_shared_data(message.path)))
            self._written.add(message.path)
            self._handle(core.NeedsCopies(id_))
        elif isinstance(message, protocol.CannotShare):
            raise NotRepeatable(message.message)
        elif not isinstance(message, Ready):
            if self._absent.get(id_.number) == "start_up":
                del self._absent[id_.number]
            self._answer(worker, id_, "batch", 0, message)

    def _answer(
        self, worker: Worker, id_: WorkerId, outcome: Outcome, digest: int, message: Message
    ) -> None:
        notes = self._notes.pop(worker, None)
        more = (notes.checkpoint, bool(notes.outgrown)) if notes else ()
        self._handle(core.Answer(id_, outcome, digest, (message, notes, worker), *more))

    def _lose(self, loss: Loss, cause: Cause) -> None:
        at, id_ = loss.at, self._ids[loss.at.worker]
        self._absent[id_.number] = "recovery"
        if at.worker.ready:
            self._handle(WorkerReady(id_))
        if cause is not Cause.TIMEOUT:
            self._forget(id_)
        has_line = bool(loss.death.where)
        self._handle(core.WorkerDied(id_, cause, at.place, at.can_skip(), has_line, loss))

    # From commands to processes and notices

    def _handle(self, event: core.Event) -> None:
        for command in self._scheduler.handle(event, time.monotonic()):
            match command:
                case core.Send():
                    self._send(self._workers[command.worker], command.work)
                case core.Deliver():
                    self._deliver(command)
                case Start():
                    started = self._started
                    worker = (
                        started.pop(0) if started else self._start_worker(command.worker.number)
                    )
                    self._workers[command.worker], self._ids[worker] = worker, command.worker
                case core.Open():
                    self._open(command)
                case Stop():
                    if (worker := self._forget(command.worker)) in self._group.workers:
                        self._group.stop(worker)
                case Kill():
                    self._forget(command.worker).kill()
                case core.LeaveOut():
                    command.detail.leave_item_out(self._options.item_timeout)
                    self.pack(command.detail.at.request)
                case core.Notify():
                    self._notify(command)
                case core.Unchecked():
                    who = f"worker {command.lane}"
                    say_unchecked(who, command.what, self._reporter, once=command.was_recycled)
                case core.CannotRestore():
                    raise cannot_restore(command, self._config.iterable)
                case core.GiveUp():
                    raise command.detail.error(command.times, self._could_shrink())

    def _could_shrink(self) -> bool:
        return len(self._scheduler.processes) > 1 and not self._options.fits_processes

    def _start_worker(self, number: int) -> Worker:
        if number not in self._identities:  # A replacement goes by its predecessor's name.
            self._identities[number] = new_identity(self._context, daemon=True)
        return self._group.start_workers({f"worker {number}": self._identities[number]})[0]

    def _forget(self, id_: WorkerId) -> Worker:
        worker = self._workers.pop(id_)
        del self._ids[worker]
        self._notes.pop(worker, None)
        self._meter.retire(worker.fields)
        return worker

    def _open(self, command: core.Open) -> None:
        worker, lanes = self._workers[command.worker], [self.lane_states[n] for n in command.starts]
        worker.name = messages.process_name(list(command.starts))
        total = sum(lane.steps_to_repeat() for lane in lanes)
        self._absent.setdefault(command.worker.number, "recovery" if total else "start_up")
        if self._options.profile:
            self._meter.tables[id(worker.fields)] = worker.slot.samples()
        why = next(filter(None, (lane.why_no_shortcut() for lane in lanes)), "")
        self._replays[command.worker.number] = ReplayProgress(
            worker.name, total, why, self._reporter
        )
        packed = self._packer.pack(
            {n: start and start.saved for n, start in command.starts.items()}
        )
        self._definitions.settle()
        self._group.send_definitions(worker)
        starts = parcel.flatten(packed)
        worker.link.post(
            protocol.OpenLanes(starts, command.may_recycle, self._written, worker.name)
        )
        self._posted_to.append(worker)

    def _send(self, worker: Worker, work: Request | Step) -> None:
        self._posted_to.append(worker)
        if worker.definitions != self._definitions.count:
            self._group.send_definitions(worker)
        if work.kind == "fetch":
            extra = protocol.REPLAY if isinstance(work, Step) else protocol.TRACE * work.is_traced
            worker.link.post_bytes(Fetch, work.lane, work.flags | extra, work.body)
        elif work.kind == "new_epoch":
            seed = pickle.loads(work.body)
            worker.link.post(protocol.BeginEpoch(work.lane, seed, isinstance(work, Step)))
        else:
            worker.link.post(protocol.CheckState(work.lane))

    def _deliver(self, command: core.Deliver) -> None:
        request: Any = command.request
        message, notes, worker = command.detail or (None, None, None)
        if self._absent and worker in self._ids:
            self._absent.pop(self._ids[worker].number, None)
        if isinstance(message, Batch):
            request.take(message.batch)
        elif isinstance(message, protocol.NoBatch):
            request.answer, request.place = message.failure, message.place
        if notes:
            notes.skipped += request.notes.skipped if request.notes else ()
            request.notes = notes
            self._duplicates.compare(request.lane, notes.sightings.values())
            self.fits_inline = self.fits_inline if notes.fits_inline is None else notes.fits_inline
        request.outcome = command.outcome

    def _notify(self, command: core.Notify) -> None:
        if command.topic in ("recycled", "cannot_recycle"):
            _, notes, worker = command.detail
            is_futile = command.topic == "cannot_recycle"
            say = messages.cannot_recycle if is_futile else messages.recycled
            lines = say(worker.name, notes.outgrown, self._config.max_memory or 0)
            self._reporter.say("recycle", lines, shown=is_futile, memory=notes.outgrown)
            return
        worker, death = command.detail.at.worker, command.detail.death
        if command.topic == "death":
            lines = messages.replaced(worker.name, death, command.detail.doing())
            self._reporter.say(
                "death", lines, worker=worker.name, **worker_messages.death_facts(death)
            )
        else:
            cause = None if worker.ready else memory_cause(worker, death)
            count = len(self._scheduler.processes)
            self._say_fewer(count, cause or "workers keep being killed for lack of memory")

    def _say_fewer(self, count: int, cause: str) -> None:
        lanes = self._config.lanes
        lines = worker_messages.fewer_processes(lanes, count, cause, limits.memory_room())
        self._reporter.warn_once("fewer_processes", lines, processes=count, workers=lanes)

    # What the iterator and the group ask

    def _position_of(self, worker: Worker) -> WorkerPosition | None:
        id_ = self._ids.get(worker)
        return id_ and WorkerPosition(worker, self._scheduler.processes[id_.number], self._config)

    def _doing(self, worker: Worker) -> str | None:
        id_ = self._ids.get(worker)
        at = id_ and self._scheduler.processes[id_.number].expected and self._position_of(worker)
        return at.describe() if at else None

    def _doing_now(self, worker: Worker) -> str:
        process = self._scheduler.processes[self._ids[worker].number]
        at = WorkerPosition(worker, process, self._config, is_ahead=True)
        return at.describe() if process.expected else "between batches"

    def batch_of(self, request: BatchRequest) -> Any:
        answer, request.answer = request.answer, None
        if request.outcome == "batch":
            return parcel.load(answer)
        raise raising.rebuilt(answer, self._config, request, self._reporter)

    def explain_wait(self, request: BatchRequest, limit: float) -> list[str]:
        process = self._scheduler.process_of.get(request.lane)
        worker = self._workers[process.worker] if process and process.worker else None
        finding = diagnose_now(worker) if worker else None
        lines = worker_messages.timed_out("DataLoader", limit, "timeout", finding)
        return [*lines, f"{worker.name} is {self._group.describe(worker)}"] if worker else lines

    def workers(self) -> list[Worker]:
        while any(not worker.pid for worker in self._ids):  # The keeper is about to fork it.
            self.wait(None, 0.001)
        return [self._workers[id_] for id_ in sorted(self._workers)]

    def report(self, done: int, total: int | None) -> None:
        self._duplicates.count_batches(done)
        self._group.publish(done, total)
        self._meter.running |= {worker.name: (worker.pid, worker.fields) for worker in self._ids}

    def close(self, at_once: bool, wait: bool) -> None:
        for id_ in list(self._workers):
            self._forget(id_)
        self._group.close(0.0 if at_once else GRACE, wait)
        self._started.clear()
        self._posted_to.clear()
        self._scheduler.processes.clear()
        self._scheduler.process_of.clear()
        self._scheduler.backlog.clear()
        for lane in self.lane_states:
            lane.log.close()
            lane.waiting.clear()
