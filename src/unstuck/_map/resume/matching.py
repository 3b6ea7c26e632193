"""Decides which rows of a resume file belong to this function and to these items."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import threading
from collections.abc import Sequence
from typing import Any, Literal

from unstuck._core.map_scheduler import SavedRun
from unstuck._ipc.frozen import FLAT
from unstuck._map.backend import MapJob
from unstuck._map.resume import messages, pickling
from unstuck._map.resume.contents import CodeDigests, Inspection
from unstuck._map.resume.file import ResumeFile, Row
from unstuck._map.resume.graph_digest import hashed
from unstuck._map.resume.reads import Look, SavedReads
from unstuck._map.resume.recording import Recorded, Recording
from unstuck._map.resume.states import Looker
from unstuck._map.resume.version import Version
from unstuck._pools.messages import name_of
from unstuck.errors import ResumeError

OnChange = Literal["keep", "recompute"] | None


class Resume:
    """Any thread may save."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        job: MapJob,
        key: object,
        on_change: OnChange,
        items: Sequence[Any] | None,
        pickles_items: bool,
        look: Look,
    ) -> None:
        self._job, self._on_change = job, on_change
        self._items, self._pickles_items = items, pickles_items
        self._is_recorded = self._has_told_change = False
        self._lock = threading.Lock()
        self._drawn: dict[int, Any] = {}  # what stands for an item in its row's digest
        self._originals: dict[int, Any] | None = None  # the items themselves, for format 1
        self._code: CodeDigests = {}
        self._whole_input: Inspection | None = None
        self._resume_file = resume_file = ResumeFile(path)
        try:
            self._version = Version((job.fn, key))
            self._id = self._choose((job.fn, key))
            looker = Looker(self._id, os.path.basename(resume_file.path))
            self._reads = SavedReads(resume_file, looker, look, self._keeps_touched)
            self.call = Recording(job.fn, looker)
        except BaseException:
            self.close()
            raise

    def _say(self, lines: list[str], **facts: Any) -> None:
        self._job.reporter.say("resume", lines, path=self._resume_file.path, **facts)

    def _choose(self, call: object) -> bytes:
        """The saved job to go on with, or a new one."""
        resume_file, version = self._resume_file, self._version
        changes = {
            job: version.changes(saved)
            for job, (function, saved) in reversed(resume_file.jobs.items())
            if function == version.digest and job in resume_file.jobs_with_rows
        }
        first_format = None
        if resume_file.has_old_rows:
            from unstuck._map.resume import format_1

            first_format = format_1.job_of(call)
            if first_format in resume_file.jobs_with_rows - resume_file.jobs.keys():
                changes[first_format] = []
        if not changes:
            if resume_file.jobs_with_rows:
                self._say(messages.other_function(resume_file.path, name_of(self._job.fn)))
            return os.urandom(16)
        job = min(changes, key=lambda job: bool(changes[job]))  # the newest of the best
        if doubt := messages.doubt(changes[job], sorted(version.unknown)):
            keeps = self._keeps(job, doubt)
            self._say(messages.decided(resume_file.path, doubt, keeps))
            if not keeps:
                return os.urandom(16)
            resume_file.record(job, version.digest, version.sources)
        self._originals = {} if job == first_format else None
        return job

    def _keeps(self, job: bytes, doubt: str) -> bool:
        """Whether results are kept that may or may not be right. Only the user can say."""
        if self._on_change is None:
            saved = self._resume_file.count(job)
            raise ResumeError(messages.undecided(self._resume_file.path, doubt, saved))
        return self._on_change == "keep"

    def _keeps_touched(self, path: str) -> bool:
        return self._keeps(self._id, messages.touched(path))

    def tell_start(self, total: int | None) -> None:
        if saved := self._saved_part(total):
            self._say(messages.going_on(self._resume_file.path, saved, total), saved=saved)

    def tell_early_end(self, total: int | None) -> None:
        # The error that ends the map may be the file's own.
        with contextlib.suppress(ResumeError):
            if saved := self._saved_part(total):
                self._say(messages.left(self._resume_file.path, saved, total), saved=saved)

    def _saved_part(self, total: int | None) -> int:
        """How many results are saved, or 0 for a job that is known to be finished."""
        saved = self._resume_file.count(self._id)
        return saved if total is None or saved < total else 0

    def note(self, position: int, item: Any) -> None:
        """Digests a mutable item as soon as it is drawn, since it may change later."""
        if self._originals is not None:
            self._originals[position] = item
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

    def forget(self, start: int, count: int) -> None:
        for noted in filter(None, [self._drawn, self._originals]):
            for position in range(start, start + count):
                noted.pop(position, None)

    def next_run(self, position: int) -> SavedRun | None:
        run = self._resume_file.next_run(self._id, position)
        return run and SavedRun(*run)

    def load(self, start: int, items: list[Any]) -> tuple[list[Any], int] | None:
        """The results and their size; None if they were made from other input, or will not load."""
        row = self._resume_file.load(self._id, start)
        if not self._is_made_from(row, items):
            return None
        if row.reads and (change := self._reads.changed(row.reads, items)):
            if not self._has_told_change:
                self._has_told_change = True
                self._say(messages.input_changed(self._resume_file.path, change))
            return None
        # Loading fails if a result's class has been renamed, for example.
        with contextlib.suppress(Exception):
            return pickle.loads(row.pickle), len(row.pickle)
        return None

    def _is_made_from(self, row: Row, items: list[Any]) -> bool:
        if self._originals is None or row.reads:
            return row.inputs == hashed(_replaced(self._drawn, row.start, items))
        from unstuck._map.resume import format_1

        drawn = _replaced(self._originals, row.start, items)
        return format_1.are_same_items(row.inputs, drawn, items)

    def save(self, start: int, items: list[Any], results: list[Any]) -> None:
        """Saves a chunk's results, and takes from them what the worker has added."""
        added = {at: each for at, each in enumerate(results) if type(each) is Recorded}
        for at, recorded in added.items():
            results[at] = recorded.value
        drawn, rows = _replaced(self._drawn, start, items), []
        for first, end in _stretches(added, len(results)):
            last = added.get(end - 1)
            reads = self._reads.for_row(last.own if last else (), last)
            inputs, data = hashed(drawn[first:end]), pickling.dumps(results[first:end])
            rows.append(Row(start + first, end - first, inputs, data, reads))
        with self._lock:
            for recorded in added.values():
                if recorded.modules and self._version.add_imported(recorded.modules):
                    self._is_recorded = False
            if not self._is_recorded:
                self._resume_file.record(self._id, self._version.digest, self._version.sources)
                self._is_recorded = True
            self._reads.store(added.values())
        self._resume_file.save(self._id, rows)

    def close(self) -> None:
        self._resume_file.close()


def _replaced(noted: dict[int, Any], start: int, items: list[Any]) -> list[Any]:
    return list(map(noted.get, range(start, start + len(items)), items)) if noted else items


def _stretches(added: dict[int, Recorded], count: int) -> list[tuple[int, int]]:
    """An item with files of its own gets a row of its own, so that an edit costs no other."""
    if not any(recorded.own for recorded in added.values()):
        return [(0, count)]
    owns = (list(added[at].own) if at in added else [] for at in range(count))
    ends = list(itertools.accumulate(len(list(group)) for _, group in itertools.groupby(owns)))
    return list(itertools.pairwise([0, *ends]))
