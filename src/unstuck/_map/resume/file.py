"""map's resume file: finished results in SQLite. docs/map.md describes the format."""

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
from collections.abc import Iterator
from pathlib import Path

from unstuck._map.resume import messages
from unstuck._os.shares import share_of
from unstuck.errors import ResumeError

APPLICATION_ID = 0x756E7374  # "unst"
VERSION = 2
_PATIENCE = 0.5  # seconds to wait for the file's lock
Sources = dict[str, tuple[str, str]]  # a module's file, and the digest of that
_SCHEMA = f"""
BEGIN EXCLUSIVE;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE IF NOT EXISTS results (
    job BLOB NOT NULL, start INTEGER NOT NULL, count INTEGER NOT NULL,
    inputs BLOB NOT NULL, checksum INTEGER NOT NULL, pickle BLOB NOT NULL,
    PRIMARY KEY (job, start)
);
CREATE TABLE IF NOT EXISTS jobs (
    job BLOB PRIMARY KEY, function BLOB NOT NULL, sources BLOB NOT NULL, checksum INTEGER NOT NULL
);
COMMIT;
"""
# The references are weak, so that a file is not barred for ever if Ctrl-C prevented its closing.
_in_use: weakref.WeakValueDictionary[str, ResumeFile] = weakref.WeakValueDictionary()


def _checksum(job: bytes, start: int, count: int, inputs: bytes, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(b"%b %d %d %b" % (job, start, count, inputs)))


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
            db.executescript(_SCHEMA)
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
        self.jobs_with_rows: set[bytes] = set()
        for *row, checksum in db.execute(
            "SELECT job, start, count, inputs, pickle, checksum FROM results"
        ):
            if (
                list(map(type, row)) != [bytes, int, int, bytes, bytes]
                or _checksum(*row) != checksum
            ):
                raise self._error(messages.damaged("a checksum does not match"))
            self.jobs_with_rows.add(row[0])
        self.jobs: dict[bytes, tuple[bytes, Sources]] = {}  # the oldest first
        self._version = db.execute("PRAGMA user_version").fetchone()[0]
        query = "SELECT job, function, sources, checksum FROM jobs ORDER BY rowid"
        for *row, checksum in db.execute(query) if self._version > 1 else ():
            if set(map(type, row)) != {bytes} or zlib.crc32(b"".join(row)) != checksum:
                raise self._error(messages.damaged("a checksum does not match"))
            self.jobs[row[0]] = row[1], json.loads(row[2])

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

    def runs(self, job: bytes, position: int, most: int) -> list[tuple[int, int]]:
        """The starts and lengths of the saved runs from `position` on. -1 sets no limit."""
        query = (
            "SELECT start, count FROM results WHERE job = ? AND start >= ? ORDER BY start LIMIT ?"
        )
        with self._explaining():
            assert self._db
            return self._db.execute(query, (job, position, most)).fetchall()

    def load(self, job: bytes, start: int) -> tuple[bytes, bytes]:
        """The digest of a run's items, and the pickle of its results."""
        with self._explaining():
            assert self._db
            query = "SELECT inputs, pickle FROM results WHERE job = ? AND start = ?"
            inputs, data = self._db.execute(query, (job, start)).fetchone()
        return inputs, data

    def record(self, job: bytes, function: bytes, sources: Sources) -> None:
        row = job, function, json.dumps(sources).encode()
        with self._explaining():
            if self._db:
                if self._version < VERSION:
                    self._db.executescript(_SCHEMA)
                    self._version = VERSION
                self._db.execute(
                    "INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?)",
                    (*row, zlib.crc32(b"".join(row))),
                )

    def save(self, job: bytes, start: int, count: int, inputs: bytes, data: bytes) -> None:
        row = job, start, count, inputs, data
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
            _in_use.pop(self.path, None)
            if db:
                db.close()
