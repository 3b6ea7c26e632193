"""In a worker: looks at its first items, ever more rarely, and then stops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from unstuck._inspect.walk import ObjectWalk
from unstuck._wrong_data import descriptors, draws
from unstuck._wrong_data.code import WorkerCode
from unstuck._wrong_data.evidence import Evidence, Watch

_EVERY_ITEM_UP_TO = 8
_MOST_ITEMS = 512


class Probe:
    """Nothing that goes wrong in it reaches the job.

    `is_forked` says that the worker was forked from the program, and so shares its descriptors.
    Each generator is watched for so many `moves`.
    """

    def __init__(self, is_forked: bool, moves: int, tell: Callable[[Evidence], None]) -> None:
        self._is_forked, self._moves, self._tell, self._items = is_forked, moves, tell, 0
        self.watches: list[Watch] = []

    def begin(self, walk: ObjectWalk) -> bool:
        """Returns whether to call after_item()."""
        with contextlib.suppress(Exception):
            code = WorkerCode(walk)
            self.watches += draws.own_generators(walk, code, self._moves)
            self.watches += draws.global_generators(code, self._moves, self._libraries(code))
            self.watches += descriptors.inherited(walk, code) if self._is_forked else []
        return bool(self.watches)

    def _libraries(self, code: WorkerCode) -> list[str]:
        """Those whose global generators to watch."""
        return draws.libraries_drawn_from(code)

    def after_item(self, has_failed: bool = False) -> bool:
        """Returns whether to go on calling it."""
        self._items = items = self._items + 1
        if has_failed or items <= _EVERY_ITEM_UP_TO or not items & (items - 1):
            self.watches = [w for w in self.watches if self._look(w) and items < _MOST_ITEMS]
        return bool(self.watches)

    def _look(self, watch: Watch) -> bool:
        try:
            if evidence := watch.look():
                self._tell(evidence)
        except Exception:
            return False
        return not watch.is_done
