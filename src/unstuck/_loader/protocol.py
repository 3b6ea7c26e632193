"""The messages between a loader and its workers, apart from `Fetch` and `Batch`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from unstuck._core.frames import Frame
from unstuck._core.replay import Checkpoint
from unstuck._ipc.failure import Failure
from unstuck._ipc.protocol import Record
from unstuck._wrong_data.evidence import Sighting

# The flags of a Fetch
FLAT = 1  # The order is a parcel, not a bare pickle.
DETAILED = 2  # It is a whole Order, not only indices.
REPLAY = 4  # Answer with the digest alone.
TRACE = 8  # Note each line, in case the process dies without a word.
SAMPLED = 16  # The digest samples large parts, as those in the states of release 0.1.0 do.


@dataclass
class OpenLanes(Record):
    starts: bytes  # a parcel of each lane's saved state, which may hold the user's objects
    may_recycle: bool
    written: set[str]  # the paths of large data of which each lane needs a copy
    name: str  # the worker's


@dataclass
class BeginEpoch(Record):
    lane: int
    shared_seed: int | None
    is_replay: bool


@dataclass
class CheckState(Record):
    lane: int


class Done(Record):
    """The lanes are open, or the epoch has begun."""


@dataclass
class StateChecked(Record):
    whole: int
    core: int


@dataclass
class NoBatch(Record):
    """The answer to a Fetch that raised or found its stream ended, or that was only replayed."""

    digest: int
    failure: Failure | None = None
    place: int = 0
    has_ended: bool = False


@dataclass
class CannotShare(Record):
    message: str


@dataclass
class WroteSharedData(Record):
    path: str


@dataclass
class Notes:
    """What else happened as a batch was read. An offset is an item's place in the batch."""

    slow: list[tuple[float, Any]] = field(default_factory=list)  # seconds, and the index
    retried: list[tuple[int, str]] = field(default_factory=list)  # an offset, and why
    skipped: list[tuple[int, str, Frame | None]] = field(default_factory=list)  # and why, where
    stand_in: int | None = None
    checkpoint: Checkpoint | None = None
    outgrown: int = 0  # the worker's memory, if that has passed max_memory
    fits_inline: bool | None = None
    sightings: dict[str, Sighting] = field(default_factory=dict)  # of wrong data, by their paths


@dataclass
class Noted(Record):
    """It comes just before the answer that it belongs to."""

    notes: bytes  # a parcel, since indices and checkpoints may hold the user's objects
