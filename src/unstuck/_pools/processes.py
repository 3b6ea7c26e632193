"""Runs a pool's tasks on processes: gives the scheduler events, and carries out its commands."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import pickle
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from unstuck._core import pool_scheduler as core
from unstuck._core.events import Cause, Death, Kill, Start, Stop, WorkerId, WorkerReady
from unstuck._ipc import parcel, protocol, slot
from unstuck._ipc.failure import RemoteTraceback
from unstuck._ipc.protocol import Call, Message, TaskDone, TaskFailed, make
from unstuck._pools import messages
from unstuck._pools.deliveries import Outcome
from unstuck._pools.options import PoolOptions, meter_if_wanted
from unstuck._pools.pickler import TaskPickler
from unstuck._pools.task import Task
from unstuck._pools.worker_view import WorkerView
from unstuck._report.output import paragraph
from unstuck._supervisor import messages as worker_messages
from unstuck._supervisor.group import WorkerGroup
from unstuck._supervisor.launchers import SpawnLauncher, launcher_for, new_identity
from unstuck._supervisor.start_errors import cause_of, memory_cause, start_error
from unstuck._supervisor.surroundings import Surroundings
from unstuck._supervisor.worker import Worker
from unstuck._worker.tasks import TERMINATED, PoolProgram
from unstuck._wrong_data.pools import Examined, PoolJudge
from unstuck.errors import StartError, WorkerDied

_MOST_SENT_AHEAD = 2 << 20  # bytes for each worker
_UNSEEN_FOR = 1.0  # seconds, after which an error that has not been raised is printed
_nanoseconds = operator.attrgetter("nanoseconds")
_REBALANCE, _SHARE_OUT = core.Rebalance(), core.ShareOut()


class _Loss(NamedTuple):
    worker: Worker
    death: Death
    task: Task | None
    offset: int

    def doing(self) -> str:
        return self.task.describe(self.offset) if self.task else "while idle"

    def facts(self) -> dict[str, Any]:
        return {"worker": self.worker.name, **worker_messages.death_facts(self.death)}


class PoolProcesses:
    """One thread at a time may use it."""

    def __init__(
        self, scheduler: core.PoolScheduler, program: PoolProgram, options: PoolOptions
    ) -> None:
        self.meter = meter_if_wanted(options.reporter, "task" if program.fn is None else "chunk")
        trace = options.reporter.trace
        program = dataclasses.replace(program, profile=bool(self.meter), trace=trace)
        self._scheduler, self._program, self._options = scheduler, program, options
        self._reporter, self._fence = options.reporter, slot.Fence()
        self.views: dict[WorkerId, WorkerView] = {}
        self._view_of: dict[Worker, WorkerView] = {}
        self._ended: list[Outcome] = []
        self._unseen: deque[tuple[float, BaseException]] = deque()
        self.answered = 0
        self._judge = PoolJudge(options.reporter, program.initializer is not None)
        program.forked = options.context.get_start_method() == "fork"
        # A keeper costs a short pool as much as a worker does. It is for pools that replace workers
        # by design: a fork from the pool's thread inherits whatever the program holds just then.
        replaces = options.retries or options.timeout or options.max_tasks or program.max_memory
        snapshot = bool(replaces) or program.fn is not None
        self.group = WorkerGroup(
            lambda: launcher_for(options.context, program, reusable=False, snapshot=snapshot),
            options.reporter,
            options.notice_after,
            self._doing,
            wakeable=True,
        )
        # Stock's executor pickles one more task than it has workers, and its Pool a pipeful.
        ahead = scheduler.lifecycle.size + 1 if options.finish_at_exit else 1024
        self.pickler = TaskPickler(self.group.launcher.definitions, ahead)

    def _doing(self, worker: Worker) -> str | None:
        return self._view_of[worker].doing() if worker in self._view_of else None

    def needs_ticks(self) -> bool:
        """Otherwise the pool is idle, and its thread sleeps until it is woken."""
        return bool(self._unseen or self.group.locks.suspects) or any(
            view.assignment.held or not view.assignment.is_open or view.worker.link.holds_blocks()
            for view in self.views.values()
        )

    # From pipes and deaths to events

    def collect(self, ready: Any) -> None:
        for worker, news in self.group.collect(ready):
            if isinstance(news, Death):
                self._lose(self._view_of[worker], news)
            else:
                self._on_messages(self._view_of[worker], news)

    def _on_messages(self, view: WorkerView, received: list[Message]) -> None:
        # Results come in long runs, and one event for a whole run keeps tiny tasks cheap.
        for kind, run in itertools.groupby(received, type):
            if kind is TaskDone or kind is TaskFailed:
                answers: list[Any] = list(run)
                self.answered += len(answers)
                seconds = sum(map(_nanoseconds, answers)) / 1e9
                if self.meter:
                    longest = max(map(_nanoseconds, answers)) / 1e9
                    self.meter.add(view.id, len(answers), seconds, longest)
                self.handle(core.Answered(view.id, len(answers), seconds, answers))
                continue
            for message in run:
                self._on_record(view, message)

    def _on_record(self, view: WorkerView, message: Message) -> None:
        if isinstance(message, protocol.Declined):
            self.handle(core.Declined(view.id, message.serial))
        elif isinstance(message, protocol.Ready):
            if self.meter:
                self.meter.note_ready()
            self.handle(WorkerReady(view.id))
        elif isinstance(message, Examined):
            self._judge.hear(view.id, message, self._scheduler.lifecycle.size)
        elif isinstance(message, protocol.Outgrown):
            lines = messages.recycled(view.worker.name, message.memory)
            self._reporter.say("recycle", lines, shown=False, memory=message.memory)
            self.handle(core.Outgrown(view.id))

    def _lose(self, view: WorkerView, death: Death) -> None:
        worker, task = view.worker, view.running()
        # An initializer that raises would do so in a smaller pool too, whatever its error.
        in_initializer = worker.failed and worker.failed.in_initializer
        cause = Cause.START_ERROR if in_initializer else cause_of(worker, death)
        was_ended = worker.killed_by_us or worker.terminated
        loss = _Loss(worker, death, task, view.offset())
        if self.meter:
            self.meter.retire(view.id, has_died=task is not None)
        self.handle(core.WorkerDied(view.id, cause, task is not None, was_ended, loss))
        del self.views[view.id], self._view_of[worker]

    def look(self) -> None:
        """Call at each of the group's ticks."""
        now = time.monotonic()
        # A map keeps an error until its other chunks end, and a future until it is asked.
        while self._unseen and self._unseen[0][0] <= now:
            error = self._unseen.popleft()[1]
            if error.__traceback__ is None:
                self._reporter.show(str(error))
        for view in self.views.values():
            if view.assignment.is_open and view.worker.link.holds_blocks():
                view.worker.link.trim()
            self.handle(core.Running(view.id, view.look(now)))

    def share_out(self) -> None:
        self.handle(_REBALANCE)
        self.handle(_SHARE_OUT)
        if not self._options.retries:
            # A large task that has begun will never be sent again, so its pickle can be freed.
            for view in self.views.values():
                held = view.assignment.held
                if held and held[0].size and view.running():
                    held[0].packed = None
        self.pickler.pickle_ahead()

    # From commands to processes and notices

    def handle(self, event: core.Event) -> None:
        for command in self._scheduler.handle(event, time.monotonic()):
            match command:
                case core.Send():
                    self._send(self.views[command.worker], command.tasks)
                case core.Deliver():
                    self._deliver(command.tasks, command.detail)
                case core.Revoke():
                    self._revoke(self.views[command.worker], command.serial)
                case Start():
                    self._start(command.worker)
                case Stop():
                    self.group.stop(self.views[command.worker].worker)
                case Kill():
                    self.views[command.worker].worker.kill()
                case core.Examine():
                    if overdue := self.views[command.worker].examine():
                        self.handle(core.StillRunning(command.worker, *overdue))
                case core.Fail():
                    self._fail(command.task, command.timeout, command.detail)
                case core.Notify():
                    self._notify(command.topic, command.detail)
                case core.GiveUp():
                    raise self._start_error(command.detail)

    def _start(self, id_: WorkerId) -> None:
        options = self._options
        kind = "PoolWorker" if options.daemon else "Process"
        identity = new_identity(options.context, options.daemon, kind)
        if isinstance(self.group.launcher, SpawnLauncher) and self._program.fn is None:
            self.group.launcher.follow(self._surroundings_for(id_))
        worker = self.group.start_worker(f"worker {id_.generation - 1}", identity)
        view = WorkerView(worker, self._scheduler.assignments[id_], options)
        self.views[id_] = self._view_of[worker] = view
        if self.meter:
            self.meter.add_worker(id_, worker.slot.samples())

    def _surroundings_for(self, id_: WorkerId) -> Surroundings:
        """Those of the moment when stock would start it: in the submit() that finds none free."""
        assignments = (view.assignment for view in self.views.values())
        free = sum(not each.held and each.stopped_at is None for each in assignments)
        queue, is_replacement = self._scheduler.queue, id_.generation > self._options.size
        noted = queue[free].surroundings if free < len(queue) and not is_replacement else None
        environment, paths = noted or Surroundings.now()
        return Surroundings(environment | self._options.variables, paths)

    def _send(self, view: WorkerView, tasks: Iterator[Task]) -> None:
        worker, link, held = view.worker, view.worker.link, view.assignment.held
        pickler, definitions, name = self.pickler, self.group.launcher.definitions, None
        post, retries, inline = link.post_frequent, self._options.retries, parcel.INLINE_LIMIT
        for task in tasks:
            if task.weight:
                pickler.leave(task)
            if task.assignment is None:
                task.packed = None
                continue
            packed = task.packed
            if packed is None and task.refusal is None:
                may_be_resent = task.kind is Call and (held[0] is not task or retries > 0)
                try:
                    packed = pickler.pickle(task, False, may_be_resent)
                except BaseException as error:
                    task.refusal = error
            if packed is None:
                assert task.refusal is not None
                self._ended.append((task, False, task.unsendable(task.refusal), None))
                self.handle(core.Unsendable(view.id))
                continue
            if definitions.count != worker.definitions:
                with pickler.lock:
                    self.group.send_definitions(worker)
            if task.function_name != name:
                name = task.function_name
                link.post(protocol.UseFunction(name))
            number = task.number if task.item < 0 else task.item
            message = make(task.kind, (task.serial, number, packed))
            if not packed.spans and len(packed.stream) <= inline:
                post(message)
                continue
            began, task.size = time.thread_time(), packed.size()
            post(message)
            pickler.note_copy(time.thread_time() - began)
            if task.size * len(held) > _MOST_SENT_AHEAD:
                self.handle(core.Filled(view.id))
            break  # The other workers should not wait while more is copied for this one.
        link.flush()

    def _revoke(self, view: WorkerView, serial: int) -> None:
        fields = view.worker.fields
        if view.assignment.held[-1].serial > fields.task:
            # The worker writes `task` and then reads `revoked`, so one of us sees the other's word.
            fields.revoked = serial
            self._fence()
            self.handle(core.Revoked(view.id, fields.task))

    def _deliver(self, tasks: list[Task], answers: list[TaskDone | TaskFailed]) -> None:
        ended = self._ended
        for task, answer in zip(tasks, answers, strict=True):
            task.packed = None
            try:
                if type(answer) is TaskDone:
                    if type(body := answer.result) is bytes:
                        task.result_size, value = len(body), pickle.loads(body)
                    else:
                        task.result_size, value = body.size, body.load()
                    ended.append((task, True, value, answer.nanoseconds / 1e9))
                elif isinstance(answer, TaskFailed):
                    ended.append((task, False, task.error_for(answer.stage, answer.failure), None))
            except BaseException as raised:
                ended.append((task, False, task.unreadable(raised), None))

    def _fail(self, task: Task, timeout: BaseException | None, loss: _Loss) -> None:
        error, death = timeout or loss.worker.kill_error, loss.death
        if error is None:
            defined = messages.definition_of(task.function())
            lines = messages.task_died(
                loss.worker.name, death, loss.doing(), task.attempts, defined
            )
            if task.kind is Call:  # unstuck.map reports its deaths by itself.
                self._reporter.say("death", lines, shown=False, **loss.facts())
            error = WorkerDied(paragraph(lines))
            error.exitcode, error.where = death.code, death.where
        task.packed = None
        self._ended.append((task, False, error, loss.offset))
        if task.kind is Call:
            self._unseen.append((time.monotonic() + _UNSEEN_FOR, error))

    def _notify(self, topic: str, loss: _Loss) -> None:
        worker, death, task, _ = loss
        if topic == "shrunk":
            cause = memory_cause(worker, death) or ""
            lines = messages.fewer_workers(self._scheduler.lifecycle.size, cause)
            self._reporter.warn_once("fewer_processes", lines)
            return
        # A pickled tensor or connection hands over a descriptor, which works only once.
        if task and task.packed and b"multiprocessing." in task.packed.stream:
            task.packed = None
        lines = messages.replaced(worker.name, death, loss.doing(), again=topic == "retry")
        self._reporter.say("death", lines, **loss.facts())

    def _start_error(self, loss: _Loss) -> BaseException:
        failed = loss.worker.failed
        if not (failed and failed.in_initializer):
            return start_error(loss.worker, loss.death)
        text = messages.initializer_failed(self._program.initializer, failed.failure.message)
        error = failed.failure.blend(StartError, text)
        error.__cause__ = RemoteTraceback(failed.failure.trace)
        return error

    def abort(self, terminate: bool) -> None:
        """Keep the workers from starting more, and leave every unfinished task in the queue."""
        for worker, view in self._view_of.items():
            worker.fields.stop = 1
            if terminate and (view.assignment.held or not worker.ready):
                worker.terminate()
            elif terminate:
                worker.fields.revoked = TERMINATED
            if view.assignment.held:
                self._revoke(view, view.assignment.sent)
        self.handle(core.Abort())
        self.views.clear()
        self._view_of.clear()

    def take_outcomes(self) -> list[Outcome]:
        ended, self._ended = self._ended, []
        return ended
