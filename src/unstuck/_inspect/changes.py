"""Saves what has changed in some objects since a first look, and does the same to fresh ones.

A change is a tuple of a place and a copy. Saved loader states hold these tuples.
"""

from __future__ import annotations

import pickle
import sys
from collections import Counter
from typing import Any

from unstuck._inspect import kinds
from unstuck._inspect.copies import OWN_PID, Builder, Copier, NotCopied, is_immutable
from unstuck._inspect.fingerprint import fingerprints, unknowns
from unstuck._inspect.generators import load_plain
from unstuck._inspect.pids import holds_guard
from unstuck._inspect.walk import ObjectWalk, Reference, family, is_scalar, is_users


def labels_of(walk: ObjectWalk) -> dict[int, str]:
    """By the id of each reference: its path, and a number if that is taken."""
    taken, labels = Counter[str](), {}
    for ref in walk.references:
        labels[id(ref)] = f"{ref.path}#{taken[ref.path]}" if taken[ref.path] else ref.path
        taken[ref.path] += 1
    return labels


def _identity(value: object) -> int | None:
    return None if is_scalar(value) else id(value) ^ id(type(value)) << 64


class Snapshot:
    """Some objects at one moment, as far as they can be seen. It keeps them alive."""

    def __init__(self, walk: ObjectWalk, most_bytes: int) -> None:
        self.walk = walk
        self.prints = fingerprints(walk, most_bytes)
        self.unknowns = list(unknowns(walk, self.prints))


class Baseline:
    """What later snapshots are compared with. It keeps nothing alive."""

    def __init__(self, look: Snapshot) -> None:
        labels, self.prints = labels_of(look.walk), look.prints
        self.identities = {labels[id(ref)]: _identity(ref.value) for ref in look.walk.references}
        # The names in each object's dictionary, so that one which is deleted is missed.
        self.names: dict[str, list[str]] = {}
        for ref in look.walk.references:
            if ref.role == "attribute" and ref.owner and type(ref.holder) is dict:
                self.names.setdefault(labels.get(id(ref.owner), ""), []).append(ref.key)

    def has_moved(self, ref: Reference, look: Snapshot) -> bool:
        return look.prints[ref.path] not in (None, self.prints.get(ref.path))


class Changes:
    """What turns the baseline's objects into those of `look`, at the places in `references`.

    The state of a generator that is still in its place is left to the caller.
    """

    def __init__(
        self, baseline: Baseline, look: Snapshot, references: list[Reference], most_bytes: int
    ) -> None:
        self._baseline, self._look, self._labels = baseline, look, labels_of(look.walk)
        self._changes: list[tuple[Any, ...]] = []
        self.unsaved: list[Reference] = []
        self.grown: Reference | None = None  # the first container that has gained members
        self._kept: set[int] = set()  # the references that lead to what they led to
        self._known: dict[int, str] = {}
        for ref in look.walk.references:
            label = self._labels[id(ref)]
            is_same = baseline.identities.get(label, 0) == _identity(ref.value)
            if is_same and not self._is_elsewhere(ref):
                self._kept.add(id(ref))
                if not is_immutable(ref.value):
                    self._known.setdefault(id(ref.value), label)
        self._copier = Copier(self._known, most_bytes, look.walk)
        self._changed = {id(ref) for ref in references if baseline.has_moved(ref, look)}
        # A container is saved whole, since a place in it may not exist on the other side.
        self._refilled: set[int] = set()
        for ref in reversed(references):
            if ref.role == "element" and self._needs_setting(ref):
                self._changed.add(id(ref.owner))
                self._refilled.add(id(ref.owner))
        self._filled: set[int] = set()
        for ref in references:
            try:
                self._save(ref)
            except NotCopied:
                # An equal object in the place of another is no loss.
                self.unsaved += [ref] * (id(ref) in self._changed)
        self.size = most_bytes - self._copier.room

    def to_bytes(self) -> bytes:
        return pickle.dumps(self._changes, 4) if self._changes else b""

    def _is_elsewhere(self, ref: Reference) -> bool:
        """Whether its path leads through a place that has been given another object."""
        owner = ref.owner
        if owner is None or ref.role == "shared" or id(owner) not in self._labels:
            return False
        return id(owner) not in self._kept

    def _needs_setting(self, ref: Reference) -> bool:
        is_new = id(ref) not in self._kept
        return is_new or (id(ref) in self._changed and is_immutable(ref.value))

    def _save(self, ref: Reference) -> None:
        label, value, copier = self._labels[id(ref)], ref.value, self._copier
        if self._needs_setting(ref):
            if ref.role not in ("element", "class") and not self._is_copied(ref):
                saved = OWN_PID if holds_guard(ref, self._look.walk) else value
                self._changes.append((*self._place_of(ref), copier.attempt(saved, False)))
                self._note_growth(ref)
            # The walk has met an old container by a new path, and saw its members only there.
            if id(ref) in self._refilled and id(value) in self._known:
                self._fill(ref)
            return
        namespace = kinds.attributes(value)
        names = self._baseline.names.get(label, ())
        self._changes += [("delete", label, name) for name in names if name not in namespace]
        if id(ref) not in self._changed:
            return
        if family(type(value)) == "generator":
            now, then = self._look.prints[ref.path], self._baseline.prints[ref.path]
            if (now or 0) >> 32 != (then or 0) >> 32:  # It has spawned others.
                raise NotCopied
        elif id(value) in self._look.walk.tables:
            raise NotCopied
        elif family(type(value)) or kinds.container_base(type(value)) or type(value) is bytearray:
            self._fill(ref)
        elif kinds.is_native(type(value)):  # Any other has changed only in its attributes.
            raise NotCopied

    def _fill(self, ref: Reference) -> None:
        if id(value := ref.value) not in self._filled:
            self._changes.append(
                ("fill", self._known[id(value)], self._copier.attempt(value, True))
            )
            self._filled.add(id(value))
            self._note_growth(ref)

    def _note_growth(self, ref: Reference) -> None:
        # An empty container's fingerprint is 0.
        base = kinds.container_base(type(ref.value))
        if base in (dict, list, set) and not self._baseline.prints.get(ref.path):
            self.grown = self.grown or ref

    def _is_copied(self, ref: Reference) -> bool:
        """Whether it lies in something that is saved whole."""
        return ref.owner is not None and id(ref.owner.value) in self._copier.copied

    def _place_of(self, ref: Reference) -> tuple[Any, ...]:
        label, owner = self._labels[id(ref)], ref.owner
        if ref.holder is None or type(ref.key) is not str:
            raise NotCopied
        if owner is not None and id(owner.value) in self._known:
            return "attribute", self._known[id(owner.value)], ref.key
        if label in self._baseline.identities:
            return "set", label
        if owner is None and type(ref.holder) is dict:
            module = ref.holder.get("__name__")
            return "global", "__main__" if module == "__mp_main__" else module, ref.key
        raise NotCopied


def apply_changes(data: bytes, walk: ObjectWalk) -> None:
    """Make the changes to the objects of a walk. Raises if they do not fit."""
    labels = labels_of(walk)
    places = {labels[id(ref)]: ref for ref in walk.references}
    builder = Builder(lambda label: places[label].value)
    for change in load_plain(data) if data else ():
        match change:
            case ("fill", label, contents):
                builder.fill(places[label].value, contents)
            case ("set", label, copy):
                places[label].set(builder.build(copy))
            case ("delete", label, name):
                kinds.attributes(places[label].value).pop(name, None)
            case ("attribute", label, name, copy):
                _set_attribute(places[label].value, name, builder.build(copy))
            case ("global", module, name, copy) if is_users(sys.modules[module]):
                _namespace_of(module, walk)[name] = builder.build(copy)
            case _:
                raise ValueError("this is not a change")


def _set_attribute(thing: object, name: str, value: object) -> None:
    if slot := dict(kinds.slots(type(thing))).get(name):
        slot.__set__(thing, value)
    elif issubclass(type(thing), type):
        type.__setattr__(thing, name, value)
    else:
        kinds.attributes(thing)[name] = value


def _namespace_of(module: str, walk: ObjectWalk) -> dict[str, Any]:
    """A spawned worker's __main__ is a copy of the namespace that its functions run in."""
    names = (module, "__mp_main__") if module == "__main__" else (module,)
    functions = (ref.value for ref in walk.references if type(ref.value) is type(_namespace_of))
    found = (f.__globals__ for f in functions if f.__globals__.get("__name__") in names)
    return next(found, vars(sys.modules[module]))
