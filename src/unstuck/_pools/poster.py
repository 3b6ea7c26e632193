"""Moves a pool's tasks from its queue into the ring, and back again."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from unstuck._core import pool_scheduler as core
from unstuck._ipc.definitions import Definitions
from unstuck._ipc.protocol import Call
from unstuck._ipc.task_ring import RingWriter
from unstuck._pools.options import PoolOptions
from unstuck._pools.pickler import TaskPickler
from unstuck._pools.task import Task


class Poster:
    """One thread at a time may use it, but any may call is_running()."""

    def __init__(
        self, scheduler: core.PoolScheduler, definitions: Definitions, options: PoolOptions
    ) -> None:
        self._scheduler, self._definitions, self._options = scheduler, definitions, options
        self._queue: deque[Task] = scheduler.queue
        self._posted: deque[Task] = scheduler.posted
        self.pickler, self.ring = TaskPickler(definitions), RingWriter()
        self._committed = 0  # No task up to this serial can be cancelled.
        self._not_before = 0.0  # when a task may be pickled for which no worker is free

    def post(self, refuse: Callable[[Task, BaseException], None]) -> None:
        """Post as many tasks as there is room for. `refuse` gets those that will not pickle."""
        queue, posted, ring, pickler = self._queue, self._posted, self.ring, self.pickler
        free, before = len(self._scheduler.free_workers()), len(posted)
        is_early = time.monotonic() < self._not_before
        while queue and ring.has_room():
            task = queue[0]
            if task.is_cancelled():
                pickler.discard(queue.popleft())
                continue
            if (packed := task.packed) is None:
                must_wait = len(posted) >= free
                if must_wait and (is_early or not self._may_pickle_ahead()):
                    break
                try:
                    is_kept = task.kind is Call and (must_wait or self._options.retries > 0)
                    packed = pickler.pickle(task, copy=is_kept)
                except BaseException as error:
                    refuse(queue.popleft(), error)
                    continue
            is_small = not packed.spans and len(packed.stream) <= ring.largest_pickle
            task.serial = ring.add(
                task.number if task.item < 0 else task.item,
                self._definitions.count,
                task.kind is Call,
                task.function_name,
                packed.stream if is_small else b"",
            )
            posted.append(queue.popleft())
            if not is_small:
                task.size = packed.size()
                break  # Its worker should not wait while more is pickled.
        ring.publish()
        pickler.end_round()
        if len(posted) > before:
            self.commit()

    def _may_pickle_ahead(self) -> bool:
        """Stock's executor pickles few tasks ahead, which counts where each holds descriptors."""
        posted = self._posted
        if posted and posted[-1].handles and self._options.finish_at_exit:
            return len(posted) <= self._scheduler.lifecycle.size and self.pickler.has_room()
        return self.pickler.has_room()

    def seconds_until_due(self, now: float) -> float | None:
        """When post() could do more, even if no worker takes a task."""
        if not self._queue or not self.ring.has_room():
            return None
        if self._queue[0].packed or len(self._posted) < len(self._scheduler.free_workers()):
            return 0
        return max(0, self._not_before - now) if self._may_pickle_ahead() else None

    def note_copy(self, seconds: float) -> None:
        """Stock copies a task three times before it pickles the next, where we have done so once.

        A worker that is done within that time gets its next task without a copy in between.
        """
        self._not_before = time.monotonic() + 2 * seconds

    def note_taken(self) -> None:
        if takers := self.ring.takers():
            self.pickler.leave(self._posted, len(takers))
            self._scheduler.handle(core.Taken(takers), time.monotonic())

    def commit(self) -> None:
        """As in stock's executor, one more waiting task than there are workers counts as running.

        Stock's count moves on when a task is submitted or answered, so call it then.
        """
        if posted := self._posted:
            self._committed = posted[min(len(posted) - 1, self._scheduler.lifecycle.size)].serial

    def is_running(self, task: Task) -> bool:
        serial = task.serial
        return serial > 0 and (serial <= self._committed or self.ring.has_left(serial))

    def recall(self, task: Task) -> bool:
        """Keep the workers from a posted task, unless it is too late.

        It changes only the ring, so that an exception from a signal's handler can do no harm.
        """
        with self.ring.frozen() as is_frozen:
            if is_in_time := is_frozen and not self.ring.has_left(task.serial):
                self.ring.recall([task.serial])
        return is_in_time

    def recall_all(self) -> bool:
        """Put the posted tasks back in the queue. False means that a worker keeps the lock."""
        with self.ring.frozen() as is_frozen:
            if is_frozen:
                self.note_taken()
                self.ring.recall(task.serial for task in self._posted)
        self.note_taken()
        return is_frozen
