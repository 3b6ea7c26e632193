"""Sends by value, once, the classes and globals that workers cannot find by name."""

from __future__ import annotations

import sys
import types
from collections import deque
from collections.abc import Collection
from typing import Any

from unstuck._ipc import arrays, blame, names
from unstuck._ipc.identities import Mark
from unstuck._ipc.link import Link
from unstuck._ipc.packer import Peer
from unstuck._ipc.payload import Delivery, Payload
from unstuck._ipc.protocol import Shipment

_ABSENT = object()


class Definitions(Peer):
    """What the workers of one group know, and what they have still to be told.

    Two kinds of module can differ there: `__main__`, and those that are half-way through their
    import. `importable_main` names what importing `__main__` gives a spawned worker.
    """

    def __init__(self, forked: bool, importable_main: Collection[str] = ()) -> None:
        # Only a module with a lock is being imported. Touching all of them would cost a large
        # program thousands of page faults after each fork.
        locked = list(sys.modules["_frozen_importlib"]._module_locks)
        importing = [name for name in locked if _importing(sys.modules.get(name))]
        self._partial = {"__main__", *importing}
        self._forked, self._importable_main = forked, importable_main
        self._known: dict[tuple[str, str], Mark] = {}
        if forked:
            for module in filter(sys.modules.__contains__, self._partial):
                for name, thing in list(vars(sys.modules[module]).items()):
                    self._known[module, name] = Mark(thing)
        self._sent: dict[object, tuple[int, Payload]] = {}
        self.wanted: deque[tuple[object, object]] = deque()
        self._classes: set[str] = set()
        self.count = 0
        # A pool holds the globals that its tasks name, so that no other object gets their address.
        self.holds = False
        self.held: dict[tuple[str, str], object] = {}

    def is_partial(self, module: str) -> bool:
        return module in self._partial

    def can_import(self, module: str) -> bool:
        return module not in self._partial

    def has(self, module: str, name: str, thing: object) -> bool:
        """What was once sent by value is never sent by name, since it may not have arrived."""
        return (module, name) not in self._sent and self._will_have(module, name, thing)

    def _will_have(self, module: str, name: str, thing: object) -> bool:
        if known := self._known.get((module, name)):
            return known.is_of(thing)
        return not self._forked and module == "__main__" and name in self._importable_main

    def need_globals(self, module: str, values: dict[str, Any]) -> None:
        if module in self._partial:
            for name, thing in values.items():
                if not self._will_have(module, name, thing):
                    self._known[module, name] = Mark(thing)
                    self._sent.setdefault((module, name), _PENDING)
                    self.wanted.append(((module, name), thing))
                mark = self._known.get((module, name))
                if self.holds and mark and mark.may_mistake and _is_bound(module, name, thing):
                    self.held[module, name] = thing

    def let_go(self) -> None:
        """Stop holding the globals that the program has rebound or deleted."""
        for label, thing in list(self.held.items()):
            if not _is_bound(*label, thing):
                del self.held[label]
                if (mark := self._known.get(label)) and mark.is_at(thing):
                    self._known[label] = Mark(_ABSENT)

    def reduce_class(self, kind: type, attach: arrays.Attach) -> Any:
        token = names.mint_token(kind)
        if token not in self._classes:
            self._classes.add(token)
            self.wanted.append((token, kind))
        return names.class_for, (token,)

    def settle(self) -> None:
        """Pickle what the last pickle turned out to need, and what that needs in turn."""
        taken = []
        try:
            while self.wanted:
                taken.append(self.wanted.popleft())
                label, thing = taken[-1]
                with blame.explaining(thing, _describe(label)):
                    payload = Payload(thing, self, by_value=isinstance(label, str))
                self.count += 1
                self._sent.pop(label, None)
                self._sent[label] = self.count, payload
        except BaseException:
            # Forget all of it, so that the next task to need any part fails the same way.
            for label, _ in [*taken, *self.wanted]:
                self._classes.discard(label)
                self._known.pop(label, None)  # type: ignore[call-overload]
            self.wanted.clear()
            raise

    def modules(self) -> set[str]:
        return {name for _, payload in self._sent.values() if payload for name in payload.modules}

    def post(self, link: Link, already: int) -> int:
        """Post what came after the first `already`, and return the new count."""
        for label, (number, payload) in self._sent.items():
            if number > already:
                payload.post(link, label)
        return self.count


_PENDING: Any = (0, None)


def _is_bound(module: str, name: str, thing: object) -> bool:
    return getattr(sys.modules.get(module), "__dict__", {}).get(name, _ABSENT) is thing


def _importing(module: object) -> bool:
    # Only plain modules are asked, since looking at a lazy one would load it.
    return type(module) is types.ModuleType and names.being_imported(module)


def _describe(label: object) -> str:
    return label[1] if isinstance(label, tuple) else str(label).split(":", 1)[1].partition("#")[0]


class Received:
    """The definitions that a worker was sent. They can be undone, for it to serve another job."""

    def __init__(self) -> None:
        self.pending: list[Delivery] = []
        self._replaced: dict[tuple[str, str], object] = {}

    def add(self, shipment: Shipment) -> None:
        delivery = Delivery(shipment)
        if isinstance(delivery.label, str):
            names.unloaded[delivery.label] = delivery.load
        else:
            self.pending.append(delivery)

    def apply(self) -> None:
        """Load the last first, since what a definition needs was found after it."""
        latest = {delivery.label: delivery for delivery in self.pending}
        self.pending = []
        for (module, name), delivery in reversed(latest.items()):
            namespace = vars(names.find_module(module, importable=False))
            self._replaced.setdefault((module, name), namespace.get(name, _ABSENT))
            namespace[name] = delivery.load()

    def undo(self) -> None:
        names.forget_received_classes()
        while self._replaced:
            (module, name), before = self._replaced.popitem()
            namespace = vars(sys.modules[module])
            if before is _ABSENT:
                namespace.pop(name, None)
            else:
                namespace[name] = before
