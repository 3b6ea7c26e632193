"""Memory for the parts of a message that are copied, such as the small ones on arrival.

An array's copy is private. A tensor's copy lies in a slab of shared memory, so that a later fork
shares it, as it shares the tensors that torch sends.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import threading
import weakref
from collections import deque
from typing import Any

from unstuck._os import devices
from unstuck._os.views import ALL_MEMORY, address_of, array_type

ALIGN = 64  # Torch aligns to this, and some kernels round differently on other addresses.
_PAGE = 4096
_HUGE_COPY = 16 << 20  # Smaller copies tend to get memory that malloc has used before.
_LARGEST_SLOT = 8 * _PAGE if hasattr(os, "fork") else 0
# Slabs are small, because one tensor that is kept keeps its whole slab.
_SMALLEST_SLAB, _FEWEST_SLOTS = 4 * _PAGE, 8
_MOST_SLABS = 8000  # Each is one of the 65,530 mappings that Linux allows a process.
_MOST_FREE = 256  # slots of each size


class _Slab(mmap.mmap):
    """It is unmapped when neither a tensor nor a free list has one of its slots."""

    forks: int  # the value of `_forks` while its slots may be reused
    token: object


class _Slot(weakref.ref[Any]):
    """Its callback is a free list's append(). A finalizer in Python could swallow a Ctrl-C."""

    __slots__ = ("place",)
    place: tuple[_Slab, int]  # the slab and the address


_SIZES = [*(ALIGN << n for n in range(6)), *range(_PAGE, 8 * _PAGE + 1, _PAGE)]
_free: dict[int, deque[_Slot]] = {size: deque(maxlen=_MOST_FREE) for size in _SIZES}
_token = object()  # Every slab refers to this, so its reference count counts them.
_forks = 0
_forking: set[int] = set()  # the threads that are in the middle of a fork


def snapshot(data: memoryview) -> memoryview:
    """Copy what is to be sent later. Huge pages spare a large copy most of its page faults."""
    if sys.platform == "linux" and len(data) > _HUGE_COPY:
        with contextlib.suppress(OSError):
            room = mmap.mmap(-1, len(data), mmap.MAP_PRIVATE)
            room.madvise(mmap.MADV_HUGEPAGE)
            room[:] = data
            return memoryview(room)
    return memoryview(bytes(data))


def private_copy(data: memoryview) -> memoryview:
    room = bytearray(len(data) + ALIGN)
    start = -address_of(room) % ALIGN
    copy = memoryview(room)[start : start + len(data)]
    copy[:] = data
    return copy


def shared_copy(data: memoryview) -> memoryview:
    """The copy is private after all if it is too large for a slot, or if no slab can be made."""
    length = len(data)
    if length and devices.may_read_freed_tensors():
        own = memoryview(mmap.mmap(-1, length))
        own[:] = data
        return own
    if not 0 < length <= _LARGEST_SLOT:
        return private_copy(data)
    size = length + -length % _PAGE if length > _PAGE else 1 << ((length - 1) | 63).bit_length()
    free = _free[size]
    place: tuple[_Slab, int] | None
    try:
        # A slot that was in use at a fork is never reused, since the child may still use it.
        while (place := free.pop().place)[0].forks != _forks:
            pass
    except IndexError:
        place = None  # Work in here would give a Ctrl-C a second traceback.
    if not (place := place or _add_slab(size)):
        return private_copy(data)
    address = place[1]
    ALL_MEMORY[address : address + length] = data
    owner = array_type(size).from_address(address)
    owner.slot = slot = _Slot(owner, free.append)
    slot.place = place
    return memoryview(owner).cast("B")[:length]


def _add_slab(size: int) -> tuple[_Slab, int] | None:
    """Returns the place of its first slot, and puts the other slots on the free list."""
    if sys.getrefcount(_token) > _MOST_SLABS:
        return None
    try:
        slab = _Slab(-1, max(_SMALLEST_SLAB, _FEWEST_SLOTS * size))
    except OSError:
        return None
    slab.forks, slab.token = _forks, _token
    start = address_of(memoryview(slab))
    if _forking:
        slab.forks = -1
    for address in reversed(range(start + size, start + len(slab) - size + 1, size)):
        slot = _Slot(slab)
        slot.place = slab, address
        _free[size].append(slot)
    return slab, start


def _before_fork() -> None:
    global _forks
    _forking.add(threading.get_ident())
    _forks += 1
    for free in _free.values():
        free.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _forking.discard(threading.get_ident()),
        after_in_child=_forking.clear,
    )
