"""Changes to other people's classes and modules that can be taken back."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        # A wrapper of ours that another library has wrapped in turn stays, and must look at this.
        self.active = True
        self._undoers: list[Callable[[], object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        before = vars(owner).get(name, _ABSENT)

        def undo() -> None:
            if vars(owner).get(name) is not value:
                return
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        setattr(owner, name, value)
        self.on_undo(undo)

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undoers.append(undo)

    def undo(self) -> None:
        self.active = False
        while self._undoers:
            self._undoers.pop()()
