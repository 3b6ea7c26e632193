"""Memory for the parts of a message that are copied, such as the small ones on arrival.

An array's copy is private. A tensor's copy lies in a slab of shared memory, so that a fork or a
process that it is sent to shares it, as they share the tensors that torch sends.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from unstuck._ipc.regions import Region
from unstuck._os import devices
from unstuck._os.native import memory
from unstuck._os.views import ALL_MEMORY, address_of, array_type, view_of

ALIGN = 64  # Torch aligns to this, and some kernels round differently on other addresses.
_PAGE = 4096
_HUGE_COPY = 16 << 20  # Smaller copies tend to get memory that malloc has used before.
_MADV_HUGEPAGE = 14  # A Python that was built on an old glibc, as conda's are, lacks the name.
_LARGEST_SLOT = 8 * _PAGE
# Slabs are small, because one tensor that is kept keeps its whole slab.
_SMALLEST_SLAB, _FEWEST_SLOTS = 4 * _PAGE, 8
_MOST_SLABS = 8000  # Each is one of the 65,530 mappings that Linux allows a process.
_MOST_FREE, _MOST_FREE_BYTES = 256, 1 << 20  # for the slots of each size


class _Slab(Region):
    """It is unmapped when neither a tensor nor a free list has one of its slots."""

    forks: int  # the value of `_forks` while its slots may be reused
    token: object


# A slot's slab, its bytes, and what makes a new ctypes array over them.
_Place = tuple[_Slab, memoryview, Callable[[], Any]]


class _Slot(weakref.ref[Any]):
    """Its callback is a free list's append(). A finalizer in Python could swallow a Ctrl-C."""

    __slots__ = ("place",)
    place: _Place

    def share(self) -> Region | None:
        array, slab = self(), self.place[0]
        assert array is not None
        if slab.share() is None:
            return None
        array.owner = slab  # This drops the slot, which therefore never comes back.
        return slab


class _Private(bytearray):
    def share(self) -> None:
        return None


_token = object()  # Every slab refers to this, so its reference count counts them.
_forks = 0
_forking: set[int] = set()  # the threads that are in the middle of a fork


def capacity_for(size: int) -> int:
    """Round up by at most an eighth, so that a block can be reused for nearly the same size."""
    step = max(1 << 16, 1 << max(0, size.bit_length() - 4))
    return max(1, -(-size // step)) * step


def snapshot(data: memoryview) -> memoryview:
    """Copy what is to be sent later. Huge pages spare a large copy most of its page faults."""
    if sys.platform == "linux" and len(data) > _HUGE_COPY:
        with contextlib.suppress(OSError):
            room = mmap.mmap(-1, len(data), mmap.MAP_PRIVATE)
            room.madvise(_MADV_HUGEPAGE)
            room[:] = data
            return memoryview(room)
    return memoryview(bytes(data))


def private_copy(data: memoryview) -> memoryview:
    room = bytearray(len(data) + ALIGN)
    start = -address_of(room) % ALIGN
    copy = memoryview(room)[start : start + len(data)]
    copy[:] = data
    return copy


@functools.lru_cache(maxsize=1024)
def _slot_size(length: int) -> int:
    return length + -length % _PAGE if length > _PAGE else 1 << ((length - 1) | 63).bit_length()


class Slabs:
    """The shared memory for the tensors that one link copies out."""

    def __init__(self) -> None:
        self._free: dict[int, deque[_Slot]] = {}  # by the size of their slots

    def copy(self, data: memoryview) -> memoryview:
        """The copy is private after all if no slab can be made."""
        length = len(data)
        size = _slot_size(length)
        place: _Place | None
        try:
            free = self._free[size]
            # A slot that was in use at a fork is never reused, since the child may still use it.
            while (place := free.pop().place)[0].forks != _forks:
                pass
        except LookupError:
            place = None  # Work in here would give a Ctrl-C a second traceback.
        if not place:
            if length > _LARGEST_SLOT or devices.may_read_freed_tensors():
                return _copy_apart(data, _new_slab(length))
            most = min(_MOST_FREE, _MOST_FREE_BYTES // size)
            free = self._free.setdefault(size, deque(maxlen=most))
            if not (place := _add_slab(size, free)):
                return _copy_apart(data, None)
        _, room, new_array = place
        room[:length] = data
        array = new_array()
        array.owner = slot = _Slot(array, free.append)
        slot.place = place
        return memoryview(array).cast("B")[:length]

    def clear(self) -> None:
        """Stop reusing slots, so that each slab goes with its last tensor."""
        lists, self._free = self._free, {}
        for free in lists.values():
            free.clear()


def _add_slab(size: int, free: deque[_Slot]) -> _Place | None:
    """Returns the place of its first slot, and puts the other slots on the free list."""
    if not (slab := _new_slab(max(_SMALLEST_SLAB, _FEWEST_SLOTS * size))):
        return None
    over = array_type(size).from_address
    first, *others = [
        (slab, ALL_MEMORY[address : address + size], functools.partial(over, address))
        for address in range(slab.address, slab.address + slab.size - size + 1, size)
    ]
    for place in reversed(others):
        slot = _Slot(set())  # It is dead at once. Python crashes if one frees its own referent.
        slot.place = place
        free.append(slot)
    return first


def _new_slab(size: int) -> _Slab | None:
    if sys.getrefcount(_token) > _MOST_SLABS:
        return None
    try:
        slab = _Slab(memory.create(size), size)
    except OSError:
        return None
    slab.keep_handle_if_spare()
    slab.forks, slab.token = _forks, _token
    if _forking:
        slab.forks = -1
    return slab


def _copy_apart(data: memoryview, slab: _Slab | None) -> memoryview:
    owner = slab or _Private(len(data) + ALIGN)
    address = owner.address if isinstance(owner, _Slab) else address_of(owner)
    copy = view_of(address + -address % ALIGN, capacity_for(len(data)), owner)[: len(data)]
    copy[:] = data
    return copy


def _before_fork() -> None:
    global _forks
    _forking.add(threading.get_ident())
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _forking.discard(threading.get_ident()),
        after_in_child=_forking.clear,
    )
