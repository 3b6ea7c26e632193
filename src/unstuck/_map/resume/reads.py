"""Stores what saved results were made from, and finds out whether any of that has changed."""

from __future__ import annotations

import json
import operator
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from unstuck._ipc.frozen import thaw
from unstuck._map.resume.file import ResumeFile
from unstuck._map.resume.recording import Recorded
from unstuck._map.resume.states import MISSING, Looker, Read, is_only_touched, paths_in

# Gives the digests that these have now, where the function runs.
Look = Callable[[Looker, list[Read]], list[str]]
_AT_ONCE = 256


class SavedReads:
    """`keeps_touched` decides on a large file that has only another time, or raises."""

    def __init__(
        self,
        resume_file: ResumeFile,
        looker: Looker,
        look: Look,
        keeps_touched: Callable[[str], bool],
    ) -> None:
        self._file, self._job, self._looker, self._look = resume_file, looker.salt, looker, look
        self._keeps_touched = keeps_touched
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        self._home = os.path.dirname(os.path.abspath(script if type(script) is str else "_"))
        self._trails: dict[str, list[Read]] = {}  # of earlier runs
        for trail, data in resume_file.trails(self._job):
            self._trails.setdefault(trail, []).extend(Read(*read) for read in json.loads(data))
        reads = (read for trail in self._trails.values() for read in trail)
        self._written = {read.name for read in reads if read.kind == "written"}
        # For each trail: how many reads are as they were, and the next one if that has changed.
        self._checked: dict[str, tuple[int, Read | None]] = {}
        self._stored: dict[str, int] = {}  # the lengths of this run's trails

    def store(self, results: Iterable[Recorded]) -> None:
        """Saves the new part of a worker's trail, of which each of its threads sends a copy."""
        new: list[Read] = []
        for recorded in filter(operator.attrgetter("shared"), results):
            trail, stored = recorded.trail, self._stored.get(recorded.trail, 0)
            if (known := stored + len(new) - recorded.start) >= 0:
                new += recorded.shared[known:]
        if new:
            self._file.save_trail(self._job, trail, stored, json.dumps(new).encode())
            self._stored[trail] = stored + len(new)

    def for_row(self, own: Sequence[Read], last: Recorded | None) -> bytes:
        trail, length = (last.trail, last.start + len(last.shared)) if last else ("", 0)
        return json.dumps(
            {"home": self._home, "own": own, "trail": trail, "length": length}
        ).encode()

    def changed(self, data: bytes, items: list[Any]) -> Read | None:
        """One of the things that a row was made from, if that has changed."""
        row = json.loads(data)
        own = [Read(*read) for read in row["own"]]
        named = {path for item in items for path in paths_in(thaw(item))}
        absent = filter(self._looker.counts, named - {read.name for read in own})
        own += [Read("path", name, MISSING) for name in absent]
        in_trail = self._changed_in_trail(row["trail"], row["length"], row["home"])
        return in_trail or self._first_change(own, row["home"])[1]

    def _changed_in_trail(self, name: str, length: int, home: str) -> Read | None:
        trail = self._trails.get(name, [])
        if length > len(trail):  # A part was lost with a result that could not be sent.
            return Read("path", "")
        same, change = self._checked.get(name, (0, None))
        while same < length and not change:
            count, change = self._first_change(trail[same : min(length, same + _AT_ONCE)], home)
            same += count
        self._checked[name] = same, change
        return change if same < length else None

    def _first_change(self, reads: list[Read], home: str) -> tuple[int, Read | None]:
        places = [self._places(read, home) for read in reads]
        wanted = [place for group in places for place in group]
        digests = iter(self._look(self._looker, wanted) if wanted else ())
        for count, (read, group) in enumerate(zip(reads, places, strict=True)):
            now = {next(digests) for _ in group}
            for digest in now - {MISSING} or now:
                is_touched = is_only_touched(read.digest, digest)
                if digest != read.digest and not (is_touched and self._keeps_touched(read.name)):
                    return count, read
        return len(reads), None

    def _places(self, read: Read, home: str) -> list[Read]:
        """If the program has been moved, it may read a file beside it at either place."""
        if read.kind == "written" or (read.kind == "path" and read.name in self._written):
            return []
        if home != self._home and read.name.startswith(home + os.sep):
            return [read, read._replace(name=self._home + read.name[len(home) :])]
        return [read]
