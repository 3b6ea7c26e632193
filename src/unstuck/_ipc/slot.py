"""A worker's progress slot: shared memory that the working thread writes and others read.

A heartbeat thread would go on beating while the work is stuck; this cannot. Behind the fields
lies a log, which takes the worker's start-up errors and its last words.
"""

from __future__ import annotations

import threading

from unstuck._os.native import memory
from unstuck._os.views import view_of

VERSION = 1
FIELDS = 64
(
    FORMAT,
    JOB,  # an index into JOBS
    OWNER,  # the pid of the user's process
    PID,
    ENDED,  # 1 once the keeper has written EXIT_CODE
    EXIT_CODE,
    PHASE,  # an index into PHASES
    TASK,  # counts the requests that the worker has taken up
    TICKS,  # counts the items that it has begun
    TASK_TICKS,  # TICKS when the request was taken up
    FIRST_ITEM,  # the number of the request's first item, or -1
    READ_NS,
    COLLATE_NS,
    SEND_NS,
) = range(14)
# The parent writes these, on another cache line.
STOP, REVOKED, JOB_DONE, JOB_TOTAL = range(32, 36)

JOBS = ("DataLoader", "map", "Pool", "ProcessPoolExecutor")
PHASES = ("starting", "idle", "working", "collating", "sending")
STARTING, IDLE, WORKING, COLLATING, SENDING = range(5)

_SIZE = 1 << 16
_LINE = FIELDS * 8  # where a traced worker notes the line that it is on
LOG = 2048


class Slot:
    def __init__(self, handle: int, publish: bool = False) -> None:
        mapping = memory.map_slot_file(handle, _SIZE, publish)
        self._bytes = view_of(mapping.address, _SIZE, mapping)
        self.fields = self._bytes[:_LINE].cast("q")

    @classmethod
    def create(cls) -> tuple[Slot, int]:
        """A new slot and its handle, which the caller closes."""
        handle = memory.create_slot_file(_SIZE, LOG)
        try:
            slot = cls(handle)
        except BaseException:
            memory.close(handle)
            raise
        slot.fields[FORMAT] = VERSION
        return slot, handle

    def log(self) -> str:
        return _text(self._bytes[LOG:])

    def clear_log(self) -> None:
        self._bytes[_LINE:] = bytes(_SIZE - _LINE)

    def note_line(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")[: LOG - _LINE - 1] + b"\0"
        self._bytes[_LINE : _LINE + len(data)] = data

    def noted_line(self) -> str:
        return _text(self._bytes[_LINE:LOG])


def _text(area: memoryview) -> str:
    return bytes(area).partition(b"\0")[0].decode(errors="replace")


def blank_fields() -> memoryview:
    """A progress slot that no other process needs to see."""
    return memoryview(bytearray(FIELDS * 8)).cast("q")


def offset_in_task(fields: memoryview) -> int:
    """Which item of its request the worker has begun last; -1 before the first."""
    return fields[TICKS] - fields[TASK_TICKS] - 1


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
