"""Takes a lane's marks, and starts a lane from one."""

from __future__ import annotations

import contextlib
import copy
import marshal
import pickle
import time
import zlib
from typing import Any

from unstuck._child import generators
from unstuck._child.fingerprint import fingerprints
from unstuck._child.survey import SCALARS, Place, Survey, family
from unstuck._core.recovery import Mark
from unstuck._torch.lane import Lane

_LEAST_GAP = 1.0  # seconds. Below this, replaying costs less than marking.
_STATEFUL_GAP = 8  # batches
_RECYCLING_GAP = 2


def survey_lane(lane: Lane) -> Survey:
    if lane.is_inline:
        return Survey({"dataset": lane.dataset}, with_globals=False)
    roots = {"dataset": lane.dataset, "collate_fn": lane.recipe.collate_fn}
    return Survey({**roots, "worker_init_fn": lane.recipe.worker_init_fn})


def has_state(thing: object) -> bool:
    """torchdata's protocol."""
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


class Footprints:
    """Tells whether reading leaves anything behind in a dataset, such as a file opened lazily."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._before = self._look()

    def _look(self) -> dict[str, int]:
        survey = survey_lane(self._lane)
        reseeded = set(map(id, generators.global_generators().values()))
        survey.places = [place for place in survey.places if id(place.value) not in reseeded]
        return fingerprints(survey)

    def are_left(self) -> bool:
        return self._look() != self._before


class Marker:
    """Make it once the lane is set up: what differs from then on is state that has moved."""

    def __init__(self, lane: Lane, survey: Survey) -> None:
        self.lane = lane
        self._at_start = fingerprints(survey)
        recipe = lane.recipe
        self._gap = _RECYCLING_GAP if recipe.max_memory else _STATEFUL_GAP * recipe.stateful
        self._since = 0
        self._next = time.monotonic() + _LEAST_GAP

    def is_due(self) -> bool:
        """Call once for each batch."""
        self._since += 1
        return self._since >= self._gap if self._gap else time.monotonic() >= self._next

    def take(self, boundary: bool = False) -> Mark:
        started = time.monotonic()
        survey = survey_lane(self.lane)
        now = fingerprints(survey)
        moved = [
            place for place in survey.places if self._at_start.get(place.path) != now[place.path]
        ]
        random_state = generators.get_global_state() if self.lane.owns_random_state else {}
        core = [place for place in moved if not _is_in_container(place)]
        drawn = 0 if self.lane.is_inline else zlib.crc32(b"".join(random_state.values()))
        whole, core_print = (
            zlib.crc32(marshal.dumps([(p.path, now[p.path]) for p in places], 2), drawn)
            for places in (moved, core)
        )
        saved = self._save(moved, boundary)
        if saved:
            saved["random"] = random_state
        self._since = 0
        self._next = time.monotonic() + max(_LEAST_GAP, 200 * (time.monotonic() - started))
        return Mark(whole, core_print, saved, boundary)

    def _save(self, moved: list[Place], boundary: bool) -> dict[str, Any] | None:
        lane = self.lane
        owners = {"dataset": lane.dataset}
        if not boundary and lane.stream is not lane.dataset:
            owners["stream"] = lane.stream
        own = {
            name: copy.deepcopy(owner.state_dict())
            for name, owner in owners.items()
            if lane.recipe.stateful and has_state(owner)
        }
        if lane.recipe.iterable and not (boundary or own):
            return None
        drawing = [place for place in moved if family(type(place.value)) == "generator"]
        plain = [p for p in moved if type(p.value) in SCALARS and not _is_in_container(p)]
        # A flag such as `opened = True` must not come back without the file that it speaks of.
        others = [p for p in moved if not _is_in_container(p) and type(p.value) not in SCALARS]
        values = plain if len(others) == len(drawing) else []
        return {
            "generators": {place.path: generators.get_state(place.value) for place in drawing},
            "values": {place.path: pickle.dumps(place.value, 4) for place in values},
            "own": own,
            "ended": lane.ended,
            "boundary": boundary,
            "complete": len(drawing) + len(values) == len(moved) or "dataset" in own,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """In the place of the lane's first begin_epoch()."""
        lane, own = self.lane, saved["own"]
        if "dataset" in own:
            lane.dataset.load_state_dict(own["dataset"])
        if not (saved["boundary"] and lane.recipe.iterable):
            lane.begin_epoch()
            if "stream" in own:
                lane.stream.load_state_dict(own["stream"])
        for place in survey_lane(lane).places:
            with contextlib.suppress(AttributeError, TypeError):  # the check will show it
                if place.path in saved["values"] and "dataset" not in own:
                    place.set(generators.load_plain(saved["values"][place.path]))
                elif place.path in saved["generators"] and family(type(place.value)):
                    generators.set_state(place.value, saved["generators"][place.path])
        lane.ended = saved["ended"]
        generators.set_global_state(saved["random"])


def _is_in_container(place: Place) -> bool:
    containers = (list, dict, set, bytearray)
    is_one = isinstance(place.value, containers) or type(place.value).__name__ == "deque"
    return is_one or ("[" in place.path and family(type(place.value)) != "generator")
