"""Finds the file behind an object of another process, and how far it has been read. Linux."""

from __future__ import annotations

import re
import sys

from unstuck._diagnose.collect import paths
from unstuck._diagnose.collect.objects import Objects

_SMALLEST = 1 << 16  # In a smaller file, the offset is mostly what buffers have read ahead.
_DEEPEST = 6
_MOST_OBJECTS = 48
# Where each of these keeps what it reads from.
_WRAPPERS = {
    "_io.TextIOWrapper": 32,
    "_io.BufferedReader": 16,
    "_io.BufferedRandom": 16,
    "_csv.reader": 16,
}


class Files:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._sizes: dict[str, int] = {}

    def descriptor(self, heap: Objects, reader: int) -> int | None:
        """Of a file object, or of the one that a reader such as gzip's or pandas's holds."""
        found = [(reader, 0)]
        for address, depth in found:
            name = heap.type_name(address)
            if name == "_io.FileIO":
                return heap.memory.unpack("i", address + 16)[0]
            if name in _WRAPPERS:
                found.append((heap.memory.word(address + _WRAPPERS[name]), depth))
            elif depth < _DEEPEST and len(found) < _MOST_OBJECTS:
                parts = heap.attributes(address).values() if name != "module" else ()
                found += ((part, depth + 1) for part in parts if _may_read(heap, part))
        return None

    def offset(self, descriptor: int) -> tuple[str, int, int] | None:
        """Its path, the bytes read and the bytes left, if it is a large file, open for reading."""
        if sys.platform != "linux" or descriptor < 0:
            return None
        path = paths.link(f"/proc/{self._pid}/fd/{descriptor}")
        info = paths.read_proc(f"/proc/{self._pid}/fdinfo/{descriptor}")
        match = re.match(r"pos:\s*(\d+)\s*flags:\s*\d*0\s", info)
        if not (match and re.match("/(?!dev/|proc/|sys/|memfd:)", path)):
            return None
        offset = int(match[1])
        if self._sizes.get(path, -1) < offset:
            found = paths.examine(self._pid, path)
            self._sizes = {**dict(list(self._sizes.items())[-8:]), path: found.size if found else 0}
        size = self._sizes[path]
        return (path, offset, size - offset) if size >= max(offset, _SMALLEST) else None


def _may_read(heap: Objects, address: int) -> bool:
    """A library's reader is followed, but not the plain values and containers beside it."""
    name = heap.type_name(address)
    return bool(name) and (name[0] == "_" or name[0].isupper()) and name != "NoneType"
