"""Lets several lanes share one process, and still behave as if each had its own.

Each gets a copy of the dataset and of the user's globals, closures and class attributes that the
dataset's code can reach. Those and the random streams are swapped when another lane takes its turn.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import threading
import types
from typing import Any

from unstuck._child import generators
from unstuck._child.fingerprint import fingerprint, is_mapped
from unstuck._child.survey import SCALARS, Place, Survey, family, is_users
from unstuck._report import loader as words
from unstuck._report.output import paragraph
from unstuck._torch import private
from unstuck._torch.recipe import Recipe
from unstuck.errors import NotRepeatable

_BUDGET = 50_000
_LARGEST_COPIED = 64 << 20  # a fork would not have copied it either, unless it was written to
_CODE = (types.FunctionType, types.ModuleType, type, staticmethod, classmethod, property)
_ABSENT = object()


class Tenancy:
    def __init__(self, recipe: Recipe, lanes: list[int]) -> None:
        parts = {
            name: getattr(recipe, name) for name in ("dataset", "collate_fn", "worker_init_fn")
        }
        self._survey = survey = Survey(parts, _BUDGET)
        for place in survey.places:
            if isinstance(place.value, threading.Barrier) and family(type(place.value)):
                raise NotRepeatable(paragraph(words.cannot_share(f"{place.path} is a barrier")))
        shared = [place for place in survey.places if place.role == "shared"]
        self._places = [place for place in shared if _is_data(place.value)]
        holders = {
            id(p.holder): p.holder for p in shared if not isinstance(p.holder, types.CellType)
        }
        self._holders = [(holder, set(_names(holder))) for holder in holders.values()]
        arrays = survey.of_family("array") + survey.of_family("tensor")
        self._large = [
            (place, fingerprint(place.value)) for place in arrays if _is_large(place.value)
        ]
        self.recipes = {lanes[0]: recipe}
        self._values = {lanes[0]: [place.value for place in self._places]}
        for lane in lanes[1:]:
            own_parts, self._values[lane] = self._copy((parts, self._values[lanes[0]]))
            self.recipes[lane] = dataclasses.replace(recipe, **own_parts)
        self._random: dict[int, dict[str, bytes]] = {}
        self._current = lanes[0]

    def _copy(self, things: Any) -> Any:
        """As a fork would: what cannot be copied stays shared, and __getstate__ has no say."""
        kept = [
            *generators.global_generators().values(),
            *(place.value for place, _ in self._large),
        ]
        memo: dict[int, Any] = {id(thing): thing for thing in kept}
        shells = []
        for place in self._survey.places:
            thing, kind = place.value, type(place.value)
            if kind in SCALARS or id(thing) in memo:
                continue
            if _is_plain_instance(thing):
                memo[id(thing)] = object.__new__(kind)
                shells.append(thing)
            elif family(kind) in ("handle", "opaque") or not _can_copy(thing):
                memo[id(thing)] = thing
        try:
            for thing in shells:
                vars(memo[id(thing)]).update(copy.deepcopy(vars(thing), memo))
            return copy.deepcopy(things, memo)
        except Exception as error:
            reason = f"the dataset cannot be copied ({type(error).__name__}: {error})"
            raise NotRepeatable(paragraph(words.cannot_share(reason))) from error

    def switch_to(self, lane: int, info: Any) -> None:
        if lane == self._current:
            return
        self._adopt_new_names()
        self._values[self._current] = [_get(place) for place in self._places]
        self._random[self._current] = generators.get_global_state()
        for place, value, before in zip(
            self._places, self._values[lane], self._values[self._current], strict=True
        ):
            if value is not before:
                _put(place, value)
        generators.set_global_state(self._random.get(lane, {}))
        private.set_worker_info(info)
        self._current = lane

    def _adopt_new_names(self) -> None:
        for holder, known in self._holders:
            if len(_names(holder)) != len(known):
                for name in _names(holder).keys() - known:
                    known.add(name)
                    self._places.append(Place(name, None, holder, name, "shared"))
                    for values in self._values.values():
                        values.append(_ABSENT)

    def check(self) -> None:
        for place, before in self._large:
            if fingerprint(place.value) != before:
                reason = f"they write to {place.path}, which is too large to copy for each"
                raise NotRepeatable(paragraph(words.cannot_share(reason)))


def _names(holder: Any) -> Any:
    return holder if isinstance(holder, dict) else vars(holder)


def _is_data(value: object) -> bool:
    return not isinstance(value, _CODE) and not hasattr(type(value), "__get__")


def _is_large(array: Any) -> bool:
    if hasattr(array, "is_shared"):
        return (
            not array.is_cpu
            or array.is_shared()
            or array.numel() * array.itemsize > _LARGEST_COPIED
        )
    return bool(array.nbytes > _LARGEST_COPIED or is_mapped(array))


def _is_plain_instance(thing: object) -> bool:
    kind: Any = type(thing)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return (
        kind.__new__ is object.__new__
        and is_users(kind)
        and hasattr(thing, "__dict__")
        and not has_slots
    )


def _can_copy(thing: Any) -> bool:
    if isinstance(thing, (list, tuple, dict, set, types.MethodType)) or family(type(thing)):
        return True
    with contextlib.suppress(Exception):
        return bool(hasattr(type(thing), "__deepcopy__") or thing.__reduce_ex__(4))
    return False


def _get(place: Place) -> Any:
    if isinstance(place.holder, types.CellType):
        return place.holder.cell_contents
    return _names(place.holder).get(place.key, _ABSENT)


def _put(place: Place, value: object) -> None:
    if value is not _ABSENT:
        place.set(value)
    elif isinstance(place.holder, dict):
        del place.holder[place.key]
    else:
        delattr(place.holder, place.key)
