"""Spawned processes that wait to serve a later epoch or loader, in place of a fresh start."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from unstuck._os.native import processes
from unstuck._runtime.worker import Worker
from unstuck._wire import frames

if TYPE_CHECKING:
    from unstuck._runtime.keepers import KeeperHandle

_USABLE_FOR = 60.0  # seconds; each leaves by itself a little later


@dataclass
class _Entry:
    circumstances: object  # all that a fresh process would depend on, except for its files
    files: dict[str, int]
    since: float = field(default_factory=time.monotonic)

    def fits(self, circumstances: object) -> bool:
        try:
            edited = any(os.stat(file).st_mtime_ns != stamp for file, stamp in self.files.items())
        except OSError:
            return False
        return not edited and circumstances == self.circumstances

    def is_recent(self) -> bool:
        return time.monotonic() - self.since < _USABLE_FOR


class SharedKeeper:
    """A spawned keeper, which any number of crews may use at once."""

    def __init__(self, handle: KeeperHandle, circumstances: object, files: dict[str, int]) -> None:
        self.handle, self.entry = handle, _Entry(circumstances, files)
        self.users: set[object] = set()

    def leave(self, user: object) -> None:
        self.users.discard(user)
        if not self.users:
            if self is _keeper:
                self.entry.since = time.monotonic()
                self.handle.tell(frames.REST, [])
            else:
                self.handle.close()


# These change by single operations only: finalizers reach them, so they cannot take a lock.
_workers: list[tuple[_Entry, Worker]] = []
_keeper: SharedKeeper | None = None
_unforkable: _Entry | None = None


def park(worker: Worker, circumstances: object, files: dict[str, int]) -> None:
    worker.link.drop_blocks()
    _workers.append((_Entry(circumstances, files), worker))


def take_worker(circumstances: object) -> Worker | None:
    while True:
        try:
            entry, worker = _workers.pop()
        except IndexError:
            return None
        if entry.is_recent() and entry.fits(circumstances) and worker.process.exit_code() is None:
            return worker
        _end(worker)


def worker_count() -> int:
    return len(_workers)


def _end(worker: Worker) -> None:
    worker.link.close()
    if worker.process.exit_code() is None:  # its job's finalizers have run
        processes.kill(worker.pid)
    worker.process.wait(5.0)
    worker.process.release()


def keeper_for(circumstances: object, user: object) -> SharedKeeper | None:
    keeper = _keeper
    if keeper is None:
        return None
    awake = keeper.users or keeper.entry.is_recent()
    keeper.users.add(user)
    if awake and keeper.entry.fits(circumstances) and not keeper.handle.is_lost():
        keeper.handle.tell(frames.START, [])
        return keeper
    share_keeper(None)
    keeper.leave(user)
    return None


def share_keeper(keeper: SharedKeeper | None) -> None:
    global _keeper
    before, _keeper = _keeper, keeper
    if before and not before.users:
        before.handle.close()


def note_unforkable(circumstances: object, files: dict[str, int]) -> None:
    global _unforkable
    _unforkable = _Entry(circumstances, files)


def is_unforkable(circumstances: object) -> bool:
    return _unforkable is not None and _unforkable.fits(circumstances)


def end_all() -> None:
    take_worker(circumstances=None)  # none fits
    share_keeper(None)


def _forget_parents() -> None:
    global _keeper
    _workers.clear()
    _keeper = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents)
