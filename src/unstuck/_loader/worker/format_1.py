"""Restores a lane from a state of format 1. It is imported only for those."""

from __future__ import annotations

import contextlib
from typing import Any

from unstuck._inspect import generators
from unstuck._inspect.changes import Baseline, Snapshot
from unstuck._inspect.walk import TOO_LARGE, family
from unstuck._loader.worker.lane import Lane
from unstuck._loader.worker.looks import checksums, compare, has_state, look_at, walk_lane


class Format1Check:
    """Sets a checkpoint's values, and computes its checksums, by the walk that made them."""

    def __init__(self, lane: Lane) -> None:
        self._lane, self._is_thorough = lane, False
        start = self._look()
        if {why for _, why in start.unknowns} == {TOO_LARGE} and not has_state(lane.dataset):
            self._is_thorough = True
            whole = self._look()
            start, self._is_thorough = (start, False) if whole.unknowns else (whole, True)
        self._baseline = Baseline(start)

    def _look(self) -> Snapshot:
        return look_at(walk_lane(self._lane, self._is_thorough, format_1=True), self._is_thorough)

    def set_values(self, saved: dict[str, Any]) -> None:
        for ref in walk_lane(self._lane, self._is_thorough, format_1=True).references:
            # If a value cannot be set, the check that follows shows it.
            with contextlib.suppress(AttributeError, TypeError):
                if ref.path in saved["values"] and "dataset" not in saved["own"]:
                    ref.set(generators.load_plain(saved["values"][ref.path]))
                elif ref.path in saved["generators"] and family(type(ref.value)):
                    generators.set_state(ref.value, saved["generators"][ref.path])

    def checksums(self) -> tuple[int, int]:
        look = self._look()
        return checksums(compare(self._baseline, look)[1], look, self._lane)
