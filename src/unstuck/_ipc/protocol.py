"""The messages between a parent and its keeper and workers. Each is a typed record.

Most are pickled whole. Those that travel with every task or batch are tuples of two numbers and one
piece of data, which go straight into a frame. That data is sent as a `Packed`, or as bytes, and
arrives as what `parcel.load()` takes. The loader's other records are in `_loader/protocol.py`.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unstuck._ipc.failure import Failure


class Call(NamedTuple):
    serial: int  # its place in the pool's ring
    first_item: int
    request: Any  # the function, unless the ring names it, the arguments and the keywords


class RunChunk(NamedTuple):
    serial: int
    first_item: int
    items: Any  # for map's function


class TaskDone(NamedTuple):
    serial: int
    nanoseconds: int
    result: Any


class Fetch(NamedTuple):
    lane: int
    flags: int
    order: Any


class Batch(NamedTuple):
    lane: int
    digest: int
    batch: Any


Frequent = Call | RunChunk | TaskDone | Fetch | Batch
FREQUENT: tuple[type[Any], ...] = (Call, RunChunk, TaskDone, Fetch, Batch)
make = tuple.__new__  # make(TaskDone, fields) takes half the time of TaskDone(*fields).


@dataclass
class Record:
    handles: list[int] = field(default_factory=list, kw_only=True)  # The receiver gets copies.


Message = Record | Frequent


@dataclass
class ForgetBlocks(Record):
    numbers: list[int]


class Wake(Record):
    """Wakes the peer so that it looks at the slot. Its link passes no message on."""


# The parent sends these to a keeper.


class ForkWorker(Record):
    """Its handles are the worker's end of its pipe, and its slot."""


@dataclass
class SetIdle(Record):
    """A keeper that stays idle leaves by itself."""

    is_idle: bool


# These start and end any worker.


@dataclass
class Identity(Record):
    """Starts a worker, with what stock's `current_process()` and `parent_process()` would show."""

    method: str
    name: str
    numbers: tuple[int, ...]
    config: dict[str, Any]
    parent_name: str
    parent_pid: int

    def apply(self, process: Any) -> None:
        process._name, process._identity = self.name, self.numbers
        process._parent_name, process._parent_pid = self.parent_name, self.parent_pid
        process._config = dict(self.config)
        process.authkey = self.config["authkey"]


@dataclass
class Shipment(Record):
    """A pickled program, or with a `label` a class or a global that the worker cannot import."""

    label: Any
    pickled_handles: bytes
    parts: list[tuple[int, int]]  # the offset and length of the pickle, and of each buffer
    inline: bytes  # If this is empty, the data lies in shared memory, which is the last handle.
    size: int


class Ready(Record):
    pass


@dataclass
class StartFailed(Record):
    failure: Failure
    in_initializer: bool = False


@dataclass
class Finish(Record):
    may_stay: bool = False  # whether the parent could use this interpreter again


@dataclass
class Parked(Record):
    files: dict[str, int]  # when each of the user's modules that it imported was last edited


# These belong to the work of a pool.


@dataclass
class UseRing(Record):
    """Its handles are the memory and the lock of the pool's ring of tasks."""

    taker: int  # the number with which this worker marks what it takes
    length: int


class TasksWaiting(Record):
    """Rouses a worker that may have found the ring empty."""


@dataclass
class TaskWanted(Record):
    """The worker has taken a task that is too large for the ring, or that needs definitions."""

    serial: int


class Stage(enum.Enum):
    RECEIVING = enum.auto()
    RUNNING = enum.auto()
    SENDING = enum.auto()


@dataclass
class TaskFailed(Record):
    serial: int
    nanoseconds: int
    stage: Stage
    failure: Failure


@dataclass
class Outgrown(Record):
    """The worker has passed `max_memory`, and takes no more work."""

    memory: int
