"""map's resume file: finished results in SQLite. docs/map.md describes the format."""

from __future__ import annotations

import contextlib
import os
import pickle
import sqlite3
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import cloudpickle

from unstuck._api.digests import digest_of
from unstuck.errors import ResumeError

APPLICATION_ID = 0x756E7374  # "unst"
VERSION = 1
_SCHEMA = f"""
BEGIN EXCLUSIVE;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE IF NOT EXISTS results (
    job BLOB NOT NULL, start INTEGER NOT NULL, count INTEGER NOT NULL,
    inputs BLOB NOT NULL, checksum INTEGER NOT NULL, pickle BLOB NOT NULL,
    PRIMARY KEY (job, start)
);
COMMIT;
"""
_START_OVER = "pass another path, or delete this file to start over"
_in_use: set[str] = set()


def _checksum(job: bytes, start: int, count: int, inputs: bytes, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(b"%b %d %d %b" % (job, start, count, inputs)))


class Ledger:
    """Holds the file's lock until it is closed. Any thread may call it."""

    def __init__(self, path: str | os.PathLike[str], job: bytes) -> None:
        self.path, self._job = os.path.realpath(path), job
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._db: sqlite3.Connection | None = None
        # Checked apart: closing any descriptor of a file drops this process's locks on it.
        if self.path in _in_use:
            raise self._error(
                "is in use by another map in this program", "finish or close that one"
            )
        _in_use.add(self.path)
        try:
            with self._explaining():
                self._open()
        except BaseException:
            self._release()
            raise

    def _open(self) -> None:
        with contextlib.suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        # A journal means that a run was killed while it made the file, which SQLite will undo.
        if os.path.getsize(self.path) and not os.path.exists(self.path + "-journal"):
            self._identify()
        self._db = db = sqlite3.connect(
            self.path, 0.5, isolation_level=None, check_same_thread=False
        )
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if not db.execute("PRAGMA page_count").fetchone()[0]:
            db.executescript(_SCHEMA)
        self._check_format(db)
        db.execute("BEGIN EXCLUSIVE")
        self._verify(db)
        db.execute("COMMIT")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")

    def _identify(self) -> None:
        """Without the chance of a write: even opening a database can replay its journal."""
        with open(self.path, "rb") as file:
            header = file.read(100)
        if (
            header[:16] != b"SQLite format 3\0"
            or int.from_bytes(header[68:72], "big") != APPLICATION_ID
        ):
            raise self._error("is not a resume file of unstuck.map", "pass another path")
        self._check_version(int.from_bytes(header[60:64], "big"))

    def _check_format(self, db: sqlite3.Connection) -> None:
        if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise self._error("is not a resume file of unstuck.map", "pass another path")
        self._check_version(db.execute("PRAGMA user_version").fetchone()[0])

    def _check_version(self, version: int) -> None:
        if version > VERSION:
            found = f"has the newer format {version}, and this unstuck reads up to {VERSION}"
            raise self._error(found, "upgrade unstuck")
        if version < 1:
            raise self._error(f"is damaged (it names the format {version})", _START_OVER)

    def _verify(self, db: sqlite3.Connection) -> None:
        if (finding := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise self._error(f"is damaged ({finding!s:.80})", _START_OVER)
        self.own_rows = self.other_rows = 0
        for *row, checksum in db.execute(
            "SELECT job, start, count, inputs, pickle, checksum FROM results"
        ):
            if (
                list(map(type, row)) != [bytes, int, int, bytes, bytes]
                or _checksum(*row) != checksum
            ):
                raise self._error("is damaged (a checksum does not match)", _START_OVER)
            self.own_rows += row[0] == self._job
            self.other_rows += row[0] != self._job

    def _error(self, finding: str, advice: str) -> ResumeError:
        return ResumeError(f"{self.path} {finding}\n  help: {advice}")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except OSError as error:
            raise self._error(f"cannot be opened: {error.strerror}", "check the path") from None
        except (sqlite3.Error, UnicodeDecodeError, MemoryError) as error:
            if "locked" in str(error):
                raise self._error("is in use by another run", "wait for it, or end it") from None
            if any(word in str(error) for word in ("full", "I/O", "readonly", "unable to open")):
                advice = "free some space or allow writing, and run again: what is saved is kept"
                raise self._error(f"cannot be written: {error}", advice) from None
            raise self._error(f"is damaged ({error})", _START_OVER) from None

    def next_run(self, position: int) -> tuple[int, int] | None:
        """The start and the length of the first saved run of results at or after `position`."""
        query = (
            "SELECT start, count FROM results WHERE job = ? AND start >= ? ORDER BY start LIMIT 1"
        )
        with self._explaining():
            assert self._db
            return self._db.execute(query, (self._job, position)).fetchone()  # type: ignore[no-any-return]

    def load(self, start: int, items: list[Any]) -> tuple[list[Any], int] | None:
        """The results and their size; None if they were made from other items, or will not load."""
        with self._explaining():
            assert self._db
            query = "SELECT inputs, pickle FROM results WHERE job = ? AND start = ?"
            inputs, data = self._db.execute(query, (self._job, start)).fetchone()
        if inputs == digest_of(items):
            with contextlib.suppress(Exception):  # a class has been renamed, say
                return pickle.loads(data), len(data)
        return None

    def save(self, start: int, items: list[Any], results: list[Any]) -> None:
        try:
            data = pickle.dumps(results, 4)
        except Exception:
            data = cloudpickle.dumps(results, 4)
        row = self._job, start, len(items), digest_of(items), data
        with self._explaining():
            if self._db:
                self._db.execute(
                    "INSERT OR REPLACE INTO results (job, start, count, inputs, pickle, checksum)"
                    " VALUES (?, ?, ?, ?, ?, ?)",
                    (*row, _checksum(*row)),
                )

    def close(self) -> None:
        if self._db and os.getpid() == self._pid:
            self._release()

    def _release(self) -> None:
        with self._lock, contextlib.suppress(sqlite3.Error):
            db, self._db = self._db, None
            _in_use.discard(self.path)
            if db:
                db.close()
