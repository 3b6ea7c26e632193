"""Keeps a stream's loaded position from outlasting the epoch that it was loaded for.

Some datasets, Hugging Face's among them, note what load_state_dict() was given, and begin every
later epoch there. The saved run had no such note, so it is taken away once it has been used.
"""

from __future__ import annotations

import copy
from typing import Any

from unstuck._inspect.kinds import attributes

_END = object()


class StreamMarks:
    def __init__(self) -> None:
        self._marks: dict[str, object] = {}  # what a load has put into empty attributes

    def filled(self, dataset: object) -> list[str]:
        """The attributes that hold something, and not because of a load."""
        found = attributes(dataset).items()
        return [name for name, value in found if value is not self._marks.get(name)]

    def load(self, dataset: Any, state: Any, filled: list[str], is_between_epochs: bool) -> None:
        self.remove(dataset)
        others = {*filled, *self.filled(dataset)}
        dataset.load_state_dict(copy.deepcopy(state))
        names = set(self.filled(dataset)) - others
        self._marks = {name: attributes(dataset)[name] for name in names}
        if not (self._marks and is_between_epochs):
            return
        # A state from between epochs may stand for the end of the last, or the start of the next.
        if next(iter(dataset), _END) is _END:
            self.remove(dataset)
        else:
            self.load(dataset, state, filled, False)

    def remove(self, dataset: object) -> None:
        namespace, marks, self._marks = attributes(dataset), self._marks, {}
        namespace |= {name: None for name, mark in marks.items() if namespace.get(name) is mark}
