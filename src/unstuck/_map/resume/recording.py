"""In a worker: calls map's function, and adds to each result what the call has read.

A file that the item names belongs to that item. Anything else may have been kept in a cache, so it
goes on the process's `Trail`, and counts for every call that ends later.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from unstuck._map.resume import hooks, sources
from unstuck._map.resume.states import MISSING, Kind, Looker, Read, paths_in, stamp_of

_MOST_JOBS = 16
_latest: dict[bytes, Trail] = {}  # by job


@dataclass
class Recorded:
    value: Any
    own: Sequence[Read]
    trail: str
    start: int  # the place of `shared` in the trail
    shared: Sequence[Read]  # what this thread has not sent before
    modules: dict[str, str] | None  # the user's loaded files, if there may be new ones

    def __reduce__(self) -> Any:
        return Recorded, (self.value, self.own, self.trail, self.start, self.shared, self.modules)


class _Sent(threading.local):
    reads = modules = 0


class Trail:
    """What one process has read and written for one run, in order. Its threads share it."""

    def __init__(self, looker: Looker) -> None:
        self.name, self.looker, self.folder = os.urandom(8).hex(), looker, os.getcwd()
        self.reads: list[Read] = []
        self.seen: set[tuple[Kind, str]] = set()
        self.found_by: dict[str, set[Read]] = {}  # the files that an item's path has led to
        self.sent = _Sent()
        # The caches of a Dask worker, or of a program with threads, outlive a run.
        earlier = _latest.get(looker.salt)
        for read in earlier.reads if earlier else ():
            self.add(read.kind, read.name)

    def add(self, kind: Kind, name: str) -> Read | None:
        if (kind, name) in self.seen:
            return None
        read = Read(kind, name) if kind == "written" else self.looker.at(kind, name)
        # In this order, another thread that finds it seen also finds it in the list.
        self.reads.append(read)
        self.seen.add((kind, name))
        return read


class _Call:
    """Listens to one call, or to a thread that a call has started."""

    __slots__ = ("_is_folder", "_named", "_opened", "_own", "_trail", "_written")

    def __init__(self, trail: Trail, named: list[str], is_whole_item: bool) -> None:
        self._trail, self._named, self._is_folder = trail, named, is_whole_item
        self._own: dict[str, Read] = {}
        self._opened: dict[str, str | None] = {}  # with its stamp, if it was open for writing too
        self._written: set[str] = set()

    def on_read(self, path: str, may_write: bool, is_cached: bool = False) -> None:
        trail, path = self._trail, self._from_start(path)
        is_known = path in self._written or ("written", path) in trail.seen
        if is_known or not trail.looker.counts(path):
            return
        if is_cached:  # Items that do not name it may get it from the cache.
            trail.add("path", path)
        if path in self._opened:
            return
        if (name := self._name_for(path)) is None:
            read = trail.add("path", path)
        else:
            read = self._own[path] = trail.looker.at("path", path)
            if name != path:
                trail.found_by.setdefault(name, set()).add(read)
        if read and read.digest != MISSING:
            self._opened[path] = _stamp(path) if may_write else None

    def _name_for(self, path: str) -> str | None:
        """The item's path that is this one, its end, or the folder that it lies in."""
        whole = os.path.normpath(path)
        for name in [path] if path in self._named else self._named:
            part = os.path.normpath(name)
            is_inside = self._is_folder and whole.startswith(part + os.sep)
            if whole == part or whole.endswith(os.sep + part) or is_inside:
                return name
        return None

    def _from_start(self, path: str) -> str:
        has_moved = not os.path.isabs(path) and os.getcwd() != self._trail.folder
        return os.path.abspath(path) if has_moved else path

    def on_write(self, path: str) -> None:
        self._written.add(self._from_start(path))

    def on_variable(self, name: str, is_set: bool) -> None:
        if is_set:
            self._trail.seen.add(("variable", name))
        else:
            self._trail.add("variable", name)

    def on_failure(self) -> None:
        self._trail.reads.append(Read("path", "", "unknown"))

    def for_new_thread(self) -> _Thread:
        return _Thread(self._trail, [], False)

    def finish(self) -> list[Read]:
        """Returns the item's own files."""
        if not (self._named or self._opened or self._written):
            return []
        trail, own, written = self._trail, self._own, self._written
        for path, stamp in self._opened.items():
            now = _stamp(path)
            if now is None or stamp not in (None, now):
                written.add(path)
        for path in written:
            if path in own and path in self._opened and os.path.exists(path):
                own[path] = trail.looker.at("rewritten", path)
            # A temporary file is of no interest, unless it has been noted as an input.
            elif path in own or ("path", path) in trail.seen or os.path.lexists(path):
                trail.add("written", path)
        for name in filter(trail.looker.counts, self._named):
            for read in tuple(trail.found_by.get(name, ())):
                own.setdefault(read.name, read)
            # Native code may have made this file, so it counts as the call has left it.
            if name not in own and name not in written and os.path.exists(name):
                own[name] = trail.looker.at("path", name)
        return list(own.values())


class _Thread(_Call):
    """Nothing tells when its work ends, so a write is noted at once."""

    __slots__ = ()

    def on_write(self, path: str) -> None:
        self._trail.add("written", self._from_start(path))


def _stamp(path: str) -> str | None:
    try:
        return stamp_of(os.stat(path))
    except OSError:
        return None


class Recording:
    """Gives `fn`'s result, as a `Recorded` if there is anything to add."""

    def __init__(self, fn: Callable[[Any], Any], looker: Looker) -> None:
        self.fn, self._looker = fn, looker
        self.__wrapped__ = fn

    def _begin(self) -> Trail:
        hooks.install()
        trail: Trail = vars(self).setdefault("_trail", Trail(self._looker))
        _latest[self._looker.salt] = trail
        for job in list(_latest)[:-_MOST_JOBS]:
            _latest.pop(job, None)
        return trail

    def __call__(self, item: Any) -> Any:
        trail, current = vars(self).get("_trail") or self._begin(), hooks.current
        named = paths_in(item)
        call = _Call(trail, named, bool(named and paths_in(item, 0)))
        current.listener = call
        try:
            value = self.fn(item)
        finally:
            current.listener = None
            own = call.finish()
        sent, modules = trail.sent, None
        if sent.modules != len(sys.modules):
            sent.modules = len(sys.modules)
            modules = sources.loaded_files()
        elif not (own or trail.reads):
            return value
        start, shared = sent.reads, trail.reads[sent.reads :]
        sent.reads += len(shared)
        return Recorded(value, own, trail.name, start, shared, modules)
