"""Tells whether state has moved: a number for each place of a survey."""

from __future__ import annotations

import array
import contextlib
import itertools
import marshal
import mmap
import operator
import types
import zlib
from collections import deque
from typing import Any

from unstuck._child import generators
from unstuck._child.survey import SCALARS, Survey, family
from unstuck._os.views import ALL_MEMORY
from unstuck._wire.packer import CACHED_FUNCTION
from unstuck._wire.parcel import digest

_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_LONGEST_FLAT = 4096
_WHOLE_ARRAY = 1 << 17


def fingerprints(survey: Survey) -> dict[str, int]:
    """The same in any process: addresses play no part."""
    found: dict[str, int] = {}
    for place in survey.places:
        try:
            number = fingerprint(place.value)
        except Exception:  # an object that cannot be looked at counts as standing still
            number = 0
        found[place.path] = found.get(place.path, 0) * 31 + number & 0xFFFFFFFF
    return found


def fingerprint(value: Any) -> int:
    kind = type(value)
    if kind in SCALARS:
        if kind in (str, bytes) and len(value) > _LONGEST_FLAT:
            value = len(value), value[:: len(value) // 256]
        return zlib.crc32(marshal.dumps(value, 2))
    sort = family(kind)
    if sort == "generator":
        return zlib.crc32(generators.get_state(value))
    if sort in ("array", "tensor"):
        return _of_array(value, sort)
    if not sort and issubclass(kind, _CONTAINERS):
        return _of_container(value)
    if kind in (bytearray, array.array):
        return _of_bytes(memoryview(value).cast("B"))
    if kind is itertools.count or _is_numpy_scalar(kind):
        return zlib.crc32(repr(value).encode())
    if kind is CACHED_FUNCTION:
        return int(value.cache_info().currsize)
    if kind is types.FunctionType:
        return zlib.crc32(value.__code__.co_code)
    if kind.__module__ == "builtins" and kind.__name__.endswith("iterator"):
        return operator.length_hint(value)
    return zlib.crc32(kind.__name__.encode())


def _is_numpy_scalar(kind: type) -> bool:
    return kind.__module__ == "numpy" and hasattr(kind, "itemsize")


def _of_container(value: Any) -> int:
    base: Any = next(base for base in _CONTAINERS if isinstance(value, base))
    length: int = base.__len__(value)
    if 0 < length <= _LONGEST_FLAT:
        members = list(dict.values(value) if base is dict else base.__iter__(value))
        if type(members[0]) in (int, float, bool) and base not in (set, frozenset):
            with contextlib.suppress(ValueError):  # such as a table of counters
                return zlib.crc32(marshal.dumps(members, 2))
    return length


def _of_array(value: Any, sort: str) -> int:
    if sort == "tensor":
        # What other processes write is not this worker's state.
        if not value.is_cpu or value.is_shared() or not value.is_contiguous():
            return 0
        address, size = value.data_ptr(), value.numel() * value.element_size()
    elif is_mapped(value) or value.dtype.hasobject or not value.flags.forc:
        return int(value.size)  # sampling a mapped file would read it from disk
    else:
        address, size = value.__array_interface__["data"][0], value.nbytes
    return _of_bytes(ALL_MEMORY[address : address + size]) if address else 0


def is_mapped(array: Any) -> bool:
    """Whether a numpy array lies in a file."""
    while array is not None and not isinstance(array, mmap.mmap):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array is not None


def _of_bytes(data: memoryview) -> int:
    return zlib.crc32(data) if len(data) <= _WHOLE_ARRAY else digest(data)
