"""Reused blocks of shared memory, for what is too large to copy through a pipe.

The sender owns its blocks and lends them. A block comes back when the receiver's last view of it
dies, and until then the sender makes new ones rather than wait. Each block is a mapping of its
own, so a batch that is kept holds its own bytes, and no descriptor.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Sequence

from unstuck._os.native import memory
from unstuck._os.views import copy_into, view_of

_LARGEST_REUSED = 512 << 20
_MOST_FREE = 64
_STALE_AFTER = 256  # blocks taken since this one was last wanted
_MOST_LOCAL = 32
# Linux allows a process 65,530 mappings. Past this many, received data is copied out instead.
MOST_LEASES = 16_000

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    # Twice, so that a lease which another thread takes during the fork is caught too.
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


def capacity_for(size: int) -> int:
    """Rounded up by at most an eighth, so that blocks of nearly the same size serve each other."""
    step = max(1 << 16, 1 << max(0, size.bit_length() - 4))
    return max(1, -(-size // step)) * step


class Block:
    __slots__ = ("_is_mapped_in", "_is_new", "handle", "last_wanted", "mapping", "number")

    def __init__(self, number: int, size: int) -> None:
        self.number, self.last_wanted = number, 0
        handle = memory.create(capacity_for(size))
        try:
            self.mapping = memory.Mapping(handle, capacity_for(size))
        except BaseException:
            memory.close(handle)
            raise
        self.handle: int | None = handle  # until the receiver has been given it
        self._is_new, self._is_mapped_in = True, self.mapping.take_huge_pages(size)

    def map_in(self, size: int) -> None:
        if not self._is_mapped_in:
            self.mapping.prefault(size, writing=self._is_new)
        self._is_new, self._is_mapped_in = False, True

    def fill(self, pieces: Sequence[bytes | memoryview], size: int) -> None:
        is_blank = self._is_new and not self._is_mapped_in
        if is_blank and self.handle is not None and memory.write_new(self.handle, pieces, size):
            self._is_new = False
        else:
            self.map_in(size)
            copy_into(self.mapping.address, pieces)

    def close_handle(self) -> None:
        if self.handle is not None:
            memory.close(self.handle)
            self.handle = None


class _LocalUse:
    def __init__(self, block: Block) -> None:
        self.block = block


class Outbox:
    """The sender's side."""

    def __init__(self) -> None:
        self._free: list[Block] = []
        self._lent: dict[int, Block] = {}
        self._made = self._taken = 0
        self.local: dict[Block, weakref.ref[_LocalUse]] = {}
        self.forgotten: list[int] = []  # for the receiver to unmap

    def __bool__(self) -> bool:
        return bool(self._free or self._lent)

    def take(self, size: int) -> Block:
        self._taken += 1
        free = self._free
        if free and self._taken - free[0].last_wanted > _STALE_AFTER:
            self._forget(free.pop(0))
        for place in range(len(free) - 1, -1, -1):  # the one used last is still in the cache
            if size <= free[place].mapping.size <= 2 * size + (1 << 16):
                return free.pop(place)
        self._made += 1
        return Block(self._made, size)

    def scratch(self, size: int) -> memoryview | None:
        """Memory to build a result in, which is then sent without a copy. None if there is none."""
        for block in [block for block, use in self.local.items() if use() is None]:
            del self.local[block]
            self._keep(block)
        if len(self.local) >= _MOST_LOCAL:
            return None
        try:
            block = self.take(size)
        except OSError:
            return None
        block.map_in(size)
        use = _LocalUse(block)
        self.local[block] = weakref.ref(use)
        return view_of(block.mapping.address, block.mapping.size, use)[:size]

    def lend(self, block: Block) -> None:
        block.close_handle()
        self.local.pop(block, None)
        self._lent[block.number] = block

    def discard(self, block: Block) -> None:
        self.local.pop(block, None)
        self._forget(block)

    def returned(self, number: int) -> None:
        """A negative number is a block that must not be written again."""
        block = self._lent.pop(abs(number), None)
        if block and number > 0:
            self._keep(block)

    def _keep(self, block: Block) -> None:
        block.last_wanted = self._taken
        self._free.append(block)
        if len(self._free) > _MOST_FREE:
            self._forget(self._free.pop(0))

    def _forget(self, block: Block) -> None:
        block.close_handle()
        self.forgotten.append(block.number)

    def clear(self) -> None:
        for block in (*self._free, *self.local):
            block.close_handle()
        self._free, self._lent, self.local, self.forgotten = [], {}, {}, []


class Lease:
    """Lives as long as any view of a received block."""

    __slots__ = ("_forks", "_mapping", "_number", "_table", "_told")
    count = 0

    def __init__(self, inbox: Inbox, number: int, mapping: memory.Mapping) -> None:
        self._table, self._told = inbox.mappings, inbox.released
        self._number, self._mapping, self._forks = number, mapping, _forks
        type(self).count += 1

    def __del__(self) -> None:
        type(self).count -= 1
        # A child forked meanwhile has the same views, and would see them change. The kernel
        # frees such a block once every process has unmapped it.
        if self._forks != _forks or self._mapping.size > (_LARGEST_REUSED or 0):
            self._table.pop(self._number, None)
            self._told.append(-self._number)
        else:
            self._told.append(self._number)


class Inbox:
    """The receiver's side."""

    def __init__(self) -> None:
        self.mappings: dict[int, memory.Mapping] = {}
        self.released: deque[int] = deque()  # finalizers append here, from any thread

    def add(self, number: int, size: int, used: int, handle: int) -> None:
        self.mappings[number] = mapping = memory.Mapping(handle, size)
        mapping.prefault(used, writing=False)

    def lease(self, number: int) -> memoryview:
        mapping = self.mappings[number]
        return view_of(mapping.address, mapping.size, Lease(self, number, mapping))
