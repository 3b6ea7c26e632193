"""What goes wrong with persistent workers: they keep an old dataset, and they pile up."""

from __future__ import annotations

import contextlib
import re
import sys
import time
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

from unstuck._core.frames import Frame
from unstuck._core.paths import without_keys
from unstuck._core.per_object import PerObject
from unstuck._inspect import kinds
from unstuck._inspect.fingerprint import fingerprints, is_readable, is_shared
from unstuck._inspect.walk import ObjectWalk, Reference, family, is_scalar
from unstuck._os.stacks import origin, source_line, users_running_frame
from unstuck._report.output import Reporter
from unstuck._wrong_data import messages
from unstuck._wrong_data.code import Use, WorkerCode, assigned_by
from unstuck._wrong_data.evidence import where_fact

_ALWAYS_COMPARED = 3  # epochs. Later ones are compared only as often as costs next to nothing.
_TIME_BETWEEN = 500  # as a multiple of the time that a comparison takes
_MOST_IDLE = 10  # sets of workers from one line
_IN_PLACE = {"append", "extend", "insert", "pop", "popleft", "clear", "update", "setdefault", "add"}
_SETS_AN_ITEM = r"\s*\[.*\]\s*[-+*/|&]?=(?!=)"


def _walk(dataset: object) -> tuple[ObjectWalk, list[Reference]]:
    walk = ObjectWalk({"dataset": dataset}, 400, 0, globals_last=True)
    return walk, [ref for ref in walk.references[: walk.own] if ref.path.startswith("dataset.")]


def _state(walk: ObjectWalk, references: list[Reference]) -> dict[str, int | None]:
    prints = fingerprints(walk, 1 << 15)
    state = {}
    for ref in references:
        sort, state[ref.path] = family(type(ref.value)), prints[ref.path]
        if sort == "generator" or kinds.container_base(type(ref.value)) in (dict, set):
            state[ref.path] = None  # These change as the parent reads an item, or fills a cache.
        elif sort in ("array", "tensor") and state[ref.path] is None:
            state[ref.path] = _of_a_few_rows(ref.value)
    # An instance's attribute may come to hide a default of its class.
    for ref in [walk.references[0], *references]:
        kind = type(ref.value)
        for base in () if kinds.package_of(kind) == "builtins" else kinds.ancestors(kind)[:-1]:
            for name, value in kinds.members(base).items():
                if is_scalar(value) and (known := prints.get(f"{kinds.name_of(base)}.{name}")):
                    state.setdefault(f"{ref.path}.{name}", known)
    return state


def _of_a_few_rows(array: Any) -> int | None:
    if not is_readable(array) or is_shared(array) or not all(array.shape):
        return None
    few = array[(slice(None, None, len(array) // 64 + 1), *[0] * (array.ndim - 1))]
    return fingerprints(ObjectWalk({"": few}))[""]


def _line_that_reads(path: str, code: WorkerCode, walk: ObjectWalk) -> Frame | None:
    """None unless the workers read each attribute and key on the path, and change none."""
    names = re.sub(r"\[.*?\]", "", path).split(".")[1:]
    if not names or not code.names.issuperset(names):
        return None
    owner = _value_at(path.rpartition(f".{names[-1]}")[0], walk)
    uses = [
        use
        for use in code.uses(names[-1].__eq__)
        if (names[-1] in use.names[1:] or use.is_store) and _may_be_of(owner, use, names[-1])
    ]
    # Some dicts give their keys as attributes too.
    known = code.constants() | {use.after(names[-1]) for use in uses}
    if not known.issuperset(re.findall(r"\['(.*?)'\]", path)):
        return None
    if any(use.is_store and use.names[-1] in names for use in code.uses(names.__contains__)):
        return None
    sets_an_item = re.escape(names[-1]) + _SETS_AN_ITEM
    for use in uses:
        if use.after(names[-1]) in _IN_PLACE or re.search(sets_an_item, source_line(use.where)):
            return None
    return uses[0].where if uses else None


def _value_at(path: str, walk: ObjectWalk) -> Any:
    return next((ref.value for ref in walk.references if ref.path == path), None)


def _may_be_of(owner: object, use: Use, name: str) -> bool:
    """`self.name` is another object's attribute, if the owner has no such method."""
    if owner is None or use.names[:2] != ("self", name) or use.where.function.startswith("<"):
        return True
    return any(use.where.function in kinds.members(base) for base in kinds.ancestors(type(owner)))


def _is_over_shared_memory(value: Any) -> bool:
    """torch does not know that of a tensor made from a shared array. Only Linux tells."""
    if family(type(value)) != "tensor" or sys.platform != "linux":
        return False
    with open("/proc/self/maps", "rb") as maps:
        shared = re.findall(rb"(?m)^(\w+)-(\w+) ...s", maps.read())
    return any(int(start, 16) <= value.data_ptr() < int(end, 16) for start, end in shared)


class DatasetWatch:
    """Compares the dataset with what it was when the workers got their copies."""

    def __init__(self, dataset: object) -> None:
        self._compared, self._next = 0, 0.0
        self._then: dict[str, int | None] = {}
        self.warning: list[str] | None = None
        with contextlib.suppress(Exception):
            self._then = _state(*_walk(dataset))

    def compare(self, dataset: object, reporter: Reporter | None) -> None:
        """With no reporter, it compares whether that is due or not."""
        began = time.perf_counter()
        if not self._then or (reporter and began < self._next):
            return
        with contextlib.suppress(Exception):
            for path, where in self._changes(dataset):
                self.warning = messages.stale_attribute(path, type(dataset).__name__, where)
                if reporter:
                    self._then = {}
                    facts = {"path": without_keys(path), "where": where_fact(where)}
                    reporter.warn_once("stale_attribute", self.warning, **facts)
                break
        self._compared += 1
        if self._compared >= _ALWAYS_COMPARED:
            self._next = began + _TIME_BETWEEN * (time.perf_counter() - began)

    def _changes(self, dataset: object) -> Iterator[tuple[str, Frame]]:
        walk, references = _walk(dataset)
        code = None
        for path, now in _state(walk, references).items():
            if now is not None and self._then.get(path) not in (None, now):
                code = code or WorkerCode(walk, with_libraries=True)
                where = _line_that_reads(path, code, walk)
                if where and not _is_over_shared_memory(_value_at(path, walk)):
                    yield re.sub(r"\[\d+\]$", "", path), where
                else:
                    self._then[path] = None


def unseen_set_epoch(dataset: object) -> list[str] | None:
    """Before any epoch: an attribute that a set_epoch() assigns, and that workers read."""
    walk, references = _walk(dataset)
    known, code = _state(walk, references), WorkerCode(walk, with_libraries=True)
    for ref in [walk.references[0], *references]:
        for base in kinds.ancestors(type(ref.value)):
            for name in assigned_by(kinds.members(base).get("set_epoch")):
                path = f"{ref.path}.{name}"
                if known.get(path) is not None and (where := _line_that_reads(path, code, walk)):
                    return messages.stale_attribute(path, type(dataset).__name__, where, False)
    return None


Origin = tuple[Frame | None, float]  # the line that made a loader, and when
_origins = PerObject[Origin]()
_running: weakref.WeakKeyDictionary[Any, Frame] = weakref.WeakKeyDictionary()  # by iterator


def note_origin(loader: Any) -> None:
    """Call from a loader's constructor."""
    frame = sys._getframe(1)
    for outer, _ in traceback.walk_stack(frame):
        if origin(outer.f_code.co_filename) == "user":
            frame = outer
            # The constructor of a subclass is the same line for every loader.
            if frame.f_code.co_name != "__init__" or frame.f_locals.get("self") is not loader:
                break
    _origins.setdefault(loader, (users_running_frame(frame), time.perf_counter()))


def _origin_of(loader: Any) -> Origin:
    return _origins.get(loader) or (users_running_frame(sys._getframe()), time.perf_counter())


def piled_up(loader: Any) -> list[str] | None:
    """Loaders that were made together and take turns are kept on purpose, however many they are.

    So only those count that have been idle since before this one was made.
    """
    line, made = _origin_of(loader)
    peers = [each for each, theirs in list(_running.items()) if theirs == line]
    idle = [workers for each in peers if (workers := each.workers_idle_since(made))]
    return messages.idle_workers(len(idle), sum(idle), line) if len(idle) >= _MOST_IDLE else None


_told: set[Frame] = set()


def count_in(iterator: Any, loader: Any, reporter: Reporter) -> None:
    """Call when a persistent loader has started its workers."""
    line, _ = _origin_of(loader)
    if line and line not in _told:
        with contextlib.suppress(RuntimeError):  # Another thread is starting a loader too.
            if lines := piled_up(loader):
                _told.add(line)
                reporter.warn_once("idle_workers", lines, where=where_fact(line))
    if line:
        _running[iterator] = line
