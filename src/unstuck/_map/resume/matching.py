"""Decides which rows of a resume file belong to this function and to these items."""

from __future__ import annotations

import bisect
import contextlib
import io
import itertools
import math
import os
import pickle
import pkgutil
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from unstuck._core.map_scheduler import SavedRun
from unstuck._inspect.digests import bounded_digest_of, digest_of
from unstuck._inspect.kinds import attributes
from unstuck._ipc.frozen import FLAT, thaw
from unstuck._map.backend import MapJob
from unstuck._map.resume import messages, sources
from unstuck._map.resume.contents import LOOKUPS, CodeDigests, Inspection, module_values
from unstuck._map.resume.file import ResumeFile, Sources
from unstuck._map.resume.graph_digest import hashed
from unstuck._pools import messages as pool_messages
from unstuck._shared_list import SharedList

_SAMPLE_ITEMS = 12
_SAMPLE_REPEATS = 4


class Resume:
    """Any thread may save. While there is a `doubt`, a sample has to `settle` it first."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        job: MapJob,
        key: object,
        items: Sequence[Any] | None,
        pickles_items: bool,
    ) -> None:
        self._job, self._items, self._pickles_items = job, items, pickles_items
        self._began = time.time()
        self.doubt = ""
        self.is_format_1 = False
        self._id = os.urandom(16)
        self._sources: Sources = {}  # as they are now
        self._is_recorded = False
        self._lock = threading.Lock()
        self._drawn: dict[int, Any] = {}  # what stands for an item in its row's digest
        self._code: CodeDigests = {}
        self._whole_input: Inspection | None = None
        self._resume_file = ResumeFile(path)
        try:
            if not self._choose((job.fn, key)) and self._resume_file.jobs_with_rows:
                self._say(pool_messages.other_function(self._resume_file.path, job.fn))
        except BaseException:
            self.close()
            raise

    def _say(self, lines: list[str]) -> None:
        self._job.reporter.say("resume", lines, path=self._resume_file.path)

    def _choose(self, call: object) -> bool:
        """Picks the saved job to go on with. Returns False if none is this function's."""
        resume_file = self._resume_file
        if not resume_file.jobs and self._choose_format_1(call):
            return True
        seen = Inspection(call)
        self._function = seen.digest
        self._add_files(sources.loaded_files())
        known = {path for path, _ in self._sources.values()}
        files = set(map(os.path.abspath, filter(os.path.isfile, seen.files)))
        self._add_files({path: path for path in files - known})
        unknown = self._add_values(seen)
        changes = {
            job: self._changes(recorded)
            for job, (function, recorded) in reversed(resume_file.jobs.items())
            if function == seen.digest and job in resume_file.jobs_with_rows
        }
        if not changes:
            return bool(resume_file.jobs) and self._choose_format_1(call)
        self._id = min(changes, key=lambda job: bool(changes[job]))  # the newest of the best
        self.doubt = messages.doubt(changes[self._id], sorted(unknown))
        return True

    def _add_values(self, function: Inspection) -> set[str]:
        """Digests the modules that the function may read. Returns what could not be compared."""
        waiting, asked, unknown = [function], dict[str, set[str]](), set[str]()
        for seen in waiting:
            unknown |= seen.unknown | seen.unfollowed
            for name, mentioned in seen.modules.items():
                if name not in asked or not mentioned <= asked[name]:
                    asked.setdefault(name, set()).update(mentioned)
                    waiting.append(_inspect_values(name, asked[name]))
                    self._sources[f"{name}:values"] = name, waiting[-1].digest.hex()
        return unknown

    def _choose_format_1(self, call: object) -> bool:
        if released := self._resume_file.jobs_with_rows - self._resume_file.jobs.keys():
            # A function whose digest fails cannot have been saved in format 1.
            with contextlib.suppress(Exception, SystemExit):
                if (job := bounded_digest_of(call)) in released:
                    self._id, self.is_format_1 = job, True
        return self.is_format_1

    def _add_files(self, files: dict[str, str], loaded_after: float = math.inf) -> None:
        for name in files.keys() - self._sources.keys():
            self._sources[name] = files[name], sources.file_digest(files[name], loaded_after)
            self._is_recorded = False

    def _changes(self, recorded: Sources) -> list[str]:
        changed = []
        for name, (path, digest) in recorded.items():
            if name not in self._sources and not name.endswith(":values"):
                self._add_files({name: sources.find_file(name) or path})
            if name in self._sources and self._sources[name][1] != digest:
                changed.append(name if name.endswith(":values") else path)
        return changed

    def settle(self, sampled: int, verdict: messages.Verdict) -> None:
        self._say(messages.sampled(self._resume_file.path, self.doubt, sampled, verdict))
        self.doubt = ""
        if verdict == "differ":
            self._id, self._is_recorded = os.urandom(16), False
        else:
            self._record()

    def _record(self) -> None:
        if not self._is_recorded and not self.is_format_1:
            self._resume_file.record(self._id, self._function, self._sources)
            self._is_recorded = True

    def unwrap(self, results: list[Any]) -> None:
        """Takes in, and removes, what the workers say that they have imported."""
        if sources.WithImports in map(type, results):
            for place, result in enumerate(results):
                if type(result) is sources.WithImports:
                    results[place] = result.result
                    with self._lock:
                        self._add_files(result.files, self._began)

    def note(self, position: int, item: Any) -> None:
        """Digests a mutable item as soon as it is drawn, since it may change later."""
        if self.is_format_1:
            self._drawn[position] = item
            return
        if type(item) is tuple and FLAT.issuperset(map(type, item)):
            return
        seen = self._whole_input or Inspection(item, self._code, self._pickles_items)
        if self._items is not None and not self._whole_input:
            # Items that reach each other would each take as long as all of them together.
            beside = self._items[max(0, position - 1) : position + 2]
            if any(other is not item and seen.graph.reaches(other) for other in beside):
                seen = self._whole_input = Inspection(self._items, self._code, self._pickles_items)
        if seen.unknown:
            lines = messages.unknown_item(self._resume_file.path, min(seen.unknown))
            self._job.reporter.warn_once("resume", lines, path=self._resume_file.path)
        self._drawn[position] = [os.urandom(16) if seen.unknown else seen.digest]

    def _as_drawn(self, start: int, items: list[Any]) -> list[Any]:
        if not self._drawn:
            return items
        return list(map(self._drawn.get, range(start, start + len(items)), items))

    def forget(self, start: int, count: int) -> None:
        for position in range(start, start + count) if self._drawn else ():
            self._drawn.pop(position, None)

    def runs(self) -> list[tuple[int, int]]:
        return self._resume_file.runs(self._id, 0, -1)

    def next_run(self, position: int) -> SavedRun | None:
        runs = self._resume_file.runs(self._id, position, 1)
        return SavedRun(*runs[0]) if runs else None

    def load(self, start: int, items: list[Any]) -> tuple[list[Any], int] | None:
        """The results and their size; None if they were made from other items, or will not load."""
        inputs, data = self._resume_file.load(self._id, start)
        drawn = self._as_drawn(start, items)
        # Loading fails if a result's class has been renamed, for example.
        with contextlib.suppress(Exception):
            if self.is_format_1:
                is_same = inputs == digest_of(drawn) or inputs == digest_of([*map(thaw, items)])
            else:
                is_same = inputs == hashed(drawn)
            if is_same:
                return pickle.loads(data), len(data)
        return None

    def save(self, start: int, items: list[Any], results: list[Any]) -> None:
        if self.is_format_1:
            inputs = digest_of([*map(thaw, items)] if self._drawn else items)
        else:
            inputs = hashed(self._as_drawn(start, items))
        data = _dumps(results)
        with self._lock:
            self._record()
        self._resume_file.save(self._id, start, len(items), inputs, data)

    def are_equal(self, *results: Any) -> bool | None:
        """Compares two results as they would be loaded from the file. None means unknown."""
        with contextlib.suppress(Exception):
            first, second = map(_dumps, results)
            if first == second:
                return True
            one, other = (Inspection([pickle.loads(d)], self._code, True) for d in (first, second))
            if one.digest != other.digest or not one.unknown:
                return one.digest == other.digest
        return None

    def close(self) -> None:
        self._resume_file.close()


def check_sample(
    resume: Resume,
    end: int,
    items_at: Callable[[int, int], list[Any]],
    compute: Callable[[list[tuple[int, Any]]], list[list[Any]]],
) -> None:
    """Computes a few saved results again, to see whether the function still gives them.

    They lie before `end`. `compute` gives each item's result in a list, which is empty on a fault.
    """
    runs = [(start, count) for start, count in resume.runs() if start + count <= end]
    picks, saved = [], []
    for (start, count), offsets in _spread(runs).items():
        items = items_at(start, count)
        if loaded := resume.load(start, items):
            picks += [(start + offset, items[offset]) for offset in offsets]
            saved += [loaded[0][offset] for offset in offsets]
    fresh = compute(picks)
    if not picks or not all(fresh):
        resume.settle(len(picks), "differ")
        return
    others = [at for at, (new,) in enumerate(fresh) if not resume.are_equal(new, saved[at])]
    repeats = list(itertools.islice(itertools.cycle(others), _SAMPLE_REPEATS))
    again = zip(repeats, compute([picks[at] for at in repeats]), strict=True)
    if any(new and resume.are_equal(new, fresh[at]) is False for at, new in again):
        resume.settle(len(picks), "vary")
    else:
        resume.settle(len(picks), "differ" if others else "agree")


def _spread(runs: list[tuple[int, int]]) -> dict[tuple[int, int], list[int]]:
    """Picks offsets in runs, from the first saved item to the last."""
    firsts = [0, *itertools.accumulate(count for _, count in runs)]
    total, offsets = firsts[-1], dict[tuple[int, int], list[int]]()
    count = min(_SAMPLE_ITEMS, total)
    for step in range(count):
        # The shift keeps an even stride from meeting only even items, say.
        shift = step % 2 if total >= 2 * _SAMPLE_ITEMS and step < count - 1 else 0
        number = step * (total - 1) // max(1, count - 1) + shift
        run = bisect.bisect_right(firsts, number) - 1
        offsets.setdefault(runs[run], []).append(number - firsts[run])
    return offsets


def _inspect_values(module: str, mentioned: set[str]) -> Inspection:
    """Looks at what the program may have set in a module, which the function's digest lacks."""
    values = attributes(sys.modules.get(module)).copy()
    reads_any = not mentioned or LOOKUPS & mentioned
    names = [n for n, v in values.items() if n in mentioned or (reads_any and type(v) in FLAT)]
    return Inspection(module_values(values, sorted(names)))


def _by_public_name(thing: Any) -> Any:
    if type(thing) is SharedList:
        return SharedList, (list(thing),)
    name = thing.__name__ if isinstance(thing, type) else ""
    is_ours = name and str(thing.__module__).startswith("unstuck._")
    if is_ours and getattr(sys.modules["unstuck"], name, None) is thing:
        return pkgutil.resolve_name, (f"unstuck:{name}",)
    return NotImplemented


class _ByName(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        return _by_public_name(thing)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        recipe = _by_public_name(thing)
        return super().reducer_override(thing) if recipe is NotImplemented else recipe


def _dumps(results: object) -> bytes:
    try:
        _ByName(file := io.BytesIO(), 4).dump(results)
    except Exception:
        _ByValue(file := io.BytesIO(), 4).dump(results)
    return file.getvalue()
