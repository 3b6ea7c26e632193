"""Spots where stock is silently wrong. Each alarm needs evidence, not a suspicious look."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import zlib
from collections import defaultdict
from typing import Any

from unstuck._inspect import generators
from unstuck._inspect.fingerprint import raw_file
from unstuck._inspect.walk import FILE, ObjectWalk
from unstuck._loader import messages
from unstuck._loader.protocol import Notes
from unstuck._loader.worker.lane import Lane
from unstuck._report.output import Reporter

_MOST_ITEMS = 512
_ENOUGH_STATES = 12
_STREAM_BATCHES = 4
_RESEEDING = {"seed", "manual_seed", "set_state", "setstate"}


def open_files(walk: ObjectWalk) -> list[tuple[str, io.FileIO]]:
    """Regular files, open for reading, whose offset a fork would share."""
    found = {}
    for ref in reversed(walk.references):
        if issubclass(type(ref.value), FILE) and (file := raw_file(ref.value)):
            with contextlib.suppress(OSError, ValueError):
                if file.readable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    found[id(file)] = ref.path, file
    return list(found.values())


class LaneProbe:
    """In the worker: watches a lane's first items, and leaves what it sees in the lane's notes."""

    def __init__(self, lane: Lane, walk: ObjectWalk, inherited: list[tuple[str, Any]]) -> None:
        self._lane, self._items, self._batches = lane, 0, 0
        suspects = [] if walk.names & _RESEEDING else walk.generators()
        self._generators = {p.path: p.value for p in suspects if not generators.is_global(p.value)}
        self._last = {path: _state(generator) for path, generator in self._generators.items()}
        self._states: dict[str, list[int]] = defaultdict(list)
        # Under a lock that all workers share, seeking and reading one file is sound.
        locked = any("Lock" in type(ref.value).__name__ for ref in walk.of_family("handle"))
        still_used = {id(file) for _, file in open_files(walk)}
        self._files = [
            (path, file, _offset(file))
            for path, file in inherited
            if id(file) in still_used and not locked
        ]
        self._is_aware = "get_worker_info" in walk.names or lane.config.worker_init_fn is not None
        if self._generators or self._files:
            lane.after_item = self._after_item

    def _after_item(self) -> None:
        note = self._lane.note
        for path, generator in list(self._generators.items()):
            if (state := _state(generator)) != self._last[path]:
                self._last[path] = state
                self._states[path].append(state)
                note().draws[path] = type(generator).__name__, self._states[path]
                if len(self._states[path]) >= _ENOUGH_STATES:
                    del self._generators[path]
        for path, file, offset in self._files:
            if _offset(file) not in (offset, None):
                note().moved_file, self._files = (path, str(getattr(file, "name", ""))), []
                break
        self._items += 1
        if self._items >= _MOST_ITEMS or not (self._generators or self._files):
            self._lane.after_item = None

    def see_stream(self, digests: list[int] | None) -> None:
        """The digests of a batch's parts, or None at the stream's end."""
        if self._batches < _STREAM_BATCHES:
            self._batches = self._batches + 1 if digests else _STREAM_BATCHES
            self._lane.note().stream = self._is_aware, digests


def _state(generator: Any) -> int:
    return zlib.crc32(generators.get_state(generator))


def _offset(file: Any) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return os.lseek(file.fileno(), 0, os.SEEK_CUR)
    return None


class DuplicateDetector:
    """In the parent: compares what the lanes have seen."""

    def __init__(self, reporter: Reporter, dataset: object, lanes: int) -> None:
        self._reporter, self._name, self._lanes = reporter, type(dataset).__name__, lanes
        self._draws: dict[str, dict[int, set[int]]] = defaultdict(dict)
        self._streams: dict[int, list[Any]] = defaultdict(list)

    def compare(self, lane: int, notes: Notes) -> None:
        for path, (kind, states) in notes.draws.items():
            others = [seen for other, seen in self._draws[path].items() if other != lane]
            mine = self._draws[path][lane] = set(states)
            # One common state may be a shuffle that all workers are meant to agree on.
            if any(len(mine & seen) >= 3 for seen in others):
                lines = messages.repeated_generator(self._name, path, kind)
                self._reporter.warn_once("repeated_generator", lines, path=path)
        if notes.moved_file:
            path, file = notes.moved_file
            lines = messages.shared_offset(self._name, path, file)
            self._reporter.warn_once("shared_offset", lines, path=path, file=file)
        if notes.stream:
            is_aware, digests = notes.stream
            self._streams[lane].append(digests)
            done = [s for s in self._streams.values() if len(s) == _STREAM_BATCHES or not s[-1]]
            if len(done) == self._lanes and _are_copies(done, is_aware):
                lines = messages.not_sharded(self._name, self._lanes)
                self._reporter.warn_once("not_sharded", lines, dataset=self._name)


def _are_copies(streams: list[list[Any]], is_aware: bool) -> bool:
    first, *others = batches = [[tuple(parts) for parts in s if parts] for s in streams]
    if not first or len({tuple(map(len, stream)) for stream in batches}) > 1:
        return False
    if all(other == first for other in others):
        # Constant data looks the same however it is split.
        return len(set(first)) > 1 or (len(first) == 1 and not is_aware)
    if is_aware or len(first) < _STREAM_BATCHES:
        return False
    # Random augmentation hides the copies, but their labels or ids still run in step.
    columns = [list(zip(*stream, strict=False))[1:] for stream in batches]
    return any(
        len(set(same[0])) == _STREAM_BATCHES and len(set(same)) == 1
        for same in zip(*columns, strict=False)
    )
