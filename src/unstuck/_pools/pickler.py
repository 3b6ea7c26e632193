"""Pickles a pool's tasks no later than stock does, which is while its pipe has room for them."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import Any

from unstuck._ipc.copies import snapshot
from unstuck._ipc.definitions import Definitions
from unstuck._ipc.packer import Packer
from unstuck._ipc.parcel import Packed, Span
from unstuck._ipc.protocol import Call
from unstuck._pools.task import Task
from unstuck._worker.tasks import LARGE_TASK

_ROOM = 512 << 10  # This many bytes of pickled tasks may wait. Stock's pipe takes 64 KB.
_NO_FUNCTION = object(), b""


class TaskPickler:
    def __init__(self, definitions: Definitions, tasks_ahead: int) -> None:
        """Between `tasks_ahead` and twice as many small tasks fit the room."""
        self._definitions = definitions
        self._packer = Packer(definitions, copy_tensors=False, join=False)
        self._overhead = _ROOM // (2 * tasks_ahead)
        self.lock = threading.RLock()  # for the packer and the definitions
        self.unpickled: deque[Task] = deque()  # Any thread may append here.
        self.room = threading.Event()
        self._entered = self._left = 0  # With two counts, each has one writer at a time.
        self.not_before = 0.0  # when pickle_ahead() may go on
        self._named: tuple[Any, bytes] = _NO_FUNCTION

    def has_room(self) -> bool:
        return self._entered - self._left < _ROOM

    def pickle(self, task: Task, waits: bool, copy: bool = True) -> Packed:
        """Any thread may call. Without `copy`, the pickle still refers to the memory of arrays."""
        request = task.request
        with self.lock:
            if task.kind is Call:
                # Most tasks call the same function as the last, so it is named only once.
                named = self._named
                if named[0] is not request[0]:
                    self._named = named = request[0], self._packer.by_name(request[0]) or b""
                task.function_name = named[1]
                if named[1]:
                    request = request[1:]
            packed = self._packer.pack(request)
            if self._definitions.wanted:
                self._definitions.settle()
            if copy and packed.spans:
                packed.spans = [Span(snapshot(span.view)) for span in packed.spans]
            size = packed.size() if packed.spans else len(packed.stream)
            # A spare block for each worker would hold more of a lazy input than stock holds.
            if size > LARGE_TASK and task.item >= 0:
                packed.reuses_blocks = False
            if waits:
                task.weight = self._overhead + size
                self._entered += task.weight
        task.packed = packed
        return packed

    # The rest runs in the pool's thread.

    def leave(self, task: Task) -> None:
        """Free the room of a task that waits no longer."""
        self._left += task.weight
        task.weight = 0

    def note_copy(self, seconds: float) -> None:
        """Stock copies a task three times before it pickles the next, where we have done so once.

        A worker that is done within that time gets its next task without a copy in between.
        """
        self.not_before = time.monotonic() + 2 * seconds

    def pickle_ahead(self) -> None:
        """Call after each round of sending."""
        is_early = time.monotonic() < self.not_before
        while self.unpickled:
            task = self.unpickled[0]
            if not (task.serial or task.refusal is not None or task.is_cancelled()):
                if not self.has_room() or is_early:
                    break
                try:
                    self.pickle(task, waits=True)
                except BaseException as error:  # The task fails when its turn comes.
                    task.refusal = error
            self.unpickled.popleft()
        self._named = _NO_FUNCTION  # Its name may later stand for another function.
        if not self.room.is_set() and self._entered - self._left < _ROOM // 2:
            self.room.set()
