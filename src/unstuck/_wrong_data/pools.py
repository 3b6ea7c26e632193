"""Wrong data in the workers of a pool or map: their side, and the parent's."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

from unstuck._inspect import kinds
from unstuck._inspect.walk import ObjectWalk
from unstuck._ipc.names import is_builtin
from unstuck._ipc.protocol import Record
from unstuck._report.output import Reporter
from unstuck._wrong_data import messages
from unstuck._wrong_data.evidence import Drew, Evidence, Shared
from unstuck._wrong_data.probe import Probe

_MOST_FUNCTIONS = 16  # for each worker
# A program that makes pool after pool for one function has it examined in the first few, and then
# at most once in this many seconds.
_FIRST_POOLS, _PAUSE = 3, 2.0
_examined: dict[str, tuple[int, float]] = {}  # in how many pools, and when last


@dataclass
class Examined(Record):
    key: str
    function: str
    evidence: Evidence | None = None
    has_failed: bool = False


class Sender(Protocol):
    def send(self, message: Examined, /) -> object: ...
    def post(self, message: Examined, /) -> object: ...
    def flush(self) -> object: ...


def well_known() -> frozenset[str]:
    """The functions that a new pool need not examine."""
    since = time.monotonic() - _PAUSE
    counts = _examined.copy().items()
    return frozenset(key for key, (n, at) in counts if n >= _FIRST_POOLS and at > since)


class TaskProbes:
    """In a worker: a probe for each function. Make it before the initializer runs."""

    def __init__(self, link: Sender, is_forked: bool, known: Iterable[str]) -> None:
        self._link, self._is_forked = link, is_forked
        self._probes: dict[str, Probe | None] = dict.fromkeys(known)
        self._room, self._has_failed = _MOST_FUNCTIONS, False
        self.settled: object = None  # the last function that needs no more looking at
        self.current: Probe | None = None

    def before(self, function: Any) -> None:
        inner = function
        while type(inner) in (functools.partial, types.MethodType):
            inner = inner.func if type(inner) is functools.partial else inner.__func__
        kind = type(inner)
        if inner is self.settled or kind is self.settled:
            return
        if kind is types.BuiltinFunctionType:
            self.settled = inner if is_builtin(inner) else self.settled
            return
        is_plain = kind is types.FunctionType
        name = inner.__qualname__ if is_plain else kinds.name_of(kind)
        key = f"{inner.__module__}.{name}:{inner.__code__.co_firstlineno}" if is_plain else name
        if key not in self._probes and self._room:
            self._room -= 1
            self._probes[key] = self._new_probe(function, Examined(key, name))
        if (probe := self._probes.get(key)) and probe.watches:
            self.current = probe
        # An object or a closure may hold data, which must be freed with its task.
        elif not (is_plain and inner.__closure__):
            self.settled = inner if is_plain else kind

    def _new_probe(self, function: Any, examined: Examined) -> Probe | None:
        def tell(evidence: Evidence) -> None:
            self._link.send(replace(examined, evidence=evidence, has_failed=self._has_failed))

        probe = None
        with contextlib.suppress(Exception):
            # A method's object comes first, so that its paths read as they do in the source.
            roots = {"self": function.__self__} if type(function) is types.MethodType else {}
            walk = ObjectWalk(roots | {examined.function.rpartition(".")[2]: function}, 1000, 0)
            probe = Probe(self._is_forked, 1, tell)
            probe.begin(walk)
        self._link.post(examined)
        if probe and probe.watches:  # The task may never end.
            self._link.flush()
        return probe

    def between(self, function: Any, items: Iterable[Any]) -> Iterable[Any]:
        """The same items. While there is something to watch, it is looked at after each."""
        if kinds.package_of(type(function)) == "unstuck":
            function = kinds.attributes(function).get("__wrapped__", function)
        self.before(function)
        probe, rest = self.current, iter(items)

        def first() -> Iterator[Any]:
            for item in rest:
                yield item
                if not (probe and probe.after_item()):
                    return

        return itertools.chain(first(), rest) if probe else rest

    def after_item(self) -> None:
        """For a task whose items do not go through between()."""
        if self.current and not self.current.after_item():
            self.current = None

    def after(self, has_failed: bool) -> None:
        probe, self.current, self._has_failed = self.current, None, has_failed
        if probe:
            probe.after_item(has_failed)


class PoolJudge:
    """In the parent. What one worker does alone is sound, so a warning takes two."""

    def __init__(self, reporter: Reporter, has_initializer: bool) -> None:
        self._reporter, self._has_initializer = reporter, has_initializer
        self._set_up = "the function" if reporter.job == "map" else "the pool's initializer"
        self._runners: dict[str, set[object]] = defaultdict(set)  # of each function
        self._seen: dict[object, dict[object, Any]] = defaultdict(dict)
        self._warned: set[object] = set()

    def hear(self, worker: object, examined: Examined, workers: int) -> None:
        evidence, function = examined.evidence, examined.function
        if not (runners := self._runners[examined.key]):
            _examined[examined.key] = _examined.get(examined.key, (0, 0))[0] + 1, time.monotonic()
        if len(runners) < 2:
            runners.add(worker)
        if evidence is None or evidence.path in self._warned:
            return
        seen = self._seen[evidence.descriptor if isinstance(evidence, Shared) else evidence.path]
        others = [theirs for other, theirs in seen.items() if other != worker]
        if len(seen) < 64:  # Workers may be replaced after every task.
            seen[worker] = evidence
        if isinstance(evidence, Shared):
            # Garbled data may end the job, and a stolen answer hang a worker, before it is heard.
            may_hang = evidence.kind == "shared_connection" and len(runners) > 1
            is_urgent = may_hang or (examined.has_failed and workers > 1)
            # An initializer may have given each worker another of the parent's descriptors.
            if not others and (self._has_initializer or not is_urgent):
                return
            kind = evidence.kind
            lines = messages.shared(evidence, function, "Python's own pools", self._set_up)
        elif evidence.where and any(_draw_alike(evidence, other) for other in others):
            kind, lines = "repeated_generator", messages.same_draws_in_pool(evidence, function)
        else:
            return
        self._warned.add(evidence.path)
        self._reporter.warn_once(kind, lines, **evidence.facts())


def _draw_alike(one: Drew, other: Evidence) -> bool:
    if not isinstance(other, Drew) or one.start != other.start:
        return False
    # A task may draw more than can be replayed. It then ends where its twin does.
    ends_alike = one.states[0] == other.states[0] and not one.may_be_seeded
    return ends_alike or (one.went_on and other.went_on)
