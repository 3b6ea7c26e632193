"""Shared memory that has no name, so that nothing is left however its users end."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import Any

assert sys.platform == "win32"

import _winapi
import msvcrt

from unstuck._os.windows import api

_READ_WRITE = 0x04
_MAP_COPY, _MAP_WRITE, _MAP_READ = 1, 2, 4

close = _winapi.CloseHandle


def duplicate(handle: int) -> int:
    me = _winapi.GetCurrentProcess()
    return _winapi.DuplicateHandle(me, handle, me, 0, False, _winapi.DUPLICATE_SAME_ACCESS)


def create(size: int) -> int:
    """A handle on `size` zero bytes, backed by the page file."""
    return int(api.CreateFileMapping(-1, None, _READ_WRITE, *divmod(size, 1 << 32), None))


def write_new(handle: int, at: int, pieces: Sequence[bytes | memoryview], size: int) -> bool:
    """A section can be written only through a mapping."""
    return False


def create_slot_file(size: int, position: int) -> int:
    """A temporary file, since faulthandler cannot write to a mapping."""
    import tempfile

    with tempfile.TemporaryFile(prefix="unstuck-slot", buffering=0) as file:
        file.write(bytes(size))
        file.seek(position)
        return duplicate(msvcrt.get_osfhandle(file.fileno()))  # It goes with its last handle.


def map_slot_file(handle: int, size: int, publish: bool = False) -> Mapping:
    """With `publish`, read_slots_of() finds it. The default rights admit only its owner."""
    name = _slot_name(os.getpid()) if publish else None
    section = api.CreateFileMapping(handle, None, _READ_WRITE, 0, size, name)
    if publish:  # The name lasts as long as the handle.
        return Mapping(section, size)
    try:
        mapping = Mapping(section, size)
    finally:
        close(section)
    mapping.file = duplicate(handle)  # This keeps the worker's log after its death.
    return mapping


def as_descriptor(handle: int) -> int:
    return msvcrt.open_osfhandle(handle, os.O_WRONLY | os.O_NOINHERIT)


def read_slots_of(pid: int, size: int) -> list[bytes]:
    try:
        section = api.OpenFileMapping(_MAP_WRITE | _MAP_READ, False, _slot_name(pid))
    except OSError:
        return []
    try:
        mapping = Mapping(section, size)
        return [ctypes.string_at(mapping.address, size)]
    finally:
        close(section)


def named_room() -> int | None:
    return None


def _slot_name(pid: int) -> str:
    return f"Local\\unstuck-slot-{pid}"


class Mapping:
    """Mapped until it is dropped. With `private`, this process's writes stay its own."""

    address = file = 0
    can_be_private = True  # Nothing forks here, so it is as good as private.
    _unmap = api.UnmapViewOfFile  # Globals may be gone while the interpreter shuts down.

    def __init__(self, handle: int, size: int, private: bool = False) -> None:
        access = _MAP_COPY if private else _MAP_WRITE
        self.address, self.size = api.MapViewOfFile(handle, access, 0, 0, size), size

    def prepare_private(self, handle: int) -> None:
        pass

    def make_private(self) -> None:
        pass

    def leave_file(self, used: int) -> None:
        pass

    def free_pages(self, start: int = 0) -> None:
        """A section's pages go only when every process has unmapped it."""

    def prefault(self, size: int, writing: bool) -> None:
        """Windows has no call that does this for pages not yet touched."""

    def take_huge_pages(self, size: int) -> bool:
        """Huge pages need a privilege that users lack."""
        return False

    def __del__(self, close: Any = close) -> None:
        if self.address:
            self._unmap(self.address)
            self.address = 0
        if self.file:
            close(self.file)
