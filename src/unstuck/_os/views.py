"""Buffers over raw addresses that keep their owner alive."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

_LONG_COPY = 8 << 20


@functools.cache
def array_type(size: int) -> Any:
    """Unlike a plain ctypes array, its subclass takes attributes and weak references."""
    return type("SharedBytes", (ctypes.c_char * size,), {})


def view_of(address: int, size: int, owner: object) -> memoryview:
    """`size` bytes at `address`. `owner` lives until the last slice, array or tensor dies.

    Each distinct size makes a class, so callers round their sizes.
    """
    array = array_type(size).from_address(address)
    array.owner = owner
    return memoryview(array).cast("B")


def address_of(buffer: bytearray | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


# This buffer spans all of memory. Slicing it costs a tenth of a call into ctypes.
ALL_MEMORY = memoryview((ctypes.c_char * ((1 << 63) - 1)).from_address(0)).cast("B")


def copy_into(address: int, pieces: Sequence[bytes | memoryview]) -> None:
    for piece in pieces:
        end = address + len(piece)
        if len(piece) > _LONG_COPY and isinstance(piece, memoryview) and not piece.readonly:
            ctypes.memmove(address, address_of(piece), len(piece))  # This releases the GIL.
        else:
            ALL_MEMORY[address:end] = piece
        address = end
