"""Carries a pool's tasks to its workers, and their outcomes back."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable
from typing import Any

from unstuck._core import pool_scheduler
from unstuck._ipc import parcel, slot
from unstuck._ipc.protocol import (
    Call,
    Declined,
    Message,
    Outgrown,
    Ready,
    TaskDone,
    TaskFailed,
    UseFunction,
)
from unstuck._pools import messages
from unstuck._pools.assignment import Assignment
from unstuck._pools.pickler import TaskPickler
from unstuck._pools.task import Task
from unstuck._supervisor.group import WorkerGroup

_MOST_SENT_AHEAD = 2 << 20  # bytes for each worker; more would only wait, and take memory


class TaskSender:
    def __init__(
        self,
        group: WorkerGroup,
        shares: pool_scheduler.Dispatch[Task],
        pickler: TaskPickler,
        retries: int,
    ) -> None:
        self._group, self._dispatch, self._fence = group, shares, slot.Fence()
        self._pickler, self._retries = pickler, retries
        self.ended: list[tuple[Callable[..., None], Any, Any]] = []  # for tell_front_ends()

    def send(self, assignment: Any, count: int, now: float) -> None:
        link, queue, pickler = assignment.worker.link, self._dispatch.queue, self._pickler
        definitions, name = self._group.launcher.definitions, None
        for _ in range(count):
            try:
                task = queue.popleft()
            except IndexError:
                break
            if task.weight:
                pickler.leave(task)
            if task.is_cancelled():
                task.packed = None
                continue
            packed = task.packed
            if packed is None and task.refusal is None:
                may_be_resent = task.kind is Call and bool(assignment.held or self._retries)
                try:
                    packed = pickler.pickle(task, False, may_be_resent)
                except BaseException as error:
                    task.refusal = error
            if packed is None:
                assert task.refusal is not None
                if not task.is_cancelled():
                    self.ended.append((task.fail, task.unsendable(task.refusal), None))
                continue
            if definitions.count != assignment.worker.definitions:
                with pickler.lock:
                    self._group.define(assignment.worker)
            if task.function_name != name:
                name = task.function_name
                link.post(UseFunction(name))
            self._dispatch.give(assignment, task, now)
            task.assignment = assignment
            number = task.number if task.item < 0 else task.item
            link.post_frequent(task.kind(task.serial, number, packed))
            if packed.spans or len(packed.stream) > parcel.INLINE_LIMIT:
                task.size = packed.size()
                assignment.full = task.size * len(assignment.held) > _MOST_SENT_AHEAD
                break  # the other workers should not wait while more are copied for this one
        link.flush()

    def let_go(self, assignment: Assignment) -> None:
        """Of the pickle of a large task that has begun, unless it may have to be sent again."""
        if (
            assignment.held
            and assignment.held[0].size
            and not self._retries
            and (task := assignment.running())
        ):
            task.packed = None

    def take_back(self, assignment: Any) -> None:
        fields = assignment.worker.fields
        if assignment.held and assignment.held[-1].serial > fields.task:
            fields.revoked = assignment.sent
            self._fence()
            for task in self._dispatch.take_back(assignment, fields.task):
                task.assignment = None

    def hear(self, assignment: Assignment, received: list[Message], now: float) -> int:
        """Returns how many tasks they answer."""
        held, ended = assignment.held, self.ended
        count = nanoseconds = 0
        for message in received:
            if isinstance(message, (TaskDone, TaskFailed)):
                task, took = held.popleft(), message.nanoseconds
                task.packed = None
                count, nanoseconds = count + 1, nanoseconds + took
                try:
                    if isinstance(message, TaskFailed):
                        error = task.error_for(message.stage, message.failure)
                        ended.append((task.fail, error, None))
                    elif type(body := message.result) is bytes:
                        task.result_size = len(body)
                        ended.append((task.succeed, pickle.loads(body), took / 1e9))
                    else:
                        task.result_size = body.size
                        ended.append((task.succeed, body.load(), took / 1e9))
                except BaseException as raised:
                    ended.append((task.fail, task.unreadable(raised), None))
            elif isinstance(message, Ready):
                assignment.open = not assignment.leaving
            elif isinstance(message, Outgrown):
                lines = messages.recycled(assignment.worker.name, message.memory)
                self._group.reporter.say("recycle", lines, shown=False, memory=message.memory)
                assignment.quota = -math.inf
            elif isinstance(message, Declined) and held and held[0].serial == message.serial:
                held[0].assignment = None
                assignment.quota += 1
                self._dispatch.queue.appendleft(held.popleft())
        if count:
            self._dispatch.measured(assignment, count, nanoseconds / 1e9, now)
        return count

    def tell_front_ends(self) -> None:
        """With no lock held, since they run the user's callbacks."""
        ended, self.ended = self.ended, []
        ended.reverse()
        while ended:  # each result is let go of as soon as it has been handed over
            tell, outcome, detail = ended.pop()
            tell(outcome, detail)
