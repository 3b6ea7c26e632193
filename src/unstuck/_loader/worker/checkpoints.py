"""Takes a lane's checkpoints, and starts a lane from one."""

from __future__ import annotations

import copy
import time
from collections.abc import Collection
from typing import Any

from unstuck._core.replay import Checkpoint
from unstuck._inspect import generators
from unstuck._inspect.changes import Baseline, Changes, Snapshot, apply_changes
from unstuck._inspect.fingerprint import LOW_BITS, fingerprints
from unstuck._inspect.pids import stray_pids
from unstuck._inspect.walk import TOO_LARGE, ObjectWalk, Reference
from unstuck._loader.worker.lane import Lane
from unstuck._loader.worker.looks import (
    CHEAP,
    UNSAVED,
    Doubt,
    checksums,
    compare,
    describe,
    generator_states,
    has_state,
    idle_generator_states,
    is_in_container,
    look_at,
    set_generator_states,
    walk_lane,
)
from unstuck._loader.worker.stream_marks import StreamMarks

MOST_SAVED = 1 << 20  # bytes of changed values in the checkpoint of a loader that is resumed
_MOST_SAVED_FOR_RECOVERY = 1 << 14
_MOST_PATHS = 500
_LEAST_GAP = 1.0  # seconds, below which a replay costs less than a checkpoint
_STATEFUL_GAP = 8  # batches
_RECYCLING_GAP = 2


class Checkpointer:
    """Make it once the lane is set up: what differs from then on is state that has moved."""

    def __init__(self, lane: Lane, walk: ObjectWalk) -> None:
        self.lane, config = lane, lane.config
        start, self._is_thorough = look_at(walk), False
        # Only a loader that is meant to be resumed pays for reading a large dataset whole.
        is_visible = all(reason == TOO_LARGE for _, reason in start.unknowns)
        lives_on = lane.is_inline or config.persistent  # No replay reaches its earlier epochs.
        if config.stateful and (is_visible or lives_on) and not has_state(lane.dataset):
            whole = look_at(walk_lane(lane, thorough=True), thorough=True)
            start, self._is_thorough = (start, False) if whole.unknowns else (whole, True)
        self._baseline = Baseline(start)
        self._first = idle_generator_states(start.walk, []) if config.stateful else {}
        self._gap = _RECYCLING_GAP if config.max_memory else _STATEFUL_GAP * config.stateful
        self._since = self._gap  # An early checkpoint tells at once what cannot be saved.
        self._next = 0.0 if self._gap else time.monotonic() + _LEAST_GAP
        self.released: Any = None  # checks a restored state of format 1
        self._marks, self._has_read = StreamMarks(), False
        self.moved: list[str] = []  # the first paths that had moved at the last checkpoint

    @property
    def is_resting(self) -> bool:
        """Whether the last checkpoint took so long that another should wait."""
        return time.monotonic() < self._next

    def is_due(self) -> bool:
        """Call once for each batch."""
        self._since, self._has_read = self._since + 1, True
        return self._since >= self._gap and not self.is_resting

    def note_reading(self) -> None:
        self._has_read = True

    def take(self, boundary: bool = False, also: Collection[str] = ()) -> Checkpoint:
        """The paths in `also` count as moved: they had in a run that began with other values."""
        lane, started = self.lane, time.thread_time()
        if boundary and (self._has_read or lane.stream is not None):
            self._marks.remove(lane.dataset)
        look = look_at(self._walk(), self._is_thorough)
        own, moved, doubts = compare(self._baseline, look, also)
        self.moved = [ref.path for ref in moved[:_MOST_PATHS]]
        random_state = generators.get_global_state() if lane.owns_random_state else {}
        checkpoint = Checkpoint(*checksums(moved, look, lane), None, boundary)
        if released := self.released:
            self.released, (checkpoint.whole, checkpoint.core) = None, released.checksums()
        checkpoint.first_generators, self._first = self._first, {}
        states = self._own_states(boundary)
        # Where a stream stands lies in its frame, which only its own state can bring back.
        if boundary or states or not lane.config.iterable:
            checkpoint.saved = {
                "generators": generator_states(look.walk, moved),
                "idle": idle_generator_states(look.walk, moved),
                "random": random_state,
                "changes": b"",
                "own": states,
                "filled": self._marks.filled(lane.dataset) if states else [],
                "ended": lane.ended,
                "boundary": boundary,
            }
        if strays := [(ref, "may hold the pid") for ref in stray_pids(moved, look.walk)]:
            checkpoint.unsaved, doubts = describe(strays), doubts + strays
        else:
            self._add_changes(checkpoint, look, own)
        if not checkpoint.has_own_state:
            doubts += [] if checkpoint.is_complete else self._beyond_checksums(look, moved)
            checkpoint.unchecked = describe(doubts)
            sampled = {id(ref) for ref in look.walk.sampled}
            checkpoint.unchecked_core = describe(
                pair for pair in doubts if id(pair[0]) in sampled or not is_in_container(pair[0])
            )
        self._since, cost = 0, time.thread_time() - started
        if not self._gap:
            self._next = time.monotonic() + max(_LEAST_GAP, 200 * cost)
        else:
            self._next = time.monotonic() + 30 * cost * (cost > CHEAP and self._is_thorough)
        return checkpoint

    def _own_states(self, boundary: bool) -> dict[str, Any]:
        lane = self.lane
        owners = {"dataset": lane.dataset}
        if not boundary and lane.stream is not lane.dataset:
            owners["stream"] = lane.stream
        return {
            name: copy.deepcopy(owner.state_dict())
            for name, owner in owners.items()
            if lane.config.stateful and has_state(owner)
        }

    def _add_changes(self, checkpoint: Checkpoint, look: Snapshot, own: list[Reference]) -> None:
        config = self.lane.config
        most = MOST_SAVED if config.stateful else _MOST_SAVED_FOR_RECOVERY
        changes = Changes(self._baseline, look, own, most)
        checkpoint.unsaved = describe((ref, UNSAVED) for ref in changes.unsaved)
        if changes.grown:
            checkpoint.growing, checkpoint.size = describe([(changes.grown, "grows")]), changes.size
        if not checkpoint.saved or (config.iterable and not checkpoint.boundary):
            return
        # A flag such as `opened = True` must not come back without the file that it speaks of.
        if all(map(is_in_container, changes.unsaved)):
            checkpoint.saved["changes"] = changes.to_bytes()
        checkpoint.is_complete = not changes.unsaved

    def _beyond_checksums(self, look: Snapshot, moved: list[Reference]) -> list[Doubt]:
        """What has changed in a way that a checksum would not show."""
        found = [(ref, UNSAVED) for ref in moved if (look.prints[ref.path] or 0) > LOW_BITS]
        gone = [p for p in self._baseline.prints if p not in look.prints and "[" not in p]
        return found + [(Reference(path, None), "is gone") for path in gone[:1]]

    def restore(self, saved: dict[str, Any]) -> None:
        """Call in the place of the lane's first begin_epoch()."""
        self._first, self._has_read = {}, not saved.get("boundary")
        try:
            self._restore(saved)
        except Exception as error:
            if not self.lane.is_inline:  # A worker that is half restored must give no batch.
                self.lane.setup_error = error
            raise

    def _restore(self, saved: dict[str, Any]) -> None:
        lane, own = self.lane, saved.get("own", {})
        if "first" in saved:
            self._set_generators({}, saved["first"])
            lane.begin_epoch()
            return
        if "values" in saved:
            from unstuck._loader.worker.format_1 import Format1Check

            self.released = self.released or Format1Check(lane)
        elif saved["changes"]:
            apply_changes(saved["changes"], self._walk())
        if "dataset" in own and lane.config.iterable and "filled" in saved:
            self._marks.load(lane.dataset, own["dataset"], saved["filled"], saved["boundary"])
        elif "dataset" in own:
            lane.dataset.load_state_dict(copy.deepcopy(own["dataset"]))
        if not (saved["boundary"] and lane.config.iterable):
            lane.begin_epoch()
            if "stream" in own:
                lane.stream.load_state_dict(copy.deepcopy(own["stream"]))
        if "values" in saved:
            self.released.set_values(saved)
        else:
            self._set_generators(saved["generators"], saved["idle"])
        lane.ended = saved["ended"]
        generators.set_global_state(saved["random"])

    def _set_generators(self, moved: dict[str, bytes], idle: dict[str, bytes]) -> None:
        if moved or idle:
            set_generator_states(walk := self._walk(), moved | idle)
            # An idle one had begun in this state, so it has not moved here either.
            prints = fingerprints(walk, 0)
            self._baseline.prints |= {path: prints[path] for path in idle.keys() & prints.keys()}

    def _walk(self) -> ObjectWalk:
        return walk_lane(self.lane, self._is_thorough)
