"""Mappings of shared memory that keep their handle, so that they can be sent on."""

from __future__ import annotations

import os
import sys
import weakref
from typing import Any

from unstuck._os.native import memory, processes

Key = tuple[int, int]  # It names a region's memory in every process.
_MOST_DESCRIPTORS = 24_000  # Each comes with a mapping, and Linux allows a process 65,530.
_kept: weakref.WeakSet[Region] = weakref.WeakSet()  # those that hold a spare descriptor
_known: weakref.WeakValueDictionary[Key, Region] = weakref.WeakValueDictionary()


def descriptor_limit() -> int:
    return min(processes.descriptor_limit() or _MOST_DESCRIPTORS, _MOST_DESCRIPTORS)


def _is_spare(handle: int) -> bool:
    """The system gives out the lowest free number. The last third is left to the program."""
    return sys.platform == "win32" or handle < descriptor_limit() * 2 // 3


def shares_by_name() -> bool:
    sharing = sys.modules.get("torch.multiprocessing")
    return bool(sharing and sharing.get_sharing_strategy() == "file_system")


def has_spare_descriptor() -> bool:
    try:
        handle = os.open(os.devnull, os.O_RDONLY)
    except OSError:
        return False
    os.close(handle)
    return _is_spare(handle)


class Region(memory.Mapping):
    """Owns `handle`, even if the mapping fails."""

    handle: int | None = None
    key: Key | None = None

    def __init__(self, handle: int, size: int) -> None:
        self.handle = handle
        super().__init__(handle, size)

    def close_handle(self) -> None:
        handle, self.handle = self.handle, None
        if handle is not None:
            memory.close(handle)

    def keep_handle_if_spare(self) -> None:
        if self.handle is None or self in _kept:
            return
        # A program has torch share by name in order to keep its descriptors for itself.
        is_too_many = shares_by_name() and len(_kept) >= descriptor_limit() // 8
        if _is_spare(self.handle) and not is_too_many:
            _kept.add(self)
        else:
            self.close_handle()

    def share(self) -> Region | None:
        """Returns None if it has no handle to send."""
        if self.handle is None:
            return None
        if self.key is None:
            # The caller's random state is not ours to advance, and Windows has no inodes.
            self.key = int.from_bytes(os.urandom(16), "little"), -1
            _known[self.key] = self
        return self

    def __del__(self, close: Any = memory.close) -> None:  # Globals may be gone at the exit.
        super().__del__()
        if self.handle is not None:
            close(self.handle)
            self.handle = None


def receive(handle: int, size: int, key: Key) -> Region:
    """The region that another process has sent, which is mapped once however often it comes."""
    if region := _known.get(key):
        memory.close(handle)
        return region
    region = _known[key] = Region(handle, size)
    region.key = key
    region.keep_handle_if_spare()
    return region
