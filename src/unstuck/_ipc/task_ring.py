"""A pool's one queue of tasks: a ring in shared memory, from which each worker takes the oldest.

The parent adds tasks without a lock or a system call. A worker holds the lock only while it copies
one out, and has taken it at the moment that it moves the head. So wherever a worker dies, each task
is either still in the ring or marked with its taker.

Positions count bytes and only grow. A task's serial is its position plus one.
"""

from __future__ import annotations

import contextlib
import struct
import time
from collections.abc import Iterable, Iterator

from unstuck._core.pool_scheduler import RECALLED
from unstuck._ipc.parcel import INLINE_LIMIT
from unstuck._ipc.protocol import UseRing
from unstuck._ipc.slot import Fence
from unstuck._os import process_lock
from unstuck._os.native import memory
from unstuck._os.views import view_of

_HEAD, _TAIL = 0, 16  # in words, on separate cache lines
_START = 256  # bytes
_RING, _SMALL_RING = 256 << 10, 48 << 10  # The second passes any `ulimit -f` that a slot passes.
_LONGEST_WAIT = 1.0  # seconds. A worker may have been stopped while it held the lock.

# The taker, the entry's size, the task's number, the definitions that it needs, the length of its
# function's name, and whether it is a Call. The name follows, and then the pickle if that is small.
_ENTRY = struct.Struct("<iiqqi?")
_ENTRY_SIZE = _ENTRY.size
_TAKER, _TAKER_AND_SIZE = struct.Struct("<i"), struct.Struct("<ii")

# The serial, the number, the definitions, whether it is a Call, the name and the pickle.
Entry = tuple[int, int, int, bool, bytes, bytes]


def _memory_for(length: int) -> int:
    """An entry takes up to a quarter of the ring, and is never split: it runs on past the end."""
    return _START + length + length // 4


def _map(handle: int, length: int) -> memoryview:
    mapping = memory.Mapping(handle, size := _memory_for(length))
    return view_of(mapping.address, size, mapping)


class RingWriter:
    """The parent's side. One thread at a time may use it, but any may call has_left()."""

    def __init__(self) -> None:
        with contextlib.ExitStack() as on_failure:
            try:
                self._length, self._memory = _RING, memory.create(_memory_for(_RING))
            except OSError:
                self._length, self._memory = _SMALL_RING, memory.create(_memory_for(_SMALL_RING))
            on_failure.callback(memory.close, self._memory)
            self._lock = process_lock.create()
            on_failure.callback(memory.close, self._lock)
            self._bytes = _map(self._memory, self._length)
            self._closing = on_failure.pop_all()
        self._words = self._bytes.cast("q")
        self._fence = Fence()
        self._is_closed = False
        self.largest_pickle = min(INLINE_LIMIT, self._length // 8)
        self._tail = self._seen = 0  # All before `_seen` has been reported by takers().

    def invitation(self, taker: int) -> UseRing:
        return UseRing(taker, self._length, handles=[self._memory, self._lock])

    def has_room(self) -> bool:
        return self._tail - self._seen <= self._length * 3 // 4

    def add(self, number: int, definitions: int, is_call: bool, name: bytes, body: bytes) -> int:
        """Add a task, which workers see after publish(), and return its serial."""
        position, size = self._tail, _ENTRY_SIZE + len(name) + len(body)
        at = _START + position % self._length
        header = _ENTRY.pack(0, size, number, definitions, len(name), is_call)
        self._bytes[at : at + size] = header + name + body
        self._tail = position + size
        return position + 1

    def publish(self) -> None:
        self._fence()
        self._words[_TAIL] = self._tail

    def has_left(self, serial: int) -> bool:
        return serial <= self._words[_HEAD]

    def takers(self) -> list[int]:
        """The taker, or RECALLED, of each task that has left the ring since the last call."""
        head, position, found = self._words[_HEAD], self._seen, []
        if position < head:
            self._fence()
            data, unpack = self._bytes, _TAKER_AND_SIZE.unpack_from
            while position < head:
                taker, size = unpack(data, _START + position % self._length)
                position += size
                found.append(taker)
            self._seen = position
        return found

    @contextlib.contextmanager
    def frozen(self) -> Iterator[bool]:
        """Gives whether the lock could be had. If so, no worker takes a task inside the block."""
        if self._is_closed:
            yield False
            return
        deadline = time.monotonic() + _LONGEST_WAIT
        try:
            while not (is_held := process_lock.try_acquire(self._lock)):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.0001)
            yield is_held
        finally:
            # An exception from a signal handler may hide whether the lock was acquired.
            with contextlib.suppress(OSError):
                process_lock.release(self._lock)

    def recall(self, serials: Iterable[int]) -> None:
        """Have the workers pass over tasks that none has taken. Call inside frozen()."""
        for serial in serials:
            _TAKER.pack_into(self._bytes, _START + (serial - 1) % self._length, RECALLED)
        # Those at the front leave at once, so that they need no worker.
        while (head := self._words[_HEAD]) < self._words[_TAIL]:
            taker, size = _TAKER_AND_SIZE.unpack_from(self._bytes, _START + head % self._length)
            if taker != RECALLED:
                break
            self._words[_HEAD] = head + size

    def close(self) -> None:
        self._is_closed = True
        self._bytes = memoryview(bytes(self._bytes[:_START]))
        self._words = self._bytes.cast("q")
        self._closing.close()


class RingReader:
    """A worker's side."""

    def __init__(self, invitation: UseRing) -> None:
        self._taker, (handle, self._lock) = invitation.taker, invitation.handles
        self._length = invitation.length
        self._bytes = _map(handle, self._length)
        memory.close(handle)
        self._words = self._bytes.cast("q")
        self._fence = Fence()

    def take(self) -> Entry | None:
        """Take the oldest task, if there is one."""
        data, words = self._bytes, self._words
        # Acquiring the lock is the barrier between reading the tail and reading the entries.
        if words[_HEAD] >= (tail := words[_TAIL]):
            return None
        process_lock.acquire(self._lock)
        try:
            while (head := words[_HEAD]) < tail:
                at = _START + head % self._length
                taker, size, number, definitions, length, is_call = _ENTRY.unpack_from(data, at)
                if taker == RECALLED:
                    words[_HEAD] = head + size
                    continue
                rest = bytes(data[at + _ENTRY_SIZE : at + size])
                _TAKER.pack_into(data, at, self._taker)
                self._fence()
                words[_HEAD] = head + size
                return head + 1, number, definitions, is_call, rest[:length], rest[length:]
            return None
        finally:
            process_lock.release(self._lock)
