"""Spawned processes that wait to serve a later epoch or loader, in place of a fresh start."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from unstuck._ipc.protocol import SetIdle
from unstuck._supervisor.worker import Worker
from unstuck._worker.libraries import Import

if TYPE_CHECKING:
    from unstuck._supervisor.keepers import KeeperHandle

# An idle process is used for this many seconds. It exits by itself a little later.
_USABLE_FOR = 60.0
_MOST_KEEPERS = 2  # Training and validation need one each if their imports differ.


@dataclass
class _Entry:
    conditions: object  # all that a fresh process would depend on, except for its files
    files: dict[str, int]
    since: float = field(default_factory=time.monotonic)

    def fits(self, conditions: object) -> bool:
        try:
            edited = any(os.stat(file).st_mtime_ns != stamp for file, stamp in self.files.items())
        except OSError:
            return False
        return not edited and conditions == self.conditions

    def is_recent(self) -> bool:
        return time.monotonic() - self.since < _USABLE_FOR


class SharedKeeper:
    """A spawned keeper that has imported libraries only. Several groups may use it at once."""

    def __init__(
        self, handle: KeeperHandle, conditions: object, ran: list[Import], covered: set[Import]
    ) -> None:
        self.handle, self.entry = handle, _Entry(conditions, {})
        self._ran, self._idle_imports = ran, covered - set(ran)
        self.users: set[object] = set()

    def has_imported(self, imports: list[Import]) -> bool:
        """Whether a new keeper for these imports would have imported the same as this one."""
        return [step for step in imports if step not in self._idle_imports] == self._ran

    def leave(self, user: object) -> None:
        self.users.discard(user)
        if not self.users:
            if self in _keepers:
                self.entry.since = time.monotonic()
                self.handle.tell(SetIdle(True))
            else:
                self.handle.close()


# Finalizers use these lists and cannot take a lock, so each change is one atomic operation.
_workers: list[tuple[_Entry, Worker]] = []
_keepers: list[SharedKeeper] = []


def park(worker: Worker, conditions: object, files: dict[str, int]) -> None:
    worker.link.drop_blocks()
    _workers.append((_Entry(conditions, files), worker))


def take_worker(conditions: object) -> Worker | None:
    while True:
        try:
            entry, worker = _workers.pop()
        except IndexError:
            return None
        if entry.is_recent() and entry.fits(conditions) and worker.process.exit_code() is None:
            return worker
        worker.discard()  # Its finalizers have run, so killing it loses nothing.


def worker_count() -> int:
    return len(_workers)


def keeper_for(conditions: object, imports: list[Import], user: object) -> SharedKeeper | None:
    for keeper in _keepers.copy():
        awake = keeper.users or keeper.entry.is_recent()
        keeper.users.add(user)
        if not awake or not keeper.entry.fits(conditions) or keeper.handle.is_lost():
            _forget(keeper)
            keeper.leave(user)
        elif keeper.has_imported(imports):
            keeper.handle.tell(SetIdle(False))
            return keeper
        else:
            keeper.users.discard(user)
    return None


def share_keeper(keeper: SharedKeeper) -> None:
    _keepers.append(keeper)
    _end_keepers(_keepers[:-_MOST_KEEPERS])


def _forget(keeper: SharedKeeper) -> None:
    with contextlib.suppress(ValueError):
        _keepers.remove(keeper)


def _end_keepers(keepers: list[SharedKeeper]) -> None:
    """Close the unused keepers now. The others are closed when their last user leaves."""
    for keeper in keepers:
        _forget(keeper)
        if not keeper.users:
            keeper.handle.close()


def keeper_count() -> int:
    return len(_keepers)


def end_all() -> None:
    take_worker(conditions=None)  # No worker fits this, so all are ended.
    _end_keepers(_keepers.copy())


def _forget_parents() -> None:
    _workers.clear()
    _keepers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents)
