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

    `marker` is for descriptors.inherited(), or None if the worker was not forked from the program.
    `libraries` says whose global generators to watch, and `moves` for how many moves.
    """

    def __init__(
        self,
        walk: ObjectWalk,
        marker: list[None] | None,
        libraries: Callable[[WorkerCode], list[str]],
        moves: int,
        tell: Callable[[Evidence], None],
    ) -> None:
        self._tell, self._items = tell, 0
        self.watches: list[Watch] = []
        with contextlib.suppress(Exception):
            code = WorkerCode(walk)
            self.watches += draws.own_generators(walk, code, moves)
            self.watches += draws.global_generators(code, moves, libraries(code))
            self.watches += [] if marker is None else descriptors.inherited(walk, code, marker)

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
