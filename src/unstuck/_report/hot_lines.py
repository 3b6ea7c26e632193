"""Adds up the samplers' tables, and words the lines that stand out."""

from __future__ import annotations

import ast
import functools
import linecache
from collections import defaultdict
from collections.abc import Iterable, Mapping

from unstuck._core import account
from unstuck._core.account import HotLine
from unstuck._core.frames import Frame
from unstuck._ipc.samples import PARTS, Site, Table
from unstuck._os import thread_state
from unstuck._os.stacks import source_line
from unstuck._report.text import place

_KEPT, _SHOWN, _SMALLEST_SHOWN = 10, 3, 0.03


class Samples:
    def __init__(self) -> None:
        self.seconds, self.blocked = dict.fromkeys(PARTS, 0.0), dict.fromkeys(PARTS, 0.0)
        self.cpu = 0.0
        self._sites = defaultdict[Site, list[float]](lambda: [0.0, 0.0])

    def add(self, table: Table) -> None:
        if table.is_valid():
            self.cpu += table.cpu
            for index, part in enumerate(PARTS):
                self.seconds[part] += table.seconds[index]
                self.blocked[part] += table.blocked[index]
            for site, seconds, blocked in table.sites():
                self._sites[site][0] += seconds
                self._sites[site][1] += blocked

    def plus(self, tables: Iterable[Table]) -> Samples:
        total = Samples()
        total.seconds, total.blocked, total.cpu = dict(self.seconds), dict(self.blocked), self.cpu
        total._sites.update({site: sums[:] for site, sums in self._sites.copy().items()})
        for table in tables:
            total.add(table)
        return total

    def blocked_share(self) -> float | None:
        """Of the work after the set-up. None if that is unknown."""
        seconds, blocked = (sum(d[p] for p in PARTS[1:]) for d in (self.seconds, self.blocked))
        return blocked / seconds if seconds and thread_state.IS_KNOWN else None

    def hottest(self, shares: Mapping[str, float]) -> tuple[HotLine, ...]:
        rows = [
            HotLine(
                *(site.file, site.line, site.function, site.call or _native_call(site)),
                *(site.caller, PARTS[site.part], seconds),
                blocked if thread_state.IS_KNOWN else None,
            )
            for site, (seconds, blocked) in self._sites.items()
        ]
        return tuple(account.hottest(rows, self.seconds, shares)[:_KEPT])


@functools.lru_cache(maxsize=1024)
def _native_call(site: Site) -> str:
    """A native function has no frame, but the source shows which call was running."""
    if len(site.columns) != 4 or not source_line(Frame(site.file, site.line, "")):
        return ""
    first, last, start, end = site.columns
    lines = [linecache.getline(site.file, n).encode() for n in range(first, last + 1)]
    lines[-1] = lines[-1][:end]
    try:
        node = ast.parse(b"(" + b"".join(lines)[start:] + b")", mode="eval").body
    except (SyntaxError, ValueError):
        return ""
    names, called = [], node.func if isinstance(node, ast.Call) else None
    while isinstance(called, ast.Attribute):
        names.append(called.attr)
        called = called.value
    return ".".join(reversed([*names, called.id] if isinstance(called, ast.Name) else names))


def shown(lines: Iterable[HotLine], of_what: str) -> list[str]:
    texts = []
    for line in [line for line in lines if line.share >= _SMALLEST_SHOWN][:_SHOWN]:
        frame = Frame(line.file, line.line, line.call or line.function)
        where, colon, source = place(frame).partition(":  ")
        facts = filter(None, [where, _state(line), line.caller and f"called from {line.caller}"])
        texts.append(f"{line.share:.0%} of {of_what} {', '.join(facts)}{colon}{source}")
    return texts


def _state(line: HotLine) -> str:
    if line.blocked is None or not line.seconds:
        return ""
    share = line.blocked / line.seconds
    return "waiting" if share > 0.8 else "on the CPU" if share < 0.2 else f"{share:.0%} waiting"
