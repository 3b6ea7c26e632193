"""A worker's progress slot: shared memory that the working thread writes and others read.

A heartbeat thread would go on beating while the work is stuck; this cannot. Behind the fields
lies a log, which takes the worker's last words.
"""

from __future__ import annotations

import ctypes
import threading
from typing import Any

from unstuck._ipc.samples import Table
from unstuck._os.native import memory
from unstuck._os.views import view_of

VERSION = 1  # The layout is versioned because `unstuck why` may read a job of another release.
JOBS = ("DataLoader", "map", "Pool", "ProcessPoolExecutor")
PHASES = ("starting", "idle", "working", "collating", "sending")
STARTING, IDLE, WORKING, COLLATING, SENDING = range(5)


class Fields(ctypes.Structure):
    """Made directly, it is a slot that no other process needs to see."""

    version: int
    job: int  # an index into JOBS
    owner: int  # the pid of the user's process
    pid: int
    ended: int  # 1 once the keeper has written `exit_code`
    exit_code: int
    phase: int  # an index into PHASES
    task: int  # the count of requests that the worker has taken up
    ticks: int  # the count of items that it has begun
    task_ticks: int  # `ticks` when the request was taken up
    first_item: int  # the number of the request's first item, or -1
    read_ns: int
    collate_ns: int
    send_ns: int
    pause_ns: int  # spent waiting for a block to come back
    # The parent writes these, on another cache line.
    stop: int
    revoked: int
    job_done: int
    job_total: int

    def ticks_view(self) -> memoryview:
        """`ticks` as element 0, which is quicker to write in a loop over tiny items."""
        return memoryview(self).cast("B").cast("q")[_TICKS:]

    def note_exit(self, code: int) -> None:
        self.exit_code = code
        self.ended = 1  # This comes last, since a reader takes the code as soon as it is set.

    def offset_in_task(self) -> int:
        """Which item of its request the worker has begun last; -1 before the first."""
        return self.ticks - self.task_ticks - 1


_layout: list[tuple[str, Any]] = [(name, ctypes.c_int64) for name in Fields.__annotations__]
Fields._fields_ = [*_layout[:-4], ("_gap", ctypes.c_int64 * 17), *_layout[-4:]]

_TICKS = list(Fields.__annotations__).index("ticks")
_SIZE = 1 << 16
_HANDLED_SIGNAL = 510  # a signal for which the worker has a handler of the user's, or 0
_STACK_REQUEST = 511  # 0, or one of these two if the worker has a thread that gives its stack
MAY_ASK, ASKED = 1, 2
_LINE = 512  # where a traced worker notes the line that it is on
LOG = 2048
_SAMPLES = _SIZE - ctypes.sizeof(Table)
_MAIL = _SAMPLES - (1 << 13)


class Slot:
    def __init__(self, handle: int, publish: bool = False) -> None:
        mapping = memory.map_slot_file(handle, _SIZE, publish)
        self._bytes = view_of(mapping.address, _SIZE, mapping)
        self.fields = Fields.from_buffer(self._bytes)

    @classmethod
    def create(cls) -> tuple[Slot, int]:
        """A new slot and its handle, which the caller closes."""
        handle = memory.create_slot_file(_SIZE, LOG)
        try:
            slot = cls(handle)
        except BaseException:
            memory.close(handle)
            raise
        slot.fields.version = VERSION
        return slot, handle

    def reset(self) -> None:
        """Clear the fields, for a worker that goes on to serve another job."""
        self._bytes[: ctypes.sizeof(Fields)] = bytes(Fields(VERSION, pid=self.fields.pid))
        self._bytes[_SAMPLES : _SAMPLES + 8] = bytes(8)

    def samples(self) -> Table:
        return Table.from_buffer(self._bytes, _SAMPLES)

    def handled_signal(self) -> int:
        return self._bytes[_HANDLED_SIGNAL]

    def note_handled_signal(self, number: int) -> None:
        self._bytes[_HANDLED_SIGNAL] = number

    def stack_request(self) -> int:
        return self._bytes[_STACK_REQUEST]

    def set_stack_request(self, state: int) -> None:
        self._bytes[_STACK_REQUEST] = state

    def log(self) -> str:
        return _text(self._bytes[LOG:])

    def note_line(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")[: LOG - _LINE - 1] + b"\0"
        self._bytes[_LINE : _LINE + len(data)] = data

    def spare_area(self) -> memoryview:
        """The room for note_line(), which a worker that is never traced may use as it likes."""
        return self._bytes[_LINE:LOG]

    def mail_area(self) -> memoryview:
        """The log's far end, for the messages of a worker to which we have no pipe."""
        return self._bytes[_MAIL:_SAMPLES]

    def noted_line(self) -> str:
        return _text(self._bytes[_LINE:LOG])


def _text(area: memoryview) -> str:
    return bytes(area).partition(b"\0")[0].decode(errors="replace")


class Fence:
    """Orders a write before a later read, which the processor would otherwise be free to swap.

    Releasing and taking a lock are the only barriers that Python offers. One thread at a time.
    """

    def __init__(self) -> None:
        lock = threading.Lock()
        lock.acquire()
        self._release, self._acquire = lock.release, lock.acquire

    def __call__(self) -> None:
        self._release()
        self._acquire()
