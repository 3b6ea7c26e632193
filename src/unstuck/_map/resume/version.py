"""Identifies the function as it is now, and compares that with a saved version of it."""

from __future__ import annotations

import gc
import math
import os
import sys
import time
from typing import Any

from unstuck._inspect.bytecode import ASKING
from unstuck._inspect.kinds import attributes
from unstuck._ipc.frozen import FLAT
from unstuck._map.resume import sources
from unstuck._map.resume.contents import Inspection, module_values
from unstuck._map.resume.file import Sources


class Version:
    """`digest` covers what the function surely uses, and `sources` what it may use."""

    def __init__(self, call: object) -> None:
        self._began = time.time()
        seen = Inspection(call)
        self.digest = seen.digest
        self.sources: Sources = {}
        self.unknown: set[str] = set()  # what could not be compared
        self._add_files(sources.loaded_files())
        known = {path for path, _ in self.sources.values()}
        files = set(map(os.path.abspath, filter(os.path.isfile, seen.files)))
        self._add_files({path: path for path in files - known})
        self._add_values(seen)

    def _add_values(self, function: Inspection) -> None:
        """Digests the modules that the function may read, and the caches that are filled."""
        waiting, asked, caches = [function], dict[str, set[str]](), dict[str, Any]()
        for seen in waiting:
            self.unknown |= seen.unknown | seen.unfollowed
            caches |= seen.caches
            for name, mentioned in seen.modules.items():
                if name not in asked or not mentioned <= asked[name]:
                    asked.setdefault(name, set()).update(mentioned)
                    waiting.append(_inspect_values(name, asked[name]))
                    self.sources[f"{name}:values"] = name, waiting[-1].digest.hex()
        # No worker reads again what the program has cached, so no worker could report it.
        for name, cache in caches.items():
            if cache.cache_info().currsize:
                held = Inspection(_held_by(cache))
                self.sources[f"{name}:cache"] = name, "" if held.unknown else held.digest.hex()

    def add_imported(self, files: dict[str, str]) -> bool:
        """Takes in the files that a worker has loaded. Returns whether any is new."""
        return self._add_files(files, self._began)

    def _add_files(self, files: dict[str, str], loaded_after: float = math.inf) -> bool:
        new = files.keys() - self.sources.keys()
        for name in new:
            self.sources[name] = files[name], sources.file_digest(files[name], loaded_after)
        return bool(new)

    def changes(self, saved: Sources) -> list[str]:
        """The paths of changed files, and the entries of changed values and caches."""
        changed = []
        for name, (path, digest) in saved.items():
            if name.endswith(":cache"):
                changed += [] if digest and self.sources.get(name) == (path, digest) else [name]
            elif name.endswith(":values"):
                changed += [name] if self.sources.get(name, (path, digest))[1] != digest else []
            else:
                if name not in self.sources:
                    self._add_files({name: sources.find_file(name) or path})
                changed += [path] if self.sources[name][1] != digest else []
        return changed


def _inspect_values(module: str, mentioned: set[str]) -> Inspection:
    """Looks at what the program may have set in a module, which the function's digest lacks."""
    values = attributes(sys.modules.get(module)).copy()
    reads_any = not mentioned or ASKING & mentioned
    names = [n for n, v in values.items() if n in mentioned or (reads_any and type(v) in FLAT)]
    return Inspection(module_values(values, sorted(names)))


def _held_by(cache: Any) -> list[Any]:
    """The keys and results in a `functools` cache, which only the garbage collector can list."""

    def is_index(part: object) -> bool:
        first = next(iter(part.values()), None) if type(part) is dict else None
        return type(first).__name__ == "_lru_list_elem"

    own = vars(cache), cache.__wrapped__
    parts = [part for part in gc.get_referents(cache) if not any(part is each for each in own)]
    return [part for part in parts if not is_index(part)]
