"""map's resume file: finished results in SQLite. docs/formats.md describes it."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import re
import sqlite3
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from unstuck._map.resume import messages
from unstuck._os.shares import share_of
from unstuck.errors import ResumeError

APPLICATION_ID = 0x756E7374  # "unst"
VERSION = 3
_PATIENCE = 0.5  # seconds to wait for the file's lock
Sources = dict[str, tuple[str, str]]  # a module's file, and the digest of that
_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE IF NOT EXISTS results (
    job BLOB NOT NULL, start INTEGER NOT NULL, count INTEGER NOT NULL,
    inputs BLOB NOT NULL, checksum INTEGER NOT NULL, pickle BLOB NOT NULL, reads BLOB NOT NULL,
    PRIMARY KEY (job, start)
);
CREATE TABLE IF NOT EXISTS jobs (
    job BLOB PRIMARY KEY, function BLOB NOT NULL, sources BLOB NOT NULL, checksum INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS trails (
    job BLOB NOT NULL, trail TEXT NOT NULL, start INTEGER NOT NULL,
    reads BLOB NOT NULL, checksum INTEGER NOT NULL,
    PRIMARY KEY (job, trail, start)
);
"""
# Format 2 lacks this column and the table `trails`. Format 1 lacks the table `jobs` too.
_UPGRADE = "ALTER TABLE results ADD COLUMN reads BLOB NOT NULL DEFAULT x'';"
# The references are weak, so that a file is not barred for ever if Ctrl-C prevented its closing.
_in_use: weakref.WeakValueDictionary[str, ResumeFile] = weakref.WeakValueDictionary()


class Row(NamedTuple):
    """The results of consecutive items."""

    start: int
    length: int
    inputs: bytes
    pickle: bytes
    reads: bytes  # empty if an older format has not recorded them


class _Table(NamedTuple):
    name: str
    columns: dict[str, type]  # all but the checksum
    separator: bytes  # The checksum puts it between the first four columns.

    def checksum(self, row: Sequence[Any]) -> int:
        parts = [value if type(value) is bytes else str(value).encode() for value in row]
        checksum = zlib.crc32(self.separator.join(parts[:4]))
        for part in parts[4:]:
            checksum = zlib.crc32(part, checksum)
        return checksum


_ROW = {"start": int, "count": int, "inputs": bytes, "pickle": bytes, "reads": bytes}
_RESULTS = _Table("results", {"job": bytes, **_ROW}, b" ")
_JOBS = _Table("jobs", {"job": bytes, "function": bytes, "sources": bytes}, b"")
_TRAILS = _Table("trails", {"job": bytes, "trail": str, "start": int, "reads": bytes}, b" ")


def _shows_damage(error: Exception) -> bool:
    """Any other operational error is the file system's, and says nothing about the file."""
    signs = "no such", "malformed", "file format", "decode", "syntax", "logic error"
    return not isinstance(error, sqlite3.OperationalError) or any(s in str(error) for s in signs)


class ResumeFile:
    """Holds the file's lock until it is closed. Any thread may call it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.realpath(path)
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._db: sqlite3.Connection | None = None
        # This comes before opening, since closing any descriptor drops this process's locks.
        if self.path in _in_use:
            # The map that uses it may be garbage already.
            gc.collect()
        if self.path in _in_use:
            raise self._error(messages.USED_HERE)
        _in_use[self.path] = self
        try:
            with self._explaining():
                self._open()
        except BaseException:
            self._release()
            raise

    def _open(self) -> None:
        with contextlib.suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        is_verified = False
        if os.path.getsize(self.path):
            self._identify()
            if os.path.exists(self.path + "-wal"):
                is_verified = self._verify_beside_log()
        self._db = db = sqlite3.connect(
            self.path, timeout=_PATIENCE, isolation_level=None, check_same_thread=False
        )
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if not db.execute("PRAGMA page_count").fetchone()[0]:
            db.executescript(f"BEGIN EXCLUSIVE; {_SCHEMA} COMMIT;")
        db.execute("BEGIN EXCLUSIVE")
        if not is_verified:
            self._verify(db)
        db.execute("COMMIT")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")

    def _identify(self) -> None:
        """Reads the header as plain bytes, since opening a database can replay its journal."""
        with open(self.path, "rb") as file:
            header = file.read(100)
        if header[:16] != b"SQLite format 3\0":
            raise self._error(messages.FOREIGN)
        self._check_format(*(int.from_bytes(header[at : at + 4], "big") for at in (68, 60)))

    def _check_format(self, application: int, version: int) -> None:
        if application != APPLICATION_ID:
            raise self._error(messages.FOREIGN)
        if version > VERSION:
            raise self._error(messages.newer(version, VERSION))
        if version < 1:
            raise self._error(messages.damaged(f"it names the format {version}"))

    def _verify_beside_log(self) -> bool:
        """A killed run leaves its log, which a connection that may write merges as it closes.

        Returns False if the file cannot be read this way. A reader needs to map a file of shared
        memory, which network shares and WSL's mounts may refuse; the exclusive writer does not.
        """
        index = Path(self.path + "-shm")
        had_index = index.exists()
        # SQLite refuses a server's name in the place of a URI's host, but takes it in the path.
        address = re.sub(r"^file://(?!/)", "file:////", Path(self.path).as_uri()) + "?mode=ro"
        try:
            with contextlib.closing(sqlite3.connect(address, timeout=_PATIENCE, uri=True)) as db:
                self._verify(db)
        except sqlite3.Error as error:
            if _shows_damage(error):
                raise
            return False
        finally:
            if not had_index:
                with contextlib.suppress(OSError):
                    index.unlink()
        return True

    def _verify(self, db: sqlite3.Connection) -> None:
        marks = "application_id", "user_version"
        self._check_format(*(db.execute(f"PRAGMA {mark}").fetchone()[0] for mark in marks))
        if (finding := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise self._error(messages.damaged(finding))
        self._version = db.execute("PRAGMA user_version").fetchone()[0]
        self.jobs_with_rows: set[bytes] = set()
        self.has_old_rows = False
        for job, *_, reads in self._checked(db, _RESULTS):
            self.jobs_with_rows.add(job)
            self.has_old_rows |= not reads
        self.jobs: dict[bytes, tuple[bytes, Sources]] = {  # the oldest first
            job: (function, json.loads(sources))
            for job, function, sources in (self._checked(db, _JOBS) if self._version > 1 else ())
        }
        for _ in self._checked(db, _TRAILS) if self._version > 2 else ():
            pass

    def _checked(self, db: sqlite3.Connection, table: _Table) -> Iterator[list[Any]]:
        query = f"SELECT {self._listed(table.columns)}, checksum FROM {table.name} ORDER BY rowid"
        for *row, checksum in db.execute(query):
            if [*map(type, row)] != [*table.columns.values()] or table.checksum(row) != checksum:
                raise self._error(messages.damaged("a checksum does not match"))
            yield row

    def _listed(self, columns: dict[str, type]) -> str:
        """Before format 3 there were no reads."""
        return ", ".join("x''" if c == "reads" and self._version < 3 else c for c in columns)

    def _error(self, trouble: messages.Trouble, share: str | None = None) -> ResumeError:
        return ResumeError(messages.refusal(self.path, trouble, share))

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except OSError as error:
            raise self._error(messages.not_opened(error)) from None
        except MemoryError:
            raise self._error(messages.NO_MEMORY) from None
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if _shows_damage(error):
                trouble = messages.damaged(error)
            elif "locked" in str(error):
                trouble = messages.USED_ELSEWHERE
            else:
                trouble = messages.not_written(error)
            raise self._error(trouble, share_of(self.path)) from None

    def _select(self, query: str, *values: object) -> list[Any]:
        with self._explaining():
            return self._db.execute(query, values).fetchall() if self._db else []

    def next_run(self, job: bytes, position: int) -> tuple[int, int] | None:
        """The start and length of the first row from `position` on."""
        query = "SELECT start, count FROM results WHERE job = ? AND start >= ? ORDER BY 1 LIMIT 1"
        return next(iter(self._select(query, job, position)), None)

    def count(self, job: bytes) -> int:
        """How many results a run can use. It passes over a row that begins inside another."""
        saved = end = 0
        query = "SELECT start, count FROM results WHERE job = ? ORDER BY start"
        for start, length in self._select(query, job):
            if start >= end:
                saved, end = saved + length, start + length
        return saved

    def load(self, job: bytes, start: int) -> Row:
        query = f"SELECT {self._listed(_ROW)} FROM results WHERE job = ? AND start = ?"
        return Row(*self._select(query, job, start)[0])

    def trails(self, job: bytes) -> list[tuple[str, bytes]]:
        query = "SELECT trail, reads FROM trails WHERE job = ? ORDER BY trail, start"
        return self._select(query, job) if self._version > 2 else []

    def record(self, job: bytes, function: bytes, sources: Sources) -> None:
        self._insert(_JOBS, [(job, function, json.dumps(sources).encode())])

    def save(self, job: bytes, rows: list[Row]) -> None:
        self._insert(_RESULTS, [(job, *row) for row in rows])

    def save_trail(self, job: bytes, trail: str, start: int, reads: bytes) -> None:
        self._insert(_TRAILS, [(job, trail, start, reads)])

    def _insert(self, table: _Table, rows: list[Any]) -> None:
        names, marks = ", ".join(table.columns), "?, " * len(table.columns)
        query = f"INSERT OR REPLACE INTO {table.name} ({names}, checksum) VALUES ({marks}?)"
        rows = [(*row, table.checksum(row)) for row in rows]
        with self._explaining():
            if (db := self._db) is None:
                return
            with db:
                if self._version < VERSION:
                    db.executescript(f"BEGIN EXCLUSIVE; {_UPGRADE} {_SCHEMA} COMMIT;")
                    self._version = VERSION
                db.execute("BEGIN")
                db.executemany(query, rows)

    def close(self) -> None:
        if self._db and os.getpid() == self._pid:
            self._release()

    def _release(self) -> None:
        with self._lock, contextlib.suppress(sqlite3.Error):
            db, self._db = self._db, None
            _in_use.pop(self.path, None)
            if db:
                db.close()
