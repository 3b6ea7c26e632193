"""Takes a lane's checkpoints, and starts a lane from one."""

from __future__ import annotations

import contextlib
import copy
import marshal
import pickle
import time
import zlib
from collections.abc import Iterable
from typing import Any

from unstuck._core.replay import Checkpoint
from unstuck._inspect import generators, kinds
from unstuck._inspect.fingerprint import LOW_BITS, fingerprints, unknowns
from unstuck._inspect.walk import (
    TOO_LARGE,
    ObjectWalk,
    Reference,
    family,
    is_readable_generator,
    is_scalar,
)
from unstuck._loader.worker.lane import Lane

_LEAST_GAP = 1.0  # seconds, below which a replay costs less than a checkpoint
_STATEFUL_GAP = 8  # batches
_RECYCLING_GAP = 2
_CHEAP = 0.02  # seconds of CPU time that a checkpoint may take without making the next one later


def walk_lane(lane: Lane, thorough: bool = False) -> ObjectWalk:
    roots = {"dataset": lane.dataset, "collate_fn": lane.config.collate_fn}
    if not lane.is_inline:
        roots["worker_init_fn"] = lane.config.worker_init_fn
    if thorough:
        return ObjectWalk(roots, 40_000, 4_000_000, lane.is_inline)
    return ObjectWalk(roots, 1000, 4000, lane.is_inline)


def has_state(thing: object) -> bool:
    """Tell whether it follows torchdata's protocol for saving state."""
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


class _Snapshot:
    """A lane's state at one moment, as far as it can be seen."""

    def __init__(self, walk: ObjectWalk, thorough: bool = False) -> None:
        self.walk = walk
        self.prints = fingerprints(self.walk, 1 << 29 if thorough else 1 << 21)
        self.unknowns = list(unknowns(self.walk, self.prints))

    def is_only_too_large(self) -> bool:
        return {reason for _, reason in self.unknowns} == {TOO_LARGE}


class ChangeDetector:
    """Tells whether reading leaves anything behind in a dataset, such as a file opened lazily."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._before = self._look()

    def _look(self) -> dict[str, int | None]:
        walk = walk_lane(self._lane)
        walk.references = _without_global_generators(walk.references)
        return fingerprints(walk)

    def has_changed(self) -> bool:
        return self._look() != self._before


class Checkpointer:
    """Make it once the lane is set up: what differs from then on is state that has moved."""

    def __init__(self, lane: Lane, walk: ObjectWalk) -> None:
        self.lane, config = lane, lane.config
        start, self._is_thorough = _Snapshot(walk), False
        # Only a loader that is meant to be resumed pays for reading a large dataset whole.
        if config.stateful and start.is_only_too_large() and not has_state(lane.dataset):
            whole = _Snapshot(walk_lane(lane, thorough=True), thorough=True)
            start, self._is_thorough = (start, False) if whole.unknowns else (whole, True)
        self._at_start = start.prints
        self._gap = _RECYCLING_GAP if config.max_memory else _STATEFUL_GAP * config.stateful
        self._since = 0
        self._next = 0.0 if self._gap else time.monotonic() + _LEAST_GAP

    def is_due(self) -> bool:
        """Call once for each batch."""
        self._since += 1
        return self._since >= self._gap and time.monotonic() >= self._next

    def take(self, boundary: bool = False, is_frequent: bool = False) -> Checkpoint:
        """With `is_frequent`, a costly look that is not yet due gives way to a partial one."""
        lane, started = self.lane, time.thread_time()
        is_too_soon = is_frequent and time.monotonic() < self._next
        thorough = self._is_thorough and not is_too_soon
        look = _Snapshot(walk_lane(lane, thorough), thorough)
        moved, unknown = self._compare(look)
        random_state = generators.get_global_state() if lane.owns_random_state else {}
        drawn = 0 if lane.is_inline else zlib.crc32(b"".join(random_state.values()))
        whole, core = (
            zlib.crc32(marshal.dumps([(p.path, _low(look.prints[p.path])) for p in part], 2), drawn)
            for part in (moved, [ref for ref in moved if not _is_in_container(ref)])
        )
        checkpoint = Checkpoint(whole, core, self._save(moved, boundary), boundary)
        if checkpoint.saved:
            checkpoint.saved["random"] = random_state
        # A state_dict() is taken as the user's word for whatever cannot be seen.
        if not (checkpoint.saved and checkpoint.saved["own"]):
            checkpoint.unchecked = _first(unknown)
            sampled = {id(ref) for ref in look.walk.sampled}
            checkpoint.unchecked_core = _first(
                pair for pair in unknown if id(pair[0]) in sampled or not _is_in_container(pair[0])
            )
        self._since, cost = 0, time.thread_time() - started
        if not self._gap:
            self._next = time.monotonic() + max(_LEAST_GAP, 200 * cost)
        elif thorough:
            self._next = time.monotonic() + 30 * cost * (cost > _CHEAP)
        return checkpoint

    def _compare(self, look: _Snapshot) -> tuple[list[Reference], list[tuple[Reference, str]]]:
        """The places that have moved, and those of which that cannot be told or checked."""
        references, unknown, before = look.walk.references, list(look.unknowns), self._at_start
        own = references[: look.walk.own]
        # With no workers the globals are the whole program's, so only their generators are saved.
        for ref in _without_global_generators(references[len(own) :]):
            if is_readable_generator(ref.value):
                own.append(ref)
            elif before.get(ref.path) != look.prints[ref.path]:
                unknown.append((ref, "is a global that has changed"))
        moved = [ref for ref in own if look.prints[ref.path] not in (None, before.get(ref.path))]
        unknown += [(p, "has changed") for p in moved if (look.prints[p.path] or 0) > LOW_BITS]
        gone = [path for path in before if path not in look.prints and "[" not in path]
        return moved, unknown + [(Reference(path, None), "is gone") for path in gone[:1]]

    def _save(self, moved: list[Reference], boundary: bool) -> dict[str, Any] | None:
        lane = self.lane
        owners = {"dataset": lane.dataset}
        if not boundary and lane.stream is not lane.dataset:
            owners["stream"] = lane.stream
        own = {
            name: copy.deepcopy(owner.state_dict())
            for name, owner in owners.items()
            if lane.config.stateful and has_state(owner)
        }
        if lane.config.iterable and not (boundary or own):
            return None
        drawing = [ref for ref in moved if is_readable_generator(ref.value)]
        plain = [p for p in moved if is_scalar(p.value) and not _is_in_container(p)]
        # A flag such as `opened = True` must not come back without the file that it speaks of.
        others = [p for p in moved if not _is_in_container(p) and not is_scalar(p.value)]
        values = plain if len(others) == len(drawing) else []
        return {
            "generators": {ref.path: generators.get_state(ref.value) for ref in drawing},
            "values": {ref.path: pickle.dumps(ref.value, 4) for ref in values},
            "own": own,
            "ended": lane.ended,
            "boundary": boundary,
            "complete": len(drawing) + len(values) == len(moved) or "dataset" in own,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """Call in the place of the lane's first begin_epoch()."""
        lane, own = self.lane, saved["own"]
        if "dataset" in own:
            lane.dataset.load_state_dict(own["dataset"])
        if not (saved["boundary"] and lane.config.iterable):
            lane.begin_epoch()
            if "stream" in own:
                lane.stream.load_state_dict(own["stream"])
        for ref in walk_lane(lane, self._is_thorough).references:
            with contextlib.suppress(AttributeError, TypeError):
                # If a value cannot be set, the check that follows shows it.
                if ref.path in saved["values"] and "dataset" not in own:
                    ref.set(generators.load_plain(saved["values"][ref.path]))
                elif ref.path in saved["generators"] and family(type(ref.value)):
                    generators.set_state(ref.value, saved["generators"][ref.path])
        lane.ended = saved["ended"]
        generators.set_global_state(saved["random"])


def _low(number: int | None) -> int:
    return (number or 0) & LOW_BITS


def _first(unknown: Iterable[tuple[Reference, str]]) -> str:
    return next((f"{p.path.removesuffix('.__class__')} {reason}" for p, reason in unknown), "")


def _without_global_generators(references: list[Reference]) -> list[Reference]:
    is_global = generators.is_global
    return [p for p in references if not (family(type(p.value)) and is_global(p.value))]


def _is_in_container(ref: Reference) -> bool:
    kind = type(ref.value)
    is_one = kinds.container_base(kind) not in (None, tuple, frozenset) or kind is bytearray
    return is_one or ("[" in ref.path and family(kind) != "generator")
