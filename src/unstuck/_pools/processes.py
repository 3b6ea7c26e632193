"""Runs a pool's tasks on processes: gives the scheduler events, and carries out its commands."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import pickle
import time
from collections import deque
from typing import Any, NamedTuple

from unstuck._core import pool_scheduler as core
from unstuck._core.events import Cause, Death, Kill, Start, Stop, WorkerId, WorkerReady
from unstuck._ipc import protocol
from unstuck._ipc.failure import RemoteTraceback
from unstuck._ipc.protocol import Call, Message, TaskDone, TaskFailed
from unstuck._pools import messages
from unstuck._pools.deliveries import Outcome
from unstuck._pools.options import PoolOptions, meter_if_wanted
from unstuck._pools.poster import Poster
from unstuck._pools.task import Task
from unstuck._pools.worker_view import WorkerView
from unstuck._report.output import paragraph
from unstuck._supervisor import messages as worker_messages
from unstuck._supervisor.group import WorkerGroup
from unstuck._supervisor.launchers import SpawnLauncher, launcher_for, new_identity
from unstuck._supervisor.start_errors import cause_of, explaining_limits, memory_cause, start_error
from unstuck._supervisor.surroundings import Surroundings
from unstuck._supervisor.worker import Worker
from unstuck._worker.tasks import TERMINATED, PoolProgram
from unstuck._wrong_data.pools import Examined, PoolJudge
from unstuck.errors import StartError, WorkerDied

_UNSEEN_FOR = 1.0  # seconds, after which an error that has not been raised is printed
_nanoseconds = operator.attrgetter("nanoseconds")
_SHARE_OUT = core.ShareOut()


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
        program = dataclasses.replace(
            program, max_tasks=options.max_tasks, profile=bool(self.meter), trace=trace
        )
        self._scheduler, self._program, self._options = scheduler, program, options
        self._reporter = options.reporter
        self.views: dict[WorkerId, WorkerView] = {}
        self._view_of: dict[Worker, WorkerView] = {}
        self._ended: list[Outcome] = []
        self._unseen: deque[tuple[float, BaseException]] = deque()
        self.answered = 0
        self._judge = PoolJudge(options.reporter, program.initializer is not None)
        program.forked = options.context.get_start_method() == "fork"
        # A keeper costs a short pool as much as a worker does. It is for pools that recover by
        # design: a fork from the pool's thread inherits whatever the program holds just then. With
        # `max_tasks`, programs rely on just that.
        recovers = options.keeper or options.retries or options.timeout or program.max_memory
        snapshot = bool(recovers) and not options.max_tasks
        self._forks_itself = program.forked and not snapshot
        self.group = WorkerGroup(
            lambda: launcher_for(options.context, program, reusable=False, snapshot=snapshot),
            options.reporter,
            options.notice_after,
            self._doing,
            wakeable=True,
            remark=options.remark,
        )
        try:
            with explaining_limits():
                self.poster = Poster(scheduler, self.group.launcher.definitions, options)
        except BaseException:
            self.group.close(0.0)
            raise
        self.pickler, self._definitions = self.poster.pickler, self.group.launcher.definitions

    def _doing(self, worker: Worker) -> str | None:
        return self._view_of[worker].doing() if worker in self._view_of else None

    def needs_ticks(self) -> bool:
        """Otherwise the pool is idle, and its thread sleeps until it is woken."""
        return bool(self._unseen or self.group.locks.suspects or self._definitions.held) or any(
            view.assignment.held or not view.assignment.is_open or view.worker.link.holds_blocks()
            for view in self.views.values()
        )

    # From pipes and deaths to events

    def collect(self, ready: Any) -> None:
        arrivals = self.group.collect(ready)
        self.poster.note_taken()  # It comes second, so that it covers all that has arrived.
        for worker, news in arrivals:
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
                self.handle(core.Answered(view.id, len(answers), answers))
                self.poster.commit()
                continue
            for message in run:
                self._on_record(view, message)

    def _on_record(self, view: WorkerView, message: Message) -> None:
        if isinstance(message, protocol.TaskWanted):
            self._send(view.worker, view.assignment.held[0])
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
        if self._definitions.held:
            with self.pickler.lock:
                self._definitions.let_go()
        for view in self.views.values():
            if view.assignment.is_open and view.worker.link.holds_blocks():
                view.worker.link.trim()
            self.handle(core.Running(view.id, view.look(now)))

    def share_out(self) -> None:
        self.poster.post(self._refuse)
        self.handle(_SHARE_OUT)

    def _refuse(self, task: Task, error: BaseException) -> None:
        self._ended.append((task, False, task.unsendable(error), None))

    # From commands to processes and notices

    def handle(self, event: core.Event) -> None:
        commands = self._scheduler.handle(event, time.monotonic())
        if starts := [command.worker for command in commands if type(command) is Start]:
            # Forks are quicker side by side. A spawned worker may have surroundings of its own.
            for ids in [starts] if self._forks_itself else [[each] for each in starts]:
                self._start(ids)
        for command in commands:
            match command:
                case core.Rouse():
                    self.views[command.worker].worker.link.send(protocol.TasksWaiting())
                case core.Deliver():
                    self._deliver(command.tasks, command.detail)
                case core.Recall():
                    self.poster.recall_all()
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

    def _start(self, ids: list[WorkerId]) -> None:
        options, scheduler = self._options, self._scheduler
        kind = "PoolWorker" if options.daemon else "Process"
        identities = {
            f"worker {id_.generation - 1}": new_identity(options.context, options.daemon, kind)
            for id_ in ids
        }
        if isinstance(self.group.launcher, SpawnLauncher) and self._program.fn is None:
            self.group.launcher.follow(self._surroundings_for(ids[0]))
        for id_, worker in zip(ids, self.group.start_workers(identities), strict=True):
            view = WorkerView(worker, scheduler.assignments[id_], scheduler.posted, options)
            self.views[id_] = self._view_of[worker] = view
            with explaining_limits():
                worker.link.send(self.poster.ring.invitation(id_.generation))
            if self.meter:
                self.meter.add_worker(id_, worker.slot.samples())

    def _surroundings_for(self, id_: WorkerId) -> Surroundings:
        """Those of the moment when stock would start it: in the submit() that finds none free."""
        assignments = (view.assignment for view in self.views.values())
        free = sum(not each.held and each.stopped_at is None for each in assignments)
        posted, queue = self._scheduler.posted, self._scheduler.queue
        waiting, place = (posted, free) if free < len(posted) else (queue, free - len(posted))
        is_replacement = id_.generation > self._options.size
        noted = waiting[place].surroundings if place < len(waiting) and not is_replacement else None
        environment, paths = noted or Surroundings.now()
        return Surroundings(environment | self._options.variables, paths)

    def _send(self, worker: Worker, task: Task) -> None:
        with self.pickler.lock:
            self.group.send_definitions(worker)
        assert task.packed
        began = time.thread_time()
        worker.link.post_packed(task.kind, task.serial, task.number, task.packed)
        worker.link.flush()
        self.poster.note_copy(time.thread_time() - began)
        if not self._options.retries:  # It has begun, so it will never be sent again.
            task.packed = None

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
                    if answer.stage is protocol.Stage.RECEIVING:
                        self.pickler.discard(task)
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
                if not self._options.retries:
                    lines.append(messages.RETRIES_GO_ON)
                self._reporter.say("death", lines, shown=False, **loss.facts())
            error = WorkerDied(paragraph([*task.stocks_words, *lines]))
            error.exitcode, error.where = death.code, death.where
        self.pickler.discard(task)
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
            self.pickler.discard(task)
        lines = messages.replaced(worker.name, death, loss.doing(), again=topic == "retry")
        self._reporter.say("death", lines, **loss.facts())

    def _start_error(self, loss: _Loss) -> BaseException:
        failed = loss.worker.failed
        stocks_words = f"\n  {messages.BROKEN_POOL}" * self._program.is_executor
        if not (failed and failed.in_initializer):
            error = start_error(loss.worker, loss.death)
            error.args = (f"{error}{stocks_words}",)
            return error
        text = messages.initializer_failed(self._program.initializer, failed.failure.message)
        error = failed.failure.blend(StartError, text + stocks_words)
        error.__cause__ = RemoteTraceback(failed.failure.trace)
        return error

    def drop_waiting(self) -> bool:
        """Keep the workers from starting more. False means that one may yet start a task."""
        for worker in self._view_of:
            worker.fields.stop = 1
        return self.poster.recall_all()

    def abort(self, terminate: bool) -> None:
        """Keep the workers from starting more, and leave every unfinished task in the queue."""
        is_exact = self.drop_waiting()
        for worker, view in self._view_of.items():
            if terminate and (view.assignment.held or not worker.ready or not is_exact):
                worker.terminate()
            elif terminate:
                worker.fields.revoked = TERMINATED
        self.handle(core.Abort())
        self.views.clear()
        self._view_of.clear()
        self._definitions.holds = False
        self._definitions.held.clear()

    def take_outcomes(self) -> list[Outcome]:
        ended, self._ended = self._ended, []
        return ended
