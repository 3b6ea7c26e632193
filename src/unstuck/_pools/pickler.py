"""Pickles a pool's tasks, and counts how many bytes of them wait for a worker."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable
from multiprocessing import resource_sharer
from typing import Any

from unstuck._ipc.copies import snapshot
from unstuck._ipc.definitions import Definitions
from unstuck._ipc.packer import Packer
from unstuck._ipc.parcel import Packed
from unstuck._ipc.protocol import Call
from unstuck._ipc.spans import Span
from unstuck._pools.task import Task

# This many bytes of pickled tasks may wait. Stock's pipe takes 64 KB, and we must never draw less
# far on an input, though our pickles spend more on naming the main script's functions and classes.
_ROOM = 128 << 10
_TASK_WEIGHT, _HANDLE_WEIGHT = 24, 200  # bytes. The second keeps descriptors as few as stock's.
_LARGE_TASK = 2 << 20  # bytes
_NO_FUNCTION = object(), b""
_Sharer: Any = resource_sharer
_HANDLE_TYPES = {getattr(resource_sharer, name, None) for name in ("DupFd", "DupSocket")}


class _TaskPacker(Packer):
    """Notes the descriptors that multiprocessing keeps open until the pickle is loaded."""

    handles: tuple[Any, ...] = ()

    def reduce_other(self, thing: Any) -> Any:
        if type(thing) in _HANDLE_TYPES:
            self.handles += (thing,)
        return super().reduce_other(thing)


def _close(handles: Iterable[Any]) -> None:
    for handle in handles:
        address, key = handle._id
        sharer = _Sharer._resource_sharer
        if address == sharer._address and (kept := sharer._cache.pop(key, None)):
            kept[1]()


class TaskPickler:
    def __init__(self, definitions: Definitions) -> None:
        self._definitions, definitions.holds = definitions, True
        self._packer = _TaskPacker(definitions, copy_tensors=False, join=False)
        self.lock = threading.RLock()  # for the packer and the definitions
        self.room = threading.Event()
        self._entered = self._left = 0  # With two counts, each has one writer at a time.
        self._named: tuple[Any, bytes] = _NO_FUNCTION

    def has_room(self) -> bool:
        return self._entered - self._left < _ROOM

    def pickle(self, task: Task, copy: bool) -> Packed:
        """Any thread may call. Without `copy`, the pickle still refers to the memory of arrays."""
        request, packer = task.request, self._packer
        with self.lock:
            if task.kind is Call:
                # Most tasks call the same function as the last, so it is pickled only once.
                named = self._named
                if named[0] is not request[0]:
                    self._named = named = request[0], packer.by_name(request[0]) or b""
                task.function_name = named[1]
                if named[1]:
                    request = request[1:]
            try:
                packed = packer.pack(request)
                if self._definitions.wanted:
                    self._definitions.settle()
            except BaseException:
                _close(packer.handles)
                raise
            finally:
                task.handles, packer.handles = packer.handles, ()
            if copy and packed.spans:
                packed.spans = [Span(snapshot(span.view)) for span in packed.spans]
            size = packed.size() if packed.spans else len(packed.stream)
            # A spare block for each worker would hold more of a lazy input than stock holds.
            if size > _LARGE_TASK and task.item >= 0:
                packed.reuses_blocks = False
            task.weight = size + _TASK_WEIGHT + _HANDLE_WEIGHT * len(task.handles)
            self._entered += task.weight
        task.packed = packed
        return packed

    # One thread at a time may call the rest.

    def leave(self, tasks: Iterable[Task], count: int) -> None:
        """Free the room of the first `count` tasks, which wait no longer."""
        for task in itertools.islice(tasks, count):
            self._left += task.weight
            task.weight = 0

    def discard(self, task: Task) -> None:
        """Free a pickle that no worker will load."""
        self.leave([task], 1)
        _close(task.handles)
        task.packed, task.handles = None, ()

    def end_round(self) -> None:
        """Call after each round of posting."""
        self._named = _NO_FUNCTION  # Its name may later stand for another function.
        if not self.room.is_set() and self.has_room():
            self.room.set()
