"""Digests what a function reads beside its item: files, folders and environment variables."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import stat
import time
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from unstuck._inspect import kinds
from unstuck._map.resume.graph_digest import hashed

MISSING = "missing"
UNREADABLE = "unreadable"
LARGEST = 256 << 20  # bytes. Reading more could take far longer than the function does.
_SETTLED = 2e9  # nanoseconds. Until then, a second write may leave a file's times as they are.
_SYSTEM = "/proc/", "/sys/", "/dev/"
_LONGEST_PATH = 1024
_EXTENSION = re.compile(r"\.\w+\Z")
_DEEPEST = 3
_NAMELESS = {int, float, bool, complex, bytes, type(None)}

# A "rewritten" file was named by an item, which read it and then changed it.
Kind = Literal["path", "variable", "rewritten", "written"]


class Read(NamedTuple):
    kind: Kind
    name: str
    digest: str = ""
    stamp: str = ""  # While a file keeps this, it need not be read again.


class Looker(NamedTuple):
    """Looks at things as they are now, in the process that calls it."""

    salt: bytes
    resume_file: str  # its name, without the folder

    def counts(self, path: str) -> bool:
        # Closing a second descriptor of the resume file would also drop its lock.
        name = os.path.basename(path).removesuffix("-wal").removesuffix("-shm")
        return name != self.resume_file and not f"{path}/".startswith(_SYSTEM)

    def at(self, kind: Kind, name: str) -> Read:
        return self.again(Read(kind, name))

    def again(self, read: Read) -> Read:
        kind, name = read.kind, read.name
        if kind == "variable":
            value = _variable(name)
            return Read(kind, name, MISSING if value is None else hashed(self.salt, value).hex())
        try:
            status = os.stat(name)
        except (OSError, ValueError):
            return Read(kind, name, MISSING)
        stamp = stamp_of(status)
        if stamp == read.stamp:
            return read
        is_settled = time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns) > _SETTLED
        try:
            if stat.S_ISDIR(status.st_mode):
                return Read(kind, name, hashed(sorted(filter(self.counts, os.listdir(name)))).hex())
            if not stat.S_ISREG(status.st_mode):
                return Read(kind, name, "special")
            # An open SQLite database has a log, and would lose its locks if we read it.
            if status.st_size > LARGEST or os.path.exists(f"{name}-wal"):
                return Read(kind, name, f"{status.st_size}@{status.st_mtime_ns}")
            if is_settled:
                return Read(kind, name, _remembered_digest(name, stamp), stamp)
            return Read(kind, name, _file_digest(name))
        except OSError:
            return Read(kind, name, UNREADABLE)

    def at_all(self, reads: list[Read]) -> list[str]:
        return [self.again(read).digest for read in reads]


def _variable(name: str) -> object:
    """A name that ends in a star stands for all that begin with the rest of it."""
    if name.endswith("*"):
        return sorted(pair for pair in os.environ.items() if pair[0].startswith(name[:-1]))
    return os.environ.get(name)


def is_only_touched(then: str, now: str) -> bool:
    """Whether a file that is known by its size and time has the same size and another time."""
    return then != now and "@" in then and then.partition("@")[0] == now.partition("@")[0]


def stamp_of(status: os.stat_result) -> str:
    return hashed(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns).hex()[:16]


def _file_digest(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", 0) as file:
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.hexdigest()[:32]


@functools.lru_cache(maxsize=1024)
def _remembered_digest(path: str, stamp: str) -> str:
    return _file_digest(path)


def paths_in(item: Any, depth: int = _DEEPEST) -> list[str]:
    """What an item holds that may be a path: a `Path`, or a string with a slash or an extension."""
    kind = type(item)
    if kind in _NAMELESS:
        return []
    if issubclass(kind, str):
        text = str.__str__(item)
        is_path = len(text) <= _LONGEST_PATH and (
            "/" in text or os.sep in text or _EXTENSION.search(text[-12:])
        )
        # To look at a text that begins like a share's path, Windows would log on to that host.
        is_remote = os.name == "nt" and text[:2].replace("/", "\\") == "\\\\"
        return [text] if is_path and not is_remote else []
    if issubclass(kind, PurePath):
        return [PurePath.__str__(item)]
    if kind is os.DirEntry:
        return [os.fsdecode(item)]
    if not depth:
        return []
    parts = [part for part in kinds.held_by(item) if type(part) not in _NAMELESS]
    return [path for part in parts for path in paths_in(part, depth - 1)]
