"""Lets multiprocessing's locks, queues and shared arrays be pickled for a process of ours."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from multiprocessing import context, reduction
from typing import Any

from unstuck._os.native import memory, pipes

_received: list[int] = []


class _SentDescriptor:
    """Refers to a descriptor by its index among those that were sent with the pickle."""

    def __init__(self, index: int) -> None:
        self._index = index

    def detach(self) -> int:
        return memory.duplicate(_received[self._index])


class _PopenStandIn:
    """Stands in for the Popen that multiprocessing consults while it pickles for a new process."""

    DupFd = _SentDescriptor

    def __init__(self, handles: list[int], pipe: pipes.Pipe | None) -> None:
        self._handles, self._pipe = handles, pipe

    def duplicate_for_child(self, handle: int) -> int:
        if sys.platform == "win32":
            if self._pipe is None:
                raise TypeError("a Windows handle of this kind cannot be sent to a worker")
            return self._pipe.export([handle])[0]
        else:  # noqa: RET505 (mypy follows platforms only through else)
            self._handles.append(handle)
            return len(self._handles) - 1


@contextlib.contextmanager
def sending(handles: list[int], pipe: pipes.Pipe | None) -> Iterator[None]:
    """Wrap pickling in this. It adds to `handles` those that must be sent through `pipe`."""
    before: Any = context.get_spawning_popen()
    stand_in: Any = _PopenStandIn(handles, pipe)
    context.set_spawning_popen(stand_in)
    try:
        yield
    finally:
        context.set_spawning_popen(before)


@contextlib.contextmanager
def receiving(handles: list[int]) -> Iterator[None]:
    """Wrap unpickling in this. It closes `handles` afterwards."""
    global _received
    before, _received = _received, handles
    try:
        yield
    finally:
        _received = before
        while handles:
            memory.close(handles.pop())


def portable(handle: int) -> Any:
    """Pickles to an object whose detach() gives a copy of `handle`, once, in another process."""
    if sys.platform == "win32":
        return reduction.DupHandle(handle, 0x2 | 0x4)  # FILE_MAP_WRITE | FILE_MAP_READ
    else:  # noqa: RET505
        return reduction.DupFd(handle)
