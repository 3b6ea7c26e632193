"""Spots where a loader's workers are silently wrong. Each alarm needs evidence."""

from __future__ import annotations

import re
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from unstuck._inspect import generators
from unstuck._inspect.bytecode import names_in
from unstuck._inspect.walk import ObjectWalk
from unstuck._loader import epochs
from unstuck._loader.config import LaneConfig
from unstuck._os.stacks import source_line
from unstuck._report.output import Reporter
from unstuck._wrong_data import messages
from unstuck._wrong_data.code import WorkerCode
from unstuck._wrong_data.draws import checksum
from unstuck._wrong_data.evidence import Drew, Evidence, Sighting, Streamed
from unstuck._wrong_data.probe import Probe

_STREAM_BATCHES = 4
_NOISE = re.compile(r"normal|gauss|randn|uniform")
_MOVES = 3  # Fewer may be a shuffle that all workers are meant to agree on.


class LaneProbe(Probe):
    """In the worker: watches its first items, and tells what it sees.

    Make it before worker_init_fn runs.
    """

    def __init__(
        self, config: LaneConfig, is_forked: bool, tell: Callable[[Sighting], None]
    ) -> None:
        super().__init__(is_forked and config.lanes > 1, _MOVES, tell)
        self._config, self._tell_of_stream, self._batches = config, tell, 0
        may_spoil = config.examines and _may_seed_badly(config.worker_init_fn)
        self._seeded = _global_states() if may_spoil and not config.seed_per_item else {}

    def begin(self, walk: ObjectWalk) -> bool:
        self._may_shard = "get_worker_info" in walk.names or self._config.worker_init_fn is not None
        return self._config.examines and super().begin(walk)

    def _libraries(self, code: WorkerCode) -> list[str]:
        """torch seeds the global generators well, so only worker_init_fn can spoil them."""
        now = _global_states() if self._seeded else {}
        return [name for name, state in self._seeded.items() if now[name] != state]

    @property
    def wants_stream(self) -> bool:
        config = self._config
        return config.iterable and config.lanes > 1 and self._batches < _STREAM_BATCHES

    def see_stream(self, digests: list[int] | None) -> None:
        """Call while it `wants_stream`: with the digests of a batch's parts, or None at the end."""
        self._batches = self._batches + 1 if digests else _STREAM_BATCHES
        self._tell_of_stream(Streamed(self._may_shard, digests))


def _may_seed_badly(worker_init_fn: Any) -> bool:
    """The recipe of torch's manual, which starts from initial_seed(), needs no watching."""
    if type(worker_init_fn) is types.FunctionType:
        return "initial_seed" not in names_in(worker_init_fn.__code__)
    return worker_init_fn is not None


def _global_states() -> dict[str, int]:
    return {name: checksum(each) for name, each in generators.global_generators().items()}


class DuplicateDetector:
    """In the parent: compares what the lanes have seen, with each other and with the last epoch."""

    def __init__(self, reporter: Reporter, config: LaneConfig, loader: object) -> None:
        """`loader` is anything that stands for the loader, and lasts as long."""
        self._reporter, self._lanes = reporter, config.lanes
        self._name = type(config.dataset).__name__
        self._draws: dict[str, dict[int, Drew]] = defaultdict(dict)
        self._streams: dict[int, list[Any]] = defaultdict(list)
        self._epoch = epochs.begin(loader, config, self._draws)
        self._users: dict[int, set[int]] = defaultdict(set)  # the lanes that use a descriptor
        self._has_set_up = config.worker_init_fn is not None
        self._judged: set[str] = set()
        self._is_split_stream = False

    @property
    def examines(self) -> bool:
        return self._epoch is not None

    def count_batches(self, done: int) -> None:
        if self._epoch:
            self._epoch.batches = done

    def compare(self, lane: int, sightings: Collection[Sighting]) -> None:
        """Call with all that a lane has told during one batch."""
        self._is_split_stream |= any(isinstance(s, Streamed) and s.may_shard for s in sightings)
        for evidence in sightings:
            if isinstance(evidence, Streamed):
                self._compare_streams(lane, evidence)
            elif not isinstance(evidence, Drew):
                users = self._users[evidence.descriptor]
                users.add(lane)
                # worker_init_fn may have given each worker another of the parent's descriptors.
                if len(users) > self._has_set_up:
                    lines = messages.shared(
                        evidence, self._name, "torch's loader", "worker_init_fn"
                    )
                    self._warn(evidence.kind, lines, evidence)
            else:
                self._draws[evidence.path][lane] = evidence
                self._compare_draws(lane, evidence)

    def _compare_streams(self, lane: int, streamed: Streamed) -> None:
        self._streams[lane].append(streamed.digests)
        done = [s for s in self._streams.values() if len(s) == _STREAM_BATCHES or not s[-1]]
        if len(done) == self._lanes and _are_copies(done, streamed.may_shard):
            lines = messages.not_sharded(self._name, self._lanes)
            self._reporter.warn_once("not_sharded", lines, dataset=self._name)

    def _compare_draws(self, lane: int, drew: Drew) -> None:
        others = [theirs for other, theirs in self._draws[drew.path].items() if other != lane]
        before = self._epoch and self._epoch.before.get(drew.path, {}).get(lane)
        if any(_draw_alike(drew, theirs) for theirs in others):
            # Workers that split one stream among them may have to agree on its order.
            if self._is_split_stream and not (
                drew.where and _NOISE.search(source_line(drew.where))
            ):
                return
            kind, lines = "repeated_generator", messages.repeated_generator(drew, self._name)
        elif before and before.start == drew.start and before.went_on and drew.went_on:
            # If the workers start alike too, the other warning says more.
            if any(drew.start == d.start for d in self._twins_before(lane, drew.path)):
                return
            kind, lines = "repeated_epoch", messages.repeated_epoch(drew, self._name)
        else:
            return
        # An evaluation does well to see the same data each time, and may seed its workers for that.
        # But copies of the dataset's own generator repeat each other within one pass.
        may_be_meant = kind == "repeated_epoch" or not drew.type_name
        if drew.path in self._judged or (may_be_meant and epochs.is_evaluating(sys._getframe())):
            self._judged.add(drew.path)
        else:
            self._warn(kind, lines, drew)

    def _twins_before(self, lane: int, path: str) -> list[Drew]:
        assert self._epoch
        draws = self._epoch.before[path].items()
        return [drew for other, drew in draws if other != lane and len(drew.states) >= _MOVES]

    def _warn(self, kind: str, lines: list[str], evidence: Evidence) -> None:
        if evidence.path not in self._judged:
            self._judged.add(evidence.path)
            self._reporter.warn_once(kind, lines, **evidence.facts())


def _draw_alike(one: Drew, other: Drew) -> bool:
    if one.start == other.start and one.went_on and other.went_on:
        return min(len(one.states), len(other.states)) >= _MOVES
    # A library may seed a global generator for each item, and then states recur by design.
    return bool(one.type_name) and len({*one.states} & {*other.states}) >= _MOVES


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
