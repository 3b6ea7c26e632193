"""Saves what a sampler with no state_dict() carries from one epoch to the next.

That is a count of epochs, say, or a list that it shuffles in place.
"""

from __future__ import annotations

from typing import Any

from unstuck._inspect import kinds
from unstuck._inspect.changes import Baseline, Changes, Snapshot, apply_changes
from unstuck._inspect.walk import ObjectWalk, Reference, family, is_scalar
from unstuck._loader import private
from unstuck._loader import restore_messages as messages
from unstuck._loader.worker.looks import (
    UNSAVED,
    Pace,
    describe,
    generator_states,
    has_state,
    idle_generator_states,
    look_at,
    set_generator_states,
)
from unstuck._report.output import paragraph
from unstuck.errors import ResumeError

_MOST_SAVED = 1 << 26  # bytes


class SamplerState:
    def __init__(self, loader: Any) -> None:
        outer = private.index_sampler(loader)
        chain = [outer, *([outer.sampler] if hasattr(outer, "sampler") else [])]
        is_watched = not (private.is_iterable_kind(loader) or any(map(has_state, chain)))
        # torch's own keep only their generator and their epoch, which are saved anyway.
        own = [each for each in chain if kinds.package_of(type(each)) not in ("torch", "builtins")]
        self._roots = (
            dict(zip(("sampler", "sampler.sampler"), own, strict=False)) if is_watched else {}
        )
        self._dataset, self._pace = loader.dataset, Pace()
        self._baseline = Baseline(self._look()) if self._roots else None
        self._at_first_draw: dict[str, int | None] = {}
        self._has_changed = False
        self.doubt = ""  # about the last save

    def _walk(self) -> ObjectWalk:
        """Its attributes and their members. Any other object that it holds is the program's."""
        walk = ObjectWalk(self._roots, 40_000, 4_000_000, globals_last=True, skip=[self._dataset])
        kept = {id(ref) for ref in walk.references if ref.role == "root"}
        for ref in walk.references:
            is_own = ref.role == "attribute" and ref.owner and ref.owner.role == "root"
            if is_own or (ref.role == "element" and id(ref.owner) in kept):
                kept.add(id(ref))
        walk.references = [ref for ref in walk.references if id(ref) in kept]
        walk.unseen = [pair for pair in walk.unseen if id(pair[0]) in kept]
        return walk

    def _look(self) -> Snapshot:
        return look_at(self._walk(), thorough=True)

    def save(self) -> dict[str, Any] | None:
        if self._baseline is None:
            return None
        look = self._look()
        references = look.walk.references
        changes = Changes(self._baseline, look, references, _MOST_SAVED)
        lost = changes.unsaved + [ref for ref, _ in look.unknowns if _is_iterator(ref)]
        self.doubt = describe((ref, UNSAVED) for ref in lost)
        moved = [ref for ref in references if self._baseline.has_moved(ref, look)]
        states = generator_states(look.walk, moved) | idle_generator_states(look.walk, moved)
        saved = {"changes": changes.to_bytes(), "generators": states}
        return saved if any(saved.values()) else None

    def restore(self, saved: dict[str, Any] | None) -> None:
        if not saved:
            return
        try:
            apply_changes(saved["changes"], self._walk())
            set_generator_states(self._walk(), saved["generators"])
        except Exception as error:
            raise ResumeError(paragraph(messages.sampler_differs())) from error

    def _tables(self) -> dict[str, int | None]:
        look = self._look()
        references = [ref for ref in look.walk.references if _is_table(ref)]
        return {ref.path: look.prints[ref.path] for ref in references}

    def note_first_draw(self) -> None:
        self._at_first_draw, self._has_changed = self._tables() if self._roots else {}, False

    def has_changed_in_epoch(self) -> bool:
        """Training may write scores into it, which its state from the epoch's start would undo."""
        if self._at_first_draw and not (self._has_changed or self._pace.is_resting):
            with self._pace.timing():
                self._has_changed = self._tables() != self._at_first_draw
        return self._has_changed

    def outlook(self) -> str:
        return self.doubt or messages.SAMPLER_CHANGES * self.has_changed_in_epoch()


def _is_table(ref: Reference) -> bool:
    return ref.role == "element" or not (
        is_scalar(ref.value) or family(type(ref.value)) == "generator"
    )


def _is_iterator(ref: Reference) -> bool:
    return any("__next__" in kinds.members(base) for base in kinds.ancestors(type(ref.value)))
