"""Reused blocks of shared memory, for what is too large to copy through a pipe.

The sender lends its blocks, and makes new ones rather than keep the receiver waiting. Each block is
a mapping of its own, so a result that is kept holds only its own bytes. A block of tensors keeps
its descriptor while there are some to spare, so that it can be sent on.

A block begins with three words. The sender counts its uses in the first. When the last view dies,
the receiver copies that count to the second. So a block comes back without a message, even from a
process that is doing something else, and either side can free one that lies unused. The third word
gets the count when the receiver begins to use what the block holds.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from unstuck._ipc.copies import Slabs, capacity_for
from unstuck._ipc.regions import Region
from unstuck._ipc.slot import Fence
from unstuck._os import devices
from unstuck._os.native import memory
from unstuck._os.views import ALL_MEMORY, copy_into, view_of

HEADER = 64
COPIED, ARRAY, TENSOR = range(3)  # what the receiver does with a block: copy from it, or view it
_TAKEN, _RETURNED, _OPENED = range(3)
_NEVER_AGAIN = -1  # In either word, this says that its side will not use the block again.
_LARGEST_REUSED = 512 << 20
_FREE_LIFE = 2.0  # seconds that an unused block is kept
_LENT_LIFE = 15.0  # seconds after which the sender leaves a block to the receiver
_MOST_CHECKED = 32  # A take() looks at only this many lent blocks, of what may be thousands.
_WORTH_A_WAIT = 1 << 20  # bytes
_MOST_LOCAL = 32  # scratch blocks in use at once
# Linux allows a process 65,530 mappings, and a lease takes two. Past this, data is copied out.
MOST_LEASES = 16_000


class _Mapped:
    """A block, as either side has it. `used` counts the bytes after the header."""

    def __init__(self, number: int, mapping: Region) -> None:
        self.number, self.mapping = number, mapping
        self.words = ALL_MEMORY[mapping.address : mapping.address + 24].cast("q")
        self.uses = self.used = 0
        self.since = time.monotonic()

    def is_returned(self) -> bool:
        return self.words[_RETURNED] == self.uses

    def give_back(self) -> None:
        self.words[_RETURNED] = self.uses

    def keep(self) -> None:
        """Another process has the same memory, so nobody may reuse the block or free its pages."""
        self.words[_RETURNED] = _NEVER_AGAIN

    def view(self) -> memoryview:
        whole = view_of(self.mapping.address, self.mapping.size, Lease(self))
        return whole[HEADER : HEADER + self.used]


# Whoever takes a block out of here, its lease, a fork or a send, decides what becomes of it.
_leased: dict[_Mapped, int] = {}  # The values are the pids that leased them.
_forking: set[int] = set()  # the threads that are in the middle of a fork
_keeping = threading.RLock()


class Lease:
    """Lives as long as any view of a block."""

    __slots__ = ("block",)
    count = 0

    def __init__(self, block: _Mapped) -> None:
        self.block = block
        type(self).count += 1
        _leased[block] = os.getpid()
        if _forking:
            _keep_leased()

    def share(self) -> Region | None:
        region = self.block.mapping.share()
        with _keeping:
            if region and _leased.pop(self.block, None):
                self.block.keep()
        return region

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # The mapping, and the globals of modules, may be gone.
            return
        type(self).count -= 1
        # In a cycle, the mapping may have been finalized first.
        if _leased.pop(self.block, None) == os.getpid() and self.block.mapping.address:
            self.block.give_back()


def _keep_leased() -> None:
    with _keeping:  # A second thread must not fork while the first is half way through a block.
        kept = [block for block in list(_leased) if _leased.pop(block, None)]
        for block in kept:
            block.keep()
        # The slow part comes last, so that a Ctrl-C in it leaves no array shared.
        for block in kept:
            block.mapping.leave_file(HEADER + block.used)


def _before_fork() -> None:
    _forking.add(threading.get_ident())
    _keep_leased()


def _after_fork_in_child() -> None:
    global _keeping
    _keeping = threading.RLock()
    _forking.clear()
    _leased.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _forking.discard(threading.get_ident()),
        after_in_child=_after_fork_in_child,
    )


class Block(_Mapped):
    """A block as its sender has it."""

    def __init__(self, number: int, size: int, for_tensors: bool) -> None:
        capacity = capacity_for(HEADER + size)
        super().__init__(number, Region(memory.create(capacity), capacity))
        self.for_tensors, self.is_known = for_tensors, False  # The latter: to the receiver.
        self._is_new, self._is_mapped_in = True, self.mapping.take_huge_pages(HEADER + size)
        self.words[_TAKEN] = self.uses = 1
        self.used, self.sent = size, 0  # `sent` is `uses` once this use's message has been posted.

    def fits(self, size: int, for_tensors: bool) -> bool:
        has_room = HEADER + size <= self.mapping.size <= 2 * size + (1 << 16)
        return has_room and for_tensors == self.for_tensors

    def contents(self) -> memoryview:
        start = self.mapping.address + HEADER
        return ALL_MEMORY[start : start + self.used]

    def map_in(self) -> None:
        if not self._is_mapped_in:
            self.mapping.prefault(HEADER + self.used, writing=self._is_new)
        self._is_new, self._is_mapped_in = False, True

    def fill(self, pieces: Sequence[bytes | memoryview]) -> None:
        handle = self.mapping.handle if self._is_new and not self._is_mapped_in else None
        if handle is not None and memory.write_new(handle, HEADER, pieces, self.used):
            self._is_new = False
        else:
            self.map_in()
            copy_into(self.mapping.address + HEADER, pieces)

    def note_known(self) -> None:
        self.is_known = True
        if self.for_tensors:
            self.mapping.keep_handle_if_spare()
        else:
            self.mapping.close_handle()


class Outbox:
    """The blocks that one end of a link sends."""

    def __init__(self) -> None:
        self.free: list[Block] = []
        self.lent: deque[Block] = deque()
        self.local: set[Block] = set()  # the scratch blocks, lent to this process itself
        self.shares_kept = True  # If not, a tensor that this process still uses is copied.
        self.forgotten: list[int] = []  # the numbers of blocks for the receiver to unmap
        # If it is set, this waits so many seconds, or returns False if there is other work to do.
        self.pause: Callable[[float], bool] | None = None
        self._made, self._fence = 0, Fence()

    def take(self, size: int, for_tensors: bool) -> Block:
        """Find or make a block, which counts as lent from here on."""
        block = self._reuse(size, for_tensors)
        if not block and self.pause and size >= _WORTH_A_WAIT:
            block = self._await_return(size, for_tensors, self.pause)
        if not block:
            self._made += 1
            block = Block(self._made, size, for_tensors)
        self.lent.append(block)
        return block

    def _reuse(self, size: int, for_tensors: bool) -> Block | None:
        self._collect(_MOST_CHECKED)
        free = self.free
        for place in range(len(free) - 1, -1, -1):  # The one used last is still in the cache.
            if free[place].fits(size, for_tensors):
                block = free.pop(place)
                if self._retake(block):
                    block.used = size
                    return block
                self._forget(block, is_unused=True)
        return None

    def _await_return(
        self, size: int, for_tensors: bool, pause: Callable[[float], bool]
    ) -> Block | None:
        """Wait for the block that the receiver is using, while it has another yet to open.

        It needs nothing from us until then, and the wait spares each worker a third block.
        """
        began, waited = time.monotonic(), 0.0
        while waited < _FREE_LIFE and len(self.lent) <= _MOST_CHECKED:
            sent = [b for b in self.lent if b.sent == b.uses and b.fits(size, for_tensors)]
            opened = sum([block.words[_OPENED] == block.uses for block in sent])
            # More than half are open if the receiver keeps them.
            if not (0 < 2 * opened <= len(sent) and pause(max(0.0003, waited / 8))):
                break
            if block := self._reuse(size, for_tensors):
                return block
            waited = time.monotonic() - began
        return self._reuse(size, for_tensors)

    def _retake(self, block: Block) -> bool:
        """Claim a returned block. Returns False if the receiver is freeing it just now."""
        # The receiver writes its word and then reads ours, so one of us sees the other's.
        block.words[_TAKEN] = block.uses + 1
        self._fence()
        is_ours = block.is_returned()
        block.uses, block.since = block.uses + 1, time.monotonic()
        return is_ours

    def scratch(self, size: int) -> memoryview | None:
        """Lend memory, if there is any, for building a result that is then sent without a copy."""
        if len(self.local) >= _MOST_LOCAL:
            self._collect(_MOST_CHECKED)
            return None
        try:
            block = self.take(size, True)
        except OSError:
            return None
        block.map_in()
        self.local.add(block)
        return block.view()

    def reclaim(self, block: Block) -> bool:
        """Claim a scratch block to send it. If a view is left, this gives the block up instead."""
        self.local.discard(block)
        if block.is_returned() and self._retake(block):
            return True
        self.lent.remove(block)
        self.forgotten.append(block.number)
        return False

    def _collect(self, most: int) -> None:
        lent = self.lent
        for _ in range(min(most, len(lent))):
            block = lent.popleft()
            returned = block.words[_RETURNED]
            if returned == block.uses:
                self.local.discard(block)
                block.since = time.monotonic()
                self.free.append(block)
            elif returned == _NEVER_AGAIN or not block.words[_TAKEN]:  # Freed pages read as zero.
                self._forget(block)
            else:
                lent.append(block)

    def trim(self, now: float) -> None:
        self._collect(len(self.lent))
        old = {block for block in self.free if now - block.since > _FREE_LIFE}
        old |= {block for block in self.lent if now - block.since > _LENT_LIFE}
        if old:
            self.free = [block for block in self.free if block not in old]
            self.lent = deque(block for block in self.lent if block not in old)
            for block in old:
                self._forget(block)

    def release(self, block: Block, is_unused: bool) -> None:
        """Give up a block that was just taken. If it was sent, it goes with its last view."""
        if block in self.lent:
            self.lent.remove(block)
            self._forget(block, is_unused)

    def _forget(self, block: Block, is_unused: bool = False) -> None:
        block.words[_TAKEN] = _NEVER_AGAIN
        self._fence()
        if is_unused or block.is_returned():
            block.mapping.free_pages()  # The receiver may not unmap it for a long time.
        self.local.discard(block)
        self.forgotten.append(block.number)

    def clear(self) -> None:
        self.free, self.lent, self.local, self.forgotten = [], deque(), set(), []


class Received(_Mapped):
    def __init__(self, number: int, mapping: Region, table: dict[int, Received]) -> None:
        super().__init__(number, mapping)
        self._table = table
        self.is_private = self.is_for_arrays = False

    def note_opened(self) -> None:
        self.words[_OPENED] = self.uses

    def give_back(self) -> None:
        if not self.is_for_arrays and devices.may_read_freed_tensors():
            self.keep()
            return
        if self.mapping.size > _LARGEST_REUSED:
            self.drop()
            return
        if self.words[_TAKEN] == _NEVER_AGAIN:
            self._table.pop(self.number, None)
        self.since = time.monotonic()
        super().give_back()

    def drop(self) -> None:
        self._table.pop(self.number, None)
        self.words[_RETURNED] = _NEVER_AGAIN
        self.mapping.free_pages()

    def keep(self) -> None:
        self._table.pop(self.number, None)
        self.shrink()
        super().keep()
        if self.is_private:
            self.mapping.make_private()

    def shrink(self) -> None:
        """Free what an earlier, larger use has left behind this one."""
        if self.mapping.size > capacity_for(HEADER + self.used):
            self.mapping.free_pages(HEADER + self.used)


class Inbox:
    """The blocks that one end of a link has received."""

    def __init__(self) -> None:
        self.blocks: dict[int, Received] = {}  # Finalizers and forks remove some, on any thread.
        self.slabs = Slabs()

    def add(self, number: int, size: int, used: int, handle: int, use: int) -> None:
        mapping = Region(handle, size)
        if use == TENSOR:
            mapping.keep_handle_if_spare()
        else:
            mapping.prepare_private(handle)
            mapping.close_handle()
        mapping.prefault(HEADER + used, writing=False)
        self.blocks[number] = Received(number, mapping, self.blocks)

    def lease(self, number: int, used: int, use: int) -> tuple[Received, memoryview, bool]:
        """The block, a view, and whether to copy that. A fork does not share an array's block."""
        block = self.blocks[number]
        block.uses, block.used = block.words[_TAKEN], used
        block.is_for_arrays = use != TENSOR
        block.is_private = use == ARRAY and block.mapping.can_be_private
        is_viewed = (use == TENSOR or block.is_private) and Lease.count < MOST_LEASES
        return block, block.view(), not is_viewed

    def trim(self, now: float) -> None:
        """Free the unused blocks, which the sender cannot do while it runs a long task."""
        for block in list(self.blocks.values()):
            words, uses = block.words, block.uses
            if words[_TAKEN] == words[_RETURNED] == uses > 0 and now - block.since > _FREE_LIFE:
                words[_RETURNED] = _NEVER_AGAIN
                Fence()()
                if words[_TAKEN] == uses:
                    block.drop()

    def forget(self, number: int) -> None:
        """Drop a block that the sender has given up. It stays mapped until its last view dies."""
        block = self.blocks.pop(number, None)
        if block and block in _leased:
            block.shrink()
