"""Finds the locks that this process shares with others, and their names."""

from __future__ import annotations

import contextlib
import gc
import itertools
import sys
from collections.abc import Iterator
from multiprocessing import util
from typing import Any

_SYNCHRONIZE, _MANAGERS = "multiprocessing.synchronize", "multiprocessing.managers"
# These semaphores count waiters or items, so being at zero does not mean that they are held.
_COUNTERS = (
    *("_sleeping_count", "_woken_count", "_wait_semaphore"),
    *("_flag", "_sem", "_unfinished_tasks"),
)


def may_exist() -> bool:
    return _SYNCHRONIZE in sys.modules or _MANAGERS in sys.modules


def _classes(module: str, *names: str) -> tuple[type, ...]:
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(kind for kind in found if kind)


class SharedLock:
    def __init__(self, lock: Any, reader: Any) -> None:
        # `reader` is the pipe of the queue whose read lock this is, or else None.
        self.lock, self.reader = lock, reader
        self._semaphore = vars(lock).get("_semlock")
        self.is_remote = self._semaphore is None  # It lives in a Manager.
        kind = lock._token.typeid if self.is_remote else type(lock).__name__
        # A semaphore may be used for signalling, and a consumer holds its queue's read lock for as
        # long as it waits.
        self.is_mutex = "Semaphore" not in kind and reader is None

    def may_be_lost(self) -> bool:
        """Whether another process may be holding the lock now."""
        return self.is_remote or (self._semaphore._is_zero() and self._semaphore._count() <= 0)

    def comes_free(self, seconds: float) -> bool:
        """Wait for the lock, since a busy one is free too briefly for polling to see it."""
        lock = self.lock if self.is_remote else self._semaphore
        if taken := lock.acquire(True, seconds):
            lock.release()
        return bool(taken)

    def is_wanted(self) -> bool:
        return self.reader is None or bool(self.reader.poll())

    def name(self) -> str:
        with contextlib.suppress(Exception):
            if path := _path(self.lock, 3):
                return f"`{path}`"
        return f"(a {type(self.lock).__name__})"


def taken() -> list[SharedLock]:
    """The shared locks of this process that another process may be holding."""
    locks = _classes(_SYNCHRONIZE, "SemLock") + _classes(_MANAGERS, "AcquirerProxy")
    if not locks:
        return []
    owners = _classes(_SYNCHRONIZE, "Condition", "Event")
    owners += _classes("multiprocessing.queues", "Queue", "SimpleQueue")
    # The registry also has those that gc.freeze() has hidden.
    registered = util._afterfork_registry.copy().values()  # type: ignore[attr-defined]
    # A list display would contain itself, and keep every object alive until the next collection.
    everything = itertools.chain(gc.get_objects(), registered)
    kinds = locks + owners
    found = {id(thing): thing for thing in everything if issubclass(type(thing), kinds)}
    del everything
    parts = [vars(thing) for thing in found.values() if isinstance(thing, owners)]
    counters = {id(part.get(name)) for part in parts for name in _COUNTERS}
    readers = {id(part.get("_rlock")): part.get("_reader") for part in parts}
    shared = []
    for key, thing in found.items():
        if isinstance(thing, locks) and key not in counters:
            with contextlib.suppress(Exception):  # It may be only partly constructed.
                if (lock := SharedLock(thing, readers.get(key))).may_be_lost():
                    shared.append(lock)
    return shared


def _path(thing: object, depth: int) -> str | None:
    """A name for the object: a global's if there is one, or else a path of attributes."""
    holders = list(_holders(thing))
    for owner, name in holders:
        if issubclass(type(owner), type(sys)):
            return f"{owner.__name__}.{name}".removeprefix("__main__.")
    for owner, name in holders:
        if issubclass(type(owner), type):
            return f"{owner.__qualname__}.{name}"
        kind = type(owner)
        package = kind.__module__.partition(".")[0]
        if package != "unstuck":
            outer = _path(owner, depth - 1) if depth > 1 else None
            return f"{outer or f'{package}.{kind.__qualname__}'}.{name}".removeprefix("__main__.")
    return None


def _holders(thing: object) -> Iterator[tuple[Any, str]]:
    """The modules, classes and objects that have it as an attribute."""
    referrers = gc.get_referrers(thing)
    tables = [table for table in referrers if type(table) is dict]
    for owner in referrers + (gc.get_referrers(*tables) if tables else []):
        with contextlib.suppress(AttributeError, TypeError):
            base: Any = type if issubclass(type(owner), type) else object
            attributes = list(base.__getattribute__(owner, "__dict__").items())
            yield from ((owner, name) for name, value in attributes if value is thing)
