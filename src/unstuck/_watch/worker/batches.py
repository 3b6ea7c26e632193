"""Notes the batch and the item that a loader is on, in torch's worker or in the loop's process."""

from __future__ import annotations

import os
import sys
import time
import types
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Subset, _utils

from unstuck._inspect.kinds import attributes, container_base, held_by
from unstuck._inspect.walk import ObjectWalk, is_scalar
from unstuck._ipc import slot
from unstuck._ipc.slot import COLLATING, IDLE, STARTING, WORKING
from unstuck._loader.config import LaneConfig, users_parts
from unstuck._loader.wrong_data import LaneProbe
from unstuck._os.views import ALL_MEMORY
from unstuck._watch.note import MOST_LISTED, WorkNote
from unstuck._watch.shield import hide_our_frames, shielded
from unstuck._worker import faults

if TYPE_CHECKING:
    from unstuck._report.trace import Track
    from unstuck._watch.worker.own_slot import OwnSlot
    from unstuck._wrong_data.evidence import Sighting

_SLOW = 0.001  # seconds
_MOST_TRACED = 4096  # indices of a batch
_MOST_PLACES, _MOST_PARTS, _MOST_BYTES = 10_000, 64, 1 << 23  # that are digested
_clock = time.perf_counter


class BatchNotes:
    """Follows one batch at a time. With `is_timed` it also measures, and fills `slow`."""

    def __init__(
        self, fields: slot.Fields, note: WorkNote, track: Track | None, is_timed: bool
    ) -> None:
        self._fields, self._note, self._track = fields, note, track
        self._is_timed = is_timed or track is not None
        self._counts = False
        self._began = self._read = 0.0
        self._traced: dict[str, Any] = {}
        self.is_batched = self.is_stream = False
        self.after_item: Callable[[], None] | None = None
        self.slow: list[tuple[float, str]] = []  # seconds and an index

    def learn(self, dataset: object, is_stream: bool, is_batched: bool) -> None:
        """Call when the dataset is set up."""
        self.is_stream, self.is_batched = is_stream, is_batched
        self._counts = is_batched and _has_torchs_fetcher(is_stream)
        self._counts = self._counts and (is_stream or _reads_item_by_item(dataset))

    def begin(self, number: int, indices: Any) -> Any:
        """Returns what the fetcher is to get in the place of `indices`."""
        fields, note = self._fields, self._note
        note.task, note.listed, note.index = number, 0, -1
        fields.task += 1
        fields.task_ticks, fields.phase = fields.ticks, WORKING
        if self._is_timed:
            self._began, self._read = _clock(), 0.0
        if not self.is_batched:
            note.index = _number(indices)
            fields.ticks += 1
        if not (self.is_batched and type(indices) in (list, tuple)):
            self._traced = {"indices": [note.index]} if note.index >= 0 else {}
            return indices
        first = indices[: _MOST_TRACED if self._track else MOST_LISTED]
        if not self.is_stream and min(numbers := list(map(_number, first)), default=-1) >= 0:
            note.indices[: len(first[:MOST_LISTED])] = numbers[:MOST_LISTED]
            note.listed, self._traced = len(indices), {"indices": numbers}
        return _Counted(self._counting(indices), len(indices)) if self._counts else indices

    def _counting(self, indices: Any) -> Iterator[Any]:
        """A generator is off the stack while the dataset runs, so tracebacks stay stock's."""
        fields, note, ticks = self._fields, self._note, self._fields.ticks_view()
        for index in indices:
            note.index = index if type(index) is int and index < 1 << 63 else _number(index)
            ticks[0] += 1
            if not (self._is_timed or self.after_item):
                yield index
                continue
            began = _clock()
            yield index
            self._note_time(_clock() - began)
            if self.after_item:
                self.after_item()
        fields.phase, self._read = COLLATING, _clock()

    def _note_time(self, seconds: float) -> None:
        if self._is_timed and seconds > _SLOW and self._note.index >= 0:
            self.slow.append((seconds, str(self._note.index)))

    def end(self) -> None:
        fields = self._fields
        if self.after_item and not self._counts:
            self.after_item()
        if self._is_timed:
            began, ended = self._began, _clock()
            read = self._read or ended
            fields.read_ns += int((read - began) * 1e9)
            fields.collate_ns += int((ended - read) * 1e9)
            if not self.is_batched:
                self._note_time(ended - began)
            if track := self._track:
                facts, self._traced = {"worker": self._note.number, **self._traced}, {}
                collating = [track.span("collating", read, ended)] * bool(self._read)
                track.write(track.span("batch", began, ended, **facts), *collating)
        fields.phase = IDLE


class _Counted:
    """A batch's indices, for code of torch's that only iterates over them and asks their number."""

    def __init__(self, indices: Iterator[Any], count: int) -> None:
        self._indices, self._count = indices, count

    def __iter__(self) -> Iterator[Any]:
        return self._indices

    def __len__(self) -> int:
        return self._count


def _number(index: Any) -> int:
    """The index if it is a plain number, or else -1. Anything else may be a secret."""
    kind, numpy = type(index), sys.modules.get("numpy")
    if kind is int or (numpy and kind.__module__ == "numpy" and issubclass(kind, numpy.integer)):
        return int(index) if 0 <= index < 1 << 63 else -1
    return -1


def _has_torchs_fetcher(is_stream: bool) -> bool:
    fetch = _utils.fetch
    kind = fetch._IterableDatasetFetcher if is_stream else fetch._MapDatasetFetcher
    create = torch.utils.data._DatasetKind.create_fetcher
    return getattr(kind.fetch, "__globals__", None) is vars(fetch) and (
        getattr(create, "__globals__", None) is vars(torch.utils.data.dataloader)
    )


def _reads_item_by_item(dataset: object) -> bool:
    """Whether the indices cannot reach a `__getitems__` of the user's, which must get the list."""
    while True:
        members: dict[str, Any] = {}
        for base in reversed(type(dataset).__mro__[:-1]):
            members |= vars(base)
        whole = attributes(dataset).get("__getitems__", members.get("__getitems__"))
        if "__getattr__" in members or type(members.get("__getattribute__")) is types.FunctionType:
            return False
        if whole is None or whole is not vars(Subset).get("__getitems__"):
            return whole is None
        dataset = attributes(dataset).get("dataset")


def lane_config(arguments: dict[str, Any], examines: bool = False) -> LaneConfig:
    """Describe a worker, from the arguments of torch's work loop, to the judges of wrong data."""
    return LaneConfig(
        arguments["dataset"],
        arguments["collate_fn"],
        arguments["init_fn"],
        arguments["dataset_kind"] == torch.utils.data._DatasetKind.Iterable,
        arguments["auto_collation"],
        arguments["drop_last"],
        arguments["num_workers"],
        arguments["base_seed"],
        None,
        examines=examines,
    )


class BatchRecorder:
    """In one of torch's workers."""

    def __init__(self, own: OwnSlot, is_forked: bool) -> None:
        self._own, self._is_forked = own, is_forked
        self._notes = BatchNotes(own.fields, own.note, own.track, own.note.is_sampled)
        self._probe: LaneProbe | None = None
        self._sightings: dict[str, Sighting] = {}
        self._slowest = [_SLOW] * 5

    def follow(self, arguments: dict[str, Any]) -> None:
        """Wrap the methods of this process's copies of the queues, and change the arguments."""
        own, fields, notes = self._own, self._own.fields, self._notes
        get, put = arguments["index_queue"].get, arguments["data_queue"].put
        config = lane_config(arguments, own.note.is_examined)

        faults.stop_recording()  # Our handlers must come after torch's, to pass a crash on to them.

        def set_up(worker: int) -> None:
            """Torch calls this once it has set its signal handlers and the seeds."""
            with shielded:
                faults.record_faults(own.log)
                self._probe = LaneProbe(config, self._is_forked, self._keep)
            try:
                if config.worker_init_fn is not None:
                    config.worker_init_fn(worker)
            except BaseException as error:
                hide_our_frames(error)
                raise
            with shielded:
                self._begin(config)

        def get_indices(*args: Any, **kwargs: Any) -> Any:
            if fields.phase == STARTING:
                own.note_ready()
            fields.phase = IDLE
            order = get(*args, **kwargs)
            if type(order) is tuple:
                with shielded:
                    return order[0], notes.begin(*order)
            return order

        def put_batch(answer: Any, *args: Any, **kwargs: Any) -> None:
            is_batch = type(answer[0]) is int
            with shielded:
                if is_batch:
                    self._end(answer[1])
            put(answer, *args, **kwargs)
            if not is_batch:  # A persistent worker goes on to call iter() on a stream.
                own.note.task, fields.phase = -1, WORKING

        arguments["index_queue"].get, arguments["data_queue"].put = get_indices, put_batch
        arguments["init_fn"] = set_up

    def _begin(self, config: LaneConfig) -> None:
        self._notes.learn(config.dataset, config.iterable, config.batched)
        if not config.examines:
            self._probe = None
        elif self._probe and self._probe.begin(ObjectWalk(users_parts(config), 1000, 0)):
            self._notes.after_item = self._after_item

    def _keep(self, sighting: Sighting) -> None:
        self._sightings[sighting.path] = sighting

    def _after_item(self, has_failed: bool = False) -> None:
        with shielded:
            if not (self._probe and self._probe.after_item(has_failed)):
                self._notes.after_item = None

    def _end(self, batch: object) -> None:
        notes, kind = self._notes, type(batch).__name__
        notes.end()
        if kind == "ExceptionWrapper":
            self._after_item(has_failed=True)
        elif self._probe and self._probe.wants_stream:
            has_ended = kind == "_IterableDatasetStopIteration"
            self._probe.see_stream(None if has_ended else part_digests(batch))
        # Only new records are sent, since the room for mail is small.
        while notes.slow:
            if (slow := notes.slow.pop())[0] > 1.05 * min(self._slowest):
                self._slowest[self._slowest.index(min(self._slowest))] = slow[0]
                self._own.send(slow)
        if self._sightings:
            self._own.send(list(self._sightings.values()))
            self._sightings.clear()


def part_digests(batch: object, most_bytes: int = _MOST_BYTES) -> list[int]:
    """One for all its plain values, and one for each tensor or array. No user's code runs."""
    plain: list[object] = []
    parts: list[int] = []
    waiting: list[Any] = [batch]
    for thing in waiting:  # The list grows meanwhile.
        if is_scalar(thing):
            plain.append(thing)
        elif (data := _bytes_of(thing)) is not None:
            parts.append(zlib.crc32(data) if len(data) <= most_bytes else hash(os.urandom(8)))
        elif len(waiting) < _MOST_PLACES and (container_base(type(thing)) or attributes(thing)):
            waiting += held_by(thing)
        else:  # What cannot be read never passes for a copy.
            plain.append(os.urandom(8))
    return [zlib.crc32(repr(plain).encode()), *parts[:_MOST_PARTS]]


def _bytes_of(array: Any) -> bytes | memoryview | None:
    numpy = sys.modules.get("numpy")
    if numpy and type(array) is numpy.ndarray and not array.dtype.hasobject:
        return bytes(array.tobytes())
    is_plain = type(array) is torch.Tensor and array.is_cpu and array.layout == torch.strided
    if is_plain and not array.is_nested and array.is_contiguous():
        return ALL_MEMORY[array.data_ptr() : array.data_ptr() + array.nbytes]
    return None
