"""Looks at what a lane can reach, and compares that with an earlier look."""

from __future__ import annotations

import contextlib
import marshal
import time
import zlib
from collections.abc import Collection, Iterable, Iterator

from unstuck._core.paths import without_keys
from unstuck._inspect import generators, kinds
from unstuck._inspect.changes import Baseline, Snapshot, labels_of
from unstuck._inspect.fingerprint import LOW_BITS, fingerprints
from unstuck._inspect.pids import holds_guard
from unstuck._inspect.walk import ObjectWalk, Reference, family, is_readable_generator
from unstuck._loader.worker.lane import Lane

UNSAVED = "changes in a way that cannot be saved"
_MOST_IDLE_GENERATORS = 16
CHEAP = 0.02  # seconds of CPU time that a checkpoint may take without making the next one later

Doubt = tuple[Reference, str]


def walk_lane(lane: Lane, thorough: bool = False, format_1: bool = False) -> ObjectWalk:
    roots = {"dataset": lane.dataset, "collate_fn": lane.config.collate_fn}
    if not lane.is_inline:
        roots["worker_init_fn"] = lane.config.worker_init_fn
    budget, rows = (40_000, 4_000_000) if thorough else (1000, 4000)
    return ObjectWalk(roots, budget, rows, lane.is_inline, (), format_1, thorough and not format_1)


def look_at(walk: ObjectWalk, thorough: bool = False) -> Snapshot:
    return Snapshot(walk, 1 << 29 if thorough else 1 << 21)


def has_state(thing: object) -> bool:
    """Tell whether it follows torchdata's protocol for saving state."""
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


class Pace:
    """Keeps looks at a large dataset to a small part of the time."""

    def __init__(self) -> None:
        self._next = 0.0

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._next

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        cost = time.thread_time() - started
        self._next = time.monotonic() + 30 * cost * (cost > CHEAP)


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


def compare(
    baseline: Baseline, look: Snapshot, also: Collection[str] = ()
) -> tuple[list[Reference], list[Reference], list[Doubt]]:
    """The lane's own places, those of them that have moved, and what cannot be vouched for."""
    references, doubts = look.walk.references, list(look.unknowns)
    own = references[: look.walk.own]
    # With no workers the globals are the whole program's, so only their generators are saved.
    for ref in _without_global_generators(references[len(own) :]):
        if is_readable_generator(ref.value):
            own.append(ref)
        elif baseline.prints.get(ref.path) != look.prints[ref.path]:
            doubts.append((ref, "is a global that has changed"))
    return own, [ref for ref in own if baseline.has_moved(ref, look) or ref.path in also], doubts


def checksums(moved: list[Reference], look: Snapshot, lane: Lane) -> tuple[int, int]:
    """Of all that has moved, and of the part that lies in no container."""
    is_own = lane.owns_random_state and not lane.is_inline
    drawn = zlib.crc32(b"".join(generators.get_global_state().values())) if is_own else 0

    def checksum(part: list[Reference]) -> int:
        numbers = [0 if holds_guard(ref, look.walk) else look.prints[ref.path] or 0 for ref in part]
        pairs = [(ref.path, number & LOW_BITS) for ref, number in zip(part, numbers, strict=True)]
        return zlib.crc32(marshal.dumps(pairs, 2), drawn)

    return checksum(moved), checksum([ref for ref in moved if not is_in_container(ref)])


def describe(doubts: Iterable[Doubt]) -> str:
    """The first of them, in words."""
    texts = (f"{ref.path.removesuffix('.__class__')} {reason}" for ref, reason in doubts)
    return without_keys(next(texts, ""))


def set_generator_states(walk: ObjectWalk, states: dict[str, bytes]) -> None:
    found = _generators_in(walk)
    for label in states.keys() & found.keys():
        generators.set_state(found[label].value, states[label])


def _generators_in(walk: ObjectWalk) -> dict[str, Reference]:
    labels = labels_of(walk)
    return {labels[id(ref)]: ref for ref in _without_global_generators(walk.generators())}


def generator_states(walk: ObjectWalk, moved: list[Reference]) -> dict[str, bytes]:
    drawing, found = {id(ref.value) for ref in moved}, _generators_in(walk).items()
    return {at: generators.get_state(ref.value) for at, ref in found if id(ref.value) in drawing}


def idle_generator_states(walk: ObjectWalk, moved: list[Reference]) -> dict[str, bytes]:
    """Of the first few that have not moved: one that had no seed is another in the next run."""
    drawing = {id(ref.value) for ref in moved}
    idle = [pair for pair in _generators_in(walk).items() if id(pair[1].value) not in drawing]
    return {at: generators.get_state(ref.value) for at, ref in idle[:_MOST_IDLE_GENERATORS]}


def _without_global_generators(references: list[Reference]) -> list[Reference]:
    is_global = generators.is_global
    return [p for p in references if not (family(type(p.value)) and is_global(p.value))]


def is_in_container(ref: Reference) -> bool:
    kind = type(ref.value)
    is_one = kinds.container_base(kind) not in (None, tuple, frozenset) or kind is bytearray
    return is_one or ("[" in ref.path and family(kind) != "generator")
