"""The table in which a sampler adds up the time that it finds at each line.

A worker's table lies at the end of its slot. It can therefore be read at any moment: in the middle
of a batch, at Ctrl-C, or after the worker's death.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
from collections.abc import Iterator
from typing import NamedTuple

PARTS = ("start_up", "reading", "collating", "transfer")
_VALID = 0x0153_4D50_4C45_5300  # A very long log overwrites this, and the table is then ignored.
_ROWS, _TEXT = 64, 364
_MOST_SITES = 10_000


class Site(NamedTuple):
    part: int  # an index into PARTS
    file: str
    line: int
    function: str
    call: str  # the Python function that this line is in; otherwise `columns` may show a native one
    columns: tuple[int, ...]  # the first and last line and column of the running expression
    caller: str


class _Row(ctypes.Structure):
    _fields_ = (
        ("seconds", ctypes.c_double),
        ("blocked", ctypes.c_double),
        ("text", ctypes.c_char * _TEXT),
    )


class Table(ctypes.Structure):
    """Made directly, it is the table of a thread of this process."""

    _fields_ = (
        ("valid", ctypes.c_int64),
        ("cpu", ctypes.c_double),  # a worker process's CPU time since its set-up
        ("seconds", ctypes.c_double * len(PARTS)),  # with those of sites that have no row
        ("blocked", ctypes.c_double * len(PARTS)),
        ("rows", _Row * _ROWS),
    )

    def is_valid(self) -> bool:
        return bool(self.valid == _VALID)

    def sites(self) -> Iterator[tuple[Site, float, float]]:
        """Each site with its seconds, and how many of those it was blocked for."""
        for row in self.rows:
            if row.seconds:
                with contextlib.suppress(ValueError, TypeError):  # The row is being written.
                    site = Site(*json.loads(row.text))
                    yield site._replace(columns=tuple(site.columns)), row.seconds, row.blocked


class TableWriter:
    """Keeps the sums of all sites, and the largest of them in the table."""

    def __init__(self, table: Table) -> None:
        ctypes.memset(ctypes.addressof(table), 0, ctypes.sizeof(table))
        table.valid = _VALID
        self._table = table
        self._sums: dict[Site, tuple[float, float]] = {}
        self._rows: dict[Site, _Row] = {}

    def add(self, part: int, site: Site | None, seconds: float, is_blocked: bool) -> None:
        table = self._table
        if not table.is_valid():
            return
        table.seconds[part] += seconds
        table.blocked[part] += seconds * is_blocked
        if site is None or (site not in self._sums and len(self._sums) >= _MOST_SITES):
            return
        before = self._sums.get(site, (0.0, 0.0))
        sums = self._sums[site] = before[0] + seconds, before[1] + seconds * is_blocked
        if row := self._rows.get(site) or self._new_row(site, sums[0]):
            row.seconds, row.blocked = sums

    def _new_row(self, site: Site, seconds: float) -> _Row | None:
        if len(self._rows) < _ROWS:
            row: _Row = self._table.rows[len(self._rows)]
        else:
            least = min(self._rows, key=self._sums.__getitem__)
            if self._sums[least][0] >= seconds:
                return None
            row = self._rows.pop(least)
        self._rows[site] = row
        while len(text := json.dumps(site, separators=(",", ":"))) >= _TEXT:
            name = max(("file", "function", "call", "caller"), key=lambda n: len(getattr(site, n)))
            site = site._replace(**{name: getattr(site, name)[8:]})
        row.seconds, row.text = 0.0, text.encode()
        return row
